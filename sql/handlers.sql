-- Messages, and the handlers and destinations that are given them.

-- The actor is the caller's role, which cannot be faked. `tallyhook.via` only adds the tool.
CREATE OR REPLACE FUNCTION tallyhook.audit(action text, source text, event_id text, note text, details jsonb)
RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.audit_log (actor, action, source, event_id, note, details)
    VALUES (
        coalesce(nullif(current_setting('role'), 'none'), session_user::text)
            || coalesce(' via ' || nullif(current_setting('tallyhook.via', true), ''), ''),
        action, source, event_id, note, jsonb_strip_nulls(details)
    );
END;

CREATE OR REPLACE VIEW tallyhook.messages AS
SELECT m.id, m.type, e.source, e.event_id, m.created_at,
    m.head || jsonb_build_object('payload', e.payload::jsonb) AS message
FROM tallyhook.stored_messages m
JOIN tallyhook.events e ON e.id = m.event_row
UNION ALL
SELECT id, type, head ->> 'source', head ->> 'event_id', created_at, head || '{"payload": null}'
FROM tallyhook.stored_messages WHERE event_row < 0;

-- Whether a message must wait for an earlier one of its subject to the same recipient.
CREATE OR REPLACE FUNCTION tallyhook.is_behind(outbox_id bigint, of_subject text, to_handler text, to_destination text)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF of_subject IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM tallyhook.outbox WHERE subject = of_subject AND status = 'pending' AND id + 0 < outbox_id
            AND (handler, destination) IS NOT DISTINCT FROM (to_handler, to_destination));
END $$;

