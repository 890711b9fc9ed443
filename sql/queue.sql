-- The queue of pending events, and the locks under which they are applied.
--
-- The queue swings between empty and huge faster than statistics follow, so the planner cannot be
-- trusted to choose among the indexes of `events`. `status || ''`, `object_id || ''` and `id + 0`
-- change no value. Each view below spells them as its own index does, and so can use no other.

CREATE OR REPLACE FUNCTION tallyhook.raw_body(id bigint) RETURNS bytea LANGUAGE sql STABLE
RETURN (
    SELECT coalesce(b.bytes, convert_to(e.payload::text, 'UTF8'))
    FROM tallyhook.events e
    LEFT JOIN tallyhook.bodies b ON b.hash = e.body_hash
    WHERE e.id = raw_body.id
);

-- Larger events are applied one at a time, which bounds the memory of a batch. So are those with
-- no payload, which can only fail.
CREATE OR REPLACE FUNCTION tallyhook.must_isolate(payload text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(octet_length(payload) > 65536, true);

-- An object's line: its pending events that have not failed. Only the first may be applied.
CREATE OR REPLACE VIEW tallyhook.lined_up AS
SELECT source, object_id || '' AS object_id, id + 0 AS id, ctid AS location
FROM tallyhook.events WHERE status || '' = 'pending' AND last_error IS NULL AND object_id IS NOT NULL;

-- Pending events that get a transaction to themselves.
CREATE OR REPLACE VIEW tallyhook.isolated AS
SELECT coalesce(lane, '{}') AS lane, last_error IS NOT NULL AS retrying, next_attempt_at, id,
    source, event_id, object_id, attempts
FROM tallyhook.events WHERE status || '' = 'pending' AND alone;

-- Events whose news is not in their object's row: dead, resolved, being retried, or thin.
-- `overtaken` marks those that newer state has made harmless.
CREATE OR REPLACE VIEW tallyhook.doubts AS
SELECT source, object_id || '' AS object_id, occurred_at, id, event_id, status,
    -- Empty if the doubt is about every kind with this id. Only plain numbers are told apart.
    CASE WHEN object_id ~ '[^0-9]' THEN '' ELSE coalesce(object_kind, '') END AS object_kind
FROM tallyhook.events
WHERE object_id IS NOT NULL AND NOT overtaken AND (
    thin OR status IN ('dead', 'resolved')
    OR status = 'pending' AND (last_error IS NOT NULL OR replayed IS NOT NULL));

CREATE OR REPLACE VIEW tallyhook.queue AS
SELECT id, source, event_id, type, object_id,
    CASE
        WHEN leased THEN 'leased'
        WHEN last_error IS NOT NULL THEN CASE WHEN next_attempt_at > now() THEN 'backing_off' ELSE 'ready' END
        WHEN id > (
            SELECT u.id FROM tallyhook.lined_up u WHERE u.object_id = e.object_id AND u.source = e.source
            ORDER BY u.id LIMIT 1
        ) THEN 'in_line'
        WHEN alone THEN 'ready'
        ELSE 'new'
    END AS state,
    received_at, attempts, next_attempt_at, failed_handler, last_error
FROM tallyhook.events e WHERE status = 'pending';

-- Takes the locks under which objects change, and returns the keys that others still held after
-- `patience`. Giving up keeps one stuck object from holding back a whole batch. Callers sort the
-- keys, so that two of them cannot wait for each other.
CREATE OR REPLACE FUNCTION tallyhook.lock_objects(keys integer[], patience interval) RETURNS integer[]
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    -- It spells "talo". `store/locks.rs` has the other classes.
    class constant integer := 1952541807;
    deadline constant timestamptz := clock_timestamp() + patience;
    wait_ms integer;
    key integer;
    busy integer[] := '{}';
BEGIN
    FOREACH key IN ARRAY keys LOOP
        CONTINUE WHEN pg_try_advisory_xact_lock(class, key);
        wait_ms := extract(epoch FROM deadline - clock_timestamp()) * 1000;
        IF wait_ms < 1 THEN
            busy := busy || key;
            CONTINUE;
        END IF;
        BEGIN
            PERFORM set_config('lock_timeout', wait_ms::text, true);
            PERFORM pg_advisory_xact_lock(class, key);
        EXCEPTION WHEN lock_not_available THEN
            busy := busy || key;
        END;
    END LOOP;
    RETURN busy;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.retry_now(id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    event record;
BEGIN
    SELECT e.source, e.event_id, e.status, e.last_error INTO event
    FROM tallyhook.events e WHERE e.id = retry_now.id FOR UPDATE;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no event with id %', id USING ERRCODE = 'no_data_found';
    END IF;
    -- Not an error: in bulk use, a worker may just have finished it.
    IF event.status <> 'pending' THEN
        RETURN false;
    END IF;
    UPDATE tallyhook.events e SET next_attempt_at = now() WHERE e.id = retry_now.id;
    PERFORM tallyhook.audit('retry_now', event.source, event.event_id, NULL,
        jsonb_build_object('error', event.last_error));
    RETURN true;
END $$;
