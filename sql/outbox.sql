-- The one outbox of every kind of recipient: who wants what, in which order it goes, and how it fails.

CREATE OR REPLACE VIEW tallyhook.messages AS
SELECT m.id, m.type, e.source, e.event_id, m.created_at,
    m.head || jsonb_build_object('payload', e.payload::jsonb) AS message
FROM tallyhook.stored_messages m
JOIN tallyhook.events e ON e.id = m.event_row
UNION ALL
SELECT id, type, head ->> 'source', head ->> 'event_id', created_at, head || '{"payload": null}'
FROM tallyhook.stored_messages WHERE event_row < 0;

-- When a running replica last had each destination and Rust handler. The previous release says so in `destinations`.
CREATE OR REPLACE VIEW tallyhook.attendance AS
SELECT kind, name, greatest(max(attended_at), (
    SELECT attended_at FROM tallyhook.destinations WHERE kind = 'destination' AND destination = name)) + interval '6 seconds' AS until
FROM tallyhook.registered_recipients GROUP BY kind, name;

CREATE OR REPLACE VIEW tallyhook.attended_destinations AS
SELECT name AS destination FROM tallyhook.attendance WHERE kind = 'destination' AND until > now();

CREATE OR REPLACE VIEW tallyhook.deliveries AS
SELECT id, destination, message_id, status, attempts,
    CASE WHEN status = 'pending' AND destination NOT IN (TABLE tallyhook.attended_destinations)
        THEN 'waiting: no running worker has this destination in its config'
        ELSE last_error
    END AS last_error,
    created_at, next_attempt_at, delivered_at
FROM tallyhook.outbox WHERE destination IS NOT NULL;

CREATE OR REPLACE VIEW tallyhook.waiting_messages AS
SELECT handler, message_id, attempts, last_error, created_at, next_attempt_at
FROM tallyhook.outbox WHERE handler IS NOT NULL AND status = 'pending';

-- The mode that a recipient hears if it names none, or null for both. A sandbox's order must not be
-- fulfilled by a shop that has real ones.
CREATE OR REPLACE VIEW tallyhook.usual_mode AS
SELECT CASE WHEN has_been_live AND NOT test_mode THEN true END AS livemode, has_been_live, test_mode
FROM tallyhook.stored_policy, LATERAL (SELECT EXISTS (SELECT FROM tallyhook.went_live WHERE only_row)) live(has_been_live)
WHERE only_row;

CREATE OR REPLACE VIEW tallyhook.recipients AS
SELECT kind, name, pattern, coalesce(livemode, (SELECT livemode FROM tallyhook.usual_mode)) AS livemode, sources, origins,
    is_relay, is_ordered
FROM (
    SELECT 'handler' AS kind, name, pattern, livemode, CASE WHEN source IS NOT NULL THEN ARRAY[source] END AS sources,
        NULL::text[] AS origins, false AS is_relay, true AS is_ordered
    FROM tallyhook.handlers
    UNION ALL
    SELECT 'queue', name, pattern, livemode, CASE WHEN source IS NOT NULL THEN ARRAY[source] END, NULL, false, true
    FROM tallyhook.stored_queues
    UNION ALL
    (SELECT DISTINCT ON (kind, name) kind, name, pattern, livemode, sources, origins, is_relay, is_ordered
        FROM tallyhook.registered_recipients ORDER BY kind, name, attended_at DESC)
) all_kinds;

-- What a worker needs to address a message, in one document.
CREATE OR REPLACE VIEW tallyhook.sql_recipients AS
SELECT json_build_object('handlers', ARRAY(SELECT h FROM tallyhook.handlers h ORDER BY name),
    'queues', ARRAY(SELECT q FROM tallyhook.stored_queues q ORDER BY name),
    'registered', ARRAY(SELECT r FROM tallyhook.registered_recipients r ORDER BY kind, name, version),
    'has_been_live', has_been_live, 'test_mode', test_mode) AS recipients
FROM tallyhook.usual_mode;

-- For a message whose id cannot be derived from an event.
CREATE OR REPLACE FUNCTION tallyhook.new_message_id() RETURNS text LANGUAGE sql VOLATILE
RETURN 'msg_' || replace(gen_random_uuid()::text, '-', '');

