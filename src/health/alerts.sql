-- What is wrong now. This is the one definition: `status`, the console, the metrics and the messages all read it.

-- What gives a plan to no user.
CREATE OR REPLACE VIEW tallyhook.unclaimed AS
SELECT source, id, lower(unclaimed) AS since FROM tallyhook.announced_holders h
WHERE unclaimed IS NOT NULL AND upper(unclaimed) > now()
    AND NOT EXISTS (SELECT FROM tallyhook.erasures x WHERE (x.id, x.source) = (h.id, h.source));

-- What somebody has paid for, and gives no plan although there are plans. A key may still find an order's lines.
CREATE OR REPLACE VIEW tallyhook.unplanned AS
SELECT source, id, lower(unplanned) AS since FROM tallyhook.announced_holders h
WHERE unplanned IS NOT NULL AND upper(unplanned) > now() AND EXISTS (SELECT FROM tallyhook.stored_plans)
    AND NOT EXISTS (SELECT FROM tallyhook.erasures x WHERE (x.id, x.source) = (h.id, h.source))
    AND (NOT is_order OR EXISTS (SELECT FROM tallyhook.sources s WHERE s.source = h.source AND reconcile_every IS NULL)
        OR EXISTS (SELECT FROM tallyhook.stored_objects o WHERE o.id = h.id || '/line_items' AND o.source = h.source));

