-- One-off purchases: each line of an order, with what has been given back of it.

-- An order's lines never change, so they are fetched once.
CREATE OR REPLACE FUNCTION tallyhook.has_fetched(of_source text, lines_id text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM tallyhook.events WHERE source || '' = of_source AND object_id = lines_id);

-- The best list that is known: a whole one, else part of one, else what the checkout says of itself.
CREATE OR REPLACE FUNCTION tallyhook.listed_lines(o tallyhook.holders, OUT lines jsonb, OUT is_whole boolean)
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    -- Some processors' orders do not say that they belong to a subscription. The subscription or its invoice does.
    IF EXISTS (
        SELECT FROM (
            SELECT source, account, livemode FROM tallyhook.objects_by_ids WHERE invoice_id = o.id AND kind = 'subscription'
            UNION ALL SELECT source, account, livemode FROM tallyhook.objects_by_ids
            WHERE payment_intent_id = o.id AND kind = 'invoice' AND subscription_id || '' IS NOT NULL
        ) named WHERE (source, account, livemode) = (o.source, o.account, o.livemode)
    ) THEN
        lines := '[]';
        is_whole := true;
        RETURN;
    END IF;
    SELECT coalesce(state -> 'lines', '[]'), NOT state ? 'more_lines' INTO lines, is_whole FROM tallyhook.objects_by_ids
    WHERE id = ANY (ARRAY[tallyhook.lines_id(o.id), tallyhook.lines_id(o.invoice_id), o.id, o.invoice_id])
        AND (source, account, livemode) = (o.source, o.account, o.livemode)
        AND (kind = 'invoice' AND state ?| '{lines,more_lines}'
            OR kind = 'line_items' AND (state ? 'lines' OR NOT state ? 'more_lines'))
    ORDER BY state ? 'more_lines', id <> tallyhook.lines_id(o.id), kind <> 'line_items' LIMIT 1;
    IF NOT FOUND THEN
        lines := jsonb_build_array(jsonb_build_object(
            'product_id', o.state -> 'product_id', 'quantity', CASE WHEN o.state ? 'product_id' THEN 1 END,
            'amount', o.state -> 'amount'));
        is_whole := false;
    ELSIF lines = '[]' AND NOT is_whole THEN
        lines := '[{}]';
    END IF;
END $$;

-- Whether a subscription may yet name an order as its start. Webhooks that are late by more than this
-- are no longer retried by the one processor whose orders do not say.
CREATE OR REPLACE FUNCTION tallyhook.may_recur(o tallyhook.holders) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN o.state ? 'may_recur' AND (
        SELECT min(processed_at) > now() - interval '4 minutes' FROM tallyhook.events
        WHERE object_id = o.id AND source || '' = o.source AND object_kind = o.memory ->> 'derived_from'
    ) IS TRUE;
END $$;

-- The payments of an order, the newest that did not fail first. A refund can name one that has not arrived.
CREATE OR REPLACE FUNCTION tallyhook.payments_of(o tallyhook.holders) RETURNS text[]
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
DECLARE
    invoice constant text := CASE o.kind WHEN 'invoice' THEN o.id ELSE o.invoice_id END;
    intents text[] := ARRAY[o.payment_intent_id];
    named text[];
BEGIN
    IF invoice IS NOT NULL THEN
        SELECT intents || array_agg(payment_intent_id), array_agg(CASE kind WHEN 'payment' THEN id ELSE payment_id END)
        INTO intents, named FROM tallyhook.objects_by_ids
        WHERE invoice_id = invoice AND source = o.source AND kind IN ('payment', 'invoice_payment')
            AND state ->> 'status' IS DISTINCT FROM 'detached';
    END IF;
    RETURN ARRAY(
        SELECT one.id FROM (
            SELECT unnest(named)
            UNION SELECT CASE kind WHEN 'payment' THEN id ELSE payment_id END FROM tallyhook.objects_by_ids
            WHERE payment_intent_id = ANY (intents) AND source = o.source AND kind IN ('payment', 'refund', 'dispute')
        ) one(id) LEFT JOIN LATERAL (
            SELECT state ->> 'status' AS status, memory ->> 'created_at' AS created_at FROM tallyhook.objects_by_ids
            WHERE (id, source, kind, account, livemode) = (one.id, o.source, 'payment', o.account, o.livemode)
            OFFSET 0
        ) p ON true
        WHERE one.id IS NOT NULL AND p.status IS DISTINCT FROM 'failed'
        ORDER BY p.created_at::timestamptz DESC NULLS LAST, one.id);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.purchases_of(o tallyhook.holders) RETURNS TABLE (
    id text, payment_id text, product_id text, price_id text, quantity bigint, currency text, amount bigint,
    amount_returned bigint, status text, paid_at timestamptz, is_guess boolean
) LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 1
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    listed constant record := tallyhook.listed_lines(o);
    payments constant text[] := tallyhook.payments_of(o);
    order_currency constant text := o.state ->> 'currency';
    charged constant bigint := coalesce(o.state ->> 'amount', o.state ->> 'amount_paid');
    invoice record;
    order_status text := o.standing;
    order_paid_at timestamptz := o.memory ->> 'paid_at';
    uncaptured bigint;
    has_expired boolean;
    refunded bigint;
    named jsonb;
    disputed bigint;
    disputes text[];
    disputed_lines text[];
