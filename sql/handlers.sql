-- SQL handlers: adding, pausing and calling them.

-- Format 1 calls this. The name goes through the catalog, so whatever `handlers.function` holds stays a name.
CREATE OR REPLACE FUNCTION tallyhook.run_handler(function text, message jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT %s($1)', (function || '(jsonb)')::regprocedure::regproc) USING message;
END $$;

-- Calls each function with its message. An event's payload is passed once, however many messages
-- carry it. Each starts with the session's own settings, whatever the caller or a handler has set.
CREATE OR REPLACE FUNCTION tallyhook.run_handlers(
    functions text[], heads text[], payload_numbers integer[], payloads text[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    statement_limit constant text := current_setting('statement_timeout');
    idle_limit constant text := current_setting('idle_in_transaction_session_timeout');
    call record;
BEGIN
    RESET ALL;
    FOR call IN
        SELECT format('SELECT %s($1)', (function || '(jsonb)')::regprocedure::regproc) AS statement, head, payload_number
        FROM unnest(functions, heads, payload_numbers) calls(function, head, payload_number)
    LOOP
        -- Joining them as `jsonb` would take the payload apart and build it again, twice.
        EXECUTE call.statement USING
            (left(call.head, -1) || ',"payload":' || coalesce(payloads[call.payload_number], 'null') || '}')::jsonb;
        RESET SESSION AUTHORIZATION;
        RESET ROLE;
        RESET ALL;
    END LOOP;
    PERFORM set_config('statement_timeout', statement_limit, true),
        set_config('idle_in_transaction_session_timeout', idle_limit, true);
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
    -- What waited while it was paused was kept in order by running one at a time.
    UPDATE tallyhook.outbox o
    SET subject = tallyhook.subject_of('handler', name, (SELECT head FROM tallyhook.stored_messages WHERE id = o.message_id))
    WHERE after_commit AND handler = name AND status = 'pending' AND subject IS NULL;
    PERFORM tallyhook.audit('add_handler', NULL, NULL, NULL, jsonb_build_object('handler', name, 'pattern', pattern,
        'function', qualified, 'after_commit', after_commit, 'livemode', livemode, 'source', source));
END $$;

CALL tallyhook.retire('add_handler', 'text, text, text', 'text, text, text, boolean, boolean, text', $sql$
    CREATE OR REPLACE FUNCTION tallyhook.add_handler_format_1(name text, pattern text, function text) RETURNS void
    LANGUAGE sql RETURN tallyhook.add_handler(name, pattern, function)
$sql$);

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
    -- Events that are backing off from this handler can commit now. Format 1 did not record which
    -- handler failed, so its events are tried as well.
    UPDATE tallyhook.events SET next_attempt_at = now()
    WHERE id IN (
        SELECT id FROM tallyhook.events
        WHERE status = 'pending' AND alone AND last_error IS NOT NULL AND coalesce(failed_handler = name, true)
        FOR UPDATE SKIP LOCKED
    );
END $$;

CREATE OR REPLACE FUNCTION tallyhook.resume_handler(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.set_paused(name, false, 'resume_handler');
