-- What was paid for, as plain rows. They are filled with the answers that the earlier release gave,
-- so that nobody's answer changes before the rebuild has read all of their evidence.

-- Each item of a subscription, each line of an order, each gift, and each of a processor's own lists of features.
-- `access/holding.rs` in the crate of rules says what the columns mean.
CREATE TABLE tallyhook.holdings (
    holder_id text NOT NULL,
    source text NOT NULL,
    holder_kind text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    place integer NOT NULL,
    -- Otherwise it is the transaction whose handlers it is for, and is never committed.
    draft xid8 NOT NULL DEFAULT '0',
    id text NOT NULL,
    created_at timestamptz,
    invoice_id text,
    subscription_id text,
    customer_id text,
    former_customer_ids text[],
    first_merged integer,
    product_id text,
    price_id text,
    quantity bigint,
    state text NOT NULL,
    reason text NOT NULL,
    period_start timestamptz,
    period_end timestamptz,
    ends_at timestamptz,
    failing_since timestamptz,
    paid_until timestamptz,
    silent_since timestamptz,
    cut_off_at timestamptz,
    features text[],
    payment_ids text[],
    currency text,
    amount bigint,
    amount_returned bigint,
    is_guess boolean NOT NULL DEFAULT false,
    lacks_lines boolean NOT NULL DEFAULT false,
    may_recur boolean NOT NULL DEFAULT false,
    watched_price text,
    is_troubled boolean NOT NULL DEFAULT false,
    is_provisional boolean NOT NULL DEFAULT true,
    -- When the API was last asked why its subscription is silent.
    asked_at timestamptz,
    PRIMARY KEY (holder_id, source, holder_kind, account, livemode, place, draft)
);

-- The holders whose rows a transaction sees as its drafts, each as `source id`.
CREATE TABLE tallyhook.drafts (transaction xid8 PRIMARY KEY, holders text[] NOT NULL);

-- Prices whose news has yet to reach all the subscriptions, or all the orders, that watch them.
CREATE TABLE tallyhook.stale_prices (
    source text NOT NULL,
    price_id text NOT NULL,
    for_orders boolean NOT NULL,
    after_id text NOT NULL DEFAULT '',
    PRIMARY KEY (source, price_id, for_orders)
);

-- Where an upgrade's rules gave another answer than the earlier release had.
CREATE TABLE tallyhook.changed_answers (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    holder_id text NOT NULL,
    source text NOT NULL,
    id text NOT NULL,
    plan text,
    product_id text,
    price_id text,
    had_access boolean NOT NULL,
    has_access boolean NOT NULL,
    previous_until timestamptz,
    until timestamptz,
    reason text NOT NULL
);

-- Postgres cannot read a fraction of a leap second, which format 2 stored as it came.
UPDATE tallyhook.stored_objects SET
    state = regexp_replace(state::text, '(_(?:at|end|start|until|since)": "[-0-9]+T[0-9:]{6})60\.[0-9]+Z"', '\159.999999Z"', 'g')::jsonb,
    memory = regexp_replace(memory::text, '(_at": "[-0-9]+T[0-9:]{6})60\.[0-9]+Z"', '\159.999999Z"', 'g')::jsonb
WHERE strpos(state::text || memory::text, ':60.') > 0;
UPDATE tallyhook.sightings SET terms = regexp_replace(terms::text, '(_at": "[-0-9]+T[0-9:]{6})60\.[0-9]+Z"', '\159.999999Z"')::jsonb
WHERE strpos(terms ->> 'cancel_at', ':60.') > 0;

-- Only format 2 has these functions.
DO $$ BEGIN
    IF to_regproc('tallyhook.grants_of') IS NULL THEN
        RETURN;
    END IF;
    INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, created_at, invoice_id, subscription_id,
        customer_id, product_id, price_id, quantity, state, reason, period_start, period_end, ends_at, failing_since, features, is_guess, watched_price)
    SELECT o.id, o.source, o.kind, o.account, o.livemode, g.place, o.id, (o.memory ->> 'created_at')::timestamptz, o.invoice_id, o.subscription_id,
        o.customer_id, g.product_id, g.price_id, g.quantity, g.state,
        CASE g.state WHEN 'active' THEN 'renews' WHEN 'leaving' THEN 'cancelled' WHEN 'grace' THEN 'payment_failed' WHEN 'pending' THEN 'not_paid' ELSE g.state END,
        (o.state ->> 'current_period_start')::timestamptz, (o.state ->> 'current_period_end')::timestamptz,
        CASE WHEN g.state <> 'grace' THEN g.until ELSE coalesce(o.state ->> 'cancel_at',
            CASE WHEN o.state -> 'cancel_at_period_end' = 'true' THEN o.state ->> 'current_period_end' END)::timestamptz END,
        CASE WHEN g.state = 'grace' THEN coalesce((o.state ->> 'failing_since')::timestamptz,
            (tallyhook.start_of_run(o.id, o.source, o.account, o.livemode, o.standing)).at, o.as_of) END,
        CASE WHEN o.standing = 'entitled' THEN g.features END, g.is_guess,
        CASE WHEN o.state #> '{items,0,product_id}' = 'null' OR o.invoice_id IS NOT NULL THEN o.state #>> '{items,0,price_id}' END
    FROM tallyhook.holders o, LATERAL (
        -- It gives a row for each item and plan.
        SELECT *, row_number() OVER (ORDER BY price_id, product_id, quantity) AS place
        FROM (SELECT DISTINCT ON (price_id, product_id, quantity) * FROM tallyhook.grants_of(o)) items
    ) g WHERE o.kind NOT IN ('checkout', 'invoice');

    INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, created_at, invoice_id, subscription_id,
        customer_id, product_id, price_id, quantity, state, reason, period_start, payment_ids, currency, amount, amount_returned, is_guess, lacks_lines)
    SELECT o.id, o.source, o.kind, o.account, o.livemode, p.ordinality, p.id, (o.memory ->> 'created_at')::timestamptz, o.invoice_id, o.subscription_id,
        o.customer_id, p.product_id, p.price_id, p.quantity, CASE p.status WHEN 'paid' THEN 'owned' WHEN 'failed' THEN 'ended' ELSE p.status END,
        CASE p.status WHEN 'paid' THEN 'bought' WHEN 'refunded' THEN 'refunded' WHEN 'disputed' THEN 'charged_back' ELSE 'not_paid' END,
        p.paid_at, array_remove(ARRAY[p.payment_id], NULL), p.currency, p.amount, p.amount_returned, p.is_guess, p.is_guess
    FROM tallyhook.holders o, tallyhook.purchases_of(o) WITH ORDINALITY p WHERE o.kind IN ('checkout', 'invoice');

    -- Notices now name their holders.
    WITH old AS (DELETE FROM tallyhook.notices WHERE kind IN ('payment', 'line_items') RETURNING *)
    INSERT INTO tallyhook.notices (silent, source, kind, id, origin, event_id, occurred_at)
    SELECT n.silent, n.source, CASE n.kind WHEN 'payment' THEN 'order' ELSE n.kind END, h.id, n.origin, n.event_id, n.occurred_at
    FROM old n, tallyhook.holders_under(n.source, n.kind, n.id) h ORDER BY n.number;
