-- Billing state: the typed views over `stored_objects`.

-- The columns that every public view shares. This is where `uncertain` is defined.
CREATE OR REPLACE VIEW tallyhook.object_columns AS
SELECT source, nullif(account, '') AS account, livemode, kind, id,
    state ->> 'status' AS status,
    state ? 'deleted' AS deleted,
    coalesce(state -> 'metadata', '{}') AS metadata,
    as_of, version,
    undecided OR is_doubted AS uncertain,
    data::jsonb AS data,
    state, customer_id, subscription_id, payment_id, payment_intent_id, email, reference,
    undecided, settled, memory,
    (memory ->> 'created_at')::timestamptz AS created_at, invoice_id, is_doubted
FROM tallyhook.stored_objects o, LATERAL (SELECT (
    -- Not EXISTS, which the planner may turn into one scan of all doubts.
    SELECT max(d.occurred_at) >= o.as_of FROM tallyhook.doubts d
    WHERE d.object_id = o.id AND d.source = o.source AND d.object_kind IN ('', o.kind,
        CASE WHEN o.kind IN ('invoice', 'payment') THEN o.memory ->> 'derived_from' END)
) IS TRUE) doubt(is_doubted);

CREATE OR REPLACE VIEW tallyhook.objects AS
SELECT source, account, livemode, kind, id, status, customer_id,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns;

CREATE OR REPLACE VIEW tallyhook.customers AS
SELECT source, account, livemode, id, status,
    email,
    state ->> 'name' AS name,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns WHERE kind = 'customer';

CREATE OR REPLACE VIEW tallyhook.products AS
SELECT source, account, livemode, id, status,
    state ->> 'name' AS name,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns WHERE kind = 'product';

CREATE OR REPLACE VIEW tallyhook.prices AS
SELECT source, account, livemode, id, status,
    state ->> 'product_id' AS product_id,
    (state ->> 'unit_amount')::bigint AS unit_amount,
    state ->> 'currency' AS currency,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data, created_at,
    state ->> 'lookup_key' AS lookup_key,
    state ->> 'interval' AS "interval",
    (state ->> 'interval_count')::bigint AS interval_count
FROM tallyhook.object_columns WHERE kind = 'price';

CREATE OR REPLACE VIEW tallyhook.subscriptions AS
SELECT source, account, livemode, id, status,
    customer_id,
    (state ->> 'current_period_start')::timestamptz AS current_period_start,
    (state ->> 'current_period_end')::timestamptz AS current_period_end,
    (state ->> 'cancel_at_period_end')::boolean AS cancel_at_period_end,
    (state ->> 'trial_end')::timestamptz AS trial_end,
    (state ->> 'ended_at')::timestamptz AS ended_at,
    deleted, metadata, as_of, version, uncertain, data, created_at,
    (state ->> 'cancel_at')::timestamptz AS cancel_at,
    (state ->> 'paused')::boolean AS paused
FROM tallyhook.object_columns WHERE kind = 'subscription';

CREATE OR REPLACE VIEW tallyhook.invoices AS
SELECT source, account, livemode, id, status,
    customer_id,
    subscription_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount_due')::bigint AS amount_due,
    (state ->> 'amount_paid')::bigint AS amount_paid,
    (state ->> 'attempt_count')::bigint AS attempt_count,
    (state ->> 'next_attempt_at')::timestamptz AS next_attempt_at,
    deleted, metadata, as_of, version, uncertain, data, created_at,
    state ->> 'billing_reason' AS billing_reason
FROM tallyhook.object_columns WHERE kind = 'invoice';

-- `stored_objects`, with only its ids left for an index to use. A function keeps its plans, and one
-- made while the table was small would otherwise walk a whole index to test `source` or `kind`.
CREATE OR REPLACE VIEW tallyhook.objects_by_ids AS
SELECT source || '' AS source, account || '' AS account, livemode IS TRUE AS livemode, kind || '' AS kind,
    id, customer_id, subscription_id, invoice_id, payment_id, payment_intent_id, standing, as_of, state, memory, settled
