-- What a subscription has been through, in an order that does not depend on the order of arrival.

-- Events of one second are chained by what each says came before it. Their content decides the rest.
CREATE OR REPLACE FUNCTION tallyhook.sightings_in_order(
    of_id text, of_source text, of_account text, of_livemode boolean, since timestamptz
) RETURNS SETOF tallyhook.sightings LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 10
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    chained_max constant integer := 32;
    tied tallyhook.sightings[];
    shown jsonb;
    pick integer;
BEGIN
    FOR tied IN
        SELECT array_agg(s ORDER BY NOT is_first, standing = 'ended', serial, terms, previous_terms, period_end)
        FROM tallyhook.sightings s
        WHERE subscription_id = of_id AND at >= since AND (source, account, livemode) = (of_source, of_account, of_livemode)
        GROUP BY at ORDER BY at
    LOOP
        WHILE cardinality(tied) BETWEEN 2 AND chained_max LOOP
            SELECT t.ordinality INTO pick
            FROM unnest(tied) WITH ORDINALITY t, coalesce(t.previous_terms, t.terms) before
            ORDER BY NOT t.is_first, t.standing = 'ended', t.serial,
                CASE WHEN before = shown THEN 0
                    WHEN NOT EXISTS (SELECT FROM unnest(tied) o WHERE o.terms = before AND o.previous_terms IS NOT NULL) THEN 1
                    ELSE 2 END,
                t.previous_terms IS NOT NULL, t.ordinality
            LIMIT 1;
            RETURN NEXT tied[pick];
            shown := (tied[pick]).terms;
            tied := tied[:pick - 1] || tied[pick + 1:];
        END LOOP;
        FOR place IN 1 .. cardinality(tied) LOOP
            RETURN NEXT tied[place];
        END LOOP;
        shown := (tied[cardinality(tied)]).terms;
    END LOOP;
END $$;

-- The sighting with which the present run of a standing began. `unpaid` does not break a run of failure.
CREATE OR REPLACE FUNCTION tallyhook.start_of_run(
    of_id text, of_source text, of_account text, of_livemode boolean, present text
) RETURNS tallyhook.sightings LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
DECLARE
    since timestamptz;
    seen tallyhook.sightings;
    start tallyhook.sightings;
BEGIN
    -- The time before the last break, which tells how a tie at the break began.
    SELECT max(at) INTO since FROM tallyhook.sightings
    WHERE subscription_id = of_id AND (source, account, livemode) = (of_source, of_account, of_livemode) AND at < (
        SELECT max(at) FROM tallyhook.sightings
        WHERE subscription_id = of_id AND (source, account, livemode) = (of_source, of_account, of_livemode)
            AND standing NOT IN (present, 'ended'));
    FOR seen IN
        SELECT * FROM tallyhook.sightings_in_order(of_id, of_source, of_account, of_livemode, coalesce(since, '-infinity'))
    LOOP
        IF seen.standing NOT IN (present, 'ended') THEN
            start := NULL;
        -- An event can show a break whose own event was lost.
        ELSIF seen.standing = present AND (start.at IS NULL OR seen.previous_standing NOT IN (present, 'ended')) THEN
            start := seen;
        END IF;
    END LOOP;
    RETURN start;
END $$;

CREATE OR REPLACE VIEW tallyhook.subscription_history AS
SELECT o.source, nullif(o.account, '') AS account, o.livemode, o.id AS subscription_id, change.at,
    change.terms ->> 'status' AS status,
    change.terms -> 'items' AS items,
    (change.terms ->> 'cancel_at')::timestamptz AS cancel_at,
    (change.terms ->> 'paused')::boolean AS paused,
    change.number
FROM tallyhook.stored_objects o, LATERAL (
    SELECT at, terms, row_number() OVER (ORDER BY ordinality) AS number
    FROM (
        SELECT at, terms, ordinality, lag(terms) OVER (ORDER BY ordinality) AS earlier
        FROM tallyhook.sightings_in_order(o.id, o.source, o.account, o.livemode, '-infinity') WITH ORDINALITY
    ) seen
    WHERE terms IS DISTINCT FROM earlier
) change
WHERE o.kind = 'subscription';
