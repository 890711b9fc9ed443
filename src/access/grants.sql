-- What a user may do: the rows of `holdings`, joined to their users, plans, grace and added-up times.
-- Every role may use the few functions that the views call, so a user's own view over them can be shared
-- like any other. To call one by name, a role needs a level.

CREATE OR REPLACE FUNCTION tallyhook.gives_access(state text, until timestamptz, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN state = ANY ('{trial,active,leaving,grace,paused,owned,given}') AND coalesce(until > at, state <> 'paused');

-- Every way in which a plan may name an item. A connected account chooses its own ids, so it must be named too.
CREATE OR REPLACE FUNCTION tallyhook.sold_as(source text, account text, product_id text, price_id text) RETURNS text[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE account WHEN '' THEN ARRAY[product_id, price_id, source || ':' || product_id, source || ':' || price_id]
    ELSE ARRAY[source || ':' || account || ':' || product_id, source || ':' || account || ':' || price_id,
        source || ':*:' || product_id, source || ':*:' || price_id] END;

-- When some time ends that begins at `start`, or once what ends at `earlier_end` is over. Days and months are UTC's.
CREATE OR REPLACE FUNCTION tallyhook.add_time(earlier_end timestamptz, start timestamptz, length interval) RETURNS timestamptz
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN timezone('UTC', timezone('UTC', least(greatest(earlier_end, start), '9999-01-01Z')) + length);

CREATE OR REPLACE AGGREGATE tallyhook.add_up(start timestamptz, length interval) (
    SFUNC = tallyhook.add_time, STYPE = timestamptz, PARALLEL = SAFE);

-- Each claimed holding with each plan that it is in. A purchase of a plan with `lasts` is a pass, whose
-- time depends on the user's other passes. The two views after this one work that out.
CREATE OR REPLACE VIEW tallyhook.planned AS
SELECT h.user_id, p.name AS plan, coalesce(p.features, h.features, '{}') AS features, h.product_id, h.price_id, h.quantity, h.state,
    least(h.ends_at, greatest(h.paid_until, tallyhook.add_time(NULL, h.failing_since, CASE WHEN h.failing_since IS NOT NULL THEN
        coalesce(p.grace, (SELECT grace FROM tallyhook.stored_policy WHERE only_row)) END))) AS until,
    h.uncertain OR (h.silent_since + interval '3 days' <= now()) IS TRUE AS uncertain,
    h.source, h.account, h.livemode, h.customer_id, h.kind, h.id, h.period_start, h.period_end, h.cut_off_at,
    -- For a question about the future, a subscription that is to renew is expected to.
    CASE WHEN h.cut_off_at <= now() THEN h.cut_off_at END AS was_cut_off_at,
    CASE WHEN h.cut_off_at <= now() THEN 'silent' WHEN h.account <> '' AND p.name IS NULL THEN 'other_account' ELSE h.reason END AS reason,
    h.holder_id, h.holder_kind, h.place, h.created_at, h.is_guess, p.lasts,
    CASE h.state WHEN 'owned' THEN p.lasts * least(greatest(h.quantity, 1), 1000) END AS pass_length,
    tallyhook.sold_as(h.source, h.account, h.product_id, h.price_id) AS sold_as,
    h.livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row) AS is_counted
FROM tallyhook.claimed h
LEFT JOIN tallyhook.stored_plans p
    ON p.products && tallyhook.sold_as(h.source, h.account, h.product_id, h.price_id) OR p.name = CASE h.kind WHEN 'gift' THEN h.id END
WHERE h.holder_kind <> 'attempt' AND CASE h.kind WHEN 'gift' THEN p.name IS NOT NULL WHEN 'entitlements' THEN h.account = '' ELSE true END;

-- When the passes are over that came before one: its user's, or else its customer's.
CREATE OR REPLACE FUNCTION tallyhook.end_of_earlier_passes(
    of_user text, of_customer text, of_source text, of_plan text, of_livemode boolean, start timestamptz, of_id text
) RETURNS timestamptz LANGUAGE plpgsql STABLE PARALLEL SAFE COST 10
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN tallyhook.add_up(period_start, pass_length ORDER BY period_start, source, id) FROM (
        SELECT * FROM tallyhook.planned WHERE user_id = of_user
        UNION ALL SELECT * FROM tallyhook.planned WHERE of_user IS NULL AND user_id IS NULL AND customer_id = of_customer AND source || '' = of_source
    ) other WHERE pass_length IS NOT NULL AND (plan || '', livemode) = (of_plan, of_livemode) AND (period_start, source, id) < (start, of_source, of_id);
END $$;

-- For any question. The function keeps its plan small enough to join.
CREATE OR REPLACE VIEW tallyhook.timed AS
SELECT *, CASE WHEN pass_length IS NULL THEN until ELSE tallyhook.add_time(earlier_end, period_start, pass_length) END AS ends_at,
    greatest(earlier_end, period_start) AS starts_at
FROM (
    SELECT *, CASE WHEN pass_length IS NOT NULL
        THEN tallyhook.end_of_earlier_passes(user_id, customer_id, source, plan, livemode, period_start, id) END AS earlier_end
    FROM tallyhook.planned
) g;

-- The same for a question about one user, in one pass over their rows.
CREATE OR REPLACE VIEW tallyhook.timed_by_user AS
SELECT g.*, CASE WHEN pass_length IS NULL THEN until ELSE tallyhook.add_time(earlier_end, period_start, pass_length) END AS ends_at,
    greatest(earlier_end, period_start) AS starts_at
FROM (
    SELECT *, CASE WHEN pass_length IS NOT NULL THEN tallyhook.add_up(period_start, pass_length) FILTER (WHERE pass_length IS NOT NULL) OVER (
        PARTITION BY user_id, plan, livemode ORDER BY period_start, source, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) END AS earlier_end
    FROM tallyhook.planned
) g;

CREATE OR REPLACE VIEW tallyhook.grants AS
SELECT user_id, plan, features, product_id, price_id, quantity, state, ends_at AS until, uncertain, nullif(source, '') AS source,
    nullif(account, '') AS account, livemode, customer_id, kind, id, starts_at AS period_start,
    CASE WHEN pass_length IS NULL THEN period_end ELSE ends_at END AS period_end, cut_off_at, reason
FROM tallyhook.timed WHERE kind <> 'entitlements';

-- One plan for any table size: these keep it for the life of a connection. Only a bitmap scan cannot read a whole table.
CREATE OR REPLACE FUNCTION tallyhook.access(user_id text, at timestamptz DEFAULT now())
RETURNS SETOF tallyhook.grants LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 2
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), CASE WHEN at IS NULL THEN tallyhook.refuse('at must not be null') END;
    RETURN QUERY
    SELECT g.user_id, plan, features, product_id, price_id, quantity, state, ends_at, uncertain, nullif(source, ''), nullif(account, ''), livemode,
        customer_id, kind, id, starts_at, CASE WHEN pass_length IS NULL THEN period_end ELSE ends_at END, cut_off_at, reason
    FROM tallyhook.timed_by_user g
    WHERE g.user_id = access.user_id AND kind <> 'entitlements' AND is_counted AND tallyhook.gives_access(state, least(ends_at, was_cut_off_at), at)
    ORDER BY plan, nullif(source, ''), id, product_id, price_id;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.is_named(name text, plan text, features text[], sold_as text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN plan = name OR name = ANY (features) OR name = ANY (sold_as);

CREATE OR REPLACE FUNCTION tallyhook.can(user_id text, name text, at timestamptz DEFAULT now())
RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_pass boolean;
BEGIN
    IF tallyhook.fault_in_name(user_id) IS NOT NULL OR tallyhook.fault_in_name(name) IS NOT NULL OR at IS NULL THEN
        PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_name('name', name), tallyhook.refuse('at must not be null');
    END IF;
    SELECT pass_length IS NOT NULL INTO is_pass FROM tallyhook.planned g
    WHERE g.user_id = can.user_id AND is_counted AND tallyhook.is_named(name, plan, features, sold_as)
        AND (pass_length IS NOT NULL OR tallyhook.gives_access(state, least(until, was_cut_off_at), at)) LIMIT 1;
    IF is_pass IS NOT TRUE THEN
        RETURN FOUND;
    END IF;
    RETURN EXISTS (
        SELECT FROM tallyhook.timed_by_user g WHERE g.user_id = can.user_id AND is_counted
            AND tallyhook.is_named(name, plan, features, sold_as) AND tallyhook.gives_access(state, least(ends_at, was_cut_off_at), at));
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
            AND tallyhook.gives_access(state, least(ends_at, cut_off_at), now()));
END $$;

CREATE OR REPLACE VIEW tallyhook.entitlements AS
SELECT source, nullif(account, '') AS account, livemode, customer_id, CASE kind WHEN 'subscription' THEN id END AS subscription_id,
    price_id, product_id, quantity
FROM tallyhook.held h
WHERE kind IN ('subscription', 'purchase') AND (
    SELECT bool_or(is_counted AND reason <> 'other_account' AND tallyhook.gives_access(state, least(ends_at, cut_off_at), now()))
    FROM tallyhook.timed g
    WHERE (g.holder_id, g.source, g.holder_kind, g.account, g.livemode, g.place) = (h.holder_id, h.source, h.holder_kind, h.account, h.livemode, h.place));

CREATE OR REPLACE VIEW tallyhook.purchases AS
SELECT source, nullif(account, '') AS account, livemode, id, holder_id AS order_id, user_id, customer_id, payment_ids[1] AS payment_id,
    product_id, price_id, quantity, currency, amount, amount_returned,
    CASE state WHEN 'owned' THEN 'paid' WHEN 'ended' THEN 'failed' ELSE state END AS status, period_start AS paid_at, uncertain
FROM tallyhook.claimed WHERE kind = 'purchase';