CREATE OR REPLACE VIEW tallyhook.found_alerts AS
WITH thresholds AS MATERIALIZED (SELECT *, now() - duration AS cutoff FROM tallyhook.alert_thresholds WHERE enabled)
SELECT t.name, nullif(found.source, '') AS source, coalesce(raised.since, found.since) AS since, found.detail, found.recipient
FROM thresholds t
CROSS JOIN LATERAL (
    SELECT source, min(died_at), count(*), format('Open dead letters: %s', count(*)), NULL
    FROM tallyhook.dead_letters WHERE t.name = 'dead_letters' AND died_at <= t.cutoff GROUP BY source
    UNION ALL
    SELECT source, min(received_at), count(*), format('Events that have waited over %s: %s', t.duration, count(*)), NULL
    FROM tallyhook.events WHERE t.name = 'backlog' AND status = 'pending' AND received_at <= t.cutoff GROUP BY source
    UNION ALL
    SELECT '', made_at, NULL, format('Changes of access have waited over %s to be announced. Look for an open transaction.', t.duration), NULL
    FROM (SELECT made_at FROM tallyhook.notices WHERE t.name = 'backlog' AND NOT silent ORDER BY silent, number LIMIT 1) first
    WHERE made_at <= t.cutoff
    UNION ALL
    SELECT source, coalesce(last_received_at, first_at), NULL, format('No webhook has come for over %s', t.duration), NULL
    FROM tallyhook.current_sources WHERE t.name = 'silence' AND coalesce(last_received_at, first_at) <= t.cutoff
    UNION ALL
    SELECT source, min(minute), sum(count),
        format('Requests that failed verification within %s: %s (%s)', t.duration, sum(count), string_agg(DISTINCT what, ', ')), NULL
    FROM tallyhook.tallies WHERE t.name = 'rejections' AND minute >= date_trunc('minute', t.cutoff)
        AND what IN ('wrong_signature', 'stale_timestamp', 'future_timestamp')
    GROUP BY source
    UNION ALL
    SELECT source, coalesce(CASE WHEN reconcile_error IS NOT NULL THEN failing_since END, well_at), NULL, 'Lost webhooks are not being healed: ' || coalesce(reconcile_error, fetch_error, 'no sweep finishes'), NULL
    FROM tallyhook.current_sources s, coalesce(last_reconciled_at, first_at) well_at, LATERAL (
        -- A fetch's waits double from five seconds.
        SELECT min(last_error) FROM tallyhook.fetches f WHERE f.source = s.source AND 5 * 2 ^ least(attempts - 1, 30) > extract(epoch FROM t.duration)
    ) fetching(fetch_error)
    WHERE t.name = 'reconcile_failing' AND reconcile_every IS NOT NULL AND (
        fetch_error IS NOT NULL OR well_at + CASE WHEN reconcile_error IS NULL THEN 4 * reconcile_every ELSE '0' END <= t.cutoff)
    UNION ALL
    SELECT '', min(created_at), count(*), format('Messages that have waited over %s for the %s %s: %s', t.duration, kind, recipient, count(*)),
        kind || ':' || recipient
    FROM (
        SELECT 'handler', handler, created_at, subject FROM tallyhook.jobs WHERE status = 'pending' AND handler IS NOT NULL
        UNION ALL SELECT 'queue', queue, created_at, subject FROM tallyhook.jobs WHERE status = 'pending' AND queue IS NOT NULL
        UNION ALL SELECT 'destination', destination, created_at, subject FROM tallyhook.jobs WHERE status = 'pending' AND destination IS NOT NULL
    ) waiting(kind, recipient, created_at, subject)
    -- Alerts that cannot be delivered must not raise more. They count once they are dead letters.
    WHERE t.name = 'recipient_behind' AND created_at <= t.cutoff
        AND subject IS DISTINCT FROM tallyhook.subject_of(kind, recipient, '{"object": {"kind": "alert"}}', true)
    GROUP BY kind, recipient
    UNION ALL
    SELECT source, min(received_at), count(DISTINCT id),
        format('Payment intents that succeeded with no charge event: %s. Have the endpoint send charge.*', count(DISTINCT id)), NULL
    FROM (
        SELECT *, max(received_at) FILTER (WHERE has_payment) OVER (PARTITION BY source) AS last_paid_at FROM (
            SELECT e.source, e.object_id AS id, e.received_at, EXISTS (
                SELECT FROM tallyhook.objects_by_ids p
                WHERE p.payment_intent_id = e.object_id AND p.kind = 'payment' AND p.source = e.source OFFSET 0) AS has_payment
            FROM (
                SELECT source, object_id, object_kind, received_at FROM tallyhook.events
                WHERE t.name = 'missing_events' AND status IN ('processed', 'resolved') AND (payload IS NOT NULL OR body_hash IS NOT NULL)
                    AND received_at <= t.cutoff
                ORDER BY received_at DESC LIMIT 2000
            ) e
            WHERE e.object_kind = 'payment_intent' AND EXISTS (
                SELECT FROM tallyhook.objects_by_ids i
                WHERE i.id = e.object_id AND i.source = e.source AND i.state ->> 'status' = 'succeeded')
        ) intents
    ) judged
    -- A later intent that has its charge shows that the endpoint has been put right.
    WHERE NOT has_payment AND received_at > coalesce(last_paid_at, '-infinity') GROUP BY source
    UNION ALL
    SELECT source, max(first_at), min(count),
        format('Both live and test events came within %s. Set the source''s livemode.', t.duration), NULL
    FROM (
        SELECT source, min(minute) AS first_at, sum(count) AS count FROM tallyhook.tallies
        WHERE t.name = 'mixed_modes' AND minute >= date_trunc('minute', t.cutoff) AND what IN ('live', 'test') GROUP BY source, what
    ) modes WHERE source NOT IN (SELECT source FROM tallyhook.sources WHERE provider = ANY (tallyhook.app_stores()))
    GROUP BY source HAVING count(*) = 2
    UNION ALL
    SELECT source, min(since), count(*), format('Subscriptions and orders that give a plan to no user: %s', count(*)), NULL
    FROM tallyhook.unclaimed WHERE t.name = 'unclaimed' AND since <= t.cutoff GROUP BY source
    UNION ALL
    SELECT source, min(since), count(*), format('Paid subscriptions that are in no plan, and orders of an unknown product: %s', count(*)), NULL
    FROM tallyhook.unplanned WHERE t.name = 'unplanned' AND since <= t.cutoff GROUP BY source
    UNION ALL
    SELECT source, min(silent_since) + t.duration, count(DISTINCT holder_id),
        format('Subscriptions of which nothing has been heard for %s since their period ended: %s', t.duration, count(DISTINCT holder_id)), NULL
    FROM tallyhook.holdings h WHERE t.name = 'overdue' AND silent_since <= t.cutoff AND (ends_at < now()) IS NOT TRUE
        AND (livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row))
        AND NOT EXISTS (SELECT FROM tallyhook.erasures x WHERE (x.id, x.source) = (h.holder_id, h.source)) GROUP BY source
    UNION ALL
    SELECT '', min(lower(paid_twice)), count(*), format('Orders that were paid twice: %s, such as %s', count(*), min(number)), NULL
    FROM tallyhook.announced_orders WHERE t.name = 'paid_twice' AND paid_twice IS NOT NULL AND upper(paid_twice) > now() AND lower(paid_twice) <= t.cutoff
        AND (livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row)) HAVING count(*) > 0
    UNION ALL
    SELECT '', min(since), count(DISTINCT user_id), format('Users who have two subscriptions to one plan: %s. '
        'The view tallyhook.duplicate_subscriptions lists them.', count(DISTINCT user_id)), NULL
    FROM tallyhook.duplicate_subscriptions WHERE t.name = 'duplicate_subscription' AND since <= t.cutoff HAVING count(*) > 0
    UNION ALL
    SELECT source, min(fetched_at), count(*), format('Payments whose ledger entries differ from the processor''s balance: %s%s',
        count(*), CASE WHEN count(*) = 1000 THEN ' or more' END), NULL
    FROM (SELECT DISTINCT source FROM tallyhook.balance_periods WHERE t.name = 'ledger_break') s, LATERAL (
        SELECT fetched_at FROM (
            SELECT account, livemode, payment_id, min(fetched_at) AS fetched_at FROM tallyhook.unproved_payments
            WHERE source = s.source AND fetched_at <= t.cutoff GROUP BY 1, 2, 3 OFFSET 0) u
        WHERE EXISTS (SELECT FROM tallyhook.compare_payment(s.source, account, livemode, payment_id) WHERE verdict = 'break')
        LIMIT 1000
    ) broken GROUP BY source
    UNION ALL
    SELECT source, since, count, detail, recipient FROM tallyhook.setup_mistakes WHERE name = t.name AND since <= t.cutoff
) found(source, since, count, detail, recipient)
LEFT JOIN tallyhook.raised_alerts raised
    ON (raised.name, raised.source, raised.recipient) = (t.name, found.source, coalesce(found.recipient, ''))
