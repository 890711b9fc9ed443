-- What leaves: messages, the handlers and destinations that want them, and what failed.

CREATE TABLE tallyhook.handlers (
    name text PRIMARY KEY,
    pattern text NOT NULL,
    function text NOT NULL,
    paused boolean NOT NULL DEFAULT false
);

-- Each worker vouches for the destinations in its config, every two seconds.
CREATE TABLE tallyhook.destinations (
    destination text PRIMARY KEY,
    attended_at timestamptz NOT NULL
);

CREATE VIEW tallyhook.attended_destinations AS
SELECT destination FROM tallyhook.destinations WHERE attended_at > now() - interval '6 seconds';

CREATE TABLE tallyhook.stored_messages (
    id text PRIMARY KEY,
    event_row bigint NOT NULL,
    type text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- The message without its payload, which the event already holds.
    head jsonb NOT NULL
);
CREATE INDEX messages_by_event ON tallyhook.stored_messages (event_row);

CREATE VIEW tallyhook.messages AS
SELECT m.id, m.type, e.source, e.event_id, m.created_at,
    m.head || jsonb_build_object('payload', e.payload::jsonb) AS message
FROM tallyhook.stored_messages m
JOIN tallyhook.events e ON e.id = m.event_row;

-- Messages on their way to a destination, or waiting for a paused handler.
CREATE TABLE tallyhook.outbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    destination text,
    handler text,
    message_id text NOT NULL,
    event_row bigint NOT NULL,
    status text NOT NULL DEFAULT 'pending',
    attempts integer NOT NULL DEFAULT 0,
    last_error text,
    created_at timestamptz NOT NULL DEFAULT now(),
    next_attempt_at timestamptz NOT NULL DEFAULT now(),
    delivered_at timestamptz,
    lease_id bigint,
    CONSTRAINT one_recipient CHECK (num_nonnulls(destination, handler) = 1),
    CONSTRAINT known_status CHECK (status IN ('pending', 'delivered', 'dead', 'resolved'))
) WITH (
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 50000,
    vacuum_index_cleanup = on
);
CREATE INDEX outbox_to_destinations ON tallyhook.outbox (destination, next_attempt_at, id)
    WHERE status = 'pending' AND destination IS NOT NULL;
CREATE INDEX outbox_to_handlers ON tallyhook.outbox (handler, next_attempt_at, id)
    WHERE status = 'pending' AND handler IS NOT NULL;
CREATE INDEX outbox_by_event ON tallyhook.outbox (event_row);

CREATE VIEW tallyhook.deliveries AS
SELECT id, destination, message_id, status, attempts,
    CASE WHEN status = 'pending' AND destination NOT IN (TABLE tallyhook.attended_destinations)
        THEN 'waiting: no running worker has this destination in its config'
        ELSE last_error
    END AS last_error,
    created_at, next_attempt_at, delivered_at
FROM tallyhook.outbox WHERE destination IS NOT NULL;

CREATE VIEW tallyhook.waiting_messages AS
SELECT handler, message_id, attempts, last_error, created_at, next_attempt_at
FROM tallyhook.outbox WHERE handler IS NOT NULL AND status = 'pending';

CREATE TABLE tallyhook.dead_letters (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    source text NOT NULL,
    event_id text NOT NULL,
    type text NOT NULL,
    handler text,
    destination text,
    attempts integer NOT NULL,
    last_error text NOT NULL,
    died_at timestamptz NOT NULL DEFAULT now(),
    event_row bigint NOT NULL,
    outbox_id bigint UNIQUE
);
CREATE UNIQUE INDEX one_letter_per_event ON tallyhook.dead_letters (event_row)
    WHERE outbox_id IS NULL;

CREATE TABLE tallyhook.audit_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor text NOT NULL,
    action text NOT NULL,
    source text,
    event_id text,
    note text,
    details jsonb NOT NULL
);
CREATE INDEX audit_by_event ON tallyhook.audit_log (event_id);

-- The actor is the caller's role, which cannot be faked. `tallyhook.via` only adds the tool.
CREATE FUNCTION tallyhook.audit(action text, source text, event_id text, note text, details jsonb)
RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.audit_log (actor, action, source, event_id, note, details)
    VALUES (
        coalesce(nullif(current_setting('role'), 'none'), session_user::text)
            || coalesce(' via ' || nullif(current_setting('tallyhook.via', true), ''), ''),
        action, source, event_id, note, jsonb_strip_nulls(details)
    );
END;

