-- What happened to one event, and to one customer or object.

-- Each event with the rows under which its messages are kept: its own, and those of the announcements that it caused.
CREATE OR REPLACE VIEW tallyhook.events_and_announcements AS
SELECT e.id, e.source, e.event_id, e.type, e.object_id, e.origin, e.status, e.outcome, e.last_error, e.received_at, e.processed_at,
    e.record, e.payload IS NOT NULL OR e.body_hash IS NOT NULL AS is_kept, e.id || ARRAY(
    SELECT DISTINCT a.event_row FROM tallyhook.announcements_of_events a WHERE a.event_id = e.event_id AND (a.source <> e.source) IS NOT TRUE
) AS event_rows
FROM tallyhook.events e;

CREATE OR REPLACE VIEW tallyhook.past_failures AS
SELECT event_row, number, at, message_id, recipient, (
    SELECT error FROM tallyhook.failed_attempts said
    WHERE (said.event_row, said.job_id) = (f.event_row, f.job_id) AND said.number <= f.number AND error IS NOT NULL ORDER BY number DESC LIMIT 1)
FROM tallyhook.failed_attempts f;

-- A refund or a dispute often names only its payment. In two parts, this can be searched by customer as well as by id.
CREATE OR REPLACE VIEW tallyhook.customers_of_events AS
SELECT id, source, event_id, customer_id FROM tallyhook.events WHERE customer_id IS NOT NULL
UNION ALL
SELECT DISTINCT e.id, e.source, e.event_id, p.customer_id FROM tallyhook.events e
LEFT JOIN tallyhook.objects_by_ids o ON (o.id, o.source) = (e.object_id, e.source) AND o.kind IN ('refund', 'dispute')
LEFT JOIN tallyhook.objects_by_ids p ON (p.id, p.source, p.kind, p.account, p.livemode) = (o.payment_id, o.source, 'payment', o.account, o.livemode)
WHERE e.customer_id IS NULL;

CREATE OR REPLACE VIEW tallyhook.event_results AS
SELECT c.source, c.event_id, e.type, e.status, c.customer_id,
    CASE WHEN is_on_record THEN (e.origin = 'webhook')::integer + (SELECT count(*) FROM tallyhook.repeat_arrivals WHERE event_row = e.id) END AS arrivals,
    CASE WHEN is_on_record THEN (SELECT count(*) FROM tallyhook.failed_attempts WHERE event_row = ANY (e.event_rows)) END AS failures,
    coalesce((SELECT error FROM tallyhook.past_failures WHERE event_row = ANY (e.event_rows) ORDER BY number DESC LIMIT 1),
        e.last_error, messages.last_error) AS last_error,
    messages.waiting, messages.dead
FROM tallyhook.customers_of_events c
JOIN tallyhook.events_and_announcements e USING (id)
CROSS JOIN LATERAL (
    -- The earlier release kept no count, and the counts go with the payload.
    SELECT e.is_kept AND e.received_at >= (SELECT installed_on FROM tallyhook.migrations WHERE version = 18)
) kept(is_on_record)
CROSS JOIN LATERAL (
    SELECT count(*) FILTER (WHERE status = 'pending') AS waiting, count(*) FILTER (WHERE status = 'dead') AS dead, min(last_error) AS last_error
    FROM tallyhook.jobs WHERE event_row = ANY (e.event_rows) AND handlers IS NULL
) messages;

-- An event's messages, and what operators did about it. `rank` orders the entries of one moment.
CREATE OR REPLACE FUNCTION tallyhook.aftermath(of_row bigint) RETURNS TABLE (
    at timestamptz, rank bigint[], source text, entry text, object_id text, event_id text, type text, status text, detail text
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce(o.delivered_at, o.created_at), ARRAY[4, o.id], e.source,
        CASE WHEN o.handler IS NOT NULL THEN 'handler' WHEN o.queue IS NOT NULL THEN 'queue' ELSE 'delivery' END, e.object_id, e.event_id,
        (SELECT type FROM tallyhook.stored_messages WHERE id = o.message_id), o.status, concat_ws(', ', o.destination, o.handler, o.queue, o.last_error)
    FROM tallyhook.events_and_announcements e JOIN tallyhook.jobs o ON o.event_row = ANY (e.event_rows) AND o.handlers IS NULL WHERE e.id = of_row
    UNION ALL
    SELECT a.at, ARRAY[5, a.id], a.source, 'audit', e.object_id, a.event_id, a.action, 'done', concat_ws(', ', a.actor, a.note)
    FROM tallyhook.events e JOIN tallyhook.audit_log a ON a.event_id = e.event_id AND a.source = e.source WHERE e.id = of_row;
END;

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
        SELECT m.* FROM seen e, tallyhook.aftermath(e.id) m
    )
    SELECT x.at, x.source, x.entry, x.object_id, x.event_id, x.type, x.status, x.detail
    FROM entries x ORDER BY x.at, x.rank;
