-- What operators ask and do: health, timelines, erasure and access.

CREATE VIEW tallyhook.health AS
WITH queue AS MATERIALIZED (
    SELECT source, count(*) AS pending, count(last_error) AS retrying, min(received_at) AS oldest
    FROM tallyhook.events WHERE status = 'pending' GROUP BY source
), recent AS MATERIALIZED (
    SELECT source, measure, lag, sum(count) AS count,
        sum(sum(count)) OVER (PARTITION BY source, measure ORDER BY lag)
            / sum(sum(count)) OVER (PARTITION BY source, measure) AS quantile
    FROM tallyhook.activity
    WHERE minute >= date_trunc('minute', now() - interval '15 minutes') AND measure <> 'received'
    GROUP BY source, measure, lag
)
SELECT s.source,
    coalesce(q.pending, 0) AS pending,
    coalesce(q.retrying, 0) AS retrying,
    (SELECT count(*) FROM tallyhook.dead_letters d WHERE d.source = s.source) AS dead,
    (SELECT count(*) FROM tallyhook.stored_objects o WHERE o.source = s.source AND o.undecided) + (
        SELECT coalesce(sum((
            SELECT count(*) FROM tallyhook.stored_objects o
            WHERE o.id = e.object_id AND o.source = s.source AND o.as_of <= e.newest
                AND NOT o.undecided
        )), 0)::bigint
        FROM (
            SELECT object_id, max(occurred_at) AS newest FROM tallyhook.events
            WHERE source = s.source AND status IN ('dead', 'resolved') AND object_id IS NOT NULL AND NOT overtaken
            GROUP BY object_id
        ) e
    ) AS uncertain,
    now() - q.oldest AS oldest_pending,
    r.lag_p50, r.lag_p99, r.failure_rate,
    s.last_received_at, s.last_reconciled_at,
    coalesce(s.reconcile_error, (
        SELECT min(f.last_error) FROM tallyhook.fetches f WHERE f.source = s.source AND s.reconcile_every IS NOT NULL
    )) AS reconcile_error
FROM tallyhook.sources s
LEFT JOIN queue q USING (source)
CROSS JOIN LATERAL (
    SELECT min(lag) FILTER (WHERE measure = 'processed' AND quantile >= 0.5) AS lag_p50,
        min(lag) FILTER (WHERE measure = 'processed' AND quantile >= 0.99) AS lag_p99,
        coalesce(sum(count) FILTER (WHERE measure = 'failed') / sum(count), 0)::float8 AS failure_rate
    FROM recent WHERE recent.source = s.source
) r;

CREATE VIEW tallyhook.destination_health AS
SELECT destination,
    count(*) FILTER (WHERE status = 'pending') AS pending,
    now() - min(created_at) FILTER (WHERE status = 'pending') AS oldest_pending,
    count(*) FILTER (WHERE status = 'dead') AS dead,
    (max(ARRAY[status, (created_at AT TIME ZONE 'UTC')::text, last_error])
        FILTER (WHERE last_error IS NOT NULL))[3] AS last_error
FROM (
    SELECT destination, status, created_at, last_error FROM tallyhook.deliveries
    WHERE status = 'pending'
    UNION ALL
    SELECT destination, 'dead', died_at, last_error FROM tallyhook.dead_letters
    WHERE destination IS NOT NULL
    UNION ALL
    SELECT destination, NULL, NULL, NULL FROM tallyhook.attended_destinations
) open
GROUP BY destination;

-- An id and all that hangs from it: a customer's objects, a subscription's invoices, a payment's
-- intent and checkout, and the refunds and disputes of each payment.
CREATE FUNCTION tallyhook.related(root text) RETURNS TABLE (source text, id text)
LANGUAGE sql STABLE ROWS 20
BEGIN ATOMIC
    WITH RECURSIVE found(source, id) AS (
        SELECT s.source, root FROM tallyhook.sources s
        UNION SELECT o.source, o.id FROM tallyhook.stored_objects o WHERE o.customer_id = root
        UNION SELECT o.source, o.payment_intent_id FROM tallyhook.stored_objects o
            WHERE o.id = root AND o.payment_intent_id IS NOT NULL
        UNION SELECT e.source, e.object_id FROM tallyhook.events e
            WHERE e.customer_id = root AND e.object_id IS NOT NULL
        UNION
        SELECT child.source, child.id FROM found, LATERAL (
            SELECT o.source, o.id FROM tallyhook.stored_objects o
            WHERE o.source = found.source AND (o.subscription_id = found.id
                OR o.payment_intent_id = found.id OR o.payment_id = found.id)
            OFFSET 0 -- Keeps this an index look-up per parent.
        ) child
    )
    SELECT found.source, found.id FROM found;
