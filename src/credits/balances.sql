-- What a user has to spend. Grants are derived from what was paid for, and only what was taken from each is stored.

CREATE OR REPLACE FUNCTION tallyhook.amount_for(value jsonb, units numeric) RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce((value -> 'each')::numeric * units, value::numeric);

-- What a user's subscriptions, purchases and given plans grant of one name. An allowance belongs to its subscription and
-- not to its plan, so a change of plan keeps what was used. An order goes by its invoice's id once it has one.
CREATE OR REPLACE FUNCTION tallyhook.planned_credits(of_user text, of_name text, at timestamptz) RETURNS TABLE (
    kind text, source text, holder_id text, part text, other_id text, plan text, amount numeric, every interval,
    starts_at timestamptz, ends_at timestamptz, expires_at timestamptz, may_owe boolean
) LANGUAGE sql STABLE PARALLEL SAFE ROWS 2 AS $$
    SELECT kind, source, holder_id, part, min(other_id), string_agg(plan, ', '), least(sum(amount), 1e18), min(every),
        min(starts_at), min(ends_at), min(expires_at), bool_or(may_owe)
    FROM (
        -- An item has a row for each of today's plans, and must give each of its packs once.
        SELECT DISTINCT c.kind, g.source, CASE g.kind WHEN 'gift' THEN md5(of_user) WHEN 'purchase' THEN coalesce(invoice_id, holder_id) ELSE holder_id END AS holder_id,
            c.part, c.plan, place, CASE g.kind WHEN 'purchase' THEN holder_id ELSE invoice_id END AS other_id,
            c.amount, c.every, c.starts_at, c.ends_at, c.expires_at, c.may_owe
        FROM tallyhook.timed_by_user g, LATERAL (
            SELECT 'allowance', concat(date_part('epoch', every), CASE g.kind WHEN 'gift' THEN ' ' || plan END), plan,
                tallyhook.amount_for(allowance -> of_name, tallyhook.units(quantity, pass_length, period_start, g.starts_at, at)), every,
                cycle.starts_at, cycle.ends_at, CASE WHEN cycle.ends_at > at THEN least(cycle.ends_at, g.ends_at) ELSE g.ends_at END, false
            FROM tallyhook.cycle_at(at, every, CASE g.kind WHEN 'subscription' THEN created_at END, g.starts_at,
                CASE WHEN pass_length IS NULL THEN period_end ELSE g.ends_at END, state = 'trial',
                tallyhook.unpaid_from(state, period_start, period_end, g.ends_at, failing_since, paid_until)) cycle
            WHERE allowance ? of_name AND tallyhook.gives_access(state, least(g.ends_at, was_cut_off_at), at) AND reason NOT IN ('first_payment_failed', 'replaced')
                AND (pass_length IS NULL OR g.starts_at <= greatest(period_start, at))
            UNION ALL
            SELECT 'pack', v.plan, v.plan, CASE WHEN state IN ('refunded', 'disputed') THEN 0 ELSE greatest(0, div(
                    (v.credits -> of_name)::numeric * coalesce(quantity, 1) * coalesce(nullif(amount, 0) - amount_returned, 1), coalesce(nullif(amount, 0), 1))) END,
                NULL, paid_at, 'infinity', tallyhook.add_time(NULL, paid_at, v.lasts), g.kind = 'purchase' OR state IN ('refunded', 'disputed')
            FROM (
                -- The version that was in force when it was paid for, or else the first.
                SELECT * FROM tallyhook.pack_versions v
                WHERE paid_at IS NOT NULL AND v.products && sold_as AND v.until > paid_at
                ORDER BY greatest(since, paid_at) FETCH FIRST ROW WITH TIES
            ) v WHERE v.credits ? of_name
        ) c(kind, part, plan, amount, every, starts_at, ends_at, expires_at, may_owe)
        WHERE g.user_id = of_user AND is_counted
    ) each GROUP BY kind, source, holder_id, part
$$;

