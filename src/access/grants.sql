-- What a user may do: the rows of `holdings`, joined to their users, plans, grace and added-up times.
-- Every role may use the few functions that the views call, so a user's own view over them can be shared
-- like any other.

CREATE OR REPLACE FUNCTION tallyhook.gives_access(state text, until timestamptz, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN state = ANY ('{trial,active,leaving,grace,paused,owned,given}') AND coalesce(until > at, state <> 'paused');

-- Every way in which a plan may name an item. A connected account chooses its own ids, so it must be named too.
CREATE OR REPLACE FUNCTION tallyhook.sold_as(source text, account text, product_id text, price_id text) RETURNS text[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE account WHEN '' THEN ARRAY[product_id, price_id, source || ':' || product_id, source || ':' || price_id]
    ELSE ARRAY[source || ':' || account || ':' || product_id, source || ':' || account || ':' || price_id,
        source || ':*:' || product_id, source || ':*:' || price_id] END;

-- The same for the entitlements that an app store's sale gives.
CREATE OR REPLACE FUNCTION tallyhook.entitled_as(source text, ids text[]) RETURNS text[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1 AS $$
BEGIN
    RETURN ids || ARRAY(SELECT source || ':' || unnest(ids));
END $$;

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
    tallyhook.sold_as(h.source, h.account, h.product_id, h.price_id) || tallyhook.entitled_as(h.source, h.entitlement_ids) AS sold_as,
    h.livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row)
        OR (h.user_id = ANY ((SELECT test_users FROM tallyhook.stored_policy WHERE only_row)::text[])) IS TRUE AS is_counted,
    p.limits, p.allowance, p.every, p.per_seat, h.invoice_id, h.amount, h.amount_returned, h.failing_since, h.paid_until,
    CASE WHEN h.was_paid THEN least(h.created_at, h.period_start, now()) WHEN h.kind = 'purchase' THEN h.period_start END AS paid_at
FROM tallyhook.claimed h
LEFT JOIN tallyhook.stored_plans p
    ON p.products && (tallyhook.sold_as(h.source, h.account, h.product_id, h.price_id) || tallyhook.entitled_as(h.source, h.entitlement_ids))
        OR p.name = CASE h.kind WHEN 'gift' THEN h.id END
WHERE h.holder_kind <> 'attempt' AND CASE h.kind WHEN 'gift' THEN p.name IS NOT NULL WHEN 'entitlements' THEN h.account = '' ELSE true END;

-- When the passes are over that came before one: its user's, or else its customer's. Only a view knows the seal.
CREATE OR REPLACE FUNCTION tallyhook.end_of_earlier_passes(
    of_user text, of_customer text, of_source text, of_plan text, of_livemode boolean, start timestamptz, of_id text, seal uuid
) RETURNS timestamptz LANGUAGE plpgsql STABLE PARALLEL SAFE COST 10
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF seal IS DISTINCT FROM (SELECT p.seal FROM tallyhook.stored_policy p WHERE only_row) THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for function end_of_earlier_passes';
    END IF;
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
        THEN tallyhook.end_of_earlier_passes(user_id, customer_id, source, plan, livemode, period_start, id,
            (SELECT seal FROM tallyhook.stored_policy WHERE only_row)) END AS earlier_end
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
