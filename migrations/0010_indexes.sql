-- no-transaction
-- `sql/queue.sql` has a view for each of the first three, and says why they hold `|| ''` and `+ 0`.

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_untried ON tallyhook.events ((object_id || ''), (id + 0))
    WHERE status || '' = 'pending' AND last_error IS NULL AND object_id IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_isolated
    ON tallyhook.events (coalesce(lane, '{}'), (last_error IS NOT NULL), next_attempt_at, id)
    WHERE status || '' = 'pending' AND alone;

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_doubtful ON tallyhook.events ((object_id || ''), occurred_at)
    WHERE object_id IS NOT NULL AND NOT overtaken AND (
        thin OR status IN ('dead', 'resolved')
        OR status = 'pending' AND (last_error IS NOT NULL OR replayed IS NOT NULL));

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_unlinked ON tallyhook.events (source, status, (id + 0))
    WHERE object_kind IS NULL AND status <> 'pending' AND payload IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_not_json ON tallyhook.events (source)
    WHERE payload IS NULL AND body_hash IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS outbox_untried ON tallyhook.outbox (handler, (id + 0))
    WHERE status || '' = 'pending' AND last_error IS NULL AND handler IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_to_sweep ON tallyhook.stored_objects (source, account, id)
    WHERE NOT settled OR undecided;

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_outdated ON tallyhook.stored_objects (source, id)
    WHERE format < 2;

DROP INDEX CONCURRENTLY IF EXISTS tallyhook.events_in_doubt;

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_by_invoice ON tallyhook.stored_objects (invoice_id)
    WHERE invoice_id IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS holders_by_customer
    ON tallyhook.stored_objects ((CASE WHEN standing IS NOT NULL THEN customer_id END))
    WHERE CASE WHEN standing IS NOT NULL THEN customer_id END IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS holders_by_subscription
    ON tallyhook.stored_objects ((CASE WHEN standing IS NOT NULL THEN subscription_id END))
    WHERE CASE WHEN standing IS NOT NULL THEN subscription_id END IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS outbox_by_subject ON tallyhook.outbox (subject, status, (id + 0))
    WHERE subject IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS announcements_by_user ON tallyhook.stored_messages ((head ->> 'user_id'))
    WHERE event_row < 0;

CREATE INDEX CONCURRENTLY IF NOT EXISTS orders_by_source ON tallyhook.stored_objects (source, id)
    WHERE standing <> '' AND kind IN ('checkout', 'invoice');

CREATE INDEX CONCURRENTLY IF NOT EXISTS audit_by_user ON tallyhook.audit_log ((details ->> 'user_id'))
    WHERE action IN ('give_plan', 'take_plan');

CREATE INDEX CONCURRENTLY IF NOT EXISTS outbox_to_queues ON tallyhook.outbox (queue, next_attempt_at, id)
    WHERE status = 'pending' AND queue IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS announcements_by_object
    ON tallyhook.stored_messages (coalesce(head #>> '{object,order_id}', head #>> '{object,id}'))
    WHERE event_row < 0;

CREATE INDEX CONCURRENTLY IF NOT EXISTS audit_by_object ON tallyhook.audit_log ((details ->> 'object_id'))
    WHERE details ->> 'object_id' IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS payouts_by_source ON tallyhook.stored_objects (source, account)
    WHERE kind = 'payout';