-- The name goes through the catalog, so whatever `handlers.function` holds stays a name.
CREATE FUNCTION tallyhook.run_handler(function text, message jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT %s($1)', (function || '(jsonb)')::regprocedure::regproc) USING message;
END $$;

-- Runs with the caller's rights: a handler runs as the server's role, so only those who may
-- write `handlers` may add one.
CREATE FUNCTION tallyhook.add_handler(name text, pattern text, function text) RETURNS void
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
    PERFORM tallyhook.audit('add_handler', NULL, NULL, NULL,
        jsonb_build_object('handler', name, 'pattern', pattern, 'function', qualified));
END $$;

CREATE FUNCTION tallyhook.remove_handler(name text) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE FUNCTION tallyhook.set_paused(name text, paused boolean, action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tallyhook.handlers h SET paused = set_paused.paused WHERE h.name = set_paused.name;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no handler named %', name USING ERRCODE = 'no_data_found';
    END IF;
    PERFORM tallyhook.audit(action, NULL, NULL, NULL, jsonb_build_object('handler', name));
END $$;

CREATE FUNCTION tallyhook.pause_handler(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.set_paused(name, true, 'pause_handler');
    -- Events that are backing off from this handler can commit now.
    UPDATE tallyhook.events SET next_attempt_at = now()
    WHERE id IN (
        SELECT id FROM tallyhook.events
        WHERE status = 'pending' AND alone AND starts_with(last_error, 'handler ' || name || ':')
        FOR UPDATE SKIP LOCKED
    );
END $$;

CREATE FUNCTION tallyhook.resume_handler(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.set_paused(name, false, 'resume_handler');

-- Closes a dead letter, and gives the status `next` to what it stood for.
CREATE FUNCTION tallyhook.close_letter(letter_id bigint, next text, action text, note text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    letter tallyhook.dead_letters;
    again boolean := next = 'pending';
BEGIN
    DELETE FROM tallyhook.dead_letters WHERE id = letter_id RETURNING * INTO letter;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no open dead letter with id %', letter_id
            USING ERRCODE = 'no_data_found';
    END IF;
    IF letter.outbox_id IS NULL THEN
        UPDATE tallyhook.events SET status = next, alone = true, next_attempt_at = now(),
            attempts = CASE WHEN again THEN 0 ELSE attempts END,
            -- Without a payload, the error is the only record of why there is none.
            last_error = CASE WHEN NOT again OR payload IS NULL THEN last_error END
        WHERE id = letter.event_row AND status = 'dead';
    ELSE
        UPDATE tallyhook.outbox SET status = next, next_attempt_at = now(),
            attempts = CASE WHEN again THEN 0 ELSE attempts END
        WHERE id = letter.outbox_id AND status = 'dead';
    END IF;
    PERFORM tallyhook.audit(action, letter.source, letter.event_id, note, jsonb_build_object(
        'dead_letter_id', letter.id, 'type', letter.type, 'handler', letter.handler,
        'destination', letter.destination, 'attempts', letter.attempts, 'error', letter.last_error));
END $$;

CREATE FUNCTION tallyhook.replay(dead_letter_id bigint, note text DEFAULT NULL) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.close_letter(dead_letter_id, 'pending', 'replay', note);

CREATE FUNCTION tallyhook.resolve(dead_letter_id bigint, note text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.close_letter(dead_letter_id, 'resolved', 'resolve', note);

CREATE FUNCTION tallyhook.retry_now(id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    event record;
BEGIN
    SELECT e.source, e.event_id, e.status, e.last_error INTO event
    FROM tallyhook.events e WHERE e.id = retry_now.id FOR UPDATE;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no event with id %', id USING ERRCODE = 'no_data_found';
    END IF;
    -- Not an error: in bulk use, a worker may just have finished it.
    IF event.status <> 'pending' THEN
        RETURN false;
    END IF;
    UPDATE tallyhook.events e SET next_attempt_at = now() WHERE e.id = retry_now.id;
    PERFORM tallyhook.audit('retry_now', event.source, event.event_id, NULL,
        jsonb_build_object('error', event.last_error));
    RETURN true;
END $$;

CREATE FUNCTION tallyhook.redeliver(id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery record;
BEGIN
    -- Keeps retention off its event.
    PERFORM FROM tallyhook.events e
    WHERE e.id = (SELECT event_row FROM tallyhook.outbox o WHERE o.id = redeliver.id) FOR SHARE;
    SELECT o.destination, o.message_id, o.last_error, e.source, e.event_id INTO delivery
    FROM tallyhook.outbox o JOIN tallyhook.events e ON e.id = o.event_row
    WHERE o.id = redeliver.id AND o.destination IS NOT NULL FOR UPDATE OF o;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no delivery with id %', id USING ERRCODE = 'no_data_found';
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
