-- Which signing secrets are still in use. A replica says each minute which it has.

CREATE OR REPLACE VIEW tallyhook.signing_secrets AS
SELECT source, place, fingerprint, last_matched_at, last_needed_at FROM tallyhook.secret_uses u JOIN tallyhook.sources USING (source)
WHERE configured_at > (SELECT max(configured_at) FROM tallyhook.secret_uses WHERE source = u.source) - interval '3 minutes';
