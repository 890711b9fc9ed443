-- Mends what format 2 stored wrongly, where a rebuild alone would not. Then fills `holdings` with the answers
-- that the earlier release gave, so that nobody's changes before the rebuild has read all of their evidence.
-- This reads the large tables, and locks only the rows that it changes.

-- Format 2 missed the customers in some of Paystack's events. This has workers read them again.
DO $$ BEGIN
    IF EXISTS (SELECT FROM tallyhook.sources WHERE provider = 'paystack') THEN
        UPDATE tallyhook.events SET object_kind = NULL
        WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'paystack') AND status <> 'pending';
    END IF;
END $$;

-- A customer's own events did not name them.
UPDATE tallyhook.events SET customer_id = object_id WHERE object_kind = 'customer' AND customer_id IS NULL;

-- A date in the future froze its object. The rebuild applies what these rows turned away.
UPDATE tallyhook.stored_objects o SET undecided = true, memory = memory || '{"is_misdated": true}', as_of = coalesce((
    SELECT min(received_at) FROM tallyhook.events e
    WHERE e.id = ANY (ARRAY(SELECT jsonb_array_elements(o.memory -> 'tied_events')::bigint)) AND received_at <= now()), now())
WHERE as_of > now() + interval '1 hour';

UPDATE tallyhook.events SET occurred_at = received_at WHERE occurred_at > received_at + interval '1 hour';

DELETE FROM tallyhook.sightings WHERE at > now() + interval '1 hour';

-- Razorpay's failed and authorised card payments were taken for captured. The rebuild takes back their money.
CREATE TEMPORARY TABLE misread ON COMMIT DROP AS
WITH uncaptured AS (
    UPDATE tallyhook.stored_objects o SET state = (state #- '{facts,captured}' #- '{facts,fee}') - 'costs'
    WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'razorpay') AND kind = 'payment'
        AND state -> 'facts' ? 'captured' AND data::jsonb ->> 'status' IN ('failed', 'authorized') AND NOT EXISTS (
            SELECT FROM tallyhook.events e WHERE e.object_id IN (o.id, o.payment_intent_id, o.invoice_id) AND e.source = o.source
                AND e.type IN ('payment.captured', 'order.paid', 'invoice.paid'))
    RETURNING source, id, payment_intent_id
)
SELECT source, 'checkout' AS kind, payment_intent_id AS id FROM uncaptured u WHERE NOT EXISTS (
    SELECT FROM tallyhook.stored_objects o
    WHERE (o.source, o.kind, o.payment_intent_id) = (u.source, 'payment', u.payment_intent_id)
        AND o.state -> 'facts' ? 'captured' AND o.id NOT IN (SELECT id FROM uncaptured));

-- A PayPal refund whose event called it a sale became a payment, and Paddle's simulator made live rows.
INSERT INTO misread
SELECT source, kind, id FROM tallyhook.stored_objects
WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'paypal') AND kind = 'payment' AND data::jsonb ? 'sale_id'
UNION ALL
SELECT source, kind, id FROM tallyhook.stored_objects o
WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'paddle') AND livemode
    AND (SELECT bool_and(starts_with(event_id, 'ntfsimevt_')) FROM tallyhook.events e WHERE e.object_id = o.id AND e.source = o.source);

INSERT INTO tallyhook.ledger (source, account, livemode, payment_id, kind, amount, currency, event_id, effective_at)
SELECT source, account, livemode, payment_id, kind, -amount, currency, event_id, effective_at FROM tallyhook.ledger
WHERE (source, 'payment', payment_id) IN (TABLE misread) ORDER BY id;

INSERT INTO tallyhook.notices (kind, id)
SELECT DISTINCT 'user', user_id FROM tallyhook.announced_holders JOIN misread USING (source, id) WHERE user_id IS NOT NULL;
DELETE FROM tallyhook.announced_holders WHERE (source, id) IN (SELECT source, id FROM misread);
DELETE FROM tallyhook.stored_balance WHERE (source, kind, id) IN (TABLE misread);
-- The rebuild finds PayPal's refund only through a row that has its id.
UPDATE tallyhook.stored_objects SET kind = 'refund', state = '{}', as_of = 'epoch'
WHERE (source, kind, id) IN (TABLE misread) AND kind = 'payment' AND data::jsonb ? 'sale_id'
    AND (source, id) NOT IN (SELECT source, id FROM tallyhook.stored_objects WHERE kind = 'refund' AND id IN (SELECT id FROM misread));
-- The simulator's rows stay as test data, which the rebuild books as such.
UPDATE tallyhook.stored_objects o SET livemode = false, state = '{}', as_of = 'epoch'
WHERE (source, kind, id) IN (TABLE misread) AND source IN (SELECT source FROM tallyhook.sources WHERE provider = 'paddle')
    AND NOT EXISTS (SELECT FROM tallyhook.stored_objects t WHERE (t.id, t.source, t.kind, t.livemode) = (o.id, o.source, o.kind, false));
DELETE FROM tallyhook.stored_objects WHERE (source, kind, id) IN (TABLE misread)
    AND (livemode OR source NOT IN (SELECT source FROM tallyhook.sources WHERE provider = 'paddle'));

-- Format 2 worked out the order of tied sightings each time that it read them. Only it has this function.
DO $$ BEGIN
    UPDATE tallyhook.sightings s SET place = known.place FROM (
        SELECT o.subscription_id, o.source, o.at, o.event_row,
            row_number() OVER (PARTITION BY o.subscription_id, o.source, o.at ORDER BY ordinality) - 1 AS place
        FROM (SELECT subscription_id, source, account, livemode FROM tallyhook.sightings GROUP BY 1, 2, 3, 4 HAVING count(*) > count(DISTINCT at)) tied,
            tallyhook.sightings_in_order(tied.subscription_id, tied.source, tied.account, tied.livemode, '-infinity') WITH ORDINALITY o
    ) known WHERE (s.subscription_id, s.source, s.at, s.event_row) = (known.subscription_id, known.source, known.at, known.event_row) AND known.place > 0;
EXCEPTION WHEN undefined_function THEN
END $$;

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

CREATE INDEX holdings_by_customer ON tallyhook.holdings (customer_id) WHERE customer_id IS NOT NULL;
CREATE INDEX holdings_by_invoice ON tallyhook.holdings (invoice_id) WHERE invoice_id IS NOT NULL;
CREATE INDEX holdings_by_subscription ON tallyhook.holdings (subscription_id) WHERE subscription_id IS NOT NULL;
-- Postgres expects an array to match in one row of 200, and the condition tells it how few have one.
CREATE INDEX holdings_by_former_customer ON tallyhook.holdings USING gin (former_customer_ids) WITH (fastupdate = off)
    WHERE first_merged IS NOT NULL;
CREATE INDEX holdings_by_passage ON tallyhook.holdings USING gin (passed_through) WITH (fastupdate = off) WHERE passed_through IS NOT NULL;
CREATE INDEX holdings_by_price ON tallyhook.holdings (watched_price, (holder_kind <> 'subscription'), holder_id) WHERE watched_price IS NOT NULL;
CREATE INDEX holdings_by_silence ON tallyhook.holdings (silent_since) WHERE silent_since IS NOT NULL;
CREATE INDEX holdings_by_payment ON tallyhook.holdings ((payment_ids[1])) WHERE payment_ids[1] IS NOT NULL;
CREATE INDEX attempts_by_number ON tallyhook.holdings (id) WHERE holder_kind = 'attempt';
ANALYZE tallyhook.holdings;
