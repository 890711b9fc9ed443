-- Queues, from which a program in any language takes messages with nothing but SQL.

CREATE OR REPLACE VIEW tallyhook.queues AS
SELECT q.name, q.pattern, q.livemode, q.source, h.pending, h.oldest_pending, h.dead, h.last_error
FROM tallyhook.stored_queues q JOIN tallyhook.recipient_health h ON h.kind = 'queue' AND h.recipient = q.name;

CREATE OR REPLACE FUNCTION tallyhook.check_queue(queue text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM tallyhook.stored_queues WHERE name = queue) THEN
        RAISE EXCEPTION 'there is no queue named %', queue USING ERRCODE = 'no_data_found';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.add_queue(name text, pattern text, livemode boolean DEFAULT NULL, source text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- With `tallyhook_` before it, the name is that of a channel, which has at most 63 bytes.
    IF (name ~ '^[a-z0-9_-]{1,53}$') IS NOT TRUE THEN
        PERFORM tallyhook.refuse('name must be 1 to 53 lower-case letters, digits, _ or -');
    ELSIF coalesce(btrim(pattern, ', '), '') = '' THEN
        PERFORM tallyhook.refuse('pattern must not be null or blank', 'An example is became.checkout.paid.');
    END IF;
    PERFORM tallyhook.subscribe('queue', name, pattern, source);
    INSERT INTO tallyhook.stored_queues AS q VALUES (name, btrim(pattern), livemode, source)
    ON CONFLICT ON CONSTRAINT stored_queues_pkey
    DO UPDATE SET pattern = excluded.pattern, livemode = excluded.livemode, source = excluded.source
    WHERE q IS DISTINCT FROM excluded;
    IF FOUND THEN
        PERFORM tallyhook.audit('add_queue', NULL, NULL, NULL,
            jsonb_build_object('queue', name, 'pattern', pattern, 'livemode', livemode, 'source', source));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_queue(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_queue(name);
    DELETE FROM tallyhook.stored_queues q WHERE q.name = remove_queue.name;
    PERFORM tallyhook.unsubscribe('queue', name);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.claim(queue text, max integer DEFAULT 10, lease interval DEFAULT '1 minute')
RETURNS TABLE (receipt text, message jsonb, attempts integer) LANGUAGE plpgsql ROWS 10
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
DECLARE
    -- The session keeps each queue's bookmark.
    setting constant text := 'tallyhook.bookmark_' || md5(queue);
    claimed record;
BEGIN
    PERFORM tallyhook.check_queue(queue);
    IF (max BETWEEN 1 AND 1000) IS NOT TRUE THEN
        PERFORM tallyhook.refuse('max must be between 1 and 1000');
    ELSIF (lease > '0' AND lease <= '1 day') IS NOT TRUE THEN
        PERFORM tallyhook.refuse('lease must be more than zero, and at most a day');
    END IF;
    claimed := tallyhook.claim_jobs('queue:' || queue, false, max, false, NULL, nullif(current_setting(setting, true), '')::jsonb);
    PERFORM set_config(setting, claimed.bookmark::text, false);
    RETURN QUERY
    SELECT l.id || '_' || to_hex(l.lease_id),
        tallyhook.with_payload(m.head::text, (SELECT payload::text FROM tallyhook.events e WHERE e.id = l.event_row)), l.attempts
    FROM tallyhook.lease_jobs(claimed.ids, lease, (SELECT max_attempts FROM tallyhook.retry_policy WHERE only_row),
        'the lease ran out before ack or nack') l, tallyhook.message_of(l.message_id, l.is_passed) m
    ORDER BY l.id;
END $$;

-- The message that a receipt is for, locked, while its lease holds. `now()` is when the caller's
-- transaction began, so a lease never runs out within the transaction that took it.
CREATE OR REPLACE FUNCTION tallyhook.leased_by(receipt text) RETURNS tallyhook.jobs LANGUAGE plpgsql AS $$
DECLARE
    number constant text := split_part(receipt, '_', 1);
    leased tallyhook.jobs;
BEGIN
    IF number ~ '^[0-9]{1,18}$' THEN
        SELECT * INTO leased FROM tallyhook.jobs
        WHERE id = number::bigint AND receipt = id || '_' || to_hex(lease_id)
            AND (status = 'pending' AND queue IS NOT NULL AND next_attempt_at > now()) IS TRUE
        FOR UPDATE;
    END IF;
    RETURN leased;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.ack(receipt text) RETURNS boolean LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    leased constant tallyhook.jobs := tallyhook.leased_by(receipt);
BEGIN
    RETURN leased.id IS NOT NULL AND tallyhook.finish_jobs(ARRAY[leased.id]) IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.nack(receipt text, error text DEFAULT NULL) RETURNS boolean LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    leased constant tallyhook.jobs := tallyhook.leased_by(receipt);
    reason constant text := coalesce(
        nullif(btrim(regexp_replace(left(error, 2000), '[[:cntrl:]]+', ' ', 'g')), ''), 'the consumer gave no reason');
BEGIN
    RETURN leased.id IS NOT NULL AND tallyhook.fail_job(leased.id, leased.lease_id, reason, (
        SELECT tallyhook.back_off(leased.attempts, max_attempts, retry_base, retry_max) FROM tallyhook.retry_policy WHERE only_row));
END $$;
