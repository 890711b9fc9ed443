-- What a user may do.

-- Each item or line of a holder, with each plan that it is in.
CREATE OR REPLACE FUNCTION tallyhook.grants_of(o tallyhook.holders) RETURNS TABLE (
    id text, plan text, features text[], product_id text, price_id text, quantity bigint, state text,
    until timestamptz, is_guess boolean
) LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 1
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off
SET plan_cache_mode = force_generic_plan SET timezone = 'UTC' AS $$
#variable_conflict use_column
DECLARE
    period_end constant timestamptz := o.state ->> 'current_period_end';
    ends_at timestamptz := coalesce(o.state ->> 'cancel_at',
        CASE WHEN o.state -> 'cancel_at_period_end' = 'true' THEN o.state ->> 'current_period_end' END);
    run tallyhook.sightings;
    failing_since timestamptz;
    policy_grace interval;
    own_state text;
    lacks_interval boolean := o.state ? 'lacks_interval';
    paid_until timestamptz := o.state ->> 'paid_until';
    price jsonb;
BEGIN
    IF o.standing = 'entitled' THEN
        RETURN QUERY SELECT o.id, NULL, ARRAY(SELECT jsonb_array_elements_text(o.state -> 'features')),
            NULL, NULL, NULL::bigint, 'active', NULL::timestamptz, false;
        RETURN;
    ELSIF o.kind <> 'subscription' THEN
        RETURN QUERY
        SELECT l.id, p.name, coalesce(p.features, '{}'), l.product_id, l.price_id, l.quantity,
            CASE l.status WHEN 'paid' THEN 'owned' WHEN 'failed' THEN 'ended' ELSE l.status END,
            CASE l.status WHEN 'paid' THEN l.paid_at + p.lasts END, l.is_guess
        FROM tallyhook.purchases_of(o) l
        LEFT JOIN tallyhook.stored_plans p ON p.products && tallyhook.sold_as(o.source, l.product_id, l.price_id);
        RETURN;
    END IF;

    -- A subscription that names only its price takes its product, and its interval, from the price's row.
    IF o.state #> '{items,0,product_id}' = 'null' THEN
        SELECT p.state INTO price FROM tallyhook.objects_by_ids p
        WHERE (p.id, p.source, p.kind, p.account, p.livemode)
            = (o.state #>> '{items,0,price_id}', o.source, 'price', o.account, o.livemode);
    END IF;
    IF lacks_interval AND price ->> 'interval' IN ('day', 'week', 'month', 'year') THEN
        lacks_interval := false;
        paid_until := (o.state ->> 'current_period_start')::timestamptz
            + least(coalesce((price ->> 'interval_count')::bigint, 1), 1000) * ('1 ' || (price ->> 'interval'))::interval;
    END IF;

    own_state := o.standing;
    IF o.standing IN ('failing', 'paused') THEN
        run := tallyhook.start_of_run(o.id, o.source, o.account, o.livemode, o.standing);
    END IF;
    CASE o.standing
    WHEN 'trial', 'active' THEN
        own_state := CASE WHEN ends_at IS NULL THEN o.standing ELSE 'leaving' END;
    WHEN 'failing' THEN
        own_state := 'grace';
        failing_since := coalesce((o.state ->> 'failing_since')::timestamptz, run.at, o.as_of);
        SELECT grace INTO policy_grace FROM tallyhook.stored_policy WHERE only_row;
    WHEN 'paused' THEN
        ends_at := least(ends_at, coalesce(run.period_end, period_end));
    WHEN 'suspended' THEN
        own_state := 'paused';
        ends_at := paid_until;
    ELSE
        ends_at := CASE WHEN paid_until > coalesce((o.state ->> 'ended_at')::timestamptz, '-infinity') THEN paid_until END;
        own_state := CASE WHEN ends_at IS NULL THEN o.standing ELSE 'leaving' END;
    END CASE;
    RETURN QUERY
    SELECT o.id, p.name, coalesce(p.features, '{}'), product.id, item.price_id, item.quantity, own_state,
        least(ends_at, failing_since + coalesce(p.grace, policy_grace)),
        lacks_interval OR (o.standing IN ('trial', 'active') AND period_end + interval '3 days' <= now()
            AND (ends_at IS NULL OR ends_at > period_end)) IS TRUE
    FROM jsonb_to_recordset(o.state -> 'items') item(product_id text, price_id text, quantity bigint)
    CROSS JOIN coalesce(item.product_id, CASE WHEN item.price_id = o.state #>> '{items,0,price_id}' THEN price ->> 'product_id' END) product(id)
    LEFT JOIN tallyhook.stored_plans p ON p.products && tallyhook.sold_as(o.source, product.id, item.price_id);
END $$;

-- `grants`, and a row of the kind `entitlements` for each of the processor's own lists of features.
CREATE OR REPLACE VIEW tallyhook.all_grants AS
SELECT o.user_id, g.plan, g.features, g.product_id, g.price_id, g.quantity, g.state, g.until,
    g.is_guess OR tallyhook.is_uncertain(o.holder) AS uncertain,
    o.source, nullif(o.account, '') AS account, o.livemode, o.customer_id,
    CASE WHEN o.kind = 'subscription' THEN o.kind WHEN o.kind IN ('checkout', 'invoice') THEN 'purchase'
        ELSE 'entitlements' END AS kind,
    g.id, o.id AS holder_id, (o.holder).memory AS holder_memory
FROM tallyhook.owned o, tallyhook.grants_of(o.holder) g
UNION ALL
-- With the very same types, a query that does not ask for `uncertain` does not work it out.
SELECT g.user_id, g.plan, p.features, NULL::text, NULL::text, 1::bigint, 'given'::text, g.until, false,
    NULL::text, NULL::text, true, NULL::text, 'gift'::text, g.plan, NULL::text, NULL::jsonb
FROM tallyhook.gifts g JOIN tallyhook.stored_plans p ON p.name = g.plan;

CREATE OR REPLACE VIEW tallyhook.grants AS
SELECT user_id, plan, features, product_id, price_id, quantity, state, until, uncertain, source, account, livemode,
    customer_id, kind, id
FROM tallyhook.all_grants WHERE kind <> 'entitlements';

CREATE OR REPLACE FUNCTION tallyhook.gives_access(state text, until timestamptz, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN state IN ('trial', 'active', 'leaving', 'grace', 'paused', 'owned', 'given')
    AND coalesce(until > at, state <> 'paused');

-- One plan for any table size: these keep it for the life of a connection, and it must use indexes.
CREATE OR REPLACE FUNCTION tallyhook.access(user_id text, at timestamptz DEFAULT now())
RETURNS SETOF tallyhook.grants LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 2
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), CASE WHEN at IS NULL THEN tallyhook.refuse('at must not be null') END;
    RETURN QUERY
    SELECT g.* FROM tallyhook.grants g
    WHERE g.user_id = access.user_id AND tallyhook.gives_access(g.state, g.until, at)
        AND (g.livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row))
    ORDER BY g.plan, g.source, g.id, g.product_id, g.price_id;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.can(user_id text, name text, at timestamptz DEFAULT now())
RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_name('name', name),
        CASE WHEN at IS NULL THEN tallyhook.refuse('at must not be null') END;
    RETURN EXISTS (
        SELECT FROM tallyhook.all_grants g
        WHERE g.user_id = can.user_id AND tallyhook.gives_access(g.state, g.until, at)
            AND (g.plan = name OR name = ANY (g.features) OR name = ANY (tallyhook.sold_as(g.source, g.product_id, g.price_id)))
            AND (g.livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row)));