-- Every grant of one name that a user has. What `remains` of a pack is negative if more was spent than its refund left.
CREATE OR REPLACE FUNCTION tallyhook.credits_by_grant(of_user text, of_name text, at timestamptz) RETURNS TABLE (
    kind text, source text, holder_id text, part text, plan text, amount bigint, used bigint, remaining bigint,
    starts_at timestamptz, ends_at timestamptz, expires_at timestamptz, note text
) LANGUAGE sql STABLE PARALLEL SAFE ROWS 3 AS $$
    WITH paid AS MATERIALIZED (SELECT * FROM tallyhook.planned_credits(of_user, of_name, at))
    SELECT kind, source, holder_id, part, plan, amount::bigint, used::bigint,
        least(greatest(amount - used, CASE WHEN NOT may_owe THEN 0 END), CASE WHEN expires_at <= at THEN 0 END)::bigint, starts_at, ends_at, expires_at, NULL
    FROM (
        TABLE paid
        UNION ALL
        SELECT 'allowance', '', md5(of_user), date_part('epoch', every)::text, NULL, name, tallyhook.amount_for(allowance -> of_name, 1), every,
            starts_at, ends_at, ends_at, false
        FROM tallyhook.default_plan, tallyhook.cycle_at(at, every, NULL, NULL, NULL, false, NULL)
        WHERE allowance ? of_name AND NOT EXISTS (SELECT FROM paid WHERE kind = 'allowance')
    ) g, LATERAL (
        -- A later cycle counts if this one has been drawn out by grace. An earlier one does if a change of plan cut it short.
        SELECT coalesce(sum(u.used), 0) FROM tallyhook.credit_uses u
        WHERE u.holder_id IN (g.holder_id, g.other_id) AND u.name = of_name AND u.ends_at > coalesce(least(g.starts_at + tallyhook.slack(g.every),
                g.ends_at - tallyhook.slack(g.every)), '-infinity')
            AND (u.source, u.kind, u.part) = (g.source, g.kind, g.part) AND (u.ends_at >= g.ends_at - tallyhook.slack(g.every)
                OR tallyhook.was_changed(g.source, g.holder_id, u.ends_at - g.every, g.starts_at + interval '20 hours'))
    ) taken(used)
    UNION ALL
    SELECT kind, source, holder_id, part, NULL, given, used, given - used, given_at, ends_at, nullif(ends_at, 'infinity'), note FROM tallyhook.credit_uses
    WHERE holder_id = md5(of_user) AND name = of_name AND ends_at > at AND (kind = 'gift' OR kind = 'overdraft' AND used <> 0)
$$;

CREATE OR REPLACE FUNCTION tallyhook.credits(user_id text, name text, at timestamptz DEFAULT now())
RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_question(user_id, name, at);
    RETURN least(coalesce(sum(remaining), 0), 9e18) FROM tallyhook.credits_by_grant(user_id, name, least(at, '8000-01-01Z'));
END $$;

-- Each name of credits that the user may have.
CREATE OR REPLACE FUNCTION tallyhook.credit_names(of_user text) RETURNS SETOF text LANGUAGE sql STABLE PARALLEL SAFE ROWS 2 AS $$
    SELECT jsonb_object_keys(allowance) FROM tallyhook.stored_plans WHERE name > ''
    UNION SELECT jsonb_object_keys(credits) FROM tallyhook.pack_versions WHERE number > 0
    UNION SELECT name FROM tallyhook.credit_uses WHERE holder_id = md5(of_user) AND kind <> 'allowance' AND ends_at > now()
$$;

CREATE OR REPLACE FUNCTION tallyhook.credit_grants_of(of_user text) RETURNS TABLE (
    name text, kind text, plan text, amount bigint, used bigint, remaining bigint, starts_at timestamptz, expires_at timestamptz,
    source text, id text, note text
) LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 3
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT n, g.kind, g.plan, g.amount, g.used, g.remaining, g.starts_at, g.expires_at, nullif(g.source, ''), CASE WHEN g.source <> '' THEN g.holder_id END, g.note
    FROM tallyhook.credit_names(of_user) n, tallyhook.credits_by_grant(of_user, n, now()) g;
END $$;

CREATE OR REPLACE VIEW tallyhook.credit_grants AS
SELECT user_id, g.* FROM (
    SELECT user_id FROM tallyhook.user_claims WHERE key || '' = ANY ((SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row)::text[])
    UNION SELECT user_id FROM tallyhook.user_locks
) users, tallyhook.credit_grants_of(user_id) g;