END $$;

-- Format 1 went by the status alone.
INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, customer_id, product_id, price_id, quantity, state, reason)
SELECT o.id, o.source, o.kind, o.account, o.livemode, item.ordinality, o.id, o.customer_id, item.product_id, item.price_id, item.quantity, 'active', 'renews'
FROM tallyhook.stored_objects o,
    ROWS FROM (jsonb_to_recordset(o.state -> 'items') AS (product_id text, price_id text, quantity bigint)) WITH ORDINALITY item
WHERE o.kind = 'subscription' AND o.standing IS NULL AND o.state ->> 'status' IN ('trialing', 'active', 'past_due') AND NOT o.state ? 'deleted';

-- Format 2 gave access for a Razorpay payment whose order it had not heard of. That stays, unless the order says otherwise.
UPDATE tallyhook.stored_objects SET state = state || jsonb_build_object('facts', coalesce(state -> 'facts', '{}') || '{"was_taken_for_paid": [1]}')
WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'razorpay') AND kind = 'checkout' AND standing = 'paid';

-- A gift is a holding of no source, which is linked to its user.
CREATE FUNCTION tallyhook.hold_gift() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    holder constant text := CASE TG_OP WHEN 'INSERT' THEN json_build_array(NEW.user_id, NEW.plan) ELSE json_build_array(OLD.user_id, OLD.plan) END;
BEGIN
    DELETE FROM tallyhook.holdings WHERE holder_id = holder AND source = '';
    DELETE FROM tallyhook.user_claims WHERE id = holder AND source = '';
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, quantity, state, reason, ends_at, is_provisional)
        VALUES (holder, '', 'gift', '', true, 1, NEW.plan, 1, 'given', 'gift', NEW.until, false);
        INSERT INTO tallyhook.user_claims VALUES (holder, '', 'gift', 'link', '', '', true, NEW.user_id);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER hold_gift AFTER INSERT OR UPDATE OR DELETE ON tallyhook.gifts FOR EACH ROW EXECUTE FUNCTION tallyhook.hold_gift();
UPDATE tallyhook.gifts SET until = until;

CREATE INDEX holdings_by_customer ON tallyhook.holdings (customer_id) WHERE customer_id IS NOT NULL;
CREATE INDEX holdings_by_invoice ON tallyhook.holdings (invoice_id) WHERE invoice_id IS NOT NULL;
CREATE INDEX holdings_by_subscription ON tallyhook.holdings (subscription_id) WHERE subscription_id IS NOT NULL;
-- Postgres expects an array to match in one row of 200, and the condition tells it how few have one.
CREATE INDEX holdings_by_former_customer ON tallyhook.holdings USING gin (former_customer_ids) WITH (fastupdate = off)
    WHERE first_merged IS NOT NULL;
CREATE INDEX holdings_by_price ON tallyhook.holdings (watched_price, (holder_kind <> 'subscription'), holder_id) WHERE watched_price IS NOT NULL;
CREATE INDEX holdings_by_silence ON tallyhook.holdings (silent_since) WHERE silent_since IS NOT NULL;
ANALYZE tallyhook.holdings;

-- These come last, since readers of plans wait from here until the commit.
-- Notices from before this one are older than the plan, and so no news of it.
ALTER TABLE tallyhook.stored_plans ADD first_notice bigint NOT NULL DEFAULT 0;
ALTER TABLE tallyhook.notices ADD made_at timestamptz NOT NULL DEFAULT now();
-- Set while it is paid for and gives no plan.
ALTER TABLE tallyhook.announced_holders ADD unplanned tstzrange;
ALTER TABLE tallyhook.announced_access
    -- Null once the user has been told that they lost the plan.
    ALTER object DROP NOT NULL,
    -- The holder that gives the plan for longest.
    ADD holder_id text,
    -- The user has had a message about this plan.
    ADD was_told boolean NOT NULL DEFAULT true;
