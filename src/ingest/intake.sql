-- Storing new events. It is one call, so that a webhook costs one round trip.

-- A commit waits for the disk and for synchronous standbys only if its transaction wrote something.
-- A row lock is written like any change, and once it is rolled back it leaves nothing behind.
CREATE OR REPLACE FUNCTION tallyhook.write_nothing() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM tallyhook.retry_policy WHERE only_row FOR KEY SHARE;
    RAISE transaction_rollback;
EXCEPTION WHEN transaction_rollback THEN
END $$;

-- Unlike that, 64 KiB that do not compress need room on the disk.
CREATE OR REPLACE FUNCTION tallyhook.try_an_event() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.events (source, event_id, type, payload)
    SELECT '', gen_random_uuid(), '', to_json(string_agg(md5(random()::text), '')) FROM generate_series(1, 2048);
    RAISE transaction_rollback;
EXCEPTION WHEN transaction_rollback THEN
END $$;

-- Notes each of these webhooks but those that brought `new_rows`. It locks no event, and so waits for no worker.
CREATE OR REPLACE FUNCTION tallyhook.note_repeats(
    sources text[], origins text[], event_ids text[], fingerprints text[], payloads text[], new_rows bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    repeats_max constant integer := 1000;
BEGIN
    WITH repeats AS MATERIALIZED (
        SELECT * FROM (
            SELECT e.*, place, row_number() OVER (PARTITION BY e.id ORDER BY place) AS turn
            FROM unnest(sources, origins, event_ids, fingerprints) WITH ORDINALITY sent(source, origin, event_id, fingerprint, place), LATERAL (
                SELECT id, origin, payload IS NOT NULL OR body_hash IS NOT NULL AS is_kept FROM (
                    SELECT * FROM tallyhook.events WHERE event_id = sent.event_id AND source = sent.source
                    UNION ALL SELECT * FROM tallyhook.events WHERE fingerprint = sent.fingerprint AND source = sent.source
                ) known LIMIT 1
            ) e WHERE sent.origin = 'webhook'
        ) webhooks WHERE is_kept AND (turn > 1 OR (id = ANY (new_rows)) IS NOT TRUE)
    ), late AS (
        INSERT INTO tallyhook.late_webhooks SELECT id, convert_to(payloads[place], 'UTF8') FROM repeats r
        WHERE origin = 'recovered' AND turn = 1 AND payloads[place] IS NOT NULL
            AND NOT EXISTS (SELECT FROM tallyhook.late_webhooks WHERE event_row = r.id)
        ORDER BY id ON CONFLICT DO NOTHING
    )
    INSERT INTO tallyhook.repeat_arrivals (event_row)
    SELECT id FROM repeats r WHERE NOT EXISTS (SELECT FROM tallyhook.repeat_arrivals WHERE event_row = r.id OFFSET repeats_max - 1);
END $$;

-- Returns the events that were new. The `kept` arrays have an element for each body that a payload
-- does not keep byte for byte, and the others for each event.
CREATE OR REPLACE FUNCTION tallyhook.store_events(
    sources text[], origins text[], accounts text[], body_hashes bytea[], event_ids text[], types text[],
    object_ids text[], times timestamptz[], fingerprints text[], payloads text[], errors text[],
    kept_hashes bytea[], kept_bodies bytea[], lock_timeout_ms bigint, request_modes boolean[]
) RETURNS TABLE (new_source text, new_event_id text) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET lock_timeout = 0 AS $$
DECLARE
    added record;
BEGIN
    PERFORM set_config('lock_timeout', lock_timeout_ms::text, true);
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A replica may still know a source by the name that it had before `rename_source`.
    IF EXISTS (SELECT FROM tallyhook.former_names WHERE name = ANY (sources)) THEN
        sources := ARRAY(SELECT coalesce((SELECT source FROM tallyhook.former_names WHERE name = given), given) FROM unnest(sources) given);
    END IF;
    -- `ON CONFLICT` alone would wait for a worker that is updating the duplicate, so known events
    -- are left out first. Ids follow the order of arrival. Rows go in by key, so that two replicas
    -- with the same events cannot deadlock. Payloads join after the sort, which would copy them.
    WITH stored AS (
        INSERT INTO tallyhook.events (id, source, origin, account, body_hash, event_id, type, object_id,
            occurred_at, fingerprint, payload, last_error, alone, request_livemode)
        SELECT id, source, origin, account, body_hash, event_id, type, object_id,
            -- `billing::dates` in Rust has the same bound.
            CASE WHEN occurred_at <= now() + interval '1 hour' THEN occurred_at ELSE now() END, fingerprint,
            payloads[place]::json, unreadable, tallyhook.is_too_large_to_share(payloads[place]), request_mode
        FROM (
            SELECT * FROM (
                SELECT nextval('tallyhook.events_id_seq') AS id, new.*
                FROM unnest(sources, origins, accounts, body_hashes, event_ids, types, object_ids, times, fingerprints, errors, request_modes)
                    WITH ORDINALITY new(source, origin, account, body_hash, event_id, type, object_id, occurred_at, fingerprint, unreadable, request_mode, place)
                WHERE NOT EXISTS (
                        SELECT FROM tallyhook.events e WHERE e.event_id = new.event_id AND e.source = new.source OFFSET 0)
                    AND (new.fingerprint IS NULL OR NOT EXISTS (
                        SELECT FROM tallyhook.events e WHERE e.fingerprint = new.fingerprint AND e.source = new.source OFFSET 0))
            ) numbered
            ORDER BY coalesce(fingerprint, event_id) COLLATE "C", source COLLATE "C", id
        ) sorted
        ON CONFLICT DO NOTHING
        RETURNING id, source, event_id, body_hash
    ), kept AS (
        INSERT INTO tallyhook.bodies SELECT * FROM unnest(kept_hashes, kept_bodies) body(hash, bytes)
        WHERE hash = ANY (ARRAY(SELECT body_hash FROM stored)) ORDER BY hash ON CONFLICT DO NOTHING
    )
    SELECT count(*), array_agg(id) AS rows, array_agg(source) AS sources, array_agg(event_id) AS ids INTO added FROM stored;
    IF added.count < cardinality(event_ids) THEN
        PERFORM tallyhook.note_repeats(sources, origins, event_ids, fingerprints, payloads, added.rows);
    END IF;
    -- A known event may come from a commit that no standby ever confirmed. Ours comes after that
    -- one in the log, so to wait for ours is to wait for both.
    IF added.count = 0 THEN
        PERFORM tallyhook.write_nothing();
    END IF;
    RETURN QUERY SELECT * FROM unnest(added.sources, added.ids);
END $$;

-- The previous release acknowledges through this during a deploy.
CREATE OR REPLACE FUNCTION tallyhook.store_events(
    sources text[], origins text[], accounts text[], body_hashes bytea[], event_ids text[], types text[],
    object_ids text[], times timestamptz[], fingerprints text[], payloads text[], errors text[],
    kept_hashes bytea[], kept_bodies bytea[], lock_timeout_ms bigint
) RETURNS TABLE (new_source text, new_event_id text) LANGUAGE sql AS $$
    SELECT * FROM tallyhook.store_events($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, NULL)
$$;
