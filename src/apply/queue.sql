-- The queue of pending events.

-- All of an object's events are in one of four shards. An event that has become a job is in none.
CREATE OR REPLACE VIEW tallyhook.pending_events AS
SELECT CASE WHEN NOT has_job THEN hashtext(coalesce(object_id, event_id)) & 3 END AS shard,
    id, source, object_id, type, given_up, alone OR attempts > 0 OR last_error IS NOT NULL AS alone
FROM tallyhook.events WHERE status = 'pending';

-- `ahead` is the event before it of the same object, if that is still in the shard. `job_ahead` has
-- the handlers of the object's last event that has become a job, unless that has failed.
CREATE OR REPLACE VIEW tallyhook.events_in_turn AS
SELECT e.*, (
    SELECT CASE WHEN status = 'pending' AND NOT has_job THEN id END FROM tallyhook.events b
    WHERE (b.object_id, b.id) < (e.object_id, e.id) AND b.object_id >= e.object_id AND b.source || '' = e.source
    ORDER BY b.object_id DESC, b.id DESC LIMIT 1
) AS ahead, (
    SELECT handlers FROM tallyhook.jobs_in_order
    WHERE subject = tallyhook.subject_of_event(e.source, e.object_id) ORDER BY place DESC LIMIT 1
) AS job_ahead
FROM tallyhook.pending_events e;

-- Takes shards that nobody else has, from `first_shard` on, and locks their oldest events until it
-- has `count`. `starts` says where in each to begin. A shard that another has gives a row with no id.
CREATE OR REPLACE FUNCTION tallyhook.claim_events(sources text[], first_shard integer, starts bigint[], count integer)
RETURNS SETOF tallyhook.events_in_turn LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    -- It spells "tals". `db/locks.rs` has the other classes.
    class constant integer := 1952541811;
    newest_count constant integer := 8;
    busy tallyhook.events_in_turn;
    this integer;
    start bigint;
    taken integer;
BEGIN
    FOR turn IN 0 .. 3 LOOP
        this := (first_shard + turn) % 4;
        SELECT id INTO start FROM tallyhook.pending_events
        WHERE (shard, id) >= (this, starts[this + 1]) AND shard <= this AND source = ANY (sources) ORDER BY shard, id LIMIT 1;
        CONTINUE WHEN NOT FOUND;
        IF NOT pg_try_advisory_xact_lock(class, this) THEN
            RETURN NEXT busy;
            CONTINUE;
        END IF;
        RETURN QUERY SELECT * FROM tallyhook.events_in_turn
        WHERE (shard, id) >= (this, start) AND shard <= this AND source = ANY (sources)
        ORDER BY shard, id LIMIT count FOR UPDATE SKIP LOCKED;
        GET DIAGNOSTICS taken = ROW_COUNT;
        count := count - taken;
        CONTINUE WHEN count > 0;
        -- Somebody who is buying now does not wait for a backlog. Some of these may come twice.
        RETURN QUERY SELECT * FROM tallyhook.events_in_turn
        WHERE (shard, id) > (this, start) AND shard <= this AND source = ANY (sources)
        ORDER BY shard DESC, id DESC LIMIT newest_count FOR UPDATE SKIP LOCKED;
        RETURN;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW tallyhook.queue AS
SELECT e.id, source, event_id, type, object_id,
    CASE
        WHEN j.lease_id IS NOT NULL THEN 'leased'
        WHEN e.last_error IS NOT NULL THEN CASE WHEN e.next_attempt_at > now() THEN 'backing_off' ELSE 'ready' END
        WHEN (
            SELECT min(place) FROM tallyhook.jobs_in_order WHERE subject = tallyhook.subject_of_event(source, object_id)
        ) IS DISTINCT FROM j.id AND (j.subject IS NOT NULL OR j.id IS NULL) THEN 'in_line'
        WHEN has_job THEN 'ready'
        WHEN (
            SELECT ahead FROM tallyhook.events_in_turn WHERE id = e.id AND shard = hashtext(coalesce(e.object_id, e.event_id)) & 3
        ) IS NOT NULL THEN 'in_line'
        ELSE 'new'
    END AS state,
    received_at, e.attempts, e.next_attempt_at, failed_handler, e.last_error
FROM tallyhook.events e
LEFT JOIN LATERAL (
    SELECT id, subject, lease_id FROM tallyhook.jobs WHERE e.has_job AND event_row = e.id AND handlers IS NOT NULL LIMIT 1
) j ON true
WHERE e.status = 'pending';

CREATE OR REPLACE FUNCTION tallyhook.retry_now(id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    event record;
BEGIN
    -- A worker locks the job first too.
    UPDATE tallyhook.jobs SET next_attempt_at = now() WHERE event_row = retry_now.id AND handlers IS NOT NULL;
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
