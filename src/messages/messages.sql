-- Stored messages, as users see them and as recipients get them.

CREATE OR REPLACE VIEW tallyhook.messages AS
SELECT m.id, m.type, e.source, e.event_id, m.created_at,
    m.head || jsonb_build_object('payload', e.payload::jsonb) AS message
FROM tallyhook.stored_messages m
JOIN tallyhook.events e ON e.id = m.event_row
UNION ALL
SELECT id, type, head ->> 'source', head ->> 'event_id', created_at, head || '{"payload": null}'
FROM tallyhook.stored_messages WHERE event_row < 0;

CREATE OR REPLACE VIEW tallyhook.deliveries AS
SELECT id, destination, message_id, status, attempts,
    CASE WHEN status = 'pending' AND destination NOT IN (TABLE tallyhook.attended_destinations)
        THEN 'waiting: no running worker has this destination in its config'
        WHEN is_held AND last_error IS NULL THEN 'waiting for an earlier message about the same thing'
        ELSE last_error
    END AS last_error,
    created_at, next_attempt_at, delivered_at
FROM tallyhook.jobs WHERE destination IS NOT NULL;

CREATE OR REPLACE VIEW tallyhook.waiting_messages AS
SELECT handler, message_id, attempts,
    CASE WHEN is_held AND last_error IS NULL THEN 'waiting for an earlier message about the same thing' ELSE last_error END AS last_error,
    created_at, next_attempt_at
FROM tallyhook.jobs WHERE handler IS NOT NULL AND status = 'pending';

-- For a message whose id cannot be derived from an event.
CREATE OR REPLACE FUNCTION tallyhook.new_message_id() RETURNS text LANGUAGE sql VOLATILE
RETURN 'msg_' || replace(gen_random_uuid()::text, '-', '');

