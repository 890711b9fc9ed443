-- Closing dead letters. A function keeps its plans, and one made while a table was small would read
-- it whole for each letter of a bulk replay, so these turn `enable_seqscan` off.

-- The handler without which a dead event can be applied, if there is one. One that ends its process
-- leaves no name, but the event lists those that it reached. '' stands for one of several.
CREATE OR REPLACE FUNCTION tallyhook.handler_that_killed(event_row bigint) RETURNS text LANGUAGE sql STABLE
RETURN (
    SELECT name FROM tallyhook.events, coalesce(failed_handler,
        CASE WHEN cardinality(handlers) > 1 THEN '' ELSE nullif(handlers[1], '') END) name
    WHERE id = event_row AND payload IS NOT NULL AND name <> ALL (coalesce(given_up, '{}')));

-- Closes a dead letter, and gives the status `next` to what it stood for.
CREATE OR REPLACE FUNCTION tallyhook.close_letter(letter_id bigint, next text, action text, note text)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    letter tallyhook.dead_letters;
    again boolean := next = 'pending';
    culprit text;
BEGIN
    DELETE FROM tallyhook.dead_letters WHERE id = letter_id RETURNING * INTO letter;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no open dead letter with id %', letter_id
            USING ERRCODE = 'no_data_found';
    END IF;
    IF letter.outbox_id IS NULL THEN
        -- Giving up on a handler is not giving up on the payment, so the event goes on without it.
        culprit := CASE WHEN NOT again THEN tallyhook.handler_that_killed(letter.event_row) END;
        again := again OR culprit IS NOT NULL;
        UPDATE tallyhook.events SET status = CASE WHEN again THEN 'pending' ELSE next END, next_attempt_at = now(),
            given_up = CASE WHEN culprit IS NULL THEN given_up ELSE coalesce(given_up, '{}') || culprit END,
            alone = tallyhook.is_too_large_to_share(payload::text),
            replayed = CASE WHEN again THEN 'plain' END,
            attempts = CASE WHEN again THEN 0 ELSE attempts END,
            -- Without a payload, the error is the only record of why there is none.
            last_error = CASE WHEN NOT again OR payload IS NULL THEN last_error END
        WHERE id = letter.event_row AND status = 'dead';
        DELETE FROM tallyhook.owed_messages WHERE event_row = letter.event_row AND NOT again;
    ELSE
        -- One that others wait for goes ahead of them.
        UPDATE tallyhook.jobs SET status = next, even_if_overtaken = false, alone = handler IS NOT NULL AND subject IS NULL,
            next_attempt_at = CASE WHEN subject IS NULL THEN now() ELSE created_at END,
            attempts = CASE WHEN again THEN 0 ELSE attempts END
        WHERE id = letter.outbox_id AND status = 'dead';
    END IF;
    PERFORM tallyhook.audit(action, letter.source, letter.event_id, note, jsonb_build_object(
        'dead_letter_id', letter.id, 'type', letter.type, 'handler', letter.handler,
        'destination', letter.destination, 'queue', letter.queue, 'outbox_id', letter.outbox_id,
        'attempts', letter.attempts, 'error', letter.last_error)
        || tallyhook.eventless_details((SELECT message_id FROM tallyhook.jobs WHERE id = letter.outbox_id)));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.replay(
    dead_letter_id bigint, note text DEFAULT NULL, even_if_overtaken boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
DECLARE
    letter tallyhook.dead_letters;
BEGIN
    SELECT * INTO letter FROM tallyhook.dead_letters WHERE id = dead_letter_id FOR UPDATE;
    -- Not an error, so that replaying every letter still replays the others.
    IF letter.overtaken AND even_if_overtaken IS NOT TRUE THEN
        RAISE NOTICE 'dead letter % was overtaken, and stays open', dead_letter_id
            USING HINT = 'Resolve it, or replay it with even_if_overtaken => true.';
        RETURN;
    END IF;
    PERFORM tallyhook.close_letter(dead_letter_id, 'pending', 'replay', note);
    IF even_if_overtaken THEN
        UPDATE tallyhook.jobs SET even_if_overtaken = true WHERE id = letter.outbox_id AND (subject IS NULL OR letter.overtaken);
        UPDATE tallyhook.events SET replayed = 'even_if_overtaken'
        WHERE id = letter.event_row AND letter.outbox_id IS NULL;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.resolve(dead_letter_id bigint, note text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN tallyhook.close_letter(dead_letter_id, 'resolved', 'resolve', note);
