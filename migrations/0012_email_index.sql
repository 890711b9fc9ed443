-- no-transaction

CREATE INDEX CONCURRENTLY IF NOT EXISTS objects_by_any_email ON tallyhook.stored_objects
    USING gin (tallyhook.email_keys(data)) WITH (fastupdate = off) WHERE strpos(data, '@') > 0;
