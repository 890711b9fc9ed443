-- Finds the holders that some changes bear on, reads their evidence for the rules in Rust, and
-- stores what those make of it.

-- An order's lines never change, so they are fetched once.
CREATE OR REPLACE FUNCTION tallyhook.has_fetched(of_source text, lines_id text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM tallyhook.events WHERE source || '' = of_source AND object_id = lines_id);

-- `Row` in Rust has the same fields.
CREATE OR REPLACE VIEW tallyhook.evidence AS
SELECT source || '' AS source, kind || '' AS kind, id, account, livemode, customer_id, subscription_id, invoice_id, payment_id, payment_intent_id,
    standing, as_of, state, memory, format < tallyhook.current_format() AS is_outdated, data IS NULL AS is_erased
FROM tallyhook.stored_objects;

CREATE OR REPLACE FUNCTION tallyhook.evidence_row(o tallyhook.evidence, order_keys text[]) RETURNS json LANGUAGE sql STABLE
RETURN json_build_array(o.kind, o.id, o.account, o.livemode, o.as_of, o.standing, o.memory -> 'created_at', o.memory -> 'paid_at',
    o.memory -> 'failures', o.memory ? 'has_unknown_status', o.is_outdated, o.memory -> 'signal', o.memory ? 'was_held',
    CASE WHEN order_keys IS NOT NULL THEN tallyhook.order_number(order_keys, o.source, o.kind, o.id, o.state, o.is_erased) END, o.state - 'metadata');

