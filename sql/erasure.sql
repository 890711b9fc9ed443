-- Retention and erasure.

-- Drops these events' payloads, and the raw bodies that nothing else needs.
CREATE OR REPLACE FUNCTION tallyhook.drop_payloads(event_rows bigint[], shared_bodies boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    hashes bytea[] := ARRAY(
        SELECT body_hash FROM tallyhook.events WHERE id = ANY (event_rows) AND body_hash IS NOT NULL);
BEGIN
    UPDATE tallyhook.events SET payload = NULL, body_hash = NULL
    WHERE id = ANY (event_rows) AND (payload IS NOT NULL OR body_hash IS NOT NULL);
    DELETE FROM tallyhook.bodies b WHERE hash = ANY (hashes)
        AND (shared_bodies OR NOT EXISTS (SELECT FROM tallyhook.events e WHERE e.body_hash = b.hash));
    -- A statement of its own, so that the next one sees a delivery that was revived meanwhile.
    DELETE FROM tallyhook.outbox WHERE event_row = ANY (event_rows) AND status IN ('delivered', 'resolved');
    DELETE FROM tallyhook.stored_messages m WHERE event_row = ANY (event_rows) AND NOT EXISTS (
        SELECT FROM tallyhook.outbox o
        WHERE o.event_row = m.event_row AND o.message_id = m.id AND o.status IN ('pending', 'dead'));
END $$;

-- The fields of `state`, and of a message's object, that say who somebody is.
CREATE OR REPLACE FUNCTION tallyhook.personal_fields() RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN '{email,name,metadata,reference}'::text[];

-- Drops all that these events hold about a person.
CREATE OR REPLACE FUNCTION tallyhook.scrub_events(event_rows bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone constant text := '[erased]';
BEGIN
    PERFORM tallyhook.drop_payloads(event_rows, true);
    UPDATE tallyhook.events SET last_error = gone WHERE id = ANY (event_rows) AND last_error <> gone;
    UPDATE tallyhook.dead_letters SET last_error = gone WHERE event_row = ANY (event_rows) AND outbox_id IS NULL;
    UPDATE tallyhook.dead_letters SET last_error = gone WHERE NOT overtaken
        AND outbox_id = ANY (ARRAY(SELECT id FROM tallyhook.outbox WHERE event_row = ANY (event_rows)));
    UPDATE tallyhook.outbox SET last_error = gone WHERE event_row = ANY (event_rows) AND last_error <> gone;
    -- Messages that are still owed to someone go out without the personal parts.
    UPDATE tallyhook.stored_messages
    SET head = jsonb_set(head, '{object}', (head -> 'object') - tallyhook.personal_fields())
    WHERE event_row = ANY (event_rows) AND jsonb_typeof(head -> 'object') = 'object';
    UPDATE tallyhook.audit_log a SET details = details - 'error', note = CASE WHEN note <> '' THEN gone END
    FROM tallyhook.events e
    WHERE e.id = ANY (event_rows) AND a.event_id = e.event_id AND a.source = e.source;
END $$;

-- The dead and resolved events whose text holds one of these ids. Nothing else links an event that
-- was never applied to its customer.
CREATE OR REPLACE FUNCTION tallyhook.unapplied_mentions(of_source text, ids text[]) RETURNS bigint[]
LANGUAGE plpgsql
-- The index of words gives only bitmaps. Any other plan would read every such event's text.
SET enable_bitmapscan = on SET enable_seqscan = off SET enable_indexscan = off SET jit = off AS $$
DECLARE
    words constant integer[] := 0 || ARRAY(SELECT hashtext(one) FROM unnest(ids) one);
BEGIN
    RETURN ARRAY(
        SELECT id FROM (
            SELECT e.id, e.source, e.payload, e.body_hash FROM tallyhook.events e
            WHERE status IN ('dead', 'resolved') AND (payload IS NOT NULL OR body_hash IS NOT NULL)
                AND tallyhook.payload_words(payload) && words
            OFFSET 0 -- Reads the text of these events only.
        ) e
        WHERE source = of_source AND ids && string_to_array(coalesce(
            payload::text, (SELECT encode(bytes, 'escape') FROM tallyhook.bodies WHERE hash = e.body_hash)), '"'));
END $$;

-- Erases an id and all that hangs from it. Returns the number of objects.
CREATE OR REPLACE FUNCTION tallyhook.scrub(of_source text, root text) RETURNS bigint LANGUAGE plpgsql
SET jit = off AS $$
DECLARE
    ids text[] := ARRAY(SELECT r.id FROM tallyhook.related(root) r WHERE r.source = of_source);
    personal constant text[] := tallyhook.personal_fields();
    unapplied bigint[];
    more text[];
BEGIN
    LOOP
        -- A plain number may be anybody's.
        unapplied := tallyhook.unapplied_mentions(
            of_source, ARRAY(SELECT one FROM unnest(ids) one WHERE one = root OR one ~ '\D'));
        more := ARRAY(
            SELECT r.id FROM tallyhook.events e, tallyhook.related(e.object_id) r
            WHERE e.id = ANY (unapplied) AND e.object_id <> ALL (ids) AND r.source = of_source AND r.id IS NOT NULL
                -- Only a field of its own makes an object theirs. Anybody's metadata may mention them.
                AND EXISTS (
                    SELECT FROM jsonb_path_query(e.payload::jsonb,
                        'strict $.** ? (@.id == $id).* ? (@ like_regex "[^0-9]")',
                        jsonb_build_object('id', e.object_id)) field
                    WHERE field #>> '{}' = ANY (ids)));
        EXIT WHEN more = '{}';
        ids := ids || more;
    END LOOP;
    INSERT INTO tallyhook.erasures (id, source) SELECT unnest(ids), of_source ON CONFLICT DO NOTHING;
    -- A worker that is under way has not seen the new tombstones.
    IF FOUND THEN
        INSERT INTO tallyhook.erasure_checks (source, id) VALUES (of_source, root);
    END IF;
    -- Pending events keep their payloads until they have been applied.
    PERFORM tallyhook.scrub_events(ARRAY(
        SELECT id FROM tallyhook.events
        WHERE source = of_source AND object_id = ANY (ids) AND status <> 'pending'
        UNION SELECT id FROM tallyhook.events
        WHERE source = of_source AND customer_id = root AND status <> 'pending'
        UNION SELECT unnest(unapplied)));
    DELETE FROM tallyhook.drift WHERE source = of_source AND object_id = ANY (ids);
    UPDATE tallyhook.stored_objects SET state = state - personal, data = NULL
    WHERE source = of_source AND id = ANY (ids) AND (data IS NOT NULL OR state ?| personal);
    RETURN (SELECT count(*) FROM tallyhook.stored_objects WHERE source = of_source AND id = ANY (ids));
END $$;

-- No worker waits for an erasure, and `erasure_checks` catches what they write meanwhile.
CREATE OR REPLACE FUNCTION tallyhook.erase(source text, id text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    objects bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM tallyhook.sources s WHERE s.source = erase.source) THEN
        RAISE EXCEPTION 'there is no source named %', source USING ERRCODE = 'no_data_found';
    END IF;
    IF coalesce(id, '') = '' THEN
        RAISE EXCEPTION 'erase needs the id of a customer or an object';
    END IF;
    objects := tallyhook.scrub(source, id);
    PERFORM tallyhook.audit('erase', source, NULL, NULL, jsonb_build_object('id', id, 'objects', objects));
    RETURN objects;
END $$;

DROP FUNCTION IF EXISTS tallyhook.exclude_workers();
