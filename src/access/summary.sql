-- What `access`, `can`, `limit_of` and `credits` say of each user, for the HTTP route and the console. The first three take one pass.
CREATE OR REPLACE FUNCTION tallyhook.access_summaries(users text[], names text[]) RETURNS SETOF json LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT (
        WITH g AS MATERIALIZED (SELECT * FROM tallyhook.giving(of_user, now()) ORDER BY plan, source, id, product_id, price_id)
        SELECT json_build_object(
            'access', ARRAY(SELECT g FROM g WHERE kind <> 'entitlements'),
            'allowed', CASE WHEN of_name IS NOT NULL THEN EXISTS (SELECT FROM g WHERE tallyhook.is_named(of_name, plan, features, sold_as)) END,
            'limits', (
                SELECT coalesce(json_object_agg(name, (
                    SELECT coalesce(max(tallyhook.fixed_limit(limits -> name)), 0) + coalesce(sum((limits -> name -> 'each')::numeric * units), 0) FROM g)), '{}')
                FROM (SELECT DISTINCT jsonb_object_keys(limits) FROM tallyhook.stored_plans WHERE name > '') known(name)),
            'credits', (
                SELECT coalesce(json_object_agg(name, (SELECT least(coalesce(sum(remaining), 0), 9e18) FROM tallyhook.credits_by_grant(of_user, name, now()))), '{}')
                FROM tallyhook.credit_names(of_user) name)))
    FROM unnest(users, names) WITH ORDINALITY asked(of_user, of_name, turn) ORDER BY turn;
END $$;
