-- From here on, replicas of format 2 acknowledge webhooks and leave the applying to this release.

-- Their workers cannot claim an event without this view, and so spend none of its attempts.
ALTER VIEW IF EXISTS tallyhook.untried RENAME TO untried_format_2;
-- An attempt that was under way is taken back.
ALTER TABLE tallyhook.events RENAME lane TO handlers;
UPDATE tallyhook.events SET attempts = attempts - 1, leased = false WHERE status = 'pending' AND leased;
DROP INDEX tallyhook.events_queue, tallyhook.events_in_line, tallyhook.events_untried, tallyhook.events_isolated;

-- Otherwise a replica of format 2 that restarts would install its own views and functions again.
UPDATE tallyhook.definitions SET revision = 4;

-- Format 1 had a table of its own called `grants`, for what `grant_access` has given to roles.
DO $$ BEGIN
    IF to_regclass('tallyhook.role_levels') IS NULL THEN
        ALTER TABLE tallyhook.grants RENAME TO role_levels;
        ALTER TABLE tallyhook.role_levels RENAME CONSTRAINT grants_pkey TO role_levels_pkey;
        DROP FUNCTION tallyhook.apply_grants;
    END IF;
END $$;
