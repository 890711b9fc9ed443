-- From here on, replicas of format 2 acknowledge webhooks and leave the applying to this release.

-- Their workers cannot claim an event without this view, and so spend none of its attempts.
ALTER VIEW IF EXISTS tallyhook.untried RENAME TO untried_format_2;
ALTER TABLE tallyhook.outbox RENAME TO jobs;
ALTER SEQUENCE tallyhook.outbox_id_seq RENAME TO jobs_id_seq;
ALTER INDEX tallyhook.outbox_pkey RENAME TO jobs_pkey;
ALTER INDEX tallyhook.outbox_by_event RENAME TO jobs_by_event;
ALTER INDEX tallyhook.outbox_by_subject RENAME TO jobs_by_subject;
DROP INDEX tallyhook.outbox_to_destinations, tallyhook.outbox_to_handlers, tallyhook.outbox_to_queues, tallyhook.outbox_untried;

-- Format 2 marked a message that it held back by its error, or by a time that never comes.
UPDATE tallyhook.jobs SET next_attempt_at = created_at, last_error = CASE WHEN attempts > 0 THEN last_error END
WHERE status = 'pending' AND (attempts = 0 AND last_error LIKE 'waiting for an earlier%' OR next_attempt_at = 'infinity');
UPDATE tallyhook.jobs SET alone = true WHERE status = 'pending' AND handler IS NOT NULL AND (attempts > 0 OR last_error IS NOT NULL);
-- What waits for a handler in no subject's order runs in the handler's own.
UPDATE tallyhook.jobs SET subject = md5('handler ' || handler)::uuid
WHERE status = 'pending' AND handler IS NOT NULL AND subject IS NULL AND last_error IS NULL;

-- Format 2 worked out the order of tied sightings each time that it read them. Only it has this function.
DO $$ BEGIN
    UPDATE tallyhook.sightings s SET place = known.place FROM (
        SELECT o.subscription_id, o.source, o.at, o.event_row,
            row_number() OVER (PARTITION BY o.subscription_id, o.source, o.at ORDER BY ordinality) - 1 AS place
        FROM (SELECT subscription_id, source, account, livemode FROM tallyhook.sightings GROUP BY 1, 2, 3, 4 HAVING count(*) > count(DISTINCT at)) tied,
            tallyhook.sightings_in_order(tied.subscription_id, tied.source, tied.account, tied.livemode, '-infinity') WITH ORDINALITY o
    ) known WHERE (s.subscription_id, s.source, s.at, s.event_row) = (known.subscription_id, known.source, known.at, known.event_row) AND known.place > 0;
EXCEPTION WHEN undefined_function THEN
END $$;

-- Format 2 kept only the destinations of the replica that started last.
INSERT INTO tallyhook.registered_recipients
SELECT kind, name, '', pattern, livemode, sources, origins, is_relay, is_ordered, now() - interval '1 minute'
FROM tallyhook.configured_recipients WHERE kind = 'destination';

-- A publication of all tables refuses every update and delete in a table that has no key. These are small.
ALTER TABLE tallyhook.owed_messages ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.erasure_checks ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.definitions ADD only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row);

-- These triggers served earlier releases' workers.
DROP FUNCTION IF EXISTS tallyhook.note_format_1, tallyhook.release_next CASCADE;

-- Format 1 had a table of its own called `grants`, for what `grant_access` has given to roles.
DO $$ BEGIN
    IF to_regclass('tallyhook.role_levels') IS NULL THEN
        ALTER TABLE tallyhook.grants RENAME TO role_levels;
        ALTER TABLE tallyhook.role_levels RENAME CONSTRAINT grants_pkey TO role_levels_pkey;
        DROP FUNCTION tallyhook.apply_grants;
    END IF;
END $$;

-- This comes last, since webhooks wait from here until the commit. An attempt that was under way is taken back.
ALTER TABLE tallyhook.events RENAME lane TO handlers;
UPDATE tallyhook.events SET attempts = attempts - 1, leased = false WHERE status = 'pending' AND leased;
DROP INDEX tallyhook.events_queue, tallyhook.events_in_line, tallyhook.events_untried, tallyhook.events_isolated;

-- Otherwise a replica of format 2 that restarts would install its own views and functions again.
UPDATE tallyhook.definitions SET revision = 4;