-- The ids of the subscriptions and orders that these payments, invoices and intents are for.
CREATE OR REPLACE FUNCTION tallyhook.holders_above(of_source text, payments text[], invoices text[], more_intents text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ids text[];
    intents text[];
BEGIN
    IF payments || more_intents <> '{}' THEN
        SELECT array_agg(DISTINCT subscription_id), invoices || array_agg(DISTINCT invoice_id), array_agg(DISTINCT payment_intent_id)
        INTO ids, invoices, intents FROM (
            SELECT * FROM tallyhook.evidence WHERE id = ANY (payments) AND kind = 'payment'
            UNION ALL SELECT * FROM tallyhook.evidence WHERE payment_id = ANY (payments)
        ) near WHERE source = of_source;
        invoices := invoices || ARRAY(
            SELECT CASE WHEN kind IN ('invoice', 'checkout') THEN id ELSE invoice_id END FROM tallyhook.evidence
            WHERE payment_intent_id = ANY (intents || more_intents) AND source = of_source);
    END IF;
    RETURN array_remove(ids || ARRAY(
        SELECT unnest(ARRAY[CASE WHEN standing IS NOT NULL THEN id END, subscription_id]) FROM (
            SELECT * FROM tallyhook.evidence WHERE id = ANY (invoices) AND kind IN ('invoice', 'checkout')
            UNION ALL SELECT * FROM tallyhook.evidence WHERE invoice_id = ANY (invoices) AND kind IN ('checkout', 'subscription')
        ) near WHERE source = of_source), NULL);
END $$;

-- The next holders that news of a price has yet to reach. One price can have any number of them.
CREATE OR REPLACE FUNCTION tallyhook.take_stale_holders(of_source text, prices text[], recurring text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    holders_max constant integer := 500;
    stale tallyhook.stale_prices;
    ids text[] := '{}';
    page text[];
BEGIN
    INSERT INTO tallyhook.stale_prices
    SELECT of_source, * FROM (SELECT unnest(prices), false UNION ALL SELECT unnest(recurring), true) named(id, for_orders)
    WHERE (SELECT true FROM tallyhook.holdings WHERE watched_price = named.id AND (holder_kind <> 'subscription') = for_orders LIMIT 1)
    ON CONFLICT ON CONSTRAINT stale_prices_pkey DO UPDATE SET after_id = '';
    FOR stale IN SELECT * FROM tallyhook.stale_prices WHERE source = of_source LOOP
        page := ARRAY(
            SELECT holder_id FROM tallyhook.holdings
            WHERE watched_price = stale.price_id AND (holder_kind <> 'subscription') = stale.for_orders AND holder_id > stale.after_id
            ORDER BY holder_id LIMIT holders_max - cardinality(ids));
        ids := ids || page;
        IF cardinality(ids) = holders_max THEN
            UPDATE tallyhook.stale_prices SET after_id = ids[holders_max]
            WHERE (source, price_id, for_orders) = (of_source, stale.price_id, stale.for_orders);
            EXIT;
        END IF;
        DELETE FROM tallyhook.stale_prices WHERE (source, price_id, for_orders) = (of_source, stale.price_id, stale.for_orders);
    END LOOP;
    RETURN ids;
END $$;

-- A subscription may have any number of invoices. Only the latest, and those that are for time still
-- to come, can decide anything. Where a sale has no invoice, it stands for one.
CREATE OR REPLACE FUNCTION tallyhook.latest_invoices(s tallyhook.evidence) RETURNS SETOF tallyhook.evidence LANGUAGE sql STABLE ROWS 2 AS $$
    SELECT (o).* FROM (
        SELECT o, made_at, row_number() OVER (PARTITION BY o.kind, o.state #>> '{bill,status}' ORDER BY made_at DESC, o.id) AS place
        FROM tallyhook.evidence o, LATERAL (SELECT o.memory ->> 'created_at' COLLATE "C") made(made_at)
        WHERE o.subscription_id = s.id AND o.source = s.source AND CASE o.kind WHEN 'invoice' THEN o.state ? 'bill' OR o.is_outdated
            WHEN 'payment' THEN o.state -> 'amount_captured' > '0' WHEN 'checkout' THEN o.memory ? 'failures' END
    ) ranked
    WHERE place <= 3 OR place <= 100 AND ((o).is_outdated
        OR greatest(made_at, (o).state #>> '{periods,-1,end}') > s.state ->> 'current_period_start')
$$;

-- The rows that these holders have now, and their `Evidence`. It is one statement, and so one moment.
-- With `order_keys`, the sales among them are read for a shop's orders too.
CREATE OR REPLACE FUNCTION tallyhook.evidence_for(of_source text, ids text[], order_keys text[]) RETURNS json
LANGUAGE plpgsql STABLE SET timezone = 'UTC' AS $$
BEGIN RETURN (
    WITH holders AS MATERIALIZED (
        SELECT * FROM tallyhook.evidence WHERE id = ANY (ids) AND source = of_source
            AND (standing <> '' AND kind <> 'dispute' OR order_keys IS NOT NULL AND kind = ANY (tallyhook.kinds_of_sale()))
    ), sales AS MATERIALIZED (
        TABLE holders
        UNION ALL SELECT i.* FROM holders s, tallyhook.latest_invoices(s) i WHERE s.kind = 'subscription'
        UNION ALL SELECT * FROM tallyhook.evidence WHERE id = ANY (ARRAY(SELECT invoice_id FROM holders)) AND source = of_source AND kind = 'invoice'
    ), by_invoice AS MATERIALIZED (
        TABLE sales
        UNION ALL SELECT * FROM tallyhook.evidence WHERE source = of_source AND invoice_id = ANY (ARRAY(
            SELECT CASE kind WHEN 'invoice' THEN id ELSE invoice_id END FROM sales WHERE kind <> 'subscription'))
    ), by_intent AS MATERIALIZED (
        TABLE by_invoice
        UNION ALL SELECT * FROM tallyhook.evidence
        WHERE source = of_source AND kind <> 'checkout' AND payment_intent_id = ANY (ARRAY(
            SELECT CASE kind WHEN 'payment_intent' THEN id ELSE payment_intent_id END FROM by_invoice))
    ), payments(id, is_loaded) AS MATERIALIZED (
        SELECT CASE kind WHEN 'payment' THEN id ELSE payment_id END, bool_or(kind = 'payment') FROM by_intent
        WHERE kind = 'payment' OR payment_id IS NOT NULL GROUP BY 1
    ), found AS (
        -- A payment may have any number of refunds, and the ledger has their sum.
        SELECT DISTINCT ON (kind, CASE WHEN kind = 'refund' AND NOT state ? 'lines' THEN payment_id ELSE id END, account, livemode) * FROM (
            TABLE by_intent
            UNION ALL SELECT * FROM tallyhook.evidence WHERE id = ANY (ARRAY(SELECT id FROM payments WHERE NOT is_loaded)) AND kind = 'payment'
            UNION ALL SELECT * FROM tallyhook.evidence WHERE payment_id = ANY (ARRAY(SELECT id FROM payments))
                AND (kind = 'dispute' OR state ? 'lines' OR memory ? 'signal')
            UNION ALL SELECT * FROM tallyhook.evidence WHERE kind IN ('payment_intent', 'dispute') AND id = ANY (ARRAY(
                SELECT payment_intent_id FROM holders WHERE memory ->> 'signal' = 'awaits_payment'
                UNION ALL SELECT id FROM payments WHERE order_keys IS NOT NULL))
            UNION ALL SELECT * FROM tallyhook.evidence WHERE (kind = 'line_items' OR state ? 'former_customer_ids') AND id = ANY (ARRAY(
                SELECT unnest(ARRAY[customer_id, CASE WHEN kind <> 'subscription' THEN tallyhook.lines_id(id) END, tallyhook.lines_id(invoice_id)]) FROM holders))
        ) near WHERE source = of_source
    )
    SELECT json_build_object('ids', ids,
        'stored', ARRAY(SELECT h FROM tallyhook.holdings h WHERE holder_id = ANY (ids) AND source || '' = of_source AND draft = '0'),
        'evidence', json_build_object('rows', ARRAY(SELECT tallyhook.evidence_row(o, order_keys) FROM found o), 'refunded', ARRAY(
            SELECT json_build_array(payment_id, coalesce(account, ''), livemode, currency, least(-sum(amount), 9e18)::bigint) FROM tallyhook.ledger
            WHERE payment_id = ANY (ARRAY(SELECT id FROM payments)) AND source = of_source AND kind = 'refund'
            GROUP BY payment_id, account, livemode, currency))));
END $$;

-- `leads` are `Leads` in Rust. The objects that tie a dispute to its subscription commit in different
-- transactions, unseen by each other. So the one that is to store the rows first takes a lock for the
-- whole source, and keeps it to its end. Whichever comes last then sees them all.
CREATE OR REPLACE FUNCTION tallyhook.gather(of_source text, leads jsonb, is_final boolean) RETURNS json LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    l constant record := (SELECT l FROM jsonb_to_record(leads) l(holders text[], invoices text[], payments text[], plain_payments text[],
        merged_customers text[], prices text[], recurring text[], intents text[], sales text[], keys text[]));
    ids text[];
    stale text[];
    keys text[];
    sales text[];
BEGIN
    IF is_final THEN
        -- The class spells "talh".
        PERFORM pg_advisory_xact_lock(1952541800, hashtext(of_source));
    END IF;
    ids := l.holders || tallyhook.holders_above(of_source, l.payments, l.invoices, l.intents);
    IF l.plain_payments <> '{}' THEN
        ids := ids || ARRAY(
            SELECT above FROM unnest(tallyhook.holders_above(of_source, l.plain_payments, '{}', '{}')) above WHERE (
                SELECT holder_kind = 'subscription' AND NOT is_troubled AND NOT is_provisional FROM tallyhook.holdings
                WHERE holder_id = above AND source || '' = of_source LIMIT 1) IS NOT TRUE);
    END IF;
    IF l.merged_customers <> '{}' THEN
        ids := ids || ARRAY(
            SELECT holder_id FROM tallyhook.holdings
            WHERE (customer_id = ANY (l.merged_customers) OR first_merged IS NOT NULL AND former_customer_ids && l.merged_customers
                OR passed_through && l.merged_customers) AND source || '' = of_source);
    END IF;
    IF is_final AND (l.prices || l.recurring <> '{}' OR ids = '{}') THEN
        ids := ids || tallyhook.take_stale_holders(of_source, l.prices, l.recurring);
    END IF;
    stale := CASE WHEN is_final AND ids || l.sales = '{}' THEN tallyhook.take_stale_sales(of_source) END;
    -- Orders cost nothing more than this until some object has a number.
    SELECT order_keys INTO keys FROM tallyhook.stored_policy WHERE only_row AND (order_keys && l.keys OR stale IS NOT NULL
        OR (SELECT min(id) FROM tallyhook.holdings WHERE holder_kind = 'attempt') IS NOT NULL);
    IF FOUND THEN
        PERFORM set_config('tallyhook.unerased', coalesce(nullif(leads ->> 'unerased', '{}'), ''), true);
        sales := tallyhook.sales_around(of_source, ids || l.sales || stale, keys);
    END IF;
    RETURN tallyhook.evidence_for(of_source, ARRAY(SELECT DISTINCT unnest(ids || sales)), CASE WHEN sales IS NOT NULL THEN keys END);
END $$;

-- `wanted` is `Wanted` in Rust. Of a history, it gives the last 200 sightings that differ from the one before.
CREATE OR REPLACE FUNCTION tallyhook.more_evidence(of_source text, wanted jsonb) RETURNS json LANGUAGE plpgsql STABLE SET timezone = 'UTC' AS $$
BEGIN RETURN (
    SELECT json_build_object(
        'rows', ARRAY(SELECT tallyhook.evidence_row(o, NULL) FROM tallyhook.evidence o
            WHERE id = ANY (w.objects) AND source = of_source AND kind IN ('price', 'customer')),
        'histories', ARRAY(
            SELECT json_build_array(id, account, livemode, json_agg(json_build_array(
                at, standing, period_end, items, previous_standing, previous_items) ORDER BY at, place))
            FROM unnest(w.histories) id, LATERAL (
                SELECT * FROM (
                    SELECT account, livemode, at, place, standing, period_end, terms -> 'items' AS items, previous_standing,
                        previous_terms -> 'items' AS previous_items, (standing, period_end, terms -> 'items') IS DISTINCT FROM
                            lag((standing, period_end, terms -> 'items')) OVER (PARTITION BY account, livemode ORDER BY at, place) AS differs
                    FROM tallyhook.sightings WHERE subscription_id = id AND source || '' = of_source
                ) seen WHERE differs OR previous_standing <> standing OR previous_items <> items ORDER BY at DESC, place DESC LIMIT 200
            ) seen GROUP BY id, account, livemode),
        'recurring', ARRAY(
            SELECT json_build_array(id, (array_agg(json_build_array(period_start, period_end) ORDER BY period_end - period_start DESC)
                FILTER (WHERE period_end > period_start AND state <> 'trial'))[1])
            FROM unnest(w.recurring) id, LATERAL (
                SELECT period_start, period_end, state FROM tallyhook.holdings
                WHERE watched_price = id.id AND (holder_kind <> 'subscription') = false AND source || '' = of_source LIMIT 20
            ) sold GROUP BY id))
    FROM jsonb_to_record(wanted) w(objects text[], histories text[], recurring text[]));
END $$;

-- Replaces all the rows of the holders with these ids.
CREATE OR REPLACE FUNCTION tallyhook.store_holdings(of_source text, ids text[], rows json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tallyhook.holdings WHERE holder_id = ANY (ids) AND source || '' = of_source;
    INSERT INTO tallyhook.holdings
    SELECT * FROM json_populate_recordset(json_populate_record(NULL::tallyhook.holdings, '{"draft": "0"}'), rows);
END $$;

-- Has this transaction alone see other rows for them. That locks nothing, so a slow handler holds nobody up.
CREATE OR REPLACE FUNCTION tallyhook.draft_holdings(of_source text, ids text[], rows json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.drafts AS d VALUES (pg_current_xact_id(), ARRAY(SELECT of_source || ' ' || unnest(ids)))
    ON CONFLICT (transaction) DO UPDATE SET holders = d.holders || excluded.holders;
    INSERT INTO tallyhook.holdings SELECT * FROM json_populate_recordset(
        json_populate_record(NULL::tallyhook.holdings, json_build_object('draft', pg_current_xact_id())), rows);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.drop_drafts() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH dropped AS (DELETE FROM tallyhook.drafts WHERE transaction = pg_current_xact_id() RETURNING holders)
    DELETE FROM tallyhook.holdings WHERE draft = pg_current_xact_id()
        AND holder_id = ANY (ARRAY(SELECT substr(holder, strpos(holder, ' ') + 1) FROM dropped, unnest(holders) holder));
END $$;
