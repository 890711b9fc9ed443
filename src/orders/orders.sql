-- A shop's orders, by its own numbers. The rules of access make a row of `holdings` for each attempt to pay.

CREATE OR REPLACE FUNCTION tallyhook.user_of_attempt(of_source text, of_account text, of_livemode boolean, of_kind text, of_id text)
RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT user_id FROM tallyhook.find_user(of_source, of_account, of_livemode, of_kind, of_id));
END $$;

-- Of an order's attempts, the one with the lowest `rank` gives its status and its currency.
CREATE OR REPLACE VIEW tallyhook.order_attempts AS
SELECT h.id AS number, livemode, source, account, attempt_kind AS kind, holder_id AS id, created_at,
    CASE state WHEN 'owned' THEN 'paid' WHEN 'ended' THEN 'failed' ELSE state END AS status, currency,
    amount AS captured, amount_returned AS refunded, amount_disputed AS disputed, payment_ids,
    -- A checkout can say that it is paid before its payment is known.
    greatest(cardinality(payment_ids), (amount > 0)::integer) AS payments, has_fraud_warning, is_troubled AS is_paid_twice, uncertain,
    row_number() OVER best AS rank, first_value(currency) OVER best AS main_currency,
    -- Until an invoice is tied to its payment, it may be reporting another attempt's money.
    attempt_kind = 'invoice' AND amount > 0 AND payment_ids = '{}'
        AND bool_or(attempt_kind <> 'invoice' AND amount > 0) OVER (PARTITION BY h.id, livemode) AS is_echo
FROM tallyhook.claimed h WHERE holder_kind = 'attempt'
WINDOW best AS (
    PARTITION BY h.id, livemode
    ORDER BY array_position('{owned,authorized,disputed,refunded,pending,ended}', state), amount = 0, created_at, source, holder_id);

CREATE OR REPLACE VIEW tallyhook.shop_orders AS
SELECT number, livemode, min(status) FILTER (WHERE rank = 1) AS status, min(main_currency) AS currency,
    sum(captured * is_counted::integer)::bigint AS captured, sum(refunded * is_counted::integer)::bigint AS refunded,
    sum(disputed * is_counted::integer)::bigint AS disputed, sum(payments * (NOT is_echo)::integer)::integer AS payments, bool_or(has_fraud_warning) AS fraud_warning,
    (array_remove(array_agg(tallyhook.user_of_attempt(source, account, livemode, kind, id) ORDER BY rank), NULL))[1] AS user_id,
    bool_or(uncertain OR captured > 0 AND NOT is_counted) AS uncertain,
    count(*) FILTER (WHERE status = 'paid' AND captured > 0 AND NOT is_echo) > 1 OR bool_or(is_paid_twice) AS paid_twice
FROM tallyhook.order_attempts, LATERAL (SELECT currency IS NOT DISTINCT FROM main_currency AND NOT is_echo) main(is_counted)
GROUP BY number, livemode;

-- Each order that some notices bear on, with its notice that counts. A link or a claim may have changed an order's user.
CREATE OR REPLACE FUNCTION tallyhook.noticed_orders(taken tallyhook.notices[])
RETURNS TABLE (number text, cause tallyhook.notices, has_new_status boolean) LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (named.number) named.number, n, bool_or(n.became_paid AND NOT n.silent) OVER (PARTITION BY named.number)
    FROM unnest(taken) n, LATERAL (
        SELECT n.id WHERE n.kind = 'shop_order'
        UNION ALL
        SELECT id FROM tallyhook.holdings WHERE n.kind IN ('customer', 'subscription', 'order') AND holder_id = ANY (ARRAY(
            SELECT id FROM tallyhook.objects_by_ids WHERE customer_id = CASE n.kind WHEN 'customer' THEN n.id END
            UNION ALL SELECT id FROM tallyhook.objects_by_ids WHERE subscription_id = CASE n.kind WHEN 'subscription' THEN n.id END
            UNION ALL SELECT id FROM tallyhook.objects_by_ids WHERE invoice_id = CASE n.kind WHEN 'order' THEN n.id END
        ) || n.id) AND source || '' = n.source AND holder_kind || '' = 'attempt'
    ) named(number)
    ORDER BY named.number, n.silent, n.kind <> 'shop_order', n.number DESC
$$;

