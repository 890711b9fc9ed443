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
