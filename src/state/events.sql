-- Stored events, and the locks under which they change objects.

CREATE OR REPLACE FUNCTION tallyhook.raw_body(id bigint) RETURNS bytea LANGUAGE sql STABLE
RETURN (
    SELECT coalesce(b.bytes, convert_to(e.payload::text, 'UTF8'))
    FROM tallyhook.events e
    LEFT JOIN tallyhook.bodies b ON b.hash = e.body_hash
    WHERE e.id = raw_body.id
);

-- Larger events are applied one at a time, which bounds the memory of a batch. So are those with
-- no payload, which can only fail.
CREATE OR REPLACE FUNCTION tallyhook.is_too_large_to_share(payload text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(octet_length(payload) > 65536, true);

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

-- Takes the locks under which objects change, and returns the keys that others still held after
-- `patience`. Giving up keeps one stuck object from holding back a whole batch. Callers sort the
-- keys, so that two of them cannot wait for each other.
CREATE OR REPLACE FUNCTION tallyhook.lock_objects(keys integer[], patience interval) RETURNS integer[]
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    -- It spells "talo". `db/locks.rs` has the other classes.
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
