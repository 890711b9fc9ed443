-- no-transaction

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_before_format_3 ON tallyhook.stored_objects (source, id)
    WHERE format < 3;

DROP INDEX CONCURRENTLY IF EXISTS tallyhook.objects_outdated;

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_of_other_mode ON tallyhook.events (source, ignored_livemode, id)
    WHERE ignored_livemode IS NOT NULL AND payload IS NOT NULL;

-- The views `pending_events` and `pending_jobs` have the same expressions.
CREATE INDEX CONCURRENTLY IF NOT EXISTS events_pending
    ON tallyhook.events ((CASE WHEN NOT has_job THEN hashtext(coalesce(object_id, event_id)) & 3 END), id)
    WHERE status = 'pending';
CREATE INDEX CONCURRENTLY IF NOT EXISTS jobs_pending ON tallyhook.outbox (
    coalesce('handler:' || handler, 'queue:' || queue, 'destination:' || destination, 'events:' || handlers::text),
    alone, next_attempt_at, id) WHERE status = 'pending';

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_of_object ON tallyhook.events (object_id, id);
DROP INDEX CONCURRENTLY IF EXISTS tallyhook.events_by_object;

CREATE INDEX CONCURRENTLY IF NOT EXISTS holders_unplanned ON tallyhook.announced_holders (upper(unplanned)) WHERE unplanned IS NOT NULL;
CREATE INDEX CONCURRENTLY IF NOT EXISTS subscriptions_by_user ON tallyhook.announced_holders (user_id) WHERE is_order IS NOT TRUE;
CREATE INDEX CONCURRENTLY IF NOT EXISTS access_by_holder ON tallyhook.announced_access (holder_id) WHERE holder_id IS NOT NULL;
CREATE INDEX CONCURRENTLY IF NOT EXISTS announcements_by_event ON tallyhook.stored_messages ((head ->> 'event_id')) WHERE event_row < 0;
CREATE INDEX CONCURRENTLY IF NOT EXISTS announcements_by_number ON tallyhook.stored_messages ((head #>> '{object,number}'))
    WHERE event_row < 0 AND head #>> '{object,number}' IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS actions_by_user ON tallyhook.audit_log ((details ->> 'user_id'))
    WHERE action IN ('give_credits', 'link_user', 'unlink_user');

-- Support finds a customer by an address that they no longer have, and events by when they occurred.
CREATE INDEX CONCURRENTLY IF NOT EXISTS customer_events_by_email ON tallyhook.events
    USING gin (tallyhook.email_keys(payload::text)) WITH (fastupdate = off) WHERE object_kind = 'customer';
CREATE INDEX CONCURRENTLY IF NOT EXISTS events_by_time ON tallyhook.events USING brin (occurred_at timestamptz_minmax_multi_ops) WITH (autosummarize = on);
