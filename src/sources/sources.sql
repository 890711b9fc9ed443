-- A source is one account, and an account is one source.

-- A source that has left the config is neither silent nor behind.
CREATE OR REPLACE VIEW tallyhook.current_sources AS
SELECT source, provider, since, last_received_at, reconcile_every, last_reconciled_at, reconcile_error, reconcile_tried_at, lease_id,
    lease_until, account, books, reading, rebuilt_reading, served.first_at, failing_since
FROM tallyhook.sources s JOIN tallyhook.served_sources served USING (source)
WHERE served.last_at > (SELECT max(last_at) FROM tallyhook.served_sources) - interval '2 minutes';

-- Each source that reads the same account, in the same mode, as an older one.
CREATE OR REPLACE VIEW tallyhook.second_sources AS
SELECT DISTINCT ON (source) source, older, since FROM (
    SELECT b.source, a.source, b.since FROM tallyhook.source_keys a JOIN tallyhook.source_keys b
        ON (a.digest = b.digest OR a.owner = b.owner AND a.livemode IS DISTINCT FROM NOT b.livemode AND b.livemode IS NOT NULL)
            AND (a.since, a.source) < (b.since, b.source)
    WHERE (SELECT count(DISTINCT provider) = 1 FROM tallyhook.sources WHERE source IN (a.source, b.source))
    UNION ALL
    SELECT source, older, since FROM tallyhook.overlapping_sources
) found(source, older, since) ORDER BY source, since;

-- Without keys, only their objects show it. This looks at those of the newest events.
CREATE OR REPLACE FUNCTION tallyhook.note_overlaps() RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.overlapping_sources
    SELECT sources[2], sources[1] FROM (
        SELECT DISTINCT object_id FROM (SELECT object_id FROM tallyhook.events ORDER BY id DESC LIMIT 200) newest
        WHERE EXISTS (SELECT FROM tallyhook.sources GROUP BY provider HAVING count(*) > 1)
    ) e, LATERAL (
        SELECT array_agg(o.source ORDER BY served.first_at NULLS FIRST, o.source) AS sources
        FROM tallyhook.objects_by_ids o JOIN tallyhook.sources s USING (source)
        LEFT JOIN tallyhook.served_sources served USING (source) LEFT JOIN tallyhook.source_keys k USING (source)
        WHERE o.id = e.object_id AND o.kind IN ('subscription', 'payment')
        GROUP BY s.provider, o.kind, o.account, o.livemode HAVING count(*) > 1 AND count(DISTINCT k.owner) < 2
    ) shared
    WHERE NOT EXISTS (SELECT FROM tallyhook.second_sources WHERE source = ANY (sources) AND older = ANY (sources))
    ON CONFLICT DO NOTHING;
END;

