-- What replicas tell the database of their configs. Any of them may differ from the others, so none erases
-- what another has said.

CREATE OR REPLACE FUNCTION tallyhook.complain(of_alert text, of_source text, what text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.complaints AS c VALUES (of_alert, of_source, what) ON CONFLICT ON CONSTRAINT complaints_pkey
    DO UPDATE SET detail = excluded.detail, repeated_at = now(),
        since = CASE WHEN c.repeated_at > now() - interval '1 minute' THEN c.since ELSE now() END;
END;

-- A worker calls this as it starts, and every two seconds after that.
CREATE OR REPLACE FUNCTION tallyhook.attend(recipients jsonb, sources jsonb, clock timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    skew constant interval := date_trunc('second', clock - now());
BEGIN
    -- Replicas take turns, so that they cannot deadlock. The class spells "talw".
    PERFORM pg_advisory_xact_lock(1952541815, 0);
    WITH attended AS (
        INSERT INTO tallyhook.registered_recipients AS r
        SELECT r.kind, r.name, md5(one::text), r.pattern, r.livemode, r.sources, r.origins, r.is_relay, r.is_ordered
        FROM jsonb_array_elements(recipients) one, jsonb_populate_record(NULL::tallyhook.registered_recipients, one) r
        ON CONFLICT ON CONSTRAINT registered_recipients_pkey DO UPDATE SET attended_at = now(), attended_since = CASE
            WHEN r.attended_at > now() - interval '6 seconds' THEN least(r.attended_since, now()) ELSE now() END
        RETURNING kind, name, version, attended_since
    )
    -- A version that no replica has had for a minute gives way to one that is running. A replica on a dead
    -- connection is silent for less. An outage does not count, or the first to come back would drop the others' versions.
    DELETE FROM tallyhook.registered_recipients r USING attended a
    WHERE (r.kind, r.name) = (a.kind, a.name) AND r.version <> a.version AND a.attended_since < now() - interval '1 minute'
        AND r.attended_at NOT BETWEEN now() - interval '1 minute' AND now() + interval '1 minute';

    -- A replica with other settings may have started since. If it reads events otherwise, a rebuild is due.
    UPDATE tallyhook.sources s SET reconcile_every = coalesce(s.reconcile_every, make_interval(secs => mine.reconcile_seconds)),
        books = mine.books, reading = mine.reading,
        rebuilt_reading = CASE WHEN s.reading IS NOT DISTINCT FROM mine.reading THEN s.rebuilt_reading END
    FROM jsonb_to_recordset(sources) mine(source text, provider text, reconcile_seconds float8, books jsonb, reading text)
    WHERE (s.source, s.provider) = (mine.source, mine.provider)
        AND (s.reconcile_every IS NULL AND mine.reconcile_seconds IS NOT NULL OR s.reading IS DISTINCT FROM mine.reading);

    IF greatest(skew, -skew) > '1 minute' THEN
        PERFORM tallyhook.complain('wrong_clock', '', format(
            'The clock of a replica is %s %s that of the database. Set whichever is wrong.',
            greatest(skew, -skew), CASE WHEN skew > '0' THEN 'ahead of' ELSE 'behind' END));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.unregister(of_kind text, of_name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tallyhook.attendance WHERE (kind, name) = (of_kind, of_name) AND until > now()) THEN
        RAISE EXCEPTION 'a replica has had the % % within the last six seconds', of_kind, of_name
            USING ERRCODE = 'object_in_use', HINT = 'Deploy without it first, or that replica would add it again.';
    END IF;
    DELETE FROM tallyhook.registered_recipients WHERE (kind, name) = (of_kind, of_name);
    IF NOT FOUND AND NOT EXISTS (SELECT FROM tallyhook.recipient_health WHERE (kind, recipient) = (of_kind, of_name)) THEN
        RAISE EXCEPTION 'there is no % named %', of_kind, of_name USING ERRCODE = 'no_data_found';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_destination(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_name('name', name);
    PERFORM tallyhook.unregister('destination', name);
    PERFORM tallyhook.unsubscribe('destination', name);
END $$;

-- Puts back in the queue some events that were ignored for their mode, now that a replica takes it.
-- Returns how many.
CREATE OR REPLACE FUNCTION tallyhook.requeue_ignored(of_source text, of_livemode boolean, count integer) RETURNS bigint
LANGUAGE sql
BEGIN ATOMIC
    WITH requeued AS (
        UPDATE tallyhook.events SET status = 'pending', outcome = NULL, ignored_livemode = NULL, processed_at = NULL,
            attempts = 0, next_attempt_at = now()
        WHERE id = ANY (ARRAY(
            SELECT id FROM tallyhook.events WHERE source = of_source AND ignored_livemode = of_livemode AND payload IS NOT NULL
            ORDER BY id LIMIT count FOR UPDATE SKIP LOCKED))
        RETURNING event_id
    ), forgotten AS (
        DELETE FROM tallyhook.processed_events WHERE source = of_source AND event_id = ANY (ARRAY(TABLE requeued))
    )
    SELECT count(*) FROM requeued;
END;