END;

CREATE FUNCTION tallyhook.timeline(id text)
RETURNS TABLE (
    at timestamptz, source text, entry text, object_id text, event_id text,
    type text, status text, detail text
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
BEGIN ATOMIC
    WITH ids AS MATERIALIZED (
        SELECT r.source, r.id FROM tallyhook.related(timeline.id) r
    ), seen AS MATERIALIZED (
        SELECT e.id, e.source, e.event_id, e.type, e.object_id, e.occurred_at, e.origin, e.status,
            e.outcome, e.last_error
        FROM tallyhook.events e
        WHERE e.id = ANY (ARRAY(
            SELECT x.id FROM ids JOIN tallyhook.events x
                ON x.object_id = ids.id AND x.source = ids.source
            UNION SELECT x.id FROM tallyhook.events x WHERE x.customer_id = timeline.id
        ))
    ), entries(at, rank, source, entry, object_id, event_id, type, status, detail) AS (
        SELECT e.occurred_at, ARRAY[1, e.id], e.source, 'event', e.object_id, e.event_id, e.type,
            e.status, concat_ws(', ', e.origin, e.outcome, e.last_error)
        FROM seen e
        UNION ALL
        SELECT l.effective_at, ARRAY[2, l.id], l.source, 'ledger', l.payment_id, l.event_id, l.kind,
            'posted', l.amount || ' ' || l.currency
        FROM ids JOIN tallyhook.ledger l ON l.payment_id = ids.id AND l.source = ids.source
        UNION ALL
        SELECT d.found_at, ARRAY[3, d.id], d.source, 'drift', d.object_id, NULL, d.kind, 'corrected',
            concat_ws(' -> ', coalesce(d.before ->> 'status', 'unknown'), d.after ->> 'status')
        FROM ids JOIN tallyhook.drift d ON d.object_id = ids.id AND d.source = ids.source
        UNION ALL
        SELECT coalesce(o.delivered_at, o.created_at), ARRAY[4, o.id], e.source,
            CASE WHEN o.handler IS NULL THEN 'delivery' ELSE 'handler' END, e.object_id, e.event_id,
            m.type, o.status, concat_ws(', ', o.destination, o.handler, o.last_error)
        FROM seen e
        JOIN tallyhook.outbox o ON o.event_row = e.id
        LEFT JOIN tallyhook.stored_messages m ON m.id = o.message_id
        UNION ALL
        SELECT a.at, ARRAY[5, a.id], a.source, 'audit', e.object_id, a.event_id, a.action, 'done',
            concat_ws(', ', a.actor, a.note)
        FROM seen e JOIN tallyhook.audit_log a ON a.event_id = e.event_id AND a.source = e.source
    )
    SELECT x.at, x.source, x.entry, x.object_id, x.event_id, x.type, x.status, x.detail
    FROM entries x ORDER BY x.at, x.rank;
END;

-- Tombstones. An event about one of these ids is applied and then scrubbed.
CREATE TABLE tallyhook.erasures (
    id text NOT NULL,
    source text NOT NULL,
    erased_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id, source)
);

