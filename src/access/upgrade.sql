-- Whose access an upgrade's rules have changed. A holder keeps its earlier answer until the rebuild has
-- read all of its evidence, and is compared then.

CREATE OR REPLACE FUNCTION tallyhook.answers_of(of_source text, ids text[], adds_up boolean) RETURNS TABLE (
    holder_id text, id text, plan text, product_id text, price_id text, kind text, quantity bigint, gives boolean, until timestamptz, reason text
) LANGUAGE sql STABLE AS $$
    SELECT holder_id, id, plan, product_id, price_id, kind, quantity,
        is_counted AND tallyhook.gives_access(state, least(own.until, cut_off_at), now()), own.until,
        CASE WHEN pass_length IS NOT NULL AND adds_up THEN 'times_add_up' ELSE reason END
    FROM tallyhook.timed, LATERAL (
        SELECT CASE WHEN adds_up OR pass_length IS NULL THEN ends_at ELSE tallyhook.add_time(NULL, period_start, lasts) END) own(until)
    WHERE holder_id = ANY (ids) AND source || '' = of_source AND kind <> 'gift'
$$;

-- As `store_holdings`, where the holders in `settled` are no longer provisional.
CREATE OR REPLACE FUNCTION tallyhook.settle_holdings(of_source text, ids text[], rows json, settled text[]) RETURNS void LANGUAGE plpgsql
SET enable_bitmapscan = on AS $$
DECLARE
    earlier constant jsonb := (SELECT jsonb_agg(a) FROM tallyhook.answers_of(of_source, settled, false) a);
BEGIN
    PERFORM tallyhook.store_holdings(of_source, ids, rows);
    WITH both_times AS (
        SELECT false AS is_new, * FROM jsonb_to_recordset(earlier) a(holder_id text, id text, plan text, product_id text, price_id text,
            kind text, quantity bigint, gives boolean, until timestamptz, reason text)
        UNION ALL SELECT true, * FROM tallyhook.answers_of(of_source, settled, true)
    ), compared AS (
        SELECT holder_id, id, plan, max(product_id) AS product_id, price_id, kind,
            bool_or(gives AND NOT is_new) AS had_access, bool_or(gives AND is_new) AS has_access,
            max(until) FILTER (WHERE NOT is_new) AS previous_until, max(until) FILTER (WHERE is_new) AS until,
            coalesce(max(reason) FILTER (WHERE is_new), 'not_paid') AS reason,
            sum(quantity) FILTER (WHERE is_new) <> sum(quantity) FILTER (WHERE NOT is_new) AS has_other_seats
        FROM both_times GROUP BY holder_id, id, plan, coalesce(price_id, product_id), price_id, kind
    ), changed AS (
        INSERT INTO tallyhook.changed_answers (holder_id, source, id, plan, product_id, price_id, had_access, has_access, previous_until, until, reason)
        SELECT holder_id, of_source, id, plan, product_id, price_id, had_access, has_access, previous_until, until, reason FROM compared
        WHERE had_access <> has_access OR has_access AND (has_other_seats OR until IS DISTINCT FROM previous_until)
    )
    INSERT INTO tallyhook.notices (source, kind, id)
    SELECT DISTINCT of_source, CASE kind WHEN 'purchase' THEN 'order' ELSE kind END, holder_id FROM compared
    WHERE had_access <> has_access AND plan IS NOT NULL AND (SELECT announcing FROM tallyhook.stored_policy WHERE only_row);
END $$;

CREATE OR REPLACE VIEW tallyhook.access_changes AS
SELECT (SELECT min(user_id) FROM tallyhook.claimed h WHERE (h.holder_id, h.source, h.id) = (c.holder_id, c.source, c.id)) AS user_id,
    plan, product_id, price_id, had_access, has_access, previous_until, until, reason, source, id, at
FROM tallyhook.changed_answers c;
