-- Billing state: the typed views over `stored_objects`, and who may use what.

-- The columns that every public view shares. This is where `uncertain` is defined.
CREATE OR REPLACE VIEW tallyhook.object_columns AS
SELECT source, nullif(account, '') AS account, livemode, kind, id,
    state ->> 'status' AS status,
    state ? 'deleted' AS deleted,
    coalesce(state -> 'metadata', '{}') AS metadata,
    as_of, version,
    undecided OR (
        -- Not EXISTS, which the planner may turn into one scan of all doubts.
        SELECT max(d.occurred_at) >= o.as_of FROM tallyhook.doubts d
        WHERE d.object_id = o.id AND d.source = o.source
    ) IS TRUE AS uncertain,
    data::jsonb AS data,
    state, customer_id, subscription_id, payment_id, payment_intent_id, email, reference,
    undecided, settled, memory
FROM tallyhook.stored_objects o;

CREATE OR REPLACE VIEW tallyhook.objects AS
SELECT source, account, livemode, kind, id, status, customer_id,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns;

CREATE OR REPLACE VIEW tallyhook.customers AS
SELECT source, account, livemode, id, status,
    email,
    state ->> 'name' AS name,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'customer';

CREATE OR REPLACE VIEW tallyhook.products AS
SELECT source, account, livemode, id, status,
    state ->> 'name' AS name,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'product';

CREATE OR REPLACE VIEW tallyhook.prices AS
SELECT source, account, livemode, id, status,
    state ->> 'product_id' AS product_id,
    (state ->> 'unit_amount')::bigint AS unit_amount,
    state ->> 'currency' AS currency,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'price';

CREATE OR REPLACE VIEW tallyhook.subscriptions AS
SELECT source, account, livemode, id, status,
    customer_id,
    (state ->> 'current_period_start')::timestamptz AS current_period_start,
    (state ->> 'current_period_end')::timestamptz AS current_period_end,
    (state ->> 'cancel_at_period_end')::boolean AS cancel_at_period_end,
    (state ->> 'trial_end')::timestamptz AS trial_end,
    (state ->> 'ended_at')::timestamptz AS ended_at,
    deleted, metadata, as_of, version, uncertain, data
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
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'invoice';

CREATE OR REPLACE VIEW tallyhook.payments AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    (state ->> 'amount_captured')::bigint AS amount_captured,
    state ->> 'failure_code' AS failure_code,
    payment_intent_id,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'payment';

CREATE OR REPLACE VIEW tallyhook.payment_intents AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'payment_intent';

CREATE OR REPLACE VIEW tallyhook.refunds AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'refund';

CREATE OR REPLACE VIEW tallyhook.disputes AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'dispute';

CREATE OR REPLACE VIEW tallyhook.checkouts AS
SELECT source, account, livemode, id, status,
    customer_id,
    subscription_id,
    payment_intent_id,
    state ->> 'mode' AS mode,
    reference,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'checkout';

CREATE OR REPLACE VIEW tallyhook.subscription_items AS
SELECT o.source, o.account, o.livemode, o.id AS subscription_id,
    item.price_id, item.product_id, item.quantity
FROM tallyhook.object_columns o,
    jsonb_to_recordset(o.state -> 'items') AS item(price_id text, product_id text, quantity bigint)
WHERE o.kind = 'subscription';

CREATE OR REPLACE VIEW tallyhook.entitlements AS
SELECT o.source, o.account, o.livemode, o.customer_id, o.id AS subscription_id,
    item.price_id, item.product_id, item.quantity
FROM tallyhook.object_columns o,
    jsonb_to_recordset(o.state -> 'items') AS item(price_id text, product_id text, quantity bigint)
WHERE o.kind = 'subscription' AND o.status IN ('trialing', 'active', 'past_due') AND NOT o.deleted;

CREATE OR REPLACE FUNCTION tallyhook.has_access(
    customer_id text, product_id text, source text DEFAULT NULL, livemode boolean DEFAULT NULL
) RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE
RETURN EXISTS (
    SELECT FROM tallyhook.entitlements e
    WHERE e.customer_id = has_access.customer_id AND e.product_id = has_access.product_id
        AND (has_access.source IS NULL OR e.source = has_access.source)
        AND (has_access.livemode IS NULL OR e.livemode = has_access.livemode)
);