END;

-- By the processor's id for the event. Each entry has the time at which it happened here.
CREATE OR REPLACE FUNCTION tallyhook.timeline_of_event(of_event text) RETURNS TABLE (
    at timestamptz, source text, entry text, object_id text, event_id text, type text, status text, detail text
) LANGUAGE sql STABLE SET jit = off
BEGIN ATOMIC
    SELECT x.at, e.source, x.entry, coalesce(x.object_id, e.object_id), e.event_id, coalesce(x.type, e.type), x.status, x.detail
    FROM tallyhook.events_and_announcements e, LATERAL (
        SELECT e.received_at, ARRAY[0, 0]::bigint[], 'arrival', NULL, NULL, 'stored', e.origin
        UNION ALL
        SELECT at, ARRAY[0, number], 'arrival', NULL, NULL, 'duplicate', 'webhook' FROM tallyhook.repeat_arrivals WHERE event_row = e.id
        UNION ALL
        SELECT at, ARRAY[0, number], 'attempt', NULL, (SELECT type FROM tallyhook.stored_messages WHERE id = f.message_id), 'failed',
            concat_ws(', ', recipient, error)
        FROM tallyhook.past_failures f WHERE event_row = ANY (e.event_rows)
        UNION ALL
        SELECT coalesce(e.processed_at, now()), '{1,0}', 'event', NULL, NULL, e.status, concat_ws(', ', e.origin, e.outcome, e.last_error)
        UNION ALL
        SELECT e.processed_at, ARRAY[2, place], 'change', id, kind, became[cardinality(became)],
            concat_ws(', ', 'version ' || version, CASE WHEN became IS NOT NULL THEN 'was ' || coalesce(previous_status, 'unknown') END)
        FROM tallyhook.event_changes WHERE event_row = e.id AND (changed OR became IS NOT NULL)
        UNION ALL
        SELECT e.processed_at, ARRAY[3, l.id], 'ledger', l.payment_id, l.kind, 'posted', l.amount || ' ' || l.currency
        FROM tallyhook.ledger l WHERE l.event_id = e.event_id AND l.source = e.source AND l.payment_id = ANY (ARRAY(
            SELECT unnest(ARRAY[o.id, o.payment_id]) FROM tallyhook.objects_by_ids o
            WHERE o.id = ANY (e.object_id || ARRAY(SELECT id FROM tallyhook.event_changes WHERE event_row = e.id)) AND o.source = e.source))
        UNION ALL
        SELECT e.processed_at, '{4,0}', 'handler', NULL, call ->> 1, 'delivered', call ->> 0 FROM json_array_elements(e.record -> 'calls') call
        UNION ALL
        SELECT CASE WHEN entry = 'audit' THEN at ELSE greatest(at, e.processed_at) END, rank, entry, object_id, type, status, detail FROM tallyhook.aftermath(e.id)
    ) x(at, rank, entry, object_id, type, status, detail)
    WHERE e.event_id = of_event ORDER BY e.source, x.at, x.rank;
END;

-- It cannot gain an argument, since users' views depend on it, nor a namesake, since their grants name it alone.
CREATE OR REPLACE FUNCTION tallyhook.timeline(id text)
RETURNS TABLE (
    at timestamptz, source text, entry text, object_id text, event_id text,
    type text, status text, detail text
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT * FROM tallyhook.timeline_of_event(id)
    UNION ALL SELECT * FROM tallyhook.timeline_of(id, NULL);
END;
