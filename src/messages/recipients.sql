-- Who wants which messages.

-- When a running replica last had each destination and Rust handler. The previous release says so in `destinations`.
CREATE OR REPLACE VIEW tallyhook.attendance AS
SELECT kind, name, greatest(max(attended_at), (
    SELECT attended_at FROM tallyhook.destinations WHERE kind = 'destination' AND destination = name)) + interval '6 seconds' AS until
FROM tallyhook.registered_recipients GROUP BY kind, name;

CREATE OR REPLACE VIEW tallyhook.attended_destinations AS
SELECT name AS destination FROM tallyhook.attendance WHERE kind = 'destination' AND until > now();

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

-- A list of patterns as `LIKE` takes them: those for announcements, or all. `messages::message` has the same rules.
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
    UPDATE tallyhook.jobs SET status = 'resolved', last_error = why, subject = NULL WHERE id = ANY (ARRAY(
        SELECT id FROM tallyhook.pending_jobs WHERE recipient = of_kind || ':' || of_name FOR UPDATE SKIP LOCKED));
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
            PERFORM tallyhook.start_announcing(true);
        ELSIF NOT ('tallyhook.alert.raised' LIKE one OR 'tallyhook.alert.cleared' LIKE one) THEN
            RAISE WARNING 'a part of the pattern % matches none of tallyhook''s own messages', pattern;
        END IF;
    END LOOP;
END $$;

-- Returns whether there may be more to do.
CREATE OR REPLACE FUNCTION tallyhook.clear_the_way() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    removed record;
BEGIN
    FOR removed IN
        SELECT * FROM tallyhook.removed_recipients r
        WHERE NOT EXISTS (SELECT FROM tallyhook.recipients WHERE (kind, name) = (r.kind, r.name)) FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM tallyhook.give_up(removed.kind, removed.name)
        FROM tallyhook.due_jobs WHERE recipient = removed.kind || ':' || removed.name LIMIT 1;
        DELETE FROM tallyhook.removed_recipients WHERE (kind, name) = (removed.kind, removed.name) AND removed_at < now() - interval '2 days';
    END LOOP;
    RETURN (SELECT bool_or(tallyhook.hold_back(recipient, alone)) FROM tallyhook.due_recipients) IS TRUE;
END $$;
