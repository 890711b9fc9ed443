-- Messages that were never made, because nobody wanted them at the time.

-- An expression for the row `o` of `stored_objects`, which is of this kind, as a message describes it.
CREATE OR REPLACE FUNCTION tallyhook.description_of(of_kind text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    own_view constant regclass := (
        SELECT oid FROM pg_class WHERE relnamespace = 'tallyhook'::regnamespace AND relname = of_kind || 's' AND relkind = 'v'
            AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = oid AND attname = 'as_of') AND relname <> 'objects');
    shown constant regclass := coalesce(own_view, 'tallyhook.objects');
BEGIN
    RETURN format($sql$
        (SELECT to_jsonb(v) FROM (SELECT %s FROM %s v WHERE v.id = o.id AND (v.source, coalesce(v.account, ''), v.livemode)
            IS NOT DISTINCT FROM (o.source, o.account, o.livemode) %s) v)
        || jsonb_build_object('kind', o.kind, 'user_id', (SELECT * FROM tallyhook.find_user(o.source, o.account, o.livemode, o.kind, o.id)))
        || CASE o.kind WHEN 'subscription' THEN jsonb_build_object('items', coalesce(o.state -> 'items', '[]')) ELSE '{}' END $sql$,
        (SELECT string_agg(format('v.%I', attname), ', ') FROM pg_attribute
            WHERE attrelid = shown AND attnum > 0 AND attname NOT IN ('source', 'account', 'livemode', 'data')),
        shown, CASE WHEN own_view IS NULL THEN 'AND v.kind = o.kind' END);
END $$;

-- A query for each object of a kind, with each type that it would give if it were new.
CREATE OR REPLACE FUNCTION tallyhook.objects_as_news(of_kind text) RETURNS text LANGUAGE sql STABLE
RETURN format($sql$
    SELECT t.type, o.source, o.account, o.livemode, o.as_of, t.place, tallyhook.predates(o.source, (o.memory ->> 'created_at')::timestamptz), %s
    FROM tallyhook.stored_objects o, LATERAL (
        SELECT 'changed.' || o.kind, 0
        UNION ALL
        SELECT 'became.' || o.kind || '.' || status, place
        FROM jsonb_array_elements_text(coalesce(o.memory -> 'implied_statuses', '[]') || (o.state -> 'status'))
            WITH ORDINALITY listed(status, place)
        WHERE NOT o.state ? 'deleted'
    ) t(type, place)
    WHERE o.kind = %L AND NOT o.memory ? 'derived_from' $sql$, tallyhook.description_of(of_kind), of_kind);

-- What each event did to each object that it describes, its own first. An earlier release kept no record, so
-- its events have only their own object's row to go by.
CREATE OR REPLACE VIEW tallyhook.event_changes AS
SELECT e.id AS event_row, c.*
FROM tallyhook.events e, LATERAL (
    SELECT (e.record ->> 'livemode')::boolean, coalesce(e.record ->> 'account', ''), place, kind, id, version, previous_status,
        became, changed IS TRUE, first_time IS TRUE, stale IS TRUE
    FROM ROWS FROM (json_to_recordset(coalesce(e.record -> 'objects', '[{}]')) AS (kind text, id text, version bigint, previous_status text,
        became text[], changed boolean, first_time boolean, stale boolean)) WITH ORDINALITY
        listed(kind, id, version, previous_status, became, changed, first_time, stale, place)
    WHERE e.record IS NOT NULL
    UNION ALL
    SELECT coalesce(o.livemode, e.payload -> 'livemode' IS NULL OR e.payload ->> 'livemode' <> 'false'), coalesce(o.account, ''), 1,
        o.kind, o.id, o.version, NULL, NULL, false, false, o.as_of > e.occurred_at
    FROM (SELECT) one LEFT JOIN LATERAL (
        SELECT * FROM tallyhook.stored_objects WHERE id = e.object_id AND source || '' = e.source AND kind || '' = e.object_kind LIMIT 1) o ON true
    WHERE e.record IS NULL
) c(livemode, account, place, kind, id, version, previous_status, became, changed, first_time, stale)
WHERE e.status = 'processed' AND e.payload IS NOT NULL AND e.ignored_livemode IS NULL;

