-- no-transaction

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_before_format_3 ON tallyhook.stored_objects (source, id)
    WHERE format < 3;

DROP INDEX CONCURRENTLY IF EXISTS tallyhook.objects_outdated;

CREATE INDEX CONCURRENTLY IF NOT EXISTS events_of_other_mode ON tallyhook.events (source, ignored_livemode, id)
    WHERE ignored_livemode IS NOT NULL AND payload IS NOT NULL;