-- What to say of an order that is `now` so, and was last remembered as `before`. A silent change is news only for an
-- order that has had a message. An old one that has had none is not paid again by an edit or a partial refund.
CREATE OR REPLACE FUNCTION tallyhook.order_verb(now jsonb, before jsonb, was_told boolean, is_old boolean, is_silent boolean, has_new_status boolean)
RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN now IS NULL OR is_silent AND NOT was_told THEN NULL
    WHEN now -> 'status' <> before -> 'status' OR before IS NULL AND (NOT is_old OR now ->> 'status' IN ('refunded', 'disputed')) THEN now ->> 'status'
    WHEN was_told OR NOT now @> '{"refunded": 0, "disputed": 0, "fraud_warning": false}' THEN CASE WHEN now IS DISTINCT FROM before THEN 'changed' END
    WHEN has_new_status THEN now ->> 'status' END;

-- Each noticed order that is news or differs from what was last remembered, and the `type` of its message, if any.
CREATE OR REPLACE FUNCTION tallyhook.order_news(taken tallyhook.notices[], moment timestamptz)
RETURNS TABLE (remembered tallyhook.announced_orders, cause tallyhook.notices, previous_status text, type text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    -- Those whose earlier orders have not all been found yet, after an upgrade or a change of keys.
    searched text[];
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(taken) WHERE kind = 'shop_order') AND (SELECT min(number) FROM tallyhook.announced_orders) IS NULL THEN
        RETURN;
    END IF;
    searched := ARRAY(
        SELECT source FROM tallyhook.stale_sales UNION ALL SELECT source FROM tallyhook.sources s
        WHERE EXISTS (SELECT FROM tallyhook.stored_objects o WHERE o.source = s.source AND o.format < 3));
    RETURN QUERY
    SELECT (n.number, mode, coalesce(tried.source, before.source), now.object, tried.preexisting IS TRUE,
            now.object IS NOT NULL AND (before.was_told IS TRUE OR verb IS NOT NULL),
            CASE WHEN found.paid_twice AND tried.last_at + interval '30 days' > moment
                THEN tstzrange(least(lower(before.paid_twice), moment), tried.last_at + interval '30 days') END)::tallyhook.announced_orders,
        n.cause, nullif(before.object ->> 'status', verb), 'tallyhook.shop_order.' || verb
    FROM tallyhook.noticed_orders(taken) n CROSS JOIN unnest('{true,false}'::boolean[]) mode
    LEFT JOIN tallyhook.announced_orders before ON (before.number, before.livemode) = (n.number, mode)
    CROSS JOIN LATERAL (
        SELECT min(source) AS source, bool_and(tallyhook.predates(source, created_at)) AS preexisting, max(coalesce(created_at, moment)) AS last_at
        FROM tallyhook.holdings WHERE id = n.number AND holder_kind = 'attempt' AND livemode IS NOT DISTINCT FROM mode
    ) tried
    LEFT JOIN LATERAL (
        SELECT o.paid_twice, to_jsonb(o) || '{"kind": "shop_order"}' AS object FROM tallyhook.shop_orders o
        WHERE tried.source IS NOT NULL AND o.number = n.number AND o.livemode IS NOT DISTINCT FROM mode OFFSET 0
    ) found ON true
    -- Its payment may have been given another number.
    CROSS JOIN LATERAL (SELECT coalesce(found.object, CASE WHEN before.was_told AND NOT (n.cause).silent THEN before.object || '{"status": "failed",
        "captured": 0, "refunded": 0, "disputed": 0, "payments": 0, "fraud_warning": false, "user_id": null, "uncertain": false, "paid_twice": false}' END)) now(object)
    CROSS JOIN tallyhook.order_verb(now.object, before.object, before.was_told IS TRUE,
        tried.preexisting OR tried.source = ANY (searched) AND NOT n.has_new_status, (n.cause).silent, n.has_new_status) verb
    WHERE verb IS NOT NULL OR now.object IS DISTINCT FROM before.object;
END $$;

-- For an erasure of these objects: has their orders looked at again, and gives the orders' messages.
CREATE OR REPLACE FUNCTION tallyhook.forget_buyer(of_source text, ids text[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    numbers constant text[] := ARRAY(
        SELECT id FROM tallyhook.holdings WHERE holder_id = ANY (ids) AND source || '' = of_source AND holder_kind || '' = 'attempt');
BEGIN
    INSERT INTO tallyhook.notices (silent, source, kind, id) SELECT true, of_source, 'shop_order', unnest(numbers);
    RETURN ARRAY(SELECT event_row FROM tallyhook.stored_messages WHERE event_row < 0 AND head #>> '{object,number}' = ANY (numbers));
END $$;
