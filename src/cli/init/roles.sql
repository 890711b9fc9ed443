-- Database roles for tallyhook. Run this as the schema's owner, after `tallyhook migrate`.
-- Running it again changes nothing.

DO $$
DECLARE
    level text;
BEGIN
    -- tallyhook_server    runs `tallyhook serve`
    -- tallyhook_app       asks `can`, reads billing state, links users and consumes queues
    -- tallyhook_support   also reads events, health and reports
    -- tallyhook_operator  also replays, erases, and changes plans
    FOREACH level IN ARRAY ARRAY['server', 'app', 'support', 'operator'] LOOP
        IF to_regrole('tallyhook_' || level) IS NULL THEN
            EXECUTE format('CREATE ROLE %I', 'tallyhook_' || level);
        END IF;
        PERFORM tallyhook.grant_access('tallyhook_' || level, level);
    END LOOP;
END $$;

-- Give it a password with psql's `\password tallyhook_server`.
ALTER ROLE tallyhook_server LOGIN;

-- Give the others to the roles that you already have, as in:
-- GRANT tallyhook_app TO my_application;
