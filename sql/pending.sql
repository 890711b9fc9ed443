-- What work there is. An idle replica asks only this, instead of letting each stage poll.

CREATE OR REPLACE VIEW tallyhook.announcing_due AS
SELECT (
    must_recheck AND (recheck_after > pg_snapshot_xmin(pg_current_snapshot())) IS NOT TRUE
    OR (SELECT true FROM tallyhook.notices ORDER BY silent, number LIMIT 1)
    OR (SELECT true FROM tallyhook.announcements ORDER BY number LIMIT 1)
    OR (SELECT min(due_at) FROM tallyhook.announced_access) <= now()
    OR (SELECT min(due_at) FROM tallyhook.announced_holders) <= now()) IS TRUE AS is_due
FROM tallyhook.stored_policy WHERE only_row;

-- `store/pending.rs` says what each key means. A queue is read from its newest end, since finished
-- rows leave their index entries at the other.
CREATE OR REPLACE FUNCTION tallyhook.pending_work() RETURNS json LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET lock_timeout = '500ms' AS $$
BEGIN
    RETURN json_build_object(
        'new_events', (
            SELECT true FROM tallyhook.events WHERE status = 'pending' AND NOT alone AND next_attempt_at <= now()
            ORDER BY next_attempt_at DESC LIMIT 1) IS TRUE,
        'parked_events', (
            SELECT true FROM tallyhook.events WHERE status = 'pending' AND NOT alone AND next_attempt_at > now()
            ORDER BY next_attempt_at DESC LIMIT 1) IS TRUE,
        'isolated_events', (SELECT true FROM tallyhook.isolated ORDER BY lane DESC, retrying DESC, next_attempt_at DESC LIMIT 1) IS TRUE,
        'for_handlers', (
            SELECT true FROM tallyhook.outbox WHERE status = 'pending' AND handler IS NOT NULL ORDER BY handler DESC LIMIT 1) IS TRUE,
        'for_queues', (
            SELECT true FROM tallyhook.outbox WHERE status = 'pending' AND queue IS NOT NULL ORDER BY queue DESC LIMIT 1) IS TRUE,
        'for_destinations', (
            SELECT true FROM tallyhook.outbox WHERE status = 'pending' AND destination IS NOT NULL ORDER BY destination DESC LIMIT 1) IS TRUE,
        'announcements', (SELECT is_due FROM tallyhook.announcing_due),
        'erasures', EXISTS (SELECT FROM tallyhook.erasure_checks WHERE due_at <= now())
            OR EXISTS (SELECT FROM tallyhook.spared_events) OR EXISTS (SELECT FROM tallyhook.departing_users));
END $$;

-- How far an event has got. It may have been stored under another id, as a duplicate's first copy.
CREATE OR REPLACE FUNCTION tallyhook.progress_of(of_source text, of_id text, of_fingerprint text, former_id text)
RETURNS TABLE (status text, outcome text, last_error text, has_handlers_to_come boolean, handler_error text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT e.status, e.outcome, e.last_error,
        handled.has_untried IS TRUE
            OR EXISTS (SELECT FROM tallyhook.notices n WHERE NOT n.silent AND (n.source, n.event_id) = (e.source, e.event_id))
            OR EXISTS (SELECT FROM tallyhook.announcements a WHERE a.head ->> 'event_id' = e.event_id),
        coalesce(handled.error, (
            SELECT min(d.last_error) FROM tallyhook.dead_letters d
            WHERE d.handler IS NOT NULL AND (d.source, d.event_id) = (e.source, e.event_id)))
    FROM tallyhook.events e, LATERAL (
        SELECT bool_or(o.last_error IS NULL AND h.paused IS NOT TRUE) AS has_untried, min(o.last_error) AS error
        FROM tallyhook.outbox o LEFT JOIN tallyhook.handlers h ON h.name = o.handler
        WHERE o.handler IS NOT NULL AND (
            o.event_row = e.id AND o.status IN ('pending', 'dead')
            OR o.status = 'pending' AND o.event_row < 0 AND o.created_at >= e.received_at
                AND (SELECT m.head ->> 'event_id' FROM tallyhook.stored_messages m WHERE m.id = o.message_id) = e.event_id)
    ) handled
    WHERE e.source = of_source AND (e.event_id IN (of_id, former_id) OR e.fingerprint = of_fingerprint)
    ORDER BY e.event_id <> of_id LIMIT 1;
END;