BEGIN
    IF o.invoice_id IS NOT NULL THEN
        SELECT standing, memory INTO invoice FROM tallyhook.objects_by_ids
        WHERE (id, source, kind, account, livemode) = (o.invoice_id, o.source, 'invoice', o.account, o.livemode);
        IF invoice.standing = 'paid' THEN
            order_status := 'paid';
            order_paid_at := coalesce(order_paid_at, (invoice.memory ->> 'paid_at')::timestamptz);
        END IF;
    END IF;
    -- A checkout that only holds the money says `paid` too.
    SELECT coalesce(sum((state ->> 'amount')::bigint - (state ->> 'amount_captured')::bigint), 0),
        bool_and(state ->> 'status' = 'expired')
    INTO uncaptured, has_expired FROM tallyhook.objects_by_ids
    WHERE id = ANY (payments) AND (source, kind, account, livemode) = (o.source, 'payment', o.account, o.livemode)
        AND (state ->> 'status' = 'expired' OR (state ->> 'amount_captured')::bigint > 0);
    IF has_expired THEN
        order_status := 'failed';
    END IF;
    SELECT coalesce(-sum(amount), 0) INTO refunded FROM tallyhook.ledger
    WHERE payment_id = ANY (payments) AND kind = 'refund' AND currency = order_currency
        AND (source, coalesce(account, ''), livemode) = (o.source, o.account, o.livemode);
    -- A reversal can be an object of its own, and may arrive before the chargeback is marked as reversed.
    SELECT sum(abs((d.state ->> 'amount')::bigint)), array_agg(d.id) INTO disputed, disputes FROM tallyhook.objects_by_ids d
    WHERE d.payment_id = ANY (payments) AND d.standing = 'disputed'
        AND (d.source, d.account, d.livemode) = (o.source, o.account, o.livemode) AND NOT EXISTS (
            SELECT FROM tallyhook.objects_by_ids r
            WHERE r.payment_id = d.payment_id AND r.standing = 'reinstated' AND r.source = d.source
                AND (r.memory ->> 'created_at')::timestamptz >= (d.memory ->> 'created_at')::timestamptz
            OFFSET 0);
    IF refunded > 0 OR disputed > 0 THEN
        SELECT jsonb_object_agg(line_id, total), array_agg(line_id) FILTER (WHERE is_disputed) INTO named, disputed_lines FROM (
            SELECT line.id AS line_id, sum(line.amount) AS total, bool_or(r.kind = 'dispute') AS is_disputed
            FROM tallyhook.objects_by_ids r, jsonb_to_recordset(r.state -> 'lines') line(id text, amount bigint)
            WHERE r.payment_id = ANY (payments) AND (r.kind = 'refund' OR r.id = ANY (disputes)) AND line.id IS NOT NULL
                AND (r.source, r.account, r.livemode) = (o.source, o.account, o.livemode)
            GROUP BY 1) totals;
    END IF;

    -- What names no line is shared by what is left of each. Rounding the running total makes the
    -- shares add up. Shipping, and an invoice's recurring lines, take their share too.
    RETURN QUERY
    WITH lines AS (
        SELECT line.*, least(coalesce((named ->> line.id)::bigint, 0), line.amount) AS own
        FROM ROWS FROM (jsonb_to_recordset(listed.lines)
            AS (id text, product_id text, price_id text, quantity bigint, amount bigint))
            WITH ORDINALITY line(id, product_id, price_id, quantity, amount, place)
    ), totals AS (
        SELECT base, least(greatest(refunded + coalesce(disputed, 0) - all_named, 0), base) AS shared
        FROM (SELECT coalesce(sum(value::bigint), 0) FROM jsonb_each_text(named)) n(all_named),
            LATERAL (SELECT greatest(sum(amount - own), charged - all_named) FROM lines) b(base)
    ), shares AS (
        SELECT lines.*, (coalesce(own, 0) + coalesce(
            div(shared * sum(amount - own) OVER running, nullif(base, 0))
                - div(shared * (sum(amount - own) OVER running - (amount - own)), nullif(base, 0)), 0))::bigint AS returned
        FROM lines, totals WINDOW running AS (ORDER BY place)
    )
    SELECT coalesce(o.invoice_id, o.id) || ':' || place, payments[1], product_id, price_id, quantity, order_currency,
        amount, returned,
        CASE WHEN order_status <> 'paid' THEN order_status
            WHEN refunded > 0 AND refunded >= charged - uncaptured THEN 'refunded'
            WHEN shares.id = ANY (disputed_lines) THEN 'disputed'
            WHEN own > 0 AND own >= amount THEN 'refunded'
            WHEN disputes IS NOT NULL AND disputed_lines IS NULL THEN 'disputed'
            WHEN returned > 0 AND returned >= amount AND named IS NOT NULL THEN 'refunded'
            ELSE 'paid' END,
        CASE WHEN order_status = 'paid' THEN coalesce(order_paid_at, (o.memory ->> 'created_at')::timestamptz, o.as_of) END,
        NOT listed.is_whole AND (NOT o.state ? 'product_id' OR tallyhook.may_recur(o))
    FROM shares ORDER BY place;
END $$;

CREATE OR REPLACE VIEW tallyhook.purchases AS
SELECT o.source, nullif(o.account, '') AS account, o.livemode, p.id, o.id AS order_id, o.user_id, o.customer_id,
    p.payment_id, p.product_id, p.price_id, p.quantity, p.currency, p.amount, p.amount_returned, p.status, p.paid_at,
    p.is_guess OR tallyhook.is_uncertain(o.holder) AS uncertain
FROM tallyhook.owned o, tallyhook.purchases_of(o.holder) p
WHERE o.kind IN ('checkout', 'invoice');
