-- Retention and erasure.

-- Drops these events' payloads, and the raw bodies that nothing else needs.
CREATE OR REPLACE FUNCTION tallyhook.drop_payloads(event_rows bigint[], shared_bodies boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    hashes bytea[] := ARRAY(
        SELECT body_hash FROM tallyhook.events WHERE id = ANY (event_rows) AND body_hash IS NOT NULL);
BEGIN
    UPDATE tallyhook.events SET payload = NULL, body_hash = NULL, record = NULL
    WHERE id = ANY (event_rows) AND (payload IS NOT NULL OR body_hash IS NOT NULL);
    DELETE FROM tallyhook.bodies b WHERE hash = ANY (hashes)
        AND (shared_bodies OR NOT EXISTS (SELECT FROM tallyhook.events e WHERE e.body_hash = b.hash));
    DELETE FROM tallyhook.repeat_arrivals WHERE event_row = ANY (event_rows);
    DELETE FROM tallyhook.late_webhooks WHERE event_row = ANY (event_rows);
    DELETE FROM tallyhook.failed_attempts WHERE event_row = ANY (event_rows);
    -- A statement of its own, so that the next one sees a delivery that was revived meanwhile.
    DELETE FROM tallyhook.jobs WHERE event_row = ANY (event_rows) AND status IN ('delivered', 'resolved');
    DELETE FROM tallyhook.stored_messages m WHERE event_row = ANY (event_rows) AND NOT EXISTS (
        SELECT FROM tallyhook.jobs o
        WHERE o.event_row = m.event_row AND o.message_id = m.id AND o.status IN ('pending', 'dead'));
END $$;

-- Only the owner may change the audit log. This is all that erasure needs of it: who did what stays.
CREATE OR REPLACE FUNCTION tallyhook.redact_audit(entries bigint[], detail text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
BEGIN ATOMIC
    UPDATE tallyhook.audit_log SET details = details - detail, note = CASE WHEN note <> '' THEN '[erased]' END
    WHERE id = ANY (entries) AND detail IN ('error', 'user_id') AND (details ? detail OR note NOT IN ('', '[erased]'));
END;

-- Drops all that these events hold about a person.
CREATE OR REPLACE FUNCTION tallyhook.scrub_events(event_rows bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone constant text := '[erased]';
BEGIN
    PERFORM tallyhook.drop_payloads(event_rows, true);
    UPDATE tallyhook.events SET last_error = gone WHERE id = ANY (event_rows) AND last_error <> gone;
    UPDATE tallyhook.dead_letters SET last_error = gone WHERE event_row = ANY (event_rows) AND outbox_id IS NULL;
    UPDATE tallyhook.dead_letters SET last_error = gone WHERE NOT overtaken
        AND outbox_id = ANY (ARRAY(SELECT id FROM tallyhook.jobs WHERE event_row = ANY (event_rows)));
    -- A consumer may hold one of these for as long as it likes. `scrub_family` comes back for that one.
    UPDATE tallyhook.jobs SET last_error = gone WHERE id = ANY (ARRAY(
        SELECT id FROM tallyhook.jobs WHERE event_row = ANY (event_rows) AND last_error <> gone FOR UPDATE SKIP LOCKED));
    -- Messages that are still owed to someone go out without the personal parts.
    UPDATE tallyhook.stored_messages
    SET head = jsonb_set(head - 'user_id', '{object}', (head -> 'object') - tallyhook.personal_fields())
    WHERE event_row = ANY (event_rows) AND jsonb_typeof(head -> 'object') = 'object';
    PERFORM tallyhook.redact_audit(array_agg(a.id), 'error') FROM tallyhook.events e, tallyhook.audit_log a
    WHERE e.id = ANY (event_rows) AND a.event_id = e.event_id AND a.source = e.source HAVING count(*) > 0;
END $$;

-- Remembers that these objects were erased, and returns the ids for which that is news.
CREATE OR REPLACE FUNCTION tallyhook.mark_erased(of_sources text[], of_kinds text[], ids text[])
RETURNS TABLE (source text, id text) LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.erasures AS x (source, id, kinds)
    SELECT o.source, o.id, array_agg(DISTINCT o.kind) FROM unnest(of_sources, of_kinds, ids) o(source, kind, id)
    -- An upsert locks even a row that it leaves alone, and every later event would wait for it.
    WHERE (SELECT o.kind = ANY (kinds) FROM tallyhook.erasures k WHERE (k.id, k.source) = (o.id, o.source)) IS NOT TRUE
    GROUP BY 1, 2 ORDER BY 1, 2
    ON CONFLICT (id, source) DO UPDATE SET kinds = ARRAY(SELECT DISTINCT unnest(x.kinds || excluded.kinds))
    RETURNING x.source, x.id;
END;

-- Takes these users' ids off their spends. Those who are surely meant lose their given plans and their teams too. What each
-- grant of credits has left does not change.
CREATE OR REPLACE FUNCTION tallyhook.depart(users text[], surely_meant text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tallyhook.lock_user(user_id, purpose) FROM (SELECT * FROM tallyhook.user_locks WHERE user_id = ANY (users) ORDER BY 1, 2) held;
    UPDATE tallyhook.spends SET user_id = NULL, key = NULL WHERE user_id = ANY (users);
    UPDATE tallyhook.credit_uses SET note = NULL WHERE holder_id = ANY (ARRAY(SELECT md5(unnest(users)))) AND note IS NOT NULL;
    PERFORM tallyhook.remove_member(team_id, user_id) FROM (
        SELECT * FROM tallyhook.team_members WHERE user_id = ANY (surely_meant) OR team_id = ANY (surely_meant) ORDER BY team_id, place DESC) leaving;
    DELETE FROM tallyhook.user_locks WHERE user_id = ANY (users);
    DELETE FROM tallyhook.made_customers WHERE user_id = ANY (users);
    DELETE FROM tallyhook.account_tokens WHERE user_id = ANY (users);
    DELETE FROM tallyhook.checkout_links WHERE user_id = ANY (users);
    PERFORM tallyhook.notice('', 'user', user_id) FROM unnest(surely_meant) user_id;
    DELETE FROM tallyhook.gifts WHERE user_id = ANY (surely_meant);
    PERFORM tallyhook.redact_audit(array_agg(id), 'user_id') FROM tallyhook.audit_log
    WHERE action IN ('give_plan', 'take_plan') AND details ->> 'user_id' = ANY (surely_meant)
        OR action IN ('give_credits', 'link_user', 'unlink_user') AND details ->> 'user_id' = ANY (users);
    INSERT INTO tallyhook.departing_users SELECT unnest(users), now() ON CONFLICT (user_id) DO UPDATE SET erased_at = excluded.erased_at;
END $$;

-- For a user who has no customer to erase.
CREATE OR REPLACE FUNCTION tallyhook.forget_user(user_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id);
    PERFORM tallyhook.refuse(format('the %s %s at %s names this user', c.kind, c.id, c.source), 'Erase their customers and orders first.')
    FROM tallyhook.user_claims c, tallyhook.stored_policy p
    WHERE c.user_id = forget_user.user_id AND c.key || '' = ANY (p.claim_keys) AND c.kind <> 'gift';
    PERFORM tallyhook.depart(ARRAY[user_id], ARRAY[user_id]);
    PERFORM tallyhook.audit('forget_user', NULL, NULL, NULL, '{}');
END $$;

-- Drops what says whose these objects are, and so ends the access that they gave. A link may be made
-- again after an erasure, so only `erase` itself drops links, and not its repeats.
CREATE OR REPLACE FUNCTION tallyhook.disown(of_source text, kinds text[], ids text[], links_too boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    dropped tallyhook.user_claims[];
    departing text[];
    gifted text[];
BEGIN
    WITH gone AS (
        DELETE FROM tallyhook.user_claims c WHERE ctid = ANY (ARRAY(
            SELECT found.ctid FROM unnest(kinds, ids) f(kind, id), LATERAL (
                SELECT ctid, source, key FROM tallyhook.user_claims WHERE id = f.id
                    AND (kind = 'order' AND f.kind IN ('checkout', 'invoice') OR tallyhook.same_kind(f.id, f.kind, kind))
                UNION ALL SELECT ctid, source, key FROM tallyhook.user_claims WHERE nullif(checkout_id, '') = f.id
                OFFSET 0
            ) found WHERE found.source = of_source AND (links_too OR found.key <> 'link')))
        RETURNING c
    )
    SELECT array_agg(c) INTO dropped FROM gone;
    PERFORM tallyhook.notice(of_source, kind, id) FROM (SELECT DISTINCT kind, id FROM unnest(dropped)) objects;
    DELETE FROM tallyhook.made_customers WHERE source = of_source AND customer_id = ANY (ARRAY(SELECT id FROM unnest(dropped) WHERE kind = 'customer' AND key = 'link'));
    PERFORM tallyhook.redact_audit(array_agg(a.id), 'user_id') FROM unnest(dropped) d, tallyhook.audit_log a
    WHERE d.key = 'link' AND action IN ('link_user', 'unlink_user') AND details ->> 'user_id' = d.user_id AND details ->> 'id' = d.id HAVING count(*) > 0;
    -- Somebody who is still another customer has not left.
    departing := ARRAY(
        SELECT DISTINCT d.user_id FROM unnest(dropped) d, tallyhook.stored_policy p
        WHERE d.key = ANY (p.claim_keys) AND NOT EXISTS (
            SELECT FROM tallyhook.user_claims c WHERE c.user_id = d.user_id AND c.kind <> 'gift' AND c.key || '' = ANY (p.claim_keys)));
    IF links_too AND departing <> '{}' THEN
        -- A buyer can put anybody's id on a checkout, so that alone takes no gift away.
        gifted := ARRAY(
            SELECT user_id FROM unnest(dropped) d, tallyhook.stored_policy p
            WHERE d.kind = 'customer' AND d.key = ANY (p.claim_keys) AND user_id = ANY (departing));
        PERFORM tallyhook.depart(departing, gifted);
    END IF;
END $$;

-- Somebody who buys again after their erasure must get what they pay for. Their payloads are still not kept.
CREATE OR REPLACE FUNCTION tallyhook.link_returning_buyer(of_source text, customer_id text, named text, bought_at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.user_claims SELECT id, source, 'customer', 'link', '', '', true, tallyhook.user_with_token(named)
    FROM tallyhook.erasures WHERE (id, source) = (customer_id, of_source) AND erased_at < bought_at AND tallyhook.fault_in_name(named) IS NULL
    ON CONFLICT DO NOTHING;
    PERFORM tallyhook.notice(of_source, 'customer', customer_id) WHERE FOUND;
END $$;

-- An erased user's id stays in their announcements until the last, which revokes their access, has gone out.
CREATE OR REPLACE FUNCTION tallyhook.forget_departed_users() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    departed record;
    event_rows bigint[];
BEGIN
    FOR departed IN
        SELECT user_id FROM tallyhook.departing_users d
        WHERE NOT EXISTS (SELECT FROM tallyhook.notices WHERE NOT silent AND occurred_at = d.erased_at)
            AND NOT EXISTS (SELECT FROM tallyhook.announcements WHERE head ->> 'user_id' = d.user_id)
            AND NOT EXISTS (
                SELECT FROM tallyhook.jobs WHERE status IN ('pending', 'dead') AND event_row = ANY (ARRAY(
                    SELECT event_row FROM tallyhook.stored_messages WHERE event_row < 0 AND head ->> 'user_id' = d.user_id)))
        LIMIT 100 FOR UPDATE SKIP LOCKED
    LOOP
        event_rows := ARRAY(SELECT event_row FROM tallyhook.stored_messages WHERE event_row < 0 AND head ->> 'user_id' = departed.user_id);
        PERFORM tallyhook.drop_payloads(event_rows, false);
        DELETE FROM tallyhook.announced_access WHERE user_id = departed.user_id AND object IS NULL;
        DELETE FROM tallyhook.departing_users WHERE user_id = departed.user_id;
    END LOOP;
END $$;

-- A rebuild writes rows from events that it read earlier, so it takes this alone, and erasures share it.
-- The class spells "tale".
CREATE OR REPLACE FUNCTION tallyhook.lock_erasure(of_source text, alone boolean) RETURNS void LANGUAGE sql
RETURN CASE WHEN alone THEN pg_advisory_xact_lock(1952541797, hashtext(of_source))
    ELSE pg_advisory_xact_lock_shared(1952541797, hashtext(of_source)) END;

-- Only its text says whose a body that is not JSON is, and there a plain number may be anybody's.
CREATE OR REPLACE FUNCTION tallyhook.ids_in_body(body_hash bytea) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT word FROM tallyhook.bodies, string_to_table(encode(bytes, 'escape'), '"') word
    WHERE hash = body_hash AND octet_length(word) <= 255 AND word ~ '[^0-9]');

-- For such a body that came after an erasure.
CREATE OR REPLACE FUNCTION tallyhook.scrub_unreadable(event_row bigint) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT tallyhook.scrub_events(ARRAY[e.id]) FROM tallyhook.events e
    WHERE e.id = event_row AND payload IS NULL AND EXISTS (
        SELECT FROM tallyhook.erasures x WHERE x.id = ANY (tallyhook.ids_in_body(e.body_hash)) AND x.source = e.source);
END;

-- Erases an object and all that hangs from it. Returns the number of objects.
CREATE OR REPLACE FUNCTION tallyhook.scrub_family(of_source text, root_kinds text[], root text, even_spared boolean)
RETURNS bigint LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    personal constant text[] := tallyhook.personal_fields();
    kinds text[];
    ids text[];
    customers text[];
    event_rows bigint[];
BEGIN
    PERFORM tallyhook.lock_erasure(of_source, false);
    SELECT array_agg(f.kind), array_agg(f.id), array_agg(f.id) FILTER (WHERE f.kind = 'customer')
    INTO kinds, ids, customers FROM tallyhook.family(of_source, root_kinds, root) f;
    IF ids IS NULL THEN
        RETURN 0;
    END IF;
    -- A worker that is under way has not seen the new marks.
    INSERT INTO tallyhook.erasure_checks (source, id) SELECT of_source, root
    FROM tallyhook.mark_erased(array_fill(of_source, ARRAY[cardinality(ids)]), kinds, ids) HAVING count(*) > 0;
    event_rows := ARRAY(
        SELECT a.event_row FROM unnest(kinds, ids) f(kind, id), tallyhook.events_about(of_source, f.kind, f.id) a
        -- An object can pass from one customer to another, and each keeps their own events.
        WHERE root_kinds <> '{customer}' OR (
            SELECT customer_id <> ALL (customers) FROM tallyhook.events WHERE id = a.event_row) IS NOT TRUE
        UNION
        SELECT e.id FROM tallyhook.events e
        WHERE source = of_source AND payload IS NULL AND body_hash IS NOT NULL AND ids && tallyhook.ids_in_body(body_hash));
    IF even_spared THEN
        DELETE FROM tallyhook.spared_events WHERE event_row = ANY (event_rows);
    END IF;
    -- Pending events keep their payloads until they have been applied.
    event_rows := ARRAY(
        SELECT id FROM tallyhook.events WHERE id = ANY (event_rows) AND status <> 'pending'
        EXCEPT SELECT event_row FROM tallyhook.spared_events WHERE event_row = ANY (event_rows));
    -- Messages that have no event: those of purchases, and of a catch-up.
    event_rows := event_rows || ARRAY(
        SELECT m.event_row FROM tallyhook.messages_about(ids) m
        WHERE m.head ->> 'source' = of_source AND (even_spared OR m.head -> 'object' ? 'metadata' OR EXISTS (
                SELECT FROM tallyhook.jobs WHERE event_row = m.event_row AND last_error <> '[erased]' AND NOT m.head ? 'user_id'))
            AND (m.object_id ~ '[^0-9]' OR (m.head #>> '{object,kind}', m.object_id) IN (SELECT * FROM unnest(kinds, ids))));
    event_rows := event_rows || tallyhook.forget_buyer(of_source, ids);
    PERFORM tallyhook.scrub_events(event_rows);
    INSERT INTO tallyhook.erasure_checks (source, id) SELECT of_source, root
    FROM tallyhook.jobs WHERE event_row = ANY (event_rows) AND last_error <> '[erased]' LIMIT 1;
    PERFORM tallyhook.redact_audit(array_agg(id), 'error') FROM tallyhook.audit_log
    WHERE details ->> 'object_id' = ANY (ids) AND source = of_source;
    PERFORM tallyhook.disown(of_source, kinds, ids, even_spared);
    DELETE FROM tallyhook.drift d USING unnest(kinds, ids) f(kind, id)
    WHERE d.source = of_source AND d.object_id = f.id AND tallyhook.same_kind(f.id, f.kind, d.kind);
    UPDATE tallyhook.stored_objects o SET state = state - personal, data = NULL FROM unnest(kinds, ids) f(kind, id)
    WHERE o.source = of_source AND o.id = f.id AND tallyhook.same_kind(f.id, f.kind, o.kind)
        AND (data IS NOT NULL OR state ?| personal);
    RETURN (
        SELECT count(DISTINCT (o.id, o.kind, o.account, o.livemode)) FROM unnest(kinds, ids) f(kind, id)
        JOIN tallyhook.stored_objects o ON o.source = of_source AND o.id = f.id AND tallyhook.same_kind(f.id, f.kind, o.kind));
END $$;

-- Repeats the erasure of an id.
CREATE OR REPLACE FUNCTION tallyhook.scrub(of_source text, root text) RETURNS bigint LANGUAGE sql
RETURN tallyhook.scrub_family(of_source, coalesce(
    (SELECT kinds FROM tallyhook.erasures WHERE id = root AND source = of_source),
    CASE WHEN root ~ '[^0-9]' THEN '{""}'::text[] END
), root, false);

-- The kinds to erase. An erasure cannot be undone, so it never guesses between two people.
CREATE OR REPLACE FUNCTION tallyhook.kinds_to_erase(of_source text, of_id text, named text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    known constant text[] := tallyhook.kinds_with(of_source, of_id);
    meant constant text[] := tallyhook.kinds_meant(of_source, of_id, named);
    has_customer boolean;
BEGIN
    IF meant = '{customer}' THEN
        RETURN meant;
    ELSIF named <> '' THEN
        IF known <> '{}' AND NOT meant <@ known THEN
            RAISE EXCEPTION 'no % has the id %', named, of_id
                USING ERRCODE = 'no_data_found', HINT = format('These kinds have it: %s.', array_to_string(known, ', '));
        END IF;
        RETURN meant;
    ELSIF of_id ~ '[^0-9]' THEN
        RETURN meant;
    END IF;
    has_customer := EXISTS (
        SELECT FROM tallyhook.stored_objects WHERE source = of_source AND id = of_id AND customer_id IS NOT NULL
        UNION ALL SELECT FROM tallyhook.events WHERE source = of_source AND object_id = of_id AND customer_id IS NOT NULL);
    IF has_customer OR cardinality(known) > 1 THEN
        RAISE EXCEPTION 'no customer with the id % is known, but it is the number of: %', of_id, array_to_string(known, ', ')
            USING ERRCODE = 'ambiguous_parameter',
                HINT = format('Say which you mean, with kind => ''customer'' or kind => %L.', coalesce(known[1], ''));
    END IF;
    RETURN CASE WHEN known = '{}' THEN '{customer,""}' ELSE meant END;
END $$;

-- No worker waits for an erasure, and `erasure_checks` catches what they write meanwhile.
CREATE OR REPLACE FUNCTION tallyhook.erase(source text, id text, kind text DEFAULT NULL, dry_run boolean DEFAULT false)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    kinds text[];
    objects bigint;
    listed text;
BEGIN
    IF NOT EXISTS (SELECT FROM tallyhook.sources s WHERE s.source = erase.source) THEN
        RAISE EXCEPTION 'there is no source named %', source USING ERRCODE = 'no_data_found';
    END IF;
    IF coalesce(id, '') = '' THEN
        RAISE EXCEPTION 'erase needs the id of a customer or an object';
    END IF;
    IF dry_run IS NULL THEN
        RAISE EXCEPTION 'dry_run must be true or false' USING ERRCODE = 'null_value_not_allowed';
    END IF;
    -- An app store's customers go by their user's id too. RevenueCat's are named by a digest of it.
    IF coalesce(lower(kind), 'customer') = 'customer' AND tallyhook.kinds_with(source, id) = '{}' THEN
        SELECT sum(tallyhook.erase(source, customer_id, 'customer', dry_run)) INTO objects FROM (
            SELECT c.id FROM tallyhook.user_claims c
            WHERE c.key || '' IN ('app_user', 'link') AND c.kind = 'customer' AND c.user_id = erase.id AND c.source = erase.source
            UNION SELECT named FROM concat('user_', left(encode(sha256(convert_to(erase.id, 'UTF8')), 'hex'), 32)) named
            WHERE tallyhook.kinds_with(source, named) <> '{}'
        ) theirs(customer_id);
        IF objects IS NOT NULL THEN
            RETURN objects;
        END IF;
    END IF;
    kinds := tallyhook.kinds_to_erase(source, id, kind);
    IF dry_run THEN
        SELECT coalesce(sum(n), 0), string_agg(format('%s %s', n, of_kind), ', ' ORDER BY of_kind) INTO objects, listed
        FROM (
            SELECT o.kind AS of_kind, count(DISTINCT (o.id, o.account, o.livemode)) AS n
            FROM tallyhook.family(source, kinds, id) f JOIN tallyhook.stored_objects o
                ON o.source = erase.source AND o.id = f.id AND tallyhook.same_kind(f.id, f.kind, o.kind)
            GROUP BY o.kind
        ) counts;
        RAISE NOTICE 'would erase these objects: %', coalesce(listed, 'none')
            USING HINT = 'tallyhook.timeline_of(id, kind) lists their events.';
        RETURN objects;
    END IF;
    objects := tallyhook.scrub_family(source, kinds, id, true);
    UPDATE tallyhook.erasures x SET erased_at = now() WHERE (x.id, x.source) = (erase.id, erase.source);
    PERFORM tallyhook.audit('erase', source, NULL, NULL, jsonb_build_object('id', id, 'kinds', kinds, 'objects', objects));
    RETURN objects;
END $$;
