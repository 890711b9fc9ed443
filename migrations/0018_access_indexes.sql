-- no-transaction

CREATE INDEX CONCURRENTLY IF NOT EXISTS holders_unplanned ON tallyhook.announced_holders (upper(unplanned)) WHERE unplanned IS NOT NULL;
CREATE INDEX CONCURRENTLY IF NOT EXISTS access_by_holder ON tallyhook.announced_access (holder_id) WHERE holder_id IS NOT NULL;
-- Look-ups now read `holdings`.
DROP INDEX CONCURRENTLY IF EXISTS tallyhook.holders_by_customer;
DROP INDEX CONCURRENTLY IF EXISTS tallyhook.holders_by_subscription;