END $$;

-- What has to be stored, beside a paid checkout, before its buyer has all that they paid for. Without
-- a part that `is_vital` they have no access at all.
CREATE OR REPLACE FUNCTION tallyhook.missing_parts(of_source text, of_account text, of_livemode boolean, of_id text)
RETURNS TABLE (kind text, id text, is_vital boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT part.kind, part.id, part.is_vital
    FROM tallyhook.objects_by_ids o, LATERAL (VALUES
        ('subscription', o.subscription_id, true),
        -- Paddle names the subscription only once the transaction is completed.
        (o.kind, CASE WHEN o.kind = 'invoice' AND o.subscription_id IS NULL THEN o.id END, true),
        ('line_items', CASE WHEN o.kind = 'checkout' AND o.standing IS NOT NULL THEN tallyhook.lines_id(o.id) END,
            NOT o.state ? 'product_id'),
        ('invoice', CASE WHEN o.standing IS NULL THEN o.invoice_id END, false),
        ('customer', o.customer_id, false)
    ) part(kind, id, is_vital)
    WHERE (o.id, o.source, o.account, o.livemode) = (of_id, of_source, of_account, of_livemode)
        AND (o.kind = 'checkout' OR o.kind = 'invoice' AND o.state ->> 'mode' = 'subscription')
        AND o.state ->> 'status' IN ('paid', 'completed') AND part.id IS NOT NULL
        AND (part.id = o.id OR NOT EXISTS (
            SELECT FROM tallyhook.objects_by_ids p
            WHERE (p.id, p.source, p.kind, p.account, p.livemode) = (part.id, o.source, part.kind, o.account, o.livemode)
                AND p.standing IS DISTINCT FROM 'pending'));
END;
