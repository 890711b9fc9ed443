-- What an application asks about one user.
--
-- These keep one plan for the life of a connection, whatever size the tables had then. Only a bitmap scan cannot
-- read a whole table.

CREATE OR REPLACE FUNCTION tallyhook.check_question(user_id text, name text, at timestamptz) RETURNS void
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    IF tallyhook.fault_in_name(user_id) IS NOT NULL OR tallyhook.fault_in_name(name) IS NOT NULL OR at IS NULL THEN
        PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_name('name', name), tallyhook.refuse('at must not be null');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.is_named(name text, plan text, features text[], sold_as text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN plan = name OR name = ANY (features) OR name = ANY (sold_as);

CREATE OR REPLACE VIEW tallyhook.default_plan AS
SELECT * FROM tallyhook.stored_plans WHERE name = (SELECT default_plan FROM tallyhook.stored_policy WHERE only_row);

-- All that gives a user access, the default plan too: the columns of `grants`, and then what limits and names are found by.
CREATE OR REPLACE FUNCTION tallyhook.giving(of_user text, at timestamptz) RETURNS TABLE (
    user_id text, plan text, features text[], product_id text, price_id text, quantity bigint, state text, until timestamptz, uncertain boolean,
    source text, account text, livemode boolean, customer_id text, kind text, id text, period_start timestamptz, period_end timestamptz,
    cut_off_at timestamptz, reason text, limits jsonb, units numeric, sold_as text[]
) LANGUAGE sql STABLE PARALLEL SAFE ROWS 2 AS $$
    SELECT user_id, plan, features, product_id, price_id, quantity, state, ends_at, uncertain, nullif(source, ''), nullif(account, ''), livemode,
        customer_id, kind, id, starts_at, CASE WHEN pass_length IS NULL THEN period_end ELSE ends_at END, cut_off_at, reason,
        limits, tallyhook.units(quantity, pass_length, period_start, starts_at, at), sold_as
    FROM tallyhook.grants_of_user(of_user, at) WHERE tallyhook.gives_access(state, least(ends_at, was_cut_off_at), at)
    UNION ALL
    SELECT of_user, name, features, NULL, NULL, 1, 'default', NULL, false, NULL, NULL, true, NULL, 'default', name, NULL, NULL, NULL, 'default', limits, 1, NULL
    FROM tallyhook.default_plan
$$;

CREATE OR REPLACE FUNCTION tallyhook.access(user_id text, at timestamptz DEFAULT now())
RETURNS SETOF tallyhook.grants LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 2
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), CASE WHEN at IS NULL THEN tallyhook.refuse('at must not be null') END;
    RETURN QUERY
    SELECT g.user_id, plan, features, product_id, price_id, quantity, state, until, uncertain, source, account, livemode,
        customer_id, kind, id, period_start, period_end, cut_off_at, reason
    FROM tallyhook.giving(access.user_id, at) g WHERE kind <> 'entitlements'
    ORDER BY 2, 10, 15, 4, 5;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.can(user_id text, name text, at timestamptz DEFAULT now())
RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_pass boolean;
    is_default boolean;
    is_member boolean;
BEGIN
    PERFORM tallyhook.check_question(user_id, name, at);
    -- Most answers need neither added-up times nor teams.
    SELECT pass_length IS NOT NULL INTO is_pass FROM tallyhook.planned g
    WHERE g.user_id = can.user_id AND is_counted AND tallyhook.is_named(name, plan, features, sold_as)
        AND (pass_length IS NOT NULL OR tallyhook.gives_access(state, least(until, was_cut_off_at), at)) LIMIT 1;
    IF NOT is_pass THEN
        RETURN true;
    END IF;
    SELECT EXISTS (SELECT FROM tallyhook.default_plan p WHERE tallyhook.is_named(can.name, p.name, features, NULL)),
        EXISTS (SELECT FROM tallyhook.team_members m WHERE m.user_id = can.user_id) INTO is_default, is_member;
    IF is_default OR is_pass IS NULL AND NOT is_member THEN
        RETURN is_default;
    END IF;
    RETURN EXISTS (
        SELECT FROM tallyhook.grants_of_user(can.user_id, at)
        WHERE tallyhook.is_named(name, plan, features, sold_as) AND tallyhook.gives_access(state, least(ends_at, was_cut_off_at), at));
END $$;

CREATE OR REPLACE FUNCTION tallyhook.has_access(
    customer_id text, product_id text, source text DEFAULT NULL, livemode boolean DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM tallyhook.timed g
        WHERE g.customer_id = has_access.customer_id AND (g.source || '' <> has_access.source) IS NOT TRUE
            AND coalesce(g.livemode = has_access.livemode, is_counted) AND tallyhook.is_named(has_access.product_id, plan, features, sold_as)
            AND tallyhook.gives_access(state, least(ends_at, cut_off_at), now())
        UNION ALL SELECT FROM tallyhook.default_plan WHERE tallyhook.is_named(has_access.product_id, name, features, NULL));
END $$;

-- The part of a limit of which the greatest counts.
CREATE OR REPLACE FUNCTION tallyhook.fixed_limit(value jsonb) RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE jsonb_typeof(value) WHEN 'number' THEN value::numeric WHEN 'string' THEN 'Infinity' END;

CREATE OR REPLACE FUNCTION tallyhook.limit_of(user_id text, name text, at timestamptz DEFAULT now())
RETURNS numeric LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_question(user_id, name, at);
    RETURN coalesce(max(tallyhook.fixed_limit(limits -> name)), 0) + coalesce(sum((limits -> name -> 'each')::numeric * units), 0)
    FROM tallyhook.giving(limit_of.user_id, at);
END $$;
