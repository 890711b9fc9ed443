-- What the earlier release's functions cannot do without. They are replaced in this same transaction.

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

-- Format 2 kept only the destinations of the replica that started last.
INSERT INTO tallyhook.registered_recipients
SELECT kind, name, '', pattern, livemode, sources, origins, is_relay, is_ordered, now() - interval '1 minute'
FROM tallyhook.configured_recipients WHERE kind = 'destination';

-- These triggers served earlier releases' workers.
DROP FUNCTION IF EXISTS tallyhook.note_format_1, tallyhook.release_next CASCADE;

-- Notices now name their holders. Only format 2 has this function.
DO $$ BEGIN
    WITH old AS (DELETE FROM tallyhook.notices WHERE kind IN ('payment', 'line_items') RETURNING *)
    INSERT INTO tallyhook.notices (silent, source, kind, id, origin, event_id, occurred_at)
    SELECT n.silent, n.source, CASE n.kind WHEN 'payment' THEN 'order' ELSE n.kind END, h.id, n.origin, n.event_id, n.occurred_at
    FROM old n, tallyhook.holders_under(n.source, n.kind, n.id) h ORDER BY n.number;
EXCEPTION WHEN undefined_function THEN
END $$;

-- Look-ups now read `holdings`.
DROP INDEX IF EXISTS tallyhook.holders_by_customer, tallyhook.holders_by_subscription;
