-- What operators ask: how each source and destination is doing.

CREATE OR REPLACE VIEW tallyhook.health AS
WITH queue AS MATERIALIZED (
    SELECT source, count(*) AS pending, count(last_error) AS retrying, min(received_at) AS oldest
    FROM tallyhook.events WHERE status = 'pending' GROUP BY source
), recent AS MATERIALIZED (
    SELECT source, min(lag) FILTER (WHERE measure = 'processed' AND quantile >= 0.5) AS lag_p50,
        min(lag) FILTER (WHERE measure = 'processed' AND quantile >= 0.99) AS lag_p99,
        sum(count) FILTER (WHERE measure = 'failed') / sum(count) AS failure_rate
    FROM (
        SELECT source, measure, lag, sum(count) AS count,
            sum(sum(count)) OVER (PARTITION BY source, measure ORDER BY lag)
                / sum(sum(count)) OVER (PARTITION BY source, measure) AS quantile
        FROM tallyhook.activity
        WHERE minute >= date_trunc('minute', now() - interval '15 minutes') AND measure <> 'received'
        GROUP BY source, measure, lag
    ) buckets GROUP BY source
), dead AS MATERIALIZED (
    SELECT source, count(*) FROM tallyhook.dead_letters GROUP BY source
), doubted AS MATERIALIZED (
    SELECT source, sum((
        SELECT count(*) FROM tallyhook.object_columns o
        WHERE o.id = d.object_id AND o.source || '' = d.source AND o.uncertain AND NOT o.undecided
    ))::bigint AS count
    FROM (SELECT DISTINCT source, object_id FROM tallyhook.doubts) d GROUP BY source
)
-- What no index divides by source is read once above, and not once for each source.
SELECT s.source,
    coalesce(q.pending, 0) AS pending,
    coalesce(q.retrying, 0) AS retrying,
    coalesce(dead.count, 0) AS dead,
    -- Only rows that are ambiguous or have a doubt can be uncertain, and each of those has an index.
    (SELECT count(*) FROM tallyhook.stored_objects o WHERE o.source = s.source AND o.undecided)
        + coalesce(doubted.count, 0) AS uncertain,
    now() - q.oldest AS oldest_pending,
    r.lag_p50, r.lag_p99, coalesce(r.failure_rate, 0)::float8 AS failure_rate,
    s.last_received_at, s.last_reconciled_at,
    coalesce(s.reconcile_error, (
        SELECT min(f.last_error) FROM tallyhook.fetches f WHERE f.source = s.source AND s.reconcile_every IS NOT NULL
    )) AS reconcile_error,
    (SELECT count(*) FROM tallyhook.stored_objects o WHERE o.source = s.source AND o.format < 3)
        + (s.reading IS NOT NULL AND s.reading IS DISTINCT FROM s.rebuilt_reading)::int AS rebuilding
FROM tallyhook.sources s
LEFT JOIN queue q USING (source)
LEFT JOIN recent r USING (source)
LEFT JOIN dead USING (source)
LEFT JOIN doubted USING (source);

CREATE OR REPLACE VIEW tallyhook.destination_health AS
SELECT recipient AS destination, pending, oldest_pending, dead, last_error
FROM tallyhook.recipient_health WHERE kind = 'destination';
