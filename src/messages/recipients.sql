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
SELECT CASE WHEN has_been_live THEN once_live END AS livemode, has_been_live, once_live
FROM tallyhook.stored_policy, nullif(NOT test_mode, false) once_live,
    LATERAL (SELECT EXISTS (SELECT FROM tallyhook.went_live WHERE only_row)) live(has_been_live)
WHERE only_row;

-- While replicas disagree about a destination or a Rust handler, it has a row for each version, and
-- gets whatever any of them wants. A handler that `is_inside` runs in its event's transaction.
CREATE OR REPLACE VIEW tallyhook.stated_recipients AS
SELECT 'handler' AS kind, name, pattern, livemode, CASE WHEN source IS NOT NULL THEN ARRAY[source] END AS sources,
    NULL::text[] AS origins, false AS is_relay, true AS is_ordered, function, NOT after_commit AS is_inside, paused,
    now() AS attended_at
FROM tallyhook.handlers
UNION ALL
SELECT 'queue', name, pattern, livemode, CASE WHEN source IS NOT NULL THEN ARRAY[source] END, NULL, false, true, NULL, false, false, now()
FROM tallyhook.stored_queues
UNION ALL
SELECT kind, name, pattern, livemode, sources, origins, is_relay, is_ordered, NULL, false, false, attended_at
FROM tallyhook.registered_recipients
WHERE kind <> 'handler' OR name NOT IN (SELECT name FROM tallyhook.handlers);

CREATE OR REPLACE VIEW tallyhook.recipients AS
SELECT DISTINCT ON (kind, name) kind, name, pattern, coalesce(livemode, (SELECT livemode FROM tallyhook.usual_mode)) AS livemode,
    sources, origins, is_relay, is_ordered
FROM tallyhook.stated_recipients ORDER BY kind, name, attended_at DESC;

CREATE OR REPLACE FUNCTION tallyhook.patterns_in(list text) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN array_remove(regexp_split_to_array(btrim(list, E' \t\r\n'), '\s*,\s*'), '');

-- The patterns as `LIKE` takes them: those for announcements, or all. A bare `*` is not for
-- announcements, since programs that use it expect every message to have an event.
CREATE OR REPLACE FUNCTION tallyhook.like_patterns(list text, for_announcements boolean) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(
    SELECT replace(regexp_replace(one, '([\\%_])', '\\\1', 'g'), '*', '%') FROM unnest(tallyhook.patterns_in(list)) one
    WHERE NOT for_announcements OR one LIKE 'tallyhook.%');

-- All who may want a message. `own` are the calling replica's destinations and Rust handlers, which
-- count even if it has been slow to register them again. `is_live` says that it is applying a live event.
CREATE OR REPLACE FUNCTION tallyhook.routes(own json, is_live boolean) RETURNS TABLE (recipient tallyhook.recipients,
    patterns text[], function text, is_inside boolean, paused boolean, is_own boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT (kind, name, pattern, coalesce(r.livemode, usual.livemode, CASE WHEN is_live THEN once_live END),
            sources, origins, is_relay, is_ordered)::tallyhook.recipients,
        tallyhook.patterns_in(pattern), function, is_inside, paused IS TRUE, ordinality IS NOT NULL
    FROM tallyhook.usual_mode usual, (
        SELECT * FROM json_populate_recordset(NULL::tallyhook.stated_recipients, own) WITH ORDINALITY
        UNION ALL SELECT *, NULL FROM tallyhook.stated_recipients
    ) r
    ORDER BY function IS NULL, ordinality, kind, name;
END;

-- The same for a worker, which tests each new message's type, source and mode against them.
CREATE OR REPLACE FUNCTION tallyhook.routes_as_json(own json, is_live boolean) RETURNS TABLE (routes json) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT to_json(ARRAY(SELECT r FROM (SELECT (recipient).*, patterns, function, is_inside, paused, is_own FROM tallyhook.routes(own, is_live)) r));
END;

-- Whether a recipient wants a stored message. `patterns` and `ours` are its `like_patterns`.
CREATE OR REPLACE FUNCTION tallyhook.wants(
    r tallyhook.recipients, patterns text[], ours text[], type text, source text, livemode boolean, event_origin text
) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE WHEN event_origin IS NULL AND type LIKE 'tallyhook.%' THEN
        -- A user's access and a shop's order come from all sources together, and an alert is of neither mode.
        type LIKE ANY (ours) AND (r.livemode = livemode OR type LIKE 'tallyhook.alert.%') IS NOT FALSE
            AND (source = ANY (r.sources) OR source = '' OR type LIKE ANY ('{tallyhook.access.%,tallyhook.shop_order.%}')) IS NOT FALSE
    ELSE type LIKE ANY (patterns) AND (r.livemode = livemode AND source = ANY (r.sources) AND event_origin = ANY (r.origins)) IS NOT FALSE
    END AND NOT (r.is_relay AND (event_origin IS NULL OR type LIKE ANY ('{changed.%,became.%}')));

-- Announcements about access and purchases cost something, so they begin when somebody asks for them.
CREATE OR REPLACE FUNCTION tallyhook.asks_for_access(pattern text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN EXISTS (
    SELECT FROM unnest(tallyhook.announcement_types()) type
    WHERE type NOT LIKE 'tallyhook.alert.%' AND type LIKE ANY (tallyhook.like_patterns(pattern, true)));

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
    PERFORM tallyhook.start_announcing(true) WHERE tallyhook.asks_for_access(pattern);
    IF EXISTS (
        SELECT FROM unnest(tallyhook.like_patterns(pattern, true)) one
        WHERE NOT EXISTS (SELECT FROM unnest(tallyhook.announcement_types()) type WHERE type LIKE one)
    ) THEN
        RAISE WARNING 'a part of the pattern % matches none of tallyhook''s own messages', pattern;
    END IF;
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