-- Whether two announcements of one subject are about the same purchase, or the same plan.
CREATE OR REPLACE FUNCTION tallyhook.have_one_topic(one text, other text) RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT head #> '{object,plan}' FROM tallyhook.stored_messages WHERE id = one)
    IS NOT DISTINCT FROM (SELECT head #> '{object,plan}' FROM tallyhook.stored_messages WHERE id = other);

-- A message as one recipient is to get it, less its payload.
CREATE OR REPLACE FUNCTION tallyhook.head_for(head jsonb, event_row bigint, even_if_overtaken boolean) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN even_if_overtaken AND event_row < 0 THEN head || '{"stale": true}' ELSE head END;

-- The trigger `release_next` ends the wait. It can miss one that begins at that very moment, so the
-- message is also looked at again, ever less often.
CREATE OR REPLACE FUNCTION tallyhook.held_back(created_at timestamptz, OUT why text, OUT until timestamptz)
LANGUAGE sql STABLE
RETURN ('waiting for an earlier message about the same user or purchase'::text,
    now() + least(now() - created_at + '1 second', '5 minutes'));

CREATE OR REPLACE VIEW tallyhook.attended_destinations AS
SELECT destination FROM tallyhook.destinations WHERE attended_at > now() - interval '6 seconds';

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

-- The name goes through the catalog, so whatever `handlers.function` holds stays a name.
CREATE OR REPLACE FUNCTION tallyhook.run_handler(function text, message jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT %s($1)', (function || '(jsonb)')::regprocedure::regproc) USING message;
END $$;

-- Calls each function with its message. An event's payload is passed once, however many messages
-- carry it. Whatever a handler sets is undone before the next.
CREATE OR REPLACE FUNCTION tallyhook.run_handlers(
    functions text[], heads jsonb[], payload_numbers integer[], payloads jsonb[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    statement_limit constant text := current_setting('statement_timeout');
    idle_limit constant text := current_setting('idle_in_transaction_session_timeout');
BEGIN
    FOR number IN 1 .. cardinality(functions) LOOP
        PERFORM tallyhook.run_handler(
            functions[number], heads[number] || jsonb_build_object('payload', payloads[payload_numbers[number]]));
        RESET SESSION AUTHORIZATION;
        RESET ROLE;
        RESET ALL;
    END LOOP;
    PERFORM set_config('statement_timeout', statement_limit, true),
        set_config('idle_in_transaction_session_timeout', idle_limit, true);
END $$;

-- A cursor over this stays open while Rust handlers run. COMMIT would have to read it, and fails.
CREATE OR REPLACE FUNCTION tallyhook.refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'a handler must not commit the event''s transaction';
END $$;

-- Runs with the caller's rights: a handler runs as the server's role, so only those who may
-- write `handlers` may add one.
CREATE OR REPLACE FUNCTION tallyhook.add_handler(name text, pattern text, function text) RETURNS void
LANGUAGE plpgsql AS $$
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
    INSERT INTO tallyhook.handlers (name, pattern, function) VALUES (name, btrim(pattern), qualified)
    ON CONFLICT ON CONSTRAINT handlers_pkey
    DO UPDATE SET pattern = excluded.pattern, function = excluded.function;
    IF btrim(pattern) LIKE 'tallyhook.%' THEN
        PERFORM tallyhook.start_announcing();
    END IF;
    PERFORM tallyhook.audit('add_handler', NULL, NULL, NULL,
        jsonb_build_object('handler', name, 'pattern', pattern, 'function', qualified));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_handler(name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dropped bigint;
BEGIN
    DELETE FROM tallyhook.handlers h WHERE h.name = remove_handler.name;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no handler named %', name USING ERRCODE = 'no_data_found';
    END IF;
    UPDATE tallyhook.outbox SET status = 'resolved', last_error = 'The handler was removed'
    WHERE handler = name AND status = 'pending';
    GET DIAGNOSTICS dropped = ROW_COUNT;
    -- Nothing could run these if they were replayed.
    PERFORM tallyhook.resolve(id, 'The handler was removed') FROM tallyhook.dead_letters
    WHERE handler = name AND outbox_id IS NOT NULL;
    PERFORM tallyhook.audit('remove_handler', NULL, NULL, NULL,
        jsonb_build_object('handler', name, 'waiting_messages', dropped));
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

CREATE OR REPLACE FUNCTION tallyhook.redeliver(id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery record;
BEGIN
    -- Keeps retention off its event.
    PERFORM FROM tallyhook.events e
    WHERE e.id = (SELECT event_row FROM tallyhook.outbox o WHERE o.id = redeliver.id) FOR SHARE;
    SELECT o.destination, o.message_id, o.last_error, m.head ->> 'source' AS source, m.head ->> 'event_id' AS event_id
    INTO delivery FROM tallyhook.outbox o JOIN tallyhook.stored_messages m ON m.id = o.message_id
    WHERE o.id = redeliver.id AND o.destination IS NOT NULL FOR UPDATE OF o;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no delivery with id %', id USING ERRCODE = 'no_data_found';
    END IF;
    -- Not an error, so that redelivering many still sends the others.
    IF EXISTS (SELECT FROM tallyhook.dead_letters WHERE outbox_id = redeliver.id AND overtaken AND event_row < 0) OR EXISTS (
        SELECT FROM tallyhook.outbox o JOIN tallyhook.outbox later USING (subject, destination)
        WHERE o.id = redeliver.id AND o.event_row < 0 AND later.id > o.id AND later.status = 'delivered'
            AND tallyhook.have_one_topic(o.message_id, later.message_id)
    ) THEN
        RAISE NOTICE 'delivery % is not sent, because the destination has had later news', id;
        RETURN;
    END IF;
    DELETE FROM tallyhook.dead_letters WHERE outbox_id = redeliver.id;
    -- Dropping the lease fences off an attempt in flight.
    UPDATE tallyhook.outbox o SET status = 'pending', next_attempt_at = now(), lease_id = NULL,
        attempts = CASE WHEN o.status = 'pending' THEN o.attempts ELSE 0 END
    WHERE o.id = redeliver.id;
    PERFORM tallyhook.audit('redeliver', delivery.source, delivery.event_id, NULL,
        jsonb_build_object('destination', delivery.destination, 'message_id', delivery.message_id,
            'error', delivery.last_error));
END $$;