-- A list of patterns as `LIKE` takes them: those for announcements, or all. `billing::message` has the same rules.
CREATE OR REPLACE FUNCTION tallyhook.like_patterns(list text, for_announcements boolean) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(
    SELECT replace(regexp_replace(one, '([\\%_])', '\\\1', 'g'), '*', '%')
    FROM string_to_table(list, ',') part, btrim(part, E' \t\r\n') one
    WHERE NOT for_announcements OR one LIKE 'tallyhook.%');

-- Closes what waits for a recipient that was removed, and returns how much that was. It waits
-- for no consumer: `clear_the_way` comes back for what one holds, and for what a worker was still writing.
CREATE OR REPLACE FUNCTION tallyhook.give_up(of_kind text, of_name text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    why constant text := format('The %s was removed', of_kind);
    dropped bigint;
BEGIN
    -- Without a subject, no row has a next one to release.
    EXECUTE format($sql$
        UPDATE tallyhook.outbox SET status = 'resolved', last_error = $2, subject = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM tallyhook.outbox WHERE %I = $1 AND status = 'pending' FOR UPDATE SKIP LOCKED))
    $sql$, of_kind) USING of_name, why;
    GET DIAGNOSTICS dropped = ROW_COUNT;
    -- Nothing could run these if they were replayed.
    PERFORM tallyhook.resolve(id, why) FROM tallyhook.dead_letters
    WHERE CASE of_kind WHEN 'queue' THEN queue WHEN 'handler' THEN handler ELSE destination END = of_name AND outbox_id IS NOT NULL;
    RETURN dropped;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.unsubscribe(of_kind text, of_name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.removed_recipients VALUES (of_kind, of_name) ON CONFLICT DO NOTHING;
    PERFORM tallyhook.audit('remove_' || of_kind, NULL, NULL, NULL,
        jsonb_build_object(of_kind, of_name, 'waiting_messages', tallyhook.give_up(of_kind, of_name)));
END $$;

-- What is common to adding a handler and a queue.
CREATE OR REPLACE FUNCTION tallyhook.subscribe(of_kind text, of_name text, pattern text, source text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    of_access constant text[] := '{access.granted,access.changed,access.revoked,purchase.paid,purchase.changed}';
    one text;
BEGIN
    IF source IS NOT NULL THEN
        PERFORM tallyhook.check_source(source);
    END IF;
    PERFORM tallyhook.refuse(format('there is already a %s named %s', kind, name))
    FROM tallyhook.recipients WHERE name = of_name AND kind NOT IN (of_kind, 'destination');
    IF pattern ~ '[^\s,]\s+[^\s,]' THEN
        RAISE WARNING 'the pattern % has a space inside; a list takes commas', pattern;
    END IF;
    DELETE FROM tallyhook.removed_recipients WHERE (kind, name) = (of_kind, of_name);
    PERFORM tallyhook.give_up(of_kind, of_name) WHERE FOUND;
    FOREACH one IN ARRAY tallyhook.like_patterns(pattern, true) LOOP
        IF EXISTS (SELECT FROM unnest(of_access) type WHERE 'tallyhook.' || type LIKE one) THEN
            PERFORM tallyhook.start_announcing();
        ELSIF NOT ('tallyhook.alert.raised' LIKE one OR 'tallyhook.alert.cleared' LIKE one) THEN
            RAISE WARNING 'a part of the pattern % matches none of tallyhook''s own messages', pattern;
        END IF;
    END LOOP;
END $$;

-- A recipient's messages are in order for each object, for each user's access, and for all alerts together.
CREATE OR REPLACE FUNCTION tallyhook.subject_of(recipient_kind text, recipient text, head jsonb) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN md5(recipient_kind || ' ' || recipient || ' ' || CASE head #>> '{object,kind}'
    WHEN 'alert' THEN 'alerts'
    WHEN 'access' THEN 'user ' || (head ->> 'user_id')
    ELSE (head ->> 'source') || ' ' || (head #>> '{object,id}') END)::uuid;

-- Whether a message must wait for an earlier one of its subject.
CREATE OR REPLACE FUNCTION tallyhook.is_behind(outbox_id bigint, of_subject uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF of_subject IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM tallyhook.outbox WHERE subject = of_subject AND status = 'pending' AND id + 0 < outbox_id);
END $$;

-- The first of a recipient's messages that are due. A claim reads only as far as it needs to.
CREATE OR REPLACE FUNCTION tallyhook.next_due(of_kind text, of_name text, count integer)
RETURNS TABLE (id bigint, subject uuid) LANGUAGE sql STABLE
BEGIN ATOMIC
    (SELECT id, subject FROM tallyhook.outbox
        WHERE of_kind = 'queue' AND status = 'pending' AND queue = of_name AND next_attempt_at <= statement_timestamp()
        ORDER BY next_attempt_at, id LIMIT count)
    UNION ALL
    (SELECT id, subject FROM tallyhook.outbox
        WHERE of_kind = 'handler' AND status = 'pending' AND handler = of_name AND next_attempt_at <= statement_timestamp()
        ORDER BY next_attempt_at, id LIMIT count)
    UNION ALL
    (SELECT id, subject FROM tallyhook.outbox
        WHERE of_kind = 'destination' AND status = 'pending' AND destination = of_name AND next_attempt_at <= statement_timestamp()
        ORDER BY next_attempt_at, id LIMIT count);
END;

-- Locks the next messages that can go out: at most one of each subject.
CREATE OR REPLACE FUNCTION tallyhook.lock_next(of_kind text, of_name text, count integer) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT o.id FROM (
            SELECT id FROM (SELECT * FROM tallyhook.next_due(of_kind, of_name, 10000) OFFSET 0) due
            WHERE NOT tallyhook.is_behind(id, subject) OFFSET 0
        ) ready, LATERAL (
            SELECT id FROM tallyhook.outbox
            WHERE id = ready.id AND status IS NOT DISTINCT FROM 'pending' AND next_attempt_at <= statement_timestamp()
            FOR UPDATE SKIP LOCKED
        ) o LIMIT count);
END $$;

-- Takes messages that wait for an earlier one out of the way of claims, until `release_next` puts them
-- back. Sharing the earlier one's lock makes sure that whoever ends it will see this. The hour is for
-- a consumer whose isolation level hides it all the same. One that has failed keeps its error.
CREATE OR REPLACE FUNCTION tallyhook.hold_back(ids bigint[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    held integer;
BEGIN
    UPDATE tallyhook.outbox SET last_error = coalesce(last_error, 'waiting for an earlier message about the same thing'),
        next_attempt_at = CASE attempts WHEN 0 THEN now() + interval '1 hour' ELSE 'infinity' END
    WHERE id = ANY (ARRAY(
        SELECT o.id FROM unnest(ids) wanted, LATERAL (
            SELECT id, subject FROM tallyhook.outbox
            WHERE id = wanted AND status IS NOT DISTINCT FROM 'pending' AND next_attempt_at <= statement_timestamp()
            FOR UPDATE SKIP LOCKED
        ) o, LATERAL (
            SELECT FROM tallyhook.outbox WHERE status IS NOT DISTINCT FROM 'pending' AND id = (
                SELECT max(id + 0) FROM tallyhook.outbox WHERE subject = o.subject AND status = 'pending' AND id + 0 < o.id)
            FOR SHARE SKIP LOCKED
        ) earlier));
    GET DIAGNOSTICS held = ROW_COUNT;
    RETURN held;
END $$;

-- A claim passes over a few messages that have to wait. Where many stand in front, this holds them back.
-- Returns whether there may be more.
CREATE OR REPLACE FUNCTION tallyhook.clear_the_way() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    recipient record;
    held integer := 0;
BEGIN
    FOR recipient IN
        SELECT * FROM tallyhook.removed_recipients r
        WHERE NOT EXISTS (SELECT FROM tallyhook.recipients WHERE (kind, name) = (r.kind, r.name)) FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM tallyhook.give_up(recipient.kind, recipient.name) FROM tallyhook.next_due(recipient.kind, recipient.name, 1);
        DELETE FROM tallyhook.removed_recipients WHERE (kind, name) = (recipient.kind, recipient.name) AND removed_at < now() - interval '2 days';
    END LOOP;
    FOR recipient IN SELECT kind, name FROM tallyhook.recipients LOOP
        IF (SELECT count(*) FROM tallyhook.next_due(recipient.kind, recipient.name, 200) WHERE tallyhook.is_behind(id, subject)) > 180 THEN
            held := held + tallyhook.hold_back(ARRAY(
                SELECT id FROM tallyhook.next_due(recipient.kind, recipient.name, 2000) WHERE tallyhook.is_behind(id, subject)));
        END IF;
    END LOOP;
    RETURN held >= 100;
END $$;

-- How a message of one subject stands to another. It `is_older` by its news, whatever the order of
-- their rows. It also `is_undone` if both tell of a status, of a purchase, of one plan, or of one alert.
CREATE OR REPLACE FUNCTION tallyhook.compare_news(one text, other text, OUT is_older boolean, OUT is_undone boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    a constant tallyhook.stored_messages := (SELECT m FROM tallyhook.stored_messages m WHERE id = one);
    b constant tallyhook.stored_messages := (SELECT m FROM tallyhook.stored_messages m WHERE id = other);
BEGIN
    IF a.head -> 'object' ? 'version' THEN
        is_older := a.head #> '{object,version}' < b.head #> '{object,version}';
        is_undone := is_older AND a.type LIKE 'became.%' AND b.type LIKE 'became.%' AND a.type <> b.type
            AND a.head #> '{object,kind}' = b.head #> '{object,kind}';
    ELSE
        is_older := a.event_row < 0 AND b.event_row < a.event_row;
        is_undone := is_older AND NOT EXISTS (
            SELECT FROM unnest('{id,plan,name,source,recipient}'::text[]) field
            WHERE a.head -> 'object' -> field IS DISTINCT FROM b.head -> 'object' -> field);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.release_next() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    next record;
    passed record;
BEGIN
    SELECT id, attempts = 0 AND last_error IS NOT NULL OR next_attempt_at = 'infinity' AS is_held INTO next
    FROM tallyhook.outbox WHERE subject = NEW.subject AND status = 'pending' ORDER BY id + 0 LIMIT 1;
    IF next.is_held THEN
        UPDATE tallyhook.outbox SET next_attempt_at = created_at, last_error = CASE WHEN attempts > 0 THEN last_error END
        WHERE id = next.id AND (attempts = 0 OR next_attempt_at = 'infinity');
    END IF;
    -- An earlier message is dead, or was replayed while this one was under way. To send it now could
    -- leave the recipient with the older state.
    IF NEW.status = 'delivered' AND (next.id < NEW.id OR EXISTS (
        SELECT FROM tallyhook.outbox WHERE subject = NEW.subject AND status = 'dead' AND id + 0 < NEW.id
    )) THEN
        FOR passed IN
            SELECT o.*, news.is_undone FROM tallyhook.outbox o, tallyhook.compare_news(o.message_id, NEW.message_id) news
            WHERE subject = NEW.subject AND status = ANY ('{dead,pending}') AND id + 0 < NEW.id AND news.is_older
            FOR UPDATE OF o SKIP LOCKED
        LOOP
            UPDATE tallyhook.outbox SET is_passed = true WHERE id = passed.id AND NOT is_passed;
            CONTINUE WHEN NOT passed.is_undone;
            UPDATE tallyhook.dead_letters SET overtaken = true WHERE outbox_id = passed.id AND NOT overtaken;
            PERFORM tallyhook.fail_message(passed.id, passed.attempts, passed.lease_id,
                'overtaken: a later message went out while this one was being replayed', NULL, true)
            WHERE passed.status = 'pending' AND NOT passed.even_if_overtaken;
        END LOOP;
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER release_next AFTER UPDATE OF status ON tallyhook.outbox
    FOR EACH ROW WHEN (NEW.subject IS NOT NULL AND NEW.status <> 'pending') EXECUTE FUNCTION tallyhook.release_next();

-- A message as one recipient is to get it, less its payload.
CREATE OR REPLACE FUNCTION tallyhook.head_for(message_id text, is_passed boolean) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    m constant tallyhook.stored_messages := (SELECT stored FROM tallyhook.stored_messages stored WHERE id = message_id);
    object constant jsonb := m.head -> 'object';
BEGIN
    -- What is sent from the past is stale if there has been news since.
    IF is_passed OR NOT (m.head ? 'rerun_of' OR m.head ->> 'origin' = 'catch_up') THEN
        NULL;
    ELSIF object ? 'version' THEN
        is_passed := EXISTS (
            SELECT FROM tallyhook.stored_objects WHERE id = object ->> 'id' AND version > (object ->> 'version')::bigint
                AND (source, kind, nullif(account, ''), livemode) IS NOT DISTINCT FROM
                    (m.head ->> 'source', object ->> 'kind', m.head ->> 'account', (m.head ->> 'livemode')::boolean));
    ELSIF object ->> 'kind' = 'access' THEN
        is_passed := CASE WHEN m.type <> 'tallyhook.access.revoked' THEN object END IS DISTINCT FROM (
            SELECT a.object FROM tallyhook.announced_access a WHERE (a.user_id, a.plan) = (m.head ->> 'user_id', m.head #>> '{object,plan}'));
    ELSIF object ->> 'kind' = 'purchase' THEN
        is_passed := EXISTS (
            SELECT FROM tallyhook.announced_purchases a WHERE a.id = object ->> 'id' AND a.source = object ->> 'source'
                AND NOT object @> jsonb_build_object('status', a.status, 'amount_returned', a.amount_returned, 'user_id', a.user_id));
    END IF;
    RETURN CASE WHEN is_passed THEN m.head || '{"stale": true}' ELSE m.head END;
END $$;

-- Erasure finds an entry of the audit log through its event. One about a message that has no event names
-- its object instead, or, with no object, keeps no error text.
CREATE OR REPLACE FUNCTION tallyhook.eventless_details(message_id text) RETURNS jsonb LANGUAGE sql STABLE
RETURN coalesce((
    SELECT CASE WHEN head -> 'object' ? 'id'
        THEN jsonb_build_object('object_id', coalesce(head #>> '{object,order_id}', head #>> '{object,id}'))
        ELSE '{"error": null}' END
    FROM tallyhook.stored_messages WHERE id = message_id AND event_row < 0), '{}');

-- Ends an attempt as failed. With no `retry_in` the message becomes a dead letter. Returns false if
-- somebody else has taken the message over.
CREATE OR REPLACE FUNCTION tallyhook.fail_message(
    outbox_id bigint, attempt integer, lease bigint, error text, retry_in interval, is_overtaken boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    failed tallyhook.outbox;
BEGIN
    UPDATE tallyhook.outbox SET last_error = error, lease_id = NULL,
        status = CASE WHEN retry_in IS NULL THEN 'dead' ELSE 'pending' END,
        next_attempt_at = clock_timestamp() + coalesce(retry_in, '0')
    WHERE id = outbox_id AND (status, attempts, lease_id) IS NOT DISTINCT FROM ('pending', attempt, lease)
    RETURNING * INTO failed;
    IF failed.status = 'dead' THEN
        INSERT INTO tallyhook.dead_letters
            (source, event_id, type, handler, destination, queue, attempts, last_error, event_row, outbox_id, overtaken)
        SELECT head ->> 'source', head ->> 'event_id', type, failed.handler, failed.destination, failed.queue, attempt, error,
            failed.event_row, failed.id, is_overtaken OR failed.even_if_overtaken AND failed.is_passed
        FROM tallyhook.stored_messages WHERE id = failed.message_id
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN failed.id IS NOT NULL;
END $$;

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
    FROM tallyhook.outbox WHERE status = 'pending' AND handler IS NOT NULL
    UNION ALL
    SELECT 'queue', queue, status, created_at, CASE WHEN attempts > 0 THEN last_error END
    FROM tallyhook.outbox WHERE status = 'pending' AND queue IS NOT NULL
    UNION ALL
    SELECT CASE WHEN handler IS NOT NULL THEN 'handler' WHEN queue IS NOT NULL THEN 'queue' ELSE 'destination' END,
        coalesce(handler, queue, destination), 'dead', died_at, last_error
    FROM tallyhook.dead_letters WHERE coalesce(handler, queue, destination) IS NOT NULL
    UNION ALL SELECT kind, name, NULL, NULL, NULL FROM tallyhook.registered_recipients
    UNION ALL SELECT 'handler', name, NULL, NULL, NULL FROM tallyhook.handlers
    UNION ALL SELECT 'queue', name, NULL, NULL, NULL FROM tallyhook.stored_queues
) open(kind, recipient, status, created_at, last_error)
GROUP BY kind, recipient;
