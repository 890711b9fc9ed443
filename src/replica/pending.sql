-- What work there is. An idle replica asks only this, instead of letting each stage poll.

CREATE OR REPLACE VIEW tallyhook.announcing_due AS
SELECT (
    must_recheck AND (recheck_after > pg_snapshot_xmin(pg_current_snapshot())) IS NOT TRUE
    OR (SELECT true FROM tallyhook.notices ORDER BY silent, number LIMIT 1)
    OR (SELECT true FROM tallyhook.announcements ORDER BY number LIMIT 1)
    OR (SELECT min(due_at) FROM tallyhook.announced_access) <= now()
    OR (SELECT min(due_at) FROM tallyhook.announced_holders) <= now()) IS TRUE AS is_due
FROM tallyhook.stored_policy WHERE only_row;

-- `pending.rs` says what each key means.
CREATE OR REPLACE FUNCTION tallyhook.pending_work() RETURNS json LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '500ms' AS $$
BEGIN
    RETURN json_build_object(
        'new_events', (SELECT true FROM tallyhook.pending_events WHERE shard IS NOT NULL ORDER BY shard DESC, id DESC LIMIT 1) IS TRUE,
        'jobs', ARRAY(
            SELECT d FROM tallyhook.due_recipients d
            WHERE (SELECT paused FROM tallyhook.handlers WHERE name = substring(recipient FROM '^handler:(.*)')) IS NOT TRUE),
        'announcements', (SELECT is_due FROM tallyhook.announcing_due),
        'stale_holdings', EXISTS (SELECT FROM tallyhook.stale_prices) OR EXISTS (SELECT FROM tallyhook.stale_sales),
        'late_webhooks', (SELECT min(event_row) FROM tallyhook.late_webhooks WHERE NOT was_offered) IS NOT NULL,
        'erasures', EXISTS (SELECT FROM tallyhook.erasure_checks WHERE due_at <= now())
            OR EXISTS (SELECT FROM tallyhook.spared_events) OR EXISTS (SELECT FROM tallyhook.departing_users));
END $$;