-- These events' messages that match `patterns`, and were not stored. Their `object` is the present state, so they are
-- `stale` if it has changed since. `version` is the one that the event left.
CREATE OR REPLACE FUNCTION tallyhook.unmade_messages(event_rows bigint[], patterns text[])
RETURNS TABLE (event_row bigint, type text, version bigint, head jsonb) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    of_kind record;
BEGIN
    FOR of_kind IN
        SELECT kind, array_agg(DISTINCT event_row) AS event_rows FROM tallyhook.event_changes WHERE event_row = ANY (event_rows) GROUP BY kind
    LOOP
        RETURN QUERY EXECUTE format($sql$
            SELECT e.id, t.type, c.version, tallyhook.compose(e.occurred_at, jsonb_build_object('type', t.type, 'source', e.source,
                'account', nullif(c.account, ''), 'livemode', c.livemode, 'event_id', e.event_id, 'origin', e.origin,
                'stale', c.stale OR (d.object -> 'version' <> to_jsonb(c.version)) IS TRUE, 'previous_status', c.previous_status,
                'first_time', c.first_time OR t.is_implied, 'preexisting', d.preexisting IS TRUE, 'user_id', d.object -> 'user_id', 'object', d.object))
            FROM tallyhook.events e JOIN tallyhook.event_changes c ON c.event_row = e.id CROSS JOIN LATERAL (
                SELECT e.type, false WHERE c.place = 1 AND e.origin <> 'fetched'
                UNION ALL SELECT 'changed.' || c.kind, false WHERE c.changed
                UNION ALL SELECT 'became.' || c.kind || '.' || status, status <> c.became[cardinality(c.became)] FROM unnest(c.became) status
            ) t(type, is_implied) LEFT JOIN LATERAL (
                SELECT %s, tallyhook.predates(o.source, (o.memory ->> 'created_at')::timestamptz) FROM tallyhook.stored_objects o
                WHERE (o.id, o.source, o.kind, o.account, o.livemode) = (c.id, e.source, c.kind, c.account, c.livemode) OFFSET 0
            ) d(object, preexisting) ON true
            WHERE e.id = ANY ($1) AND c.kind IS NOT DISTINCT FROM $3 AND t.type LIKE ANY ($2) AND NOT EXISTS (
                SELECT FROM tallyhook.stored_messages m WHERE m.event_row = e.id AND m.type = t.type AND NOT m.head ? 'rerun_of'
                    AND (t.type = e.type OR m.head #>> '{object,id}' = c.id))
        $sql$, tallyhook.description_of(of_kind.kind)) USING of_kind.event_rows, patterns, of_kind.kind;
    END LOOP;
END $$;

-- A relay is owed each event that the processor pushes, even if a sweep stored it before the relay was there.
-- `own` is as for `routes`. Returns whether more may be waiting.
CREATE OR REPLACE FUNCTION tallyhook.relay_late_webhooks(own json) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    event_rows bigint[];
BEGIN
    -- Until an event is applied, it is not known who has had it.
    WITH offered AS (
        UPDATE tallyhook.late_webhooks SET was_offered = true WHERE event_row = ANY (ARRAY(
            SELECT event_row FROM tallyhook.late_webhooks w
            WHERE NOT was_offered AND (SELECT status IN ('processed', 'resolved') FROM tallyhook.events WHERE id = w.event_row) IS NOT FALSE
            ORDER BY event_row LIMIT 500 FOR UPDATE SKIP LOCKED))
        RETURNING event_row
    )
    SELECT array_agg(event_row) INTO event_rows FROM offered;
    -- An erasure may have passed while it was being stored.
    DELETE FROM tallyhook.late_webhooks w
    WHERE event_row = ANY (event_rows) AND (SELECT payload IS NULL FROM tallyhook.events WHERE id = w.event_row) IS NOT FALSE;
    WITH relays AS MATERIALIZED (
        SELECT recipient AS r, tallyhook.like_patterns((recipient).pattern, false) AS patterns FROM tallyhook.routes(own, false) WHERE (recipient).is_relay
    ), owed AS MATERIALIZED (
        SELECT DISTINCT ON (event_row, (r).name) * FROM relays, LATERAL (
            SELECT event_row, type, head FROM tallyhook.unmade_messages(event_rows, patterns)
            UNION ALL SELECT event_row, type, head FROM tallyhook.stored_messages WHERE event_row = ANY (event_rows) AND NOT head ? 'rerun_of'
        ) m
        WHERE tallyhook.wants(r, patterns, '{}', type, head ->> 'source', (head ->> 'livemode')::boolean, 'webhook')
            AND NOT EXISTS (SELECT FROM tallyhook.jobs j WHERE j.event_row = m.event_row AND j.destination = (r).name)
    ), stored AS (
        INSERT INTO tallyhook.stored_messages (id, event_row, type, head)
        SELECT head ->> 'id', event_row, type, head FROM owed ON CONFLICT DO NOTHING
    )
    INSERT INTO tallyhook.jobs (message_id, event_row, destination, subject)
    SELECT head ->> 'id', event_row, (r).name, tallyhook.subject_of('destination', (r).name, head, (r).is_ordered) FROM owed;
    RETURN cardinality(event_rows) IS NOT DISTINCT FROM 500;
END $$;