-- A message that has no event, less its payload. `fields` are those that differ from a blank one's.
CREATE OR REPLACE FUNCTION tallyhook.compose(occurred_at timestamptz, fields jsonb) RETURNS jsonb LANGUAGE sql VOLATILE
RETURN tallyhook.blank_message() || fields || jsonb_build_object('id', tallyhook.new_message_id(),
    'occurred_at', (to_json(occurred_at AT TIME ZONE 'UTC') #>> '{}') || 'Z');

-- Addresses the oldest announcements, and drops the alerts that nobody wants. Every recipient gets them
-- as jobs, and in order. The caller holds `lock_announcer`. `own` is as for `routes`.
CREATE OR REPLACE FUNCTION tallyhook.send_announcements(count integer, own json, OUT is_full boolean, OUT recipients json)
LANGUAGE sql
BEGIN ATOMIC
    WITH taken AS (
        DELETE FROM tallyhook.announcements WHERE number = ANY (ARRAY(SELECT number FROM tallyhook.announcements ORDER BY number LIMIT count))
        RETURNING -number AS event_row, head ->> 'id' AS id, head ->> 'type' AS type, head
    ), routes AS MATERIALIZED (
        SELECT recipient AS r, tallyhook.like_patterns((recipient).pattern, true) AS ours FROM tallyhook.routes(own, false)
    ), addressed AS (
        SELECT DISTINCT event_row, (r).kind, (r).name, id, tallyhook.subject_of((r).kind, (r).name, head, true) AS subject FROM taken, routes
        WHERE tallyhook.wants(r, '{}', ours, type, head ->> 'source', (head ->> 'livemode')::boolean, NULL)
    ), stored AS (
        INSERT INTO tallyhook.stored_messages (id, event_row, type, head)
        SELECT id, event_row, type, head FROM taken WHERE type NOT LIKE 'tallyhook.alert.%' OR event_row = ANY (ARRAY(SELECT event_row FROM addressed))
    ), queued AS (
        INSERT INTO tallyhook.jobs (message_id, event_row, handler, queue, destination, subject)
        SELECT id, event_row, CASE kind WHEN 'handler' THEN name END, CASE kind WHEN 'queue' THEN name END,
            CASE kind WHEN 'destination' THEN name END, subject
        FROM addressed ORDER BY event_row DESC
    )
    SELECT (SELECT count(*) FROM taken) = count,
        to_json(ARRAY(SELECT DISTINCT jsonb_build_object('recipient', kind || ':' || name, 'alone', false) FROM addressed));
END;

-- Whether there has been news since a message that is sent from the past.
CREATE OR REPLACE FUNCTION tallyhook.is_old_news(head jsonb) RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
DECLARE
    object constant jsonb := head -> 'object';
    told constant jsonb := CASE WHEN head ->> 'type' <> 'tallyhook.access.revoked' THEN object END;
BEGIN
    IF object ? 'version' THEN
        RETURN EXISTS (
            SELECT FROM tallyhook.stored_objects WHERE id = object ->> 'id' AND version > (object ->> 'version')::bigint
                AND (source, kind, nullif(account, ''), livemode) IS NOT DISTINCT FROM
                    (head ->> 'source', object ->> 'kind', head ->> 'account', (head ->> 'livemode')::boolean));
    ELSIF object ->> 'kind' = 'access' THEN
        RETURN told IS DISTINCT FROM (
            SELECT a.object FROM tallyhook.announced_access a WHERE (a.user_id, a.plan) = (head ->> 'user_id', head #>> '{object,plan}'));
    ELSIF object ->> 'kind' = 'payment_failure' THEN
        RETURN (head ->> 'type' = 'tallyhook.payment.failed') <> EXISTS (
            SELECT FROM tallyhook.announced_holders a WHERE (a.id, a.source) = (told ->> 'id', head ->> 'source') AND failure IS NOT NULL);
    ELSIF object ->> 'kind' = 'shop_order' THEN
        RETURN told IS DISTINCT FROM (
            SELECT a.object FROM tallyhook.announced_orders a WHERE (a.number, a.livemode) = (told ->> 'number', (told -> 'livemode')::boolean));
    END IF;
    RETURN object ->> 'kind' = 'purchase' AND EXISTS (
        SELECT FROM tallyhook.announced_purchases a WHERE a.id = object ->> 'id' AND a.source = object ->> 'source'
            AND NOT object @> jsonb_build_object('status', a.status, 'amount_returned', a.amount_returned, 'user_id', a.user_id));
END $$;

-- A job's message as its recipient is to get it, less its payload.
CREATE OR REPLACE FUNCTION tallyhook.message_of(message_id text, is_passed boolean) RETURNS TABLE (head jsonb) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT CASE WHEN is_passed OR (m.head ? 'rerun_of' OR m.head ->> 'origin' = 'catch_up') AND tallyhook.is_old_news(m.head)
        THEN m.head || '{"stale": true}' ELSE m.head END
    FROM tallyhook.stored_messages m WHERE m.id = message_id LIMIT 1;
END;

-- Joining them as `jsonb` would take the payload apart and build it again, twice.
CREATE OR REPLACE FUNCTION tallyhook.with_payload(head text, payload text) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN (left(head, -1) || ',"payload":' || coalesce(payload, 'null') || '}')::jsonb;

-- The announcements that were put down to each event. A user's access may name another source than its cause's.
CREATE OR REPLACE VIEW tallyhook.announcements_of_events AS
SELECT head ->> 'event_id' AS event_id, CASE WHEN type NOT LIKE 'tallyhook.access.%' THEN head ->> 'source' END AS source, event_row
FROM tallyhook.stored_messages WHERE event_row < 0;

-- The messages that have no event, and are about these objects or their purchases.
CREATE OR REPLACE FUNCTION tallyhook.messages_about(ids text[]) RETURNS TABLE (event_row bigint, object_id text, head jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM (
        SELECT event_row, coalesce(head #>> '{object,order_id}', head #>> '{object,id}') AS object_id, head FROM tallyhook.stored_messages
    ) m WHERE event_row < 0 AND object_id = ANY (ids);
END;

-- Erasure finds an entry of the audit log through its event. One about a message that has no event names
-- its object instead, or, with no object, keeps no error text.
CREATE OR REPLACE FUNCTION tallyhook.eventless_details(message_id text) RETURNS jsonb LANGUAGE sql STABLE
RETURN coalesce((
    SELECT CASE WHEN head -> 'object' ? 'id'
        THEN jsonb_build_object('object_id', coalesce(head #>> '{object,order_id}', head #>> '{object,id}'))
        ELSE '{"error": null}' END
    FROM tallyhook.stored_messages WHERE id = message_id AND event_row < 0), '{}');

CREATE OR REPLACE VIEW tallyhook.recipient_health AS
SELECT kind, recipient,
    count(*) FILTER (WHERE status = 'pending') AS pending,
    now() - min(created_at) FILTER (WHERE status = 'pending') AS oldest_pending,
    count(*) FILTER (WHERE status = 'dead') AS dead,
    -- Arrays compare from the left, so this is the newest pending error, or else the newest dead one.
    (max(ARRAY[status, (created_at AT TIME ZONE 'UTC')::text, last_error]) FILTER (WHERE last_error IS NOT NULL))[3] AS last_error,
    kind = 'handler' AND EXISTS (SELECT FROM tallyhook.handlers WHERE name = recipient AND paused) AS paused
FROM (
    SELECT 'destination', destination, status, created_at,
        CASE WHEN attempts > 0 OR last_error LIKE 'waiting:%' THEN last_error END
    FROM tallyhook.deliveries WHERE status = 'pending'
    UNION ALL
    SELECT 'handler', handler, status, created_at, CASE WHEN attempts > 0 THEN last_error END
    FROM tallyhook.jobs WHERE status = 'pending' AND handler IS NOT NULL
    UNION ALL
    SELECT 'queue', queue, status, created_at, CASE WHEN attempts > 0 THEN last_error END
    FROM tallyhook.jobs WHERE status = 'pending' AND queue IS NOT NULL
    UNION ALL
    SELECT CASE WHEN handler IS NOT NULL THEN 'handler' WHEN queue IS NOT NULL THEN 'queue' ELSE 'destination' END,
        coalesce(handler, queue, destination), 'dead', died_at, last_error
    FROM tallyhook.dead_letters WHERE coalesce(handler, queue, destination) IS NOT NULL
    UNION ALL
    -- A handler inside the transaction has no messages of its own: its events wait.
    SELECT 'handler', e.failed_handler, 'pending', e.received_at, e.last_error
    FROM tallyhook.pending_jobs j JOIN tallyhook.events e ON e.id = j.event_row WHERE j.handlers IS NOT NULL AND e.failed_handler IS NOT NULL
    UNION ALL SELECT kind, name, NULL, NULL, NULL FROM tallyhook.registered_recipients
    UNION ALL SELECT 'handler', name, NULL, NULL, NULL FROM tallyhook.handlers
    UNION ALL SELECT 'queue', name, NULL, NULL, NULL FROM tallyhook.stored_queues
) open(kind, recipient, status, created_at, last_error)
GROUP BY kind, recipient;