WHERE (found.count < t.at_least) IS NOT TRUE;

-- Postgres overrates the cost of that view, and would spend seconds compiling it in any session that has JIT on.
CREATE OR REPLACE FUNCTION tallyhook.find_alerts() RETURNS SETOF tallyhook.found_alerts LANGUAGE sql STABLE ROWS 10
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS 'TABLE tallyhook.found_alerts';

CREATE OR REPLACE VIEW tallyhook.alerts AS SELECT name, source, since, detail, recipient FROM tallyhook.find_alerts();

-- Announces what has been raised or cleared since the last call. The caller holds `Lock::Alert`.
CREATE OR REPLACE FUNCTION tallyhook.announce_alerts() RETURNS void LANGUAGE sql SET timezone = 'UTC' SET jit = off
BEGIN ATOMIC
    SELECT tallyhook.note_overlaps();
    WITH present AS MATERIALIZED (
        SELECT name, coalesce(source, '') AS source, coalesce(recipient, '') AS recipient, since, detail FROM tallyhook.alerts
    ), cleared AS (
        DELETE FROM tallyhook.raised_alerts WHERE (name, source, recipient) NOT IN (SELECT name, source, recipient FROM present)
        RETURNING *
    ), raised AS (
        INSERT INTO tallyhook.raised_alerts SELECT * FROM present ON CONFLICT DO NOTHING RETURNING *
    )
    INSERT INTO tallyhook.announcements (head)
    SELECT tallyhook.compose(now(), jsonb_build_object('type', 'tallyhook.alert.' || verb, 'source', source, 'first_time', verb = 'raised',
        'object', jsonb_build_object('kind', 'alert', 'name', name, 'source', nullif(source, ''), 'since', since,
            'detail', detail, 'recipient', nullif(recipient, ''))))
    FROM (SELECT 'cleared' AS verb, * FROM cleared UNION ALL SELECT 'raised', * FROM raised) news ORDER BY verb, name, source;
END;
