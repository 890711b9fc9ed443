-- What operators ask: how each source and destination is doing, and what happened to whom.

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

CREATE OR REPLACE FUNCTION tallyhook.timeline_of(id text, kind text)
RETURNS TABLE (
    at timestamptz, source text, entry text, object_id text, event_id text,
    type text, status text, detail text
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
BEGIN ATOMIC
    WITH family AS MATERIALIZED (
        SELECT s.source, f.kind, f.id FROM tallyhook.sources s,
            tallyhook.family(s.source, tallyhook.kinds_meant(s.source, timeline_of.id, timeline_of.kind), timeline_of.id) f
    ), ids AS MATERIALIZED (
        SELECT f.source, f.id, array_agg(f.kind) AS kinds FROM family f GROUP BY f.source, f.id
    ), seen AS MATERIALIZED (
        SELECT e.id, e.source, e.event_id, e.type, e.object_id, e.occurred_at, e.origin, e.status,
            e.outcome, e.last_error
        FROM tallyhook.events e
        WHERE e.id = ANY (ARRAY(SELECT a.event_row FROM family f, tallyhook.events_about(f.source, f.kind, f.id) a))
    ), entries(at, rank, source, entry, object_id, event_id, type, status, detail) AS (
        SELECT e.occurred_at, ARRAY[1, e.id], e.source, 'event', e.object_id, e.event_id, e.type,
            e.status, concat_ws(', ', e.origin, e.outcome, e.last_error)
        FROM seen e
        UNION ALL
        SELECT l.effective_at, ARRAY[2, l.id], l.source, 'ledger', l.payment_id, l.event_id, l.kind,
            'posted', l.amount || ' ' || l.currency
        FROM ids JOIN tallyhook.ledger l ON (l.payment_id, l.source) = (ids.id, ids.source)
        WHERE (SELECT bool_or(tallyhook.same_kind(ids.id, one, 'payment')) FROM unnest(ids.kinds) one)
        UNION ALL
        SELECT d.found_at, ARRAY[3, d.id], d.source, 'drift', d.object_id, NULL, d.kind, 'corrected',
            concat_ws(' -> ', coalesce(d.before ->> 'status', 'unknown'), d.after ->> 'status')
        FROM ids JOIN tallyhook.drift d ON (d.object_id, d.source) = (ids.id, ids.source)
        WHERE (SELECT bool_or(tallyhook.same_kind(ids.id, one, d.kind)) FROM unnest(ids.kinds) one)
        UNION ALL
        SELECT coalesce(o.delivered_at, o.created_at), ARRAY[4, o.id], e.source,
            CASE WHEN o.handler IS NOT NULL THEN 'handler' WHEN o.queue IS NOT NULL THEN 'queue' ELSE 'delivery' END,
            e.object_id, e.event_id, m.type, o.status, concat_ws(', ', o.destination, o.handler, o.queue, o.last_error)
        FROM seen e
        JOIN tallyhook.jobs o ON o.event_row = e.id AND o.handlers IS NULL
        LEFT JOIN tallyhook.stored_messages m ON m.id = o.message_id
        UNION ALL
        SELECT a.at, ARRAY[5, a.id], a.source, 'audit', e.object_id, a.event_id, a.action, 'done',
            concat_ws(', ', a.actor, a.note)
        FROM seen e JOIN tallyhook.audit_log a ON a.event_id = e.event_id AND a.source = e.source
    )
    SELECT x.at, x.source, x.entry, x.object_id, x.event_id, x.type, x.status, x.detail
    FROM entries x ORDER BY x.at, x.rank;
END;

-- It cannot gain an argument, since users' views depend on it, nor a namesake, since their grants name it alone.
CREATE OR REPLACE FUNCTION tallyhook.timeline(id text)
RETURNS TABLE (
    at timestamptz, source text, entry text, object_id text, event_id text,
    type text, status text, detail text
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT * FROM tallyhook.timeline_of(id, NULL);
END;
