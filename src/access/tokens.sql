-- An app store may take only a UUID as the name of a user.

-- Anything that is no known token is the user's own id.
CREATE OR REPLACE FUNCTION tallyhook.user_with_token(named text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT user_id FROM tallyhook.account_tokens WHERE token = named), named);
END $$;

-- The token follows from the id. So if a call was rolled back after its answer had been used, the next one mends that.
CREATE OR REPLACE FUNCTION tallyhook.account_token(user_id text) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    -- With the digits that mark a UUID as made from a name.
    made constant uuid := overlay(overlay(md5('tallyhook user ' || user_id) PLACING '3' FROM 13) PLACING '8' FROM 17);
    claim record;
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id);
    IF user_id ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN
        RETURN user_id;
    END IF;
    INSERT INTO tallyhook.account_tokens VALUES (made, user_id) ON CONFLICT DO NOTHING;
    FOR claim IN UPDATE tallyhook.user_claims c SET user_id = account_token.user_id WHERE c.key || '' = 'app_user' AND c.user_id = made::text RETURNING * LOOP
        PERFORM tallyhook.notice(claim.source, claim.kind, claim.id);
    END LOOP;
    RETURN made;
END $$;