-- Drops these events' payloads, and the raw bodies that nothing else needs.
CREATE FUNCTION tallyhook.drop_payloads(event_rows bigint[], shared_bodies boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    hashes bytea[] := ARRAY(
        SELECT body_hash FROM tallyhook.events WHERE id = ANY (event_rows) AND body_hash IS NOT NULL);
BEGIN
    UPDATE tallyhook.events SET payload = NULL, body_hash = NULL
    WHERE id = ANY (event_rows) AND (payload IS NOT NULL OR body_hash IS NOT NULL);
    DELETE FROM tallyhook.bodies b WHERE hash = ANY (hashes)
        AND (shared_bodies OR NOT EXISTS (SELECT FROM tallyhook.events e WHERE e.body_hash = b.hash));
    -- A statement of its own, so that the next one sees a delivery that was revived meanwhile.
    DELETE FROM tallyhook.outbox WHERE event_row = ANY (event_rows) AND status IN ('delivered', 'resolved');
    DELETE FROM tallyhook.stored_messages m WHERE event_row = ANY (event_rows) AND NOT EXISTS (
        SELECT FROM tallyhook.outbox o
        WHERE o.event_row = m.event_row AND o.message_id = m.id AND o.status IN ('pending', 'dead'));
END $$;

-- The work of `erase`, which workers repeat after each later event about an erased id.
CREATE FUNCTION tallyhook.scrub(of_source text, root text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := ARRAY(SELECT r.id FROM tallyhook.related(root) r WHERE r.source = of_source);
    personal constant text[] := '{email,name,metadata,reference}';
    gone constant text := '[erased]';
    event_rows bigint[];
    unapplied bigint[];
    more text[];
BEGIN
    -- Nothing links an event that was never applied to its customer, so its text is searched.
    LOOP
        unapplied := ARRAY(
            SELECT id FROM tallyhook.events
            WHERE source = of_source AND status IN ('dead', 'resolved')
                AND string_to_array(coalesce(payload::text, encode(tallyhook.raw_body(id), 'escape')), '"')
                    -- A plain number may be anybody's.
                    && ARRAY(SELECT one FROM unnest(ids) one WHERE one = root OR one ~ '\D'));
        more := ARRAY(
            SELECT r.id FROM tallyhook.events e, tallyhook.related(e.object_id) r
            WHERE e.id = ANY (unapplied) AND e.object_id <> ALL (ids) AND r.source = of_source AND r.id IS NOT NULL
                -- Only a field of its own makes an object theirs. Anybody's metadata may mention them.
                AND EXISTS (
                    SELECT FROM jsonb_path_query(e.payload::jsonb,
                        'strict $.** ? (@.id == $id).* ? (@ like_regex "[^0-9]")',
                        jsonb_build_object('id', e.object_id)) field
                    WHERE field #>> '{}' = ANY (ids)));
        EXIT WHEN more = '{}';
        ids := ids || more;
    END LOOP;
    INSERT INTO tallyhook.erasures (id, source) SELECT unnest(ids), of_source ON CONFLICT DO NOTHING;
    -- Pending events keep their payloads until they have been applied.
    event_rows := ARRAY(
        SELECT id FROM tallyhook.events
        WHERE source = of_source AND object_id = ANY (ids) AND status <> 'pending'
        UNION SELECT id FROM tallyhook.events
        WHERE source = of_source AND customer_id = root AND status <> 'pending'
        UNION SELECT unnest(unapplied));
    PERFORM tallyhook.drop_payloads(event_rows, true);
    UPDATE tallyhook.events SET last_error = gone WHERE id = ANY (event_rows) AND last_error <> gone;
    UPDATE tallyhook.outbox SET last_error = gone WHERE event_row = ANY (event_rows) AND last_error <> gone;
    UPDATE tallyhook.dead_letters SET last_error = gone WHERE event_row = ANY (event_rows);
    -- Messages that are still owed to someone go out without the personal parts.
    UPDATE tallyhook.stored_messages SET head = jsonb_set(head, '{object}', (head -> 'object') - personal)
    WHERE event_row = ANY (event_rows) AND jsonb_typeof(head -> 'object') = 'object';
    UPDATE tallyhook.audit_log a SET details = details - 'error', note = CASE WHEN note <> '' THEN gone END
    FROM tallyhook.events e
    WHERE e.id = ANY (event_rows) AND a.event_id = e.event_id AND a.source = e.source;
    DELETE FROM tallyhook.drift WHERE source = of_source AND object_id = ANY (ids);
    UPDATE tallyhook.stored_objects SET state = state - personal, data = NULL
    WHERE source = of_source AND id = ANY (ids) AND (data IS NOT NULL OR state ?| personal);
    RETURN (SELECT count(*) FROM tallyhook.stored_objects WHERE source = of_source AND id = ANY (ids));
END $$;

-- Waits out the workers that have not seen a tombstone; see `lock_objects`. The others queue
-- behind this, so it steps aside now and then while a slow handler finishes.
CREATE FUNCTION tallyhook.exclude_workers() RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
    -- Two handlers that erase wait for each other, and Postgres must get to see that deadlock.
    IF EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND classid = 1952541797) THEN
        SET LOCAL lock_timeout = 0;
    END IF;
    LOOP
        BEGIN
            PERFORM pg_advisory_xact_lock(1952541797, 0);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
END $$;

CREATE FUNCTION tallyhook.erase(source text, id text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    objects bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM tallyhook.sources s WHERE s.source = erase.source) THEN
        RAISE EXCEPTION 'there is no source named %', source USING ERRCODE = 'no_data_found';
    END IF;
    IF coalesce(id, '') = '' THEN
        RAISE EXCEPTION 'erase needs the id of a customer or an object';
    END IF;
    PERFORM tallyhook.exclude_workers();
    objects := tallyhook.scrub(source, id);
    PERFORM tallyhook.audit('erase', source, NULL, NULL, jsonb_build_object('id', id, 'objects', objects));
    RETURN objects;
END $$;

CREATE TABLE tallyhook.grants (
    role text PRIMARY KEY,
    level text NOT NULL
);

-- Makes the schema's privileges match `grants`. It runs after every migration.
CREATE FUNCTION tallyhook.apply_grants() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    holder record;
BEGIN
    FOR holder IN
        SELECT 'PUBLIC' AS role, 'none' AS level
        UNION ALL
        SELECT quote_ident(g.role), g.level FROM tallyhook.grants g JOIN pg_roles r ON r.rolname = g.role
    LOOP
        EXECUTE format($sql$
            REVOKE ALL ON ALL TABLES IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON ALL SEQUENCES IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON SCHEMA tallyhook FROM %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'none';
        EXECUTE format($sql$
            GRANT USAGE ON SCHEMA tallyhook TO %1$s;
            GRANT SELECT ON tallyhook.objects, tallyhook.customers, tallyhook.products,
                tallyhook.prices, tallyhook.subscriptions, tallyhook.invoices, tallyhook.payments,
                tallyhook.payment_intents, tallyhook.refunds, tallyhook.disputes, tallyhook.checkouts,
                tallyhook.subscription_items, tallyhook.entitlements, tallyhook.ledger TO %1$s;
            GRANT EXECUTE ON FUNCTION tallyhook.has_access TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'app';
        EXECUTE format($sql$
            GRANT SELECT ON tallyhook.events, tallyhook.bodies, tallyhook.processed_events,
                tallyhook.dead_letters, tallyhook.messages, tallyhook.deliveries,
                tallyhook.waiting_messages, tallyhook.handlers, tallyhook.audit_log, tallyhook.health,
                tallyhook.destination_health, tallyhook.activity, tallyhook.rejections,
                tallyhook.drift TO %1$s;
            GRANT EXECUTE ON FUNCTION tallyhook.raw_body, tallyhook.timeline TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'support';
        EXECUTE format($sql$
            GRANT EXECUTE ON FUNCTION tallyhook.replay, tallyhook.resolve, tallyhook.retry_now,
                tallyhook.redeliver, tallyhook.pause_handler, tallyhook.resume_handler,
                tallyhook.erase TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'operator';
        EXECUTE format($sql$
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA tallyhook TO %1$s;
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA tallyhook TO %1$s;
            GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tallyhook TO %1$s;
            REVOKE INSERT, UPDATE, DELETE ON tallyhook.grants, tallyhook.migrations FROM %1$s
        $sql$, holder.role);
    END LOOP;
END $$;

CREATE FUNCTION tallyhook.grant_access(role text, level text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF level IS NULL OR level NOT IN ('none', 'app', 'support', 'operator', 'server') THEN
        RAISE EXCEPTION 'unknown level %; use app, support, operator, server or none', level;
    END IF;
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role) THEN
        RAISE EXCEPTION 'role % does not exist', role USING ERRCODE = 'undefined_object';
    END IF;
    IF role = (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = 'tallyhook.grants'::regclass) THEN
        RAISE EXCEPTION 'role % owns tallyhook''s tables, and already has every right', role;
    END IF;
    INSERT INTO tallyhook.grants VALUES (role, level)
    ON CONFLICT ON CONSTRAINT grants_pkey DO UPDATE SET level = excluded.level;
    PERFORM tallyhook.apply_grants();
    PERFORM tallyhook.audit('grant_access', NULL, NULL, NULL, jsonb_build_object('role', role, 'level', level));
END $$;
