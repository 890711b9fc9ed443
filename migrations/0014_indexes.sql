-- no-transaction

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_before_format_3 ON tallyhook.stored_objects (source, id)
    WHERE format < 3;

DROP INDEX CONCURRENTLY IF EXISTS tallyhook.objects_outdated;