FROM tallyhook.stored_objects;

-- A payment may name its invoice. Otherwise a link object names both, or the payment's intent.
CREATE OR REPLACE VIEW tallyhook.invoice_payments AS
SELECT source, nullif(account, '') AS account, livemode, invoice_id, id AS payment_id
FROM tallyhook.objects_by_ids WHERE kind = 'payment' AND invoice_id IS NOT NULL
UNION
SELECT source, nullif(account, ''), livemode, invoice_id, payment_id
FROM tallyhook.objects_by_ids
WHERE kind = 'invoice_payment' AND state ->> 'status' <> 'detached' AND (invoice_id || payment_id) IS NOT NULL
UNION
SELECT link.source, nullif(link.account, ''), link.livemode, link.invoice_id, p.id
FROM tallyhook.objects_by_ids link
JOIN tallyhook.objects_by_ids p ON p.payment_intent_id = link.payment_intent_id AND p.source = link.source
WHERE link.kind = 'invoice_payment' AND link.state ->> 'status' <> 'detached' AND link.invoice_id || '' IS NOT NULL
    AND p.kind = 'payment';

CREATE OR REPLACE VIEW tallyhook.payments AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    (state ->> 'amount_captured')::bigint AS amount_captured,
    state ->> 'failure_code' AS failure_code,
    payment_intent_id,
    deleted, metadata, as_of, version, uncertain, data, created_at,
    CASE WHEN state ? 'money' THEN (
        SELECT coalesce(-sum(l.amount), 0)::bigint FROM tallyhook.ledger l
        WHERE l.payment_id = o.id AND l.source = o.source AND l.account IS NOT DISTINCT FROM o.account
            AND l.livemode = o.livemode AND l.kind = 'refund' AND l.currency = o.state ->> 'currency'
    ) END AS amount_refunded,
    (
        SELECT min(i.invoice_id) FROM tallyhook.invoice_payments i
        WHERE i.payment_id = o.id AND i.source = o.source
    ) AS invoice_id
FROM tallyhook.object_columns o WHERE kind = 'payment';

CREATE OR REPLACE VIEW tallyhook.payment_intents AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns WHERE kind = 'payment_intent';

CREATE OR REPLACE VIEW tallyhook.refunds AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns WHERE kind = 'refund';

CREATE OR REPLACE VIEW tallyhook.disputes AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data, created_at
FROM tallyhook.object_columns WHERE kind = 'dispute';

CREATE OR REPLACE VIEW tallyhook.checkouts AS
SELECT source, account, livemode, id, status,
    customer_id,
    subscription_id,
    payment_intent_id,
    state ->> 'mode' AS mode,
    reference,
    deleted, metadata, as_of, version, uncertain, data, created_at,
    (state ->> 'amount')::bigint AS amount,
    state ->> 'currency' AS currency,
    (
        -- A checkout that starts a subscription has an invoice instead of an intent.
        SELECT p.id FROM tallyhook.object_columns p
        WHERE p.kind = 'payment' AND p.source = o.source AND p.status <> 'failed' AND p.id = ANY (ARRAY(
            SELECT id FROM tallyhook.stored_objects WHERE payment_intent_id = o.payment_intent_id
            UNION ALL
            SELECT payment_id FROM tallyhook.invoice_payments WHERE invoice_id = o.invoice_id))
        ORDER BY p.created_at DESC, p.id LIMIT 1
    ) AS payment_id
FROM tallyhook.object_columns o WHERE kind = 'checkout';

CREATE OR REPLACE VIEW tallyhook.subscription_items AS
SELECT o.source, o.account, o.livemode, o.id AS subscription_id,
    item.price_id, item.product_id, item.quantity
FROM tallyhook.object_columns o,
    jsonb_to_recordset(o.state -> 'items') AS item(price_id text, product_id text, quantity bigint)
WHERE o.kind = 'subscription';
