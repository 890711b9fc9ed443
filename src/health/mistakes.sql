-- The alerts about mistakes in setting up. `alerts` applies their thresholds.

CREATE OR REPLACE VIEW tallyhook.setup_mistakes(name, source, since, count, detail, recipient) AS
SELECT alert, source, since, NULL::bigint, detail, NULL::text FROM tallyhook.complaints
WHERE repeated_at BETWEEN now() - interval '10 seconds' AND now() + interval '1 minute'
UNION ALL
SELECT 'same_account', source, second.since, NULL, format('The sources %1$s and %2$s are one account, so its seats and money '
    'can count twice. Keep one in the config, with the secrets of both. To keep %2$s, call rename_source(%1$L, %2$L).', older, source), NULL
FROM tallyhook.second_sources second JOIN tallyhook.sources s USING (source)
-- One that has gone, and never had a webhook, has left nothing behind.
WHERE s.last_received_at IS NOT NULL OR source IN (SELECT source FROM tallyhook.current_sources)
UNION ALL
SELECT 'gap', source, max(upper(missed)), NULL, format('The processor no longer lists the events from %s to %s, and some may '
    'have been missed. Run `tallyhook backfill`.', min(lower(missed))::date, max(upper(missed))::date), NULL
FROM tallyhook.gaps WHERE upper(missed) > coalesce(backfilled_at, '-infinity') GROUP BY source
UNION ALL
SELECT 'ignoring', s.source, ignored.since, ignored.count, format('The source gets only %s events, and ignores them for its `livemode`. '
    'Correct that setting, and they are applied.', CASE WHEN mode THEN 'live' ELSE 'test' END), NULL
FROM tallyhook.current_sources s, (VALUES (true), (false)) modes(mode), LATERAL (
    SELECT min(id) AS first_id, min(received_at) AS since, count(*) FROM (
        SELECT id, received_at FROM tallyhook.events WHERE source = s.source AND ignored_livemode = mode AND payload IS NOT NULL
        ORDER BY id DESC LIMIT (SELECT at_least FROM tallyhook.alert_thresholds WHERE name = 'ignoring')) newest
    HAVING max(received_at) > now() - interval '1 day'
) ignored
-- A live Connect endpoint is also sent test events, and in a quiet spell nothing else.
WHERE (mode OR NOT (SELECT has_been_live FROM tallyhook.usual_mode)) AND NOT EXISTS (
    SELECT FROM (SELECT source, origin, status, ignored_livemode FROM tallyhook.events WHERE id > first_id ORDER BY id LIMIT 10000) later
    WHERE source = s.source AND origin = 'webhook' AND status = 'processed' AND ignored_livemode IS NULL)
UNION ALL
SELECT 'thin_events', source, min(occurred_at), count(*), format('Thin events that only name their objects: %s. Nothing can be '
    'fetched, so they take no effect. Give the source an `api_key`, or have the endpoint send snapshot events.', count(*)), NULL
FROM (
    SELECT d.source, d.occurred_at FROM tallyhook.doubts d
    WHERE status = 'processed' AND source IN (SELECT source FROM tallyhook.current_sources WHERE reconcile_every IS NULL)
        AND EXISTS (
            SELECT FROM tallyhook.fetches f WHERE (f.source, f.account, f.id) = (d.source, '', d.object_id)
                AND f.kind IN ('customer', 'subscription', 'invoice', 'payment', 'payment_intent', 'refund', 'dispute', 'checkout'))
        AND NOT EXISTS (SELECT FROM tallyhook.objects_by_ids o WHERE o.id = d.object_id AND o.source = d.source AND o.as_of >= d.occurred_at)
    LIMIT 1000
) thin GROUP BY source
UNION ALL
SELECT 'refusing', source, t.first_at, count, format('Requests that look like the processor''s, refused since the last that was accepted: '
    '%s (%s). The view tallyhook.rejections has the reasons.', count, reason), NULL
FROM tallyhook.turned_away t JOIN tallyhook.current_sources s USING (source)
WHERE t.last_at > greatest(s.last_received_at, now() - interval '1 day')
UNION ALL
SELECT 'misdirected', '', first_at, count, format('Requests with a processor''s signature that came to a wrong path or source: %s. '
    'The log has the paths. Correct the endpoint''s URL, or the balancer.', count), NULL
FROM tallyhook.turned_away t WHERE source = '(unknown)' AND last_at > now() - interval '1 hour'
    AND EXISTS (SELECT FROM tallyhook.current_sources s WHERE (s.last_received_at > t.last_at) IS NOT TRUE)
UNION ALL
SELECT 'unattended', '', until, NULL, format('No running replica has the %1$s %2$s, so its messages wait. Deploy it again, or call '
    'remove_%1$s(%2$L).', kind, name), kind || ':' || name
FROM tallyhook.attendance WHERE until < now()
UNION ALL
SELECT 'misnamed_product', '', coalesce((SELECT max(at) FROM tallyhook.audit_log WHERE action = 'define_plan' AND at <= now()), now()),
    count(*), format('Plans name a source that does not exist, so nobody gets them by these '
    'products: %s. Define them again.', left(string_agg(format('%s in %s', product, plan), ', ' ORDER BY plan, product), 1000)), NULL
FROM tallyhook.misnamed_products WHERE EXISTS (SELECT FROM tallyhook.sources) HAVING count(*) > 0
UNION ALL
SELECT 'missing_plan', '', (SELECT max(at) FROM tallyhook.audit_log WHERE action IN ('set_policy', 'remove_plan') AND at <= now()), NULL,
    format('There is no plan named %s, so nobody has the default plan. Define it, or change the policy.', name), NULL
FROM tallyhook.missing_default_plan;

-- What `check` fails for.
CREATE OR REPLACE VIEW tallyhook.access_mistakes(subject, finding) AS
SELECT 'policy', format('the default plan `%s` does not exist', name) FROM tallyhook.missing_default_plan
UNION ALL
SELECT 'policy', '`test_mode` is on though live events have come, so a test card buys real access. Call set_policy(test_mode => false)'
FROM tallyhook.usual_mode WHERE has_been_live AND once_live IS NULL
UNION ALL
SELECT 'role ' || name, 'any visitor in this role can read about other customers. Give it the level `self`, and revoke whatever else it has in the schema'
FROM tallyhook.overreaching_roles;
