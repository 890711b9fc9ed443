-- SQL handlers: adding, pausing and calling them.

-- Undoes what the caller or a handler has set. `RESET ALL` leaves the two roles alone.
CREATE OR REPLACE FUNCTION tallyhook.reset_session() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RESET SESSION AUTHORIZATION;
    RESET ROLE;
    RESET ALL;
END $$;

-- Parsing a payload costs more than most handlers do. A function cannot miss it if its source only
-- ever picks other fields from its argument, as in `message ->> 'user_id'`. Any doubt gives true.
CREATE OR REPLACE FUNCTION tallyhook.may_read_payload(function text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT lanname NOT IN ('sql', 'plpgsql') OR prosrc = '' OR argument !~ '^[a-z_0-9]+$' OR prosrc ~* 'payload|u&'
            OR prosrc ~* format($re$(\$0*1\M|\m%s\M)(?!\s*(->>?\s*'\w+'|#>>?\s*'\{\w+[\w, ]*\}')(?!\s*['-]))$re$, argument)
        FROM pg_proc p JOIN pg_language l ON l.oid = prolang, coalesce(nullif(proargnames[1], ''), 'message') argument
        WHERE p.oid = (function || '(jsonb)')::regprocedure AND proargmodes IS NULL) IS NOT FALSE;
END $$;

-- Calls each function with its message, in order. A payload is read from its event, unless it is `given`.
CREATE OR REPLACE FUNCTION tallyhook.run_handlers(functions text[], heads jsonb[], event_rows bigint[], given text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names constant text[] := ARRAY(SELECT DISTINCT unnest(functions));
    spared constant text[] := ARRAY(SELECT name FROM unnest(names) name WHERE NOT tallyhook.may_read_payload(name));
    -- The names go through the catalog, so whatever `handlers.function` holds stays a name.
    calls constant text := string_agg(format('WHEN %L THEN ARRAY(SELECT %s(message) IS NULL FROM %s message)',
        name, (name || '(jsonb)')::regprocedure::regproc, CASE WHEN name = ANY (spared) THEN 'CAST(head AS jsonb)' ELSE
            'tallyhook.with_payload(head::text, coalesce(given, (SELECT payload::text FROM tallyhook.events WHERE id = event_row)))' END
    ), ' ') FROM unnest(names) name;
    -- Only a volatile function that is not inlined sees what earlier calls in its statement have written.
    at_once constant integer := CASE WHEN bool_and(provolatile = 'v' AND lanname <> 'sql') THEN cardinality(functions) ELSE 1 END
        FROM pg_proc JOIN pg_language l ON l.oid = prolang
        WHERE pg_proc.oid = ANY (ARRAY(SELECT (name || '(jsonb)')::regprocedure FROM unnest(names) name));
BEGIN
    PERFORM tallyhook.reset_session();
    FOR start IN 1 .. cardinality(functions) BY at_once LOOP
        EXECUTE format('SELECT CASE name %s END, tallyhook.reset_session() FROM unnest($1, $2, $3, $4) c(name, head, event_row, given)', calls)
        USING functions[start:start + at_once - 1], heads[start:start + at_once - 1], event_rows[start:start + at_once - 1],
            given[start:start + at_once - 1];
    END LOOP;
    IF EXISTS (SELECT FROM unnest(spared) name WHERE tallyhook.may_read_payload(name)) THEN
        RAISE serialization_failure USING MESSAGE = 'a handler was replaced while it ran';
    END IF;
END $$;

-- The same for a handler's jobs, whose messages never leave the database.
CREATE OR REPLACE FUNCTION tallyhook.run_messages(of_handler text, ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tallyhook.run_handlers(array_agg(function), array_agg(head), array_agg(event_row), NULL) FROM (
        SELECT (SELECT function FROM tallyhook.handlers WHERE name = of_handler), m.head, j.event_row
        FROM tallyhook.jobs j, tallyhook.message_of(j.message_id, j.is_passed) m WHERE j.id = ANY (ids) ORDER BY j.id
    ) calls HAVING count(*) > 0;
END $$;

-- They would escape `statement_timeout` at COMMIT.
CREATE OR REPLACE FUNCTION tallyhook.fire_deferred_triggers() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
END $$;

-- A cursor over this stays open while Rust handlers run. COMMIT would have to read it, and fails.
CREATE OR REPLACE FUNCTION tallyhook.refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'a handler must not commit the event''s transaction';
END $$;

-- Runs with the caller's rights: a handler runs as the server's role, so only those who may
-- write `handlers` may add one.
CREATE OR REPLACE FUNCTION tallyhook.add_handler(
    name text, pattern text, function text, after_commit boolean DEFAULT NULL, livemode boolean DEFAULT NULL,
    source text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    bare text := regexp_replace(function, '\s*\(\s*jsonb\s*\)\s*$', '', 'i');
    qualified text;
BEGIN
    IF coalesce(btrim(name), '') = '' OR coalesce(btrim(pattern), '') = '' THEN
        RAISE EXCEPTION 'a handler needs a name and a pattern, such as became.checkout.paid';
    END IF;
    SELECT format('%I.%I', n.nspname, p.proname) INTO qualified
    FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
    WHERE p.oid = CASE WHEN bare !~ '\(' THEN to_regprocedure(bare || '(jsonb)') END
        AND p.prokind = 'f' AND n.oid <> pg_my_temp_schema();
    IF qualified IS NULL THEN
        RAISE EXCEPTION 'function %(jsonb) does not exist', bare USING
            ERRCODE = 'undefined_function',
            HINT = 'A handler is a function, not a procedure, whose one argument is of type jsonb.';
    END IF;
    after_commit := coalesce(after_commit, (SELECT h.after_commit FROM tallyhook.handlers h WHERE h.name = add_handler.name), true);
    PERFORM tallyhook.subscribe('handler', name, pattern, source);
    INSERT INTO tallyhook.handlers (name, pattern, function, after_commit, livemode, source)
    VALUES (name, btrim(pattern), qualified, after_commit, livemode, source)
    ON CONFLICT ON CONSTRAINT handlers_pkey DO UPDATE SET pattern = excluded.pattern, function = excluded.function,
        after_commit = excluded.after_commit, livemode = excluded.livemode, source = excluded.source;
    -- What waited while it ran inside events was all in one order.
    UPDATE tallyhook.jobs j
    SET subject = tallyhook.subject_of('handler', name, (SELECT head FROM tallyhook.stored_messages WHERE id = j.message_id), true),
        next_attempt_at = CASE WHEN is_held THEN created_at ELSE next_attempt_at END, is_held = false
    WHERE after_commit AND id = ANY (ARRAY(
        SELECT id FROM tallyhook.pending_jobs
        WHERE recipient = 'handler:' || name AND nullif(subject, tallyhook.subject_of('handler', name, NULL, false)) IS NULL));
    PERFORM tallyhook.audit('add_handler', NULL, NULL, NULL, jsonb_build_object('handler', name, 'pattern', pattern,
        'function', qualified, 'after_commit', after_commit, 'livemode', livemode, 'source', source));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_handler(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tallyhook.handlers h WHERE h.name = remove_handler.name;
    IF NOT FOUND THEN
        PERFORM tallyhook.unregister('handler', name);
    END IF;
    PERFORM tallyhook.unsubscribe('handler', name);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.set_paused(name text, paused boolean, action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tallyhook.handlers h SET paused = set_paused.paused WHERE h.name = set_paused.name;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no handler named %', name USING ERRCODE = 'no_data_found';
    END IF;
    PERFORM tallyhook.audit(action, NULL, NULL, NULL, jsonb_build_object('handler', name));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.pause_handler(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.set_paused(name, true, 'pause_handler');
    -- Events that are backing off from this handler can commit now.
    UPDATE tallyhook.jobs SET next_attempt_at = now() WHERE id = ANY (ARRAY(
        SELECT id FROM tallyhook.pending_jobs WHERE handlers ? name AND attempts > 0 AND subject IS NULL FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.resume_handler(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.set_paused(name, false, 'resume_handler');
