-- Sending a recipient the past: one delivery again, its stored messages again, or the present state.

CREATE OR REPLACE FUNCTION tallyhook.redeliver(id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery record;
BEGIN
    -- Keeps retention off its event.
    PERFORM FROM tallyhook.events e
    WHERE e.id = (SELECT event_row FROM tallyhook.jobs o WHERE o.id = redeliver.id) FOR SHARE;
    SELECT o.destination, o.message_id, o.last_error, m.head ->> 'source' AS source, m.head ->> 'event_id' AS event_id
    INTO delivery FROM tallyhook.jobs o JOIN tallyhook.stored_messages m ON m.id = o.message_id
    WHERE o.id = redeliver.id AND o.destination IS NOT NULL FOR UPDATE OF o;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no delivery with id %', id USING ERRCODE = 'no_data_found';
    END IF;
    -- Not an error, so that redelivering many still sends the others.
    IF EXISTS (
        SELECT FROM tallyhook.dead_letters d JOIN tallyhook.jobs o ON o.id = d.outbox_id
        WHERE d.outbox_id = redeliver.id AND d.overtaken AND o.is_passed
    ) OR EXISTS (
        SELECT FROM tallyhook.jobs o JOIN tallyhook.jobs later USING (subject)
        WHERE o.id = redeliver.id AND later.id > o.id AND later.status = 'delivered'
            AND (tallyhook.compare_news(o.message_id, later.message_id)).is_undone
    ) THEN
        RAISE NOTICE 'delivery % is not sent, because the destination has had later news', id;
        RETURN;
    END IF;
    DELETE FROM tallyhook.dead_letters WHERE outbox_id = redeliver.id;
    -- Dropping the lease fences off an attempt in flight.
    UPDATE tallyhook.jobs o SET status = 'pending', next_attempt_at = now(), lease_id = NULL, is_held = false,
        attempts = CASE WHEN o.status = 'pending' THEN o.attempts ELSE 0 END
    WHERE o.id = redeliver.id;
    PERFORM tallyhook.audit('redeliver', delivery.source, delivery.event_id, NULL,
        jsonb_build_object('destination', delivery.destination, 'message_id', delivery.message_id,
            'error', delivery.last_error) || tallyhook.eventless_details(delivery.message_id));
END $$;

-- Where two kinds share a name, `queue:name`, `handler:name` or `destination:name` says which.
CREATE OR REPLACE FUNCTION tallyhook.find_recipient(recipient text) RETURNS tallyhook.recipients LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_ones constant tallyhook.recipients[] := ARRAY(
        SELECT r FROM tallyhook.recipients r WHERE recipient IN (name, kind || ':' || name) ORDER BY kind);
BEGIN
    IF found_ones = '{}' THEN
        RAISE EXCEPTION 'there is no handler, queue or destination named %', recipient USING ERRCODE = 'no_data_found';
    ELSIF (found_ones[1]).kind <> (found_ones[cardinality(found_ones)]).kind THEN
        PERFORM tallyhook.refuse(
            format('several recipients are named %1$s; say which, as in %2$s:%1$s', recipient, (found_ones[1]).kind));
    END IF;
    RETURN found_ones[1];
END $$;

CREATE OR REPLACE FUNCTION tallyhook.retry_recipient(recipient text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r constant tallyhook.recipients := tallyhook.find_recipient(recipient);
    hurried bigint;
BEGIN
    UPDATE tallyhook.jobs SET next_attempt_at = now() WHERE lease_id IS NULL AND NOT is_held AND id = ANY (ARRAY(
        SELECT id FROM tallyhook.pending_jobs j
        WHERE j.recipient = r.kind || ':' || r.name AND next_attempt_at > now() AND attempts > 0 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS hurried = ROW_COUNT;
    PERFORM tallyhook.audit('retry_recipient', NULL, NULL, NULL, jsonb_build_object(r.kind, r.name, 'messages', hurried));
    RETURN hurried;
END $$;

-- An event's rows, and those of the announcements that it caused.
CREATE OR REPLACE FUNCTION tallyhook.rows_to_rerun(of_event text) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM tallyhook.events WHERE event_id = of_event) THEN
        RAISE EXCEPTION 'there is no event with the id %', of_event USING ERRCODE = 'no_data_found';
    END IF;
    PERFORM tallyhook.refuse(format('the event %s is %s, and has sent no messages', of_event, min(status)), 'replay tries a dead letter again.')
    FROM tallyhook.events WHERE event_id = of_event HAVING bool_and(status <> 'processed');
    PERFORM tallyhook.refuse(format('retention or an erasure has dropped the event %s', of_event), 'catch_up sends the present state.')
    FROM tallyhook.events WHERE event_id = of_event HAVING bool_and(payload IS NULL);
    RETURN ARRAY(
        SELECT id FROM tallyhook.events WHERE event_id = of_event
        UNION SELECT event_row FROM tallyhook.announcements_of_events WHERE event_id = of_event);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.rerun(
    recipient text, since timestamptz DEFAULT NULL, until timestamptz DEFAULT now(), pattern text DEFAULT '*', dry_run boolean DEFAULT false,
    event_id text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET timezone = 'UTC'
SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    r constant tallyhook.recipients := tallyhook.find_recipient(recipient);
    own constant text[] := tallyhook.like_patterns(r.pattern, false);
    ours constant text[] := tallyhook.like_patterns(r.pattern, true);
    asked constant text[] := tallyhook.like_patterns(pattern, false);
    period tstzrange;
    event_rows bigint[];
    total bigint;
BEGIN
    IF until IS NULL OR dry_run IS NULL THEN
        PERFORM tallyhook.refuse('until and dry_run must not be null');
    ELSIF since IS NULL AND event_id IS NULL THEN
        PERFORM tallyhook.refuse('since must not be null, unless there is an event_id');
    ELSIF since > until THEN
        PERFORM tallyhook.refuse('since must not be later than until');
    ELSIF coalesce(btrim(pattern, ', '), '') = '' THEN
        PERFORM tallyhook.refuse('pattern must not be null or blank');
    END IF;
    period := tstzrange(since, CASE WHEN until < now() THEN until END, '[]');
    -- Keeps retention off their events. `Lock::Prune` in Rust is the same lock.
    PERFORM pg_advisory_xact_lock(1952541808, 0) WHERE NOT dry_run;
    -- No announcement comes between the last that is repeated and its repeat.
    PERFORM tallyhook.lock_announcer() WHERE NOT dry_run AND ours <> '{}';
    event_rows := CASE WHEN event_id IS NOT NULL THEN tallyhook.rows_to_rerun(btrim(event_id)) END;
    WITH chosen AS MATERIALIZED (
        SELECT tallyhook.new_message_id() AS id, * FROM (
            SELECT m.id AS rerun_of, event_row, type, (head #>> '{object,version}')::bigint AS version, head FROM tallyhook.stored_messages m
            WHERE (event_rows IS NULL OR event_row = ANY (event_rows)) AND created_at <@ period AND NOT head ? 'rerun_of' AND head ->> 'origin' <> 'catch_up'
            UNION ALL
            SELECT NULL, * FROM tallyhook.unmade_messages(ARRAY(
                SELECT id FROM tallyhook.events WHERE (event_rows IS NULL OR id = ANY (event_rows)) AND processed_at <@ period AND own <> ours), own)
        ) past
        WHERE type LIKE ANY (asked) AND tallyhook.wants(r, own, ours, type, head ->> 'source', (head ->> 'livemode')::boolean,
            CASE WHEN event_row > 0 THEN head ->> 'origin' END)
        -- `created_at` is when a transaction began. One object's versions, and announcements' numbers, give the true order.
        ORDER BY event_row < 0, CASE WHEN event_row < 0 THEN -event_row ELSE version END,
            event_row, type LIKE 'became.%', type LIKE 'changed.%', type LIKE '%.' || (head #>> '{object,status}')
    ), stored AS (
        INSERT INTO tallyhook.stored_messages (id, event_row, type, head)
        SELECT id, event_row, type, head || jsonb_build_object('id', id, 'rerun_of', rerun_of) FROM chosen WHERE NOT dry_run
    ), queued AS (
        INSERT INTO tallyhook.jobs (message_id, event_row, handler, queue, destination, subject)
        SELECT id, event_row, CASE r.kind WHEN 'handler' THEN r.name END, CASE r.kind WHEN 'queue' THEN r.name END,
            CASE r.kind WHEN 'destination' THEN r.name END,
            tallyhook.subject_of(r.kind, r.name, head, r.is_ordered OR type LIKE 'tallyhook.%')
        FROM chosen WHERE NOT dry_run
    )
    SELECT count(*) INTO total FROM chosen;
    PERFORM tallyhook.audit('rerun', (SELECT min(source) FROM tallyhook.events WHERE id = ANY (event_rows)), btrim(event_id), NULL,
        jsonb_build_object(r.kind, r.name, 'since', since, 'until', until, 'pattern', pattern, 'messages', total))
    WHERE NOT dry_run;
    RETURN total;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.catch_up(recipient text, pattern text DEFAULT NULL, dry_run boolean DEFAULT false)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET timezone = 'UTC' AS $$
DECLARE
    r constant tallyhook.recipients := tallyhook.find_recipient(recipient);
    own constant text[] := tallyhook.like_patterns(r.pattern, false);
    ours constant text[] := tallyhook.like_patterns(r.pattern, true);
    asked constant text[] := tallyhook.like_patterns(coalesce(pattern, '*'), false);
    wants_purchases constant boolean := 'tallyhook.purchase.paid' LIKE ANY (ours) AND 'tallyhook.purchase.paid' LIKE ANY (asked);
    wants_access constant boolean := 'tallyhook.access.granted' LIKE ANY (ours) AND 'tallyhook.access.granted' LIKE ANY (asked);
    wants_orders constant boolean := EXISTS (
        SELECT FROM unnest(tallyhook.announcement_types()) type WHERE type LIKE 'tallyhook.shop_order.%' AND type LIKE ANY (ours));
    parts text[];
    part text;
    sent bigint;
    total bigint := 0;
BEGIN
    IF dry_run IS NULL THEN
        PERFORM tallyhook.refuse('dry_run must be true or false');
    ELSIF btrim(pattern, ', ') = '' THEN
        PERFORM tallyhook.refuse('pattern must not be blank');
    ELSIF r.is_relay THEN
        PERFORM tallyhook.refuse(format('%s is a relay, which is sent only the processor''s own events', r.name), 'Use rerun.');
    END IF;
    -- Customers and what they hold come before what was paid for it.
    parts := ARRAY(
        SELECT tallyhook.objects_as_news(kind) || ' AND t.type LIKE ANY ($2) AND t.type LIKE ANY ($3)'
        FROM (SELECT DISTINCT kind FROM tallyhook.stored_objects WHERE own <> ours AND kind NOT IN ('line_items', 'balance_transaction')) kinds
        ORDER BY array_position('{product,price,customer,subscription,checkout,invoice,payment_intent,payment,refund,dispute}', kind), kind);
    IF wants_purchases THEN
        parts := parts || $sql$
            SELECT 'tallyhook.purchase.paid', source, account, livemode, paid_at, 0, (
                SELECT bool_or(tallyhook.predates(h.source, h.created_at)) FROM tallyhook.holdings h
                WHERE (h.holder_id, h.source, h.id) = (p.order_id, p.source, p.id)
            ), to_jsonb(p) || '{"kind": "purchase"}'
            FROM tallyhook.purchases p WHERE paid_at IS NOT NULL AND coalesce(product_id, price_id) IS NOT NULL $sql$::text;
    END IF;
    IF wants_access THEN
        parts := parts || $sql$
            SELECT 'tallyhook.access.granted', coalesce(source, ''), account, livemode, now(), 0, preexisting,
                object || jsonb_build_object('user_id', user_id)
            FROM tallyhook.announced_access WHERE object IS NOT NULL $sql$::text;
    END IF;
    IF wants_orders THEN
        parts := parts || $sql$
            SELECT type, source, '', livemode, now(), 0, preexisting, object
            FROM tallyhook.announced_orders, concat('tallyhook.shop_order.', object ->> 'status') type WHERE object IS NOT NULL AND type LIKE ANY ($3) $sql$::text;
    END IF;
    -- No announcement comes between what is read here and its message.
    IF wants_purchases OR wants_access OR wants_orders THEN
        PERFORM tallyhook.lock_announcer();
        SET CONSTRAINTS tallyhook.notice_everybody IMMEDIATE;
        WHILE tallyhook.announce(2000) = 2000 LOOP END LOOP;
        UPDATE tallyhook.announced_access SET was_told = true WHERE wants_access AND NOT dry_run AND NOT was_told AND object IS NOT NULL;
        UPDATE tallyhook.announced_orders SET was_told = true WHERE wants_orders AND NOT dry_run AND NOT was_told AND object IS NOT NULL;
    END IF;
    FOREACH part IN ARRAY parts LOOP
        part := format('(%s) news(type, source, account, livemode, occurred_at, place, preexisting, object)
            WHERE tallyhook.wants($1, $2, $4, type, source, livemode, NULL)', part);
        EXECUTE CASE WHEN dry_run THEN 'SELECT count(*) FROM ' || part ELSE format($sql$
            WITH composed AS MATERIALIZED (
                SELECT type, -nextval(pg_get_serial_sequence('tallyhook.announcements', 'number')) AS event_row,
                    tallyhook.compose(occurred_at, jsonb_build_object('type', type, 'source', source, 'account', nullif(account, ''),
                        'livemode', livemode, 'origin', 'catch_up', 'first_time', true,
                        'preexisting', preexisting IS TRUE, 'user_id', object -> 'user_id',
                        'object', CASE object ->> 'kind' WHEN 'access' THEN object - 'user_id' ELSE object END)) AS head
                FROM %s ORDER BY place
            ), stored AS (
                INSERT INTO tallyhook.stored_messages (id, event_row, type, head) SELECT head ->> 'id', event_row, type, head FROM composed
            ), queued AS (
                INSERT INTO tallyhook.jobs (message_id, event_row, %I, subject)
                SELECT head ->> 'id', event_row, $1.name,
                    tallyhook.subject_of($1.kind, $1.name, head, $1.is_ordered OR type LIKE 'tallyhook.%%')
                FROM composed
            )
            SELECT count(*) FROM composed $sql$, part, r.kind) END
        INTO sent USING r, own, asked, ours;
        total := total + sent;
    END LOOP;
    PERFORM tallyhook.audit('catch_up', NULL, NULL, NULL, jsonb_build_object(r.kind, r.name, 'pattern', pattern, 'messages', total))
    WHERE NOT dry_run;
    RETURN total;
END $$;