CREATE OR REPLACE FUNCTION tallyhook.forget_account(source text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_source(source);
    DELETE FROM tallyhook.source_keys k WHERE k.source = forget_account.source;
    DELETE FROM tallyhook.sweeps s WHERE s.source = forget_account.source;
    PERFORM tallyhook.audit('forget_account', source, NULL, NULL, '{}');
END $$;

-- Where two sources have the same event or object, leaves one of the two. The rebuild then derives
-- the objects from the events of both, and takes back what was booked twice.
CREATE OR REPLACE FUNCTION tallyhook.prepare_merge(old_name text, new_name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- The spare copy of an event stays under another id, since its messages may still be on their way.
    WITH spare AS (
        UPDATE tallyhook.events e SET event_id = e.event_id || ' at ' || e.source, fingerprint = NULL,
            outcome = CASE WHEN e.status = 'processed' THEN e.outcome ELSE 'ignored' END, status = 'processed', has_job = false
        FROM tallyhook.events n, LATERAL (
            SELECT id, status FROM tallyhook.events WHERE source = old_name AND event_id = n.event_id
            UNION SELECT id, status FROM tallyhook.events WHERE source = old_name AND fingerprint = n.fingerprint
        ) o
        WHERE n.source = new_name AND e.id = CASE WHEN n.status = 'processed' AND o.status <> 'processed' THEN o.id ELSE n.id END
        RETURNING e.id
    )
    DELETE FROM tallyhook.dead_letters WHERE outbox_id IS NULL AND event_row IN (TABLE spare);

    DELETE FROM tallyhook.stored_objects n USING tallyhook.stored_objects o
    WHERE n.source = new_name AND (o.id, o.source, o.kind, o.account, o.livemode) = (n.id, old_name, n.kind, n.account, n.livemode)
        AND o.as_of >= n.as_of;
    UPDATE tallyhook.stored_objects n SET format = least(format, 2), version = version + coalesce((
        SELECT version FROM tallyhook.stored_objects o
        WHERE (o.id, o.source, o.kind, o.account, o.livemode) = (n.id, old_name, n.kind, n.account, n.livemode)), 0)
    WHERE source = new_name;
    UPDATE tallyhook.stored_objects SET format = least(format, 2)
    WHERE source = old_name AND id IN (SELECT payment_id FROM tallyhook.ledger WHERE source = new_name);
    UPDATE tallyhook.credit_uses n SET used = n.used + o.used FROM tallyhook.credit_uses o
    WHERE n.source = new_name AND (o.holder_id, o.name, o.ends_at, o.source, o.kind, o.part) = (n.holder_id, n.name, n.ends_at, old_name, n.kind, n.part);
    DELETE FROM tallyhook.ledger_groups WHERE source IN (old_name, new_name);

    INSERT INTO tallyhook.erasure_checks (source, id) SELECT new_name, id FROM tallyhook.erasures WHERE source IN (old_name, new_name);
    PERFORM tallyhook.notice(new_name, CASE WHEN is_order THEN 'order' ELSE 'subscription' END, id)
    FROM tallyhook.announced_holders WHERE source = new_name;

    -- The source goes on from where it was under its old name.
    UPDATE tallyhook.sources o SET since = least(o.since, n.since), account = coalesce(o.account, n.account),
        last_received_at = greatest(o.last_received_at, n.last_received_at)
    FROM tallyhook.sources n WHERE (o.source, n.source) = (old_name, new_name);
    DELETE FROM tallyhook.sources WHERE source = new_name;
    DELETE FROM tallyhook.sweeps WHERE source = new_name;
END $$;

-- Gives a table's rows the new name. Where a key is then taken, the row that had it stays.
CREATE OR REPLACE FUNCTION tallyhook.move_rows(of_table regclass, old_name text, new_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    same_key text;
BEGIN
    FOR same_key IN
        SELECT string_agg(format('o.%1$I = n.%1$I', attname), ' AND ') FILTER (WHERE attname <> 'source')
        FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
        WHERE indrelid = of_table AND indisprimary HAVING bool_or(attname = 'source')
    LOOP
        EXECUTE format('DELETE FROM %1$s o USING %1$s n WHERE o.source = $1 AND n.source = $2 AND %2$s',
            of_table, coalesce(same_key, 'true')) USING old_name, new_name;
    END LOOP;
    EXECUTE format('UPDATE %s SET source = $2 WHERE source = $1', of_table) USING old_name, new_name;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.rename_source(old text, new text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    old_name constant text := old;
    new_name constant text := new;
    both_names constant text[] := ARRAY[old, new];
BEGIN
    PERFORM tallyhook.check_source(old_name);
    IF (new_name ~ '^[a-z0-9_-]{1,64}$' AND new_name <> old_name) IS NOT TRUE THEN
        PERFORM tallyhook.refuse('new must be another name, of 1 to 64 of a-z, 0-9, _ and -');
    ELSIF (SELECT count(DISTINCT provider) > 1 FROM tallyhook.sources WHERE source = ANY (both_names)) THEN
        PERFORM tallyhook.refuse(format('%s and %s are sources of different providers', old_name, new_name));
    ELSIF (SELECT count(DISTINCT owner) > 1 FROM tallyhook.source_keys WHERE source = ANY (both_names)) THEN
        PERFORM tallyhook.refuse(format('the keys of %s and %s read different accounts', old_name, new_name));
    END IF;
    -- Each webhook's commit reads the first of these tables, and each worker claims from the second.
    PERFORM tallyhook.announce_waiting();
    LOCK tallyhook.former_names IN ACCESS EXCLUSIVE MODE;
    LOCK tallyhook.events IN EXCLUSIVE MODE;
    PERFORM tallyhook.lock_erasure(name, true) FROM unnest(both_names) name;

    DELETE FROM tallyhook.overlapping_sources WHERE source = ANY (both_names) AND older = ANY (both_names);
    UPDATE tallyhook.overlapping_sources SET older = new_name WHERE older = old_name;
    DELETE FROM tallyhook.complaints WHERE source = ANY (both_names);
    DELETE FROM tallyhook.former_names WHERE name = new_name;
    PERFORM tallyhook.prepare_merge(old_name, new_name) FROM tallyhook.sources WHERE source = new_name;

    ALTER TABLE tallyhook.ledger DISABLE TRIGGER append_only;
    PERFORM tallyhook.move_rows(c.oid, old_name, new_name) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE relnamespace = 'tallyhook'::regnamespace AND relkind = 'r' AND attname = 'source';
    ALTER TABLE tallyhook.ledger ENABLE TRIGGER append_only;

    UPDATE tallyhook.stored_messages SET head = tallyhook.with_source(head, new_name) WHERE head ->> 'source' = old_name;
    UPDATE tallyhook.announcements SET head = tallyhook.with_source(head, new_name) WHERE head ->> 'source' = old_name;
    UPDATE tallyhook.jobs o SET subject = tallyhook.subject_of(
        CASE WHEN handler IS NOT NULL THEN 'handler' WHEN queue IS NOT NULL THEN 'queue' ELSE 'destination' END,
        coalesce(handler, queue, destination), m.head, true)
    FROM tallyhook.stored_messages m WHERE m.id = o.message_id AND m.head ->> 'source' = new_name
        AND nullif(o.subject, tallyhook.subject_of('handler', handler, NULL, false)) IS NOT NULL;
    UPDATE tallyhook.jobs j SET subject = tallyhook.subject_of_event(e.source, e.object_id)
    FROM tallyhook.events e WHERE e.id = j.event_row AND j.handlers IS NOT NULL AND j.subject IS NOT NULL;
    UPDATE tallyhook.registered_recipients SET sources = array_replace(sources, old_name, new_name) WHERE old_name = ANY (sources);
    UPDATE tallyhook.stored_plans SET products = tallyhook.renamed_products(products, old_name, new_name);
    UPDATE tallyhook.pack_versions SET products = tallyhook.renamed_products(products, old_name, new_name);
    INSERT INTO tallyhook.former_names VALUES (old_name, new_name);
    PERFORM tallyhook.audit('rename_source', new_name, NULL, NULL, jsonb_build_object('old', old_name));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.with_source(head jsonb, source text) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN jsonb_set(jsonb_set(head, '{source}', to_jsonb(source)), '{object,source}', to_jsonb(source), false);

CREATE OR REPLACE FUNCTION tallyhook.renamed_products(products text[], old_name text, new_name text) RETURNS text[] LANGUAGE sql STABLE
RETURN tallyhook.checked_names('products', ARRAY(
    SELECT regexp_replace(product, format('^%s:', old_name), new_name || ':') FROM unnest(products) product), 1000);
