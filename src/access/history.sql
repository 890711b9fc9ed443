-- What a subscription has been through, in an order that does not depend on the order of arrival.

-- For each subscription whose ties these new sightings may bear on, its moments from the one before
-- them on, for `billing::history` to put in order. It is volatile, so that it sees the new rows.
CREATE OR REPLACE FUNCTION tallyhook.ties_around(written json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(tied.moments), '[]') FROM (
            SELECT id AS subscription_id, source, account, livemode, min(at) AS at, max(at) AS last_at
            FROM json_to_recordset(written) AS w(id text, source text, account text, livemode boolean, at timestamptz) GROUP BY 1, 2, 3, 4
        ) new, LATERAL (
            SELECT array_agg(ctid) AS rows, count(*) > count(DISTINCT at) AS has_tie FROM tallyhook.sightings
            WHERE (subscription_id, source, account, livemode) = (new.subscription_id, new.source, new.account, new.livemode)
                -- A tie bears on the next moment only if that is a tie too, so this reaches far enough.
                AND at BETWEEN new.at AND coalesce((
                    SELECT at FROM tallyhook.sightings WHERE subscription_id = new.subscription_id AND at > new.last_at
                    ORDER BY at OFFSET 200 LIMIT 1), 'infinity')
        ) later, LATERAL (
            SELECT json_agg(coalesce(sightings, '[]') ORDER BY at NULLS FIRST) AS moments FROM (
                SELECT at, json_agg(to_jsonb(s) || jsonb_build_object('row', ctid)) AS sightings
                FROM tallyhook.sightings s WHERE ctid = ANY (later.rows) GROUP BY at
                UNION ALL
                SELECT NULL, (
                    SELECT json_build_array(to_jsonb(s) || jsonb_build_object('row', ctid)) FROM tallyhook.sightings s
                    WHERE (subscription_id, source, account, livemode) = (new.subscription_id, new.source, new.account, new.livemode)
                        AND at < new.at
                    ORDER BY at DESC, place DESC LIMIT 1)
            ) moment WHERE later.has_tie
        ) tied WHERE later.has_tie);
END $$;

CREATE OR REPLACE VIEW tallyhook.subscription_history AS
SELECT o.source, nullif(o.account, '') AS account, o.livemode, o.id AS subscription_id, change.at,
    change.terms ->> 'status' AS status,
    change.terms -> 'items' AS items,
    (change.terms ->> 'cancel_at')::timestamptz AS cancel_at,
    (change.terms ->> 'paused')::boolean AS paused,
    change.number
FROM tallyhook.stored_objects o, LATERAL (
    SELECT at, terms, row_number() OVER (ORDER BY at, place) AS number
    FROM (
        SELECT at, terms, place, lag(terms) OVER (ORDER BY at, place) AS earlier FROM tallyhook.sightings
        WHERE (subscription_id, source, account, livemode) = (o.id, o.source, o.account, o.livemode)
    ) seen
    WHERE terms IS DISTINCT FROM earlier
) change
WHERE o.kind = 'subscription';
