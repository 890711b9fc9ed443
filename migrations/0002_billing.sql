-- What is true now: one guarded row per object, the typed views over it, and the ledger.

CREATE TABLE tallyhook.stored_objects (
    id text NOT NULL,
    source text NOT NULL,
    kind text NOT NULL,
    -- Empty for the source's own account: a key cannot hold nulls.
    account text NOT NULL,
    livemode boolean NOT NULL,
    as_of timestamptz NOT NULL,
    version bigint NOT NULL CHECK (version > 0),
    -- A tie that the evidence does not settle, or a truncated snapshot.
    undecided boolean NOT NULL,
    -- False while the processor may still change it by itself. The object sweep re-checks those.
    settled boolean NOT NULL,
    -- The typed columns, items, metadata and money.
    state jsonb NOT NULL,
    -- What the version guard remembers between events.
    memory jsonb NOT NULL,
    -- JSON that Postgres has already accepted as part of a payload. Text spares a second parse.
    data text,
    customer_id text GENERATED ALWAYS AS (state ->> 'customer_id') STORED,
    subscription_id text GENERATED ALWAYS AS (state ->> 'subscription_id') STORED,
    payment_id text GENERATED ALWAYS AS (state ->> 'payment_id') STORED,
    payment_intent_id text GENERATED ALWAYS AS (state ->> 'payment_intent_id') STORED,
    email text GENERATED ALWAYS AS (state ->> 'email') STORED,
    reference text GENERATED ALWAYS AS (state ->> 'reference') STORED,
    PRIMARY KEY (id, source, kind, account, livemode)
) WITH (
    fillfactor = 90,
    -- An ordinary row fits once `data` is compressed, with no second write out of line.
    toast_tuple_target = 2700,
    autovacuum_vacuum_scale_factor = 0.05
);

CREATE INDEX objects_by_customer ON tallyhook.stored_objects (customer_id, kind)
    WHERE customer_id IS NOT NULL;
CREATE INDEX objects_by_subscription ON tallyhook.stored_objects (subscription_id)
    WHERE subscription_id IS NOT NULL;
CREATE INDEX objects_by_payment ON tallyhook.stored_objects (payment_id)
    WHERE payment_id IS NOT NULL;
CREATE INDEX objects_by_intent ON tallyhook.stored_objects (payment_intent_id)
    WHERE payment_intent_id IS NOT NULL;
-- Hash indexes take values of any length, and buyers type these.
CREATE INDEX objects_by_email ON tallyhook.stored_objects USING hash (lower(email))
    WHERE email IS NOT NULL;
CREATE INDEX objects_by_reference ON tallyhook.stored_objects USING hash (reference)
    WHERE reference IS NOT NULL;
CREATE INDEX objects_undecided ON tallyhook.stored_objects (source) WHERE undecided;

DO $$
BEGIN
    ALTER TABLE tallyhook.stored_objects ALTER data SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL; -- A server built without lz4 keeps its default compression.
END $$;

-- The columns that every public view shares.
CREATE VIEW tallyhook.object_columns AS
SELECT source, nullif(account, '') AS account, livemode, kind, id,
    state ->> 'status' AS status,
    state ? 'deleted' AS deleted,
    coalesce(state -> 'metadata', '{}') AS metadata,
    as_of, version,
    undecided OR (
        -- Not EXISTS, which the planner may turn into one scan of all such events.
        SELECT max(e.occurred_at) >= o.as_of FROM tallyhook.events e
        WHERE e.object_id = o.id AND e.source = o.source AND e.status IN ('dead', 'resolved')
    ) IS TRUE AS uncertain,
    data::jsonb AS data,
    state, customer_id, subscription_id, payment_id, payment_intent_id, email, reference
FROM tallyhook.stored_objects o;

CREATE VIEW tallyhook.objects AS
SELECT source, account, livemode, kind, id, status, customer_id,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns;

CREATE VIEW tallyhook.customers AS
SELECT source, account, livemode, id, status,
    email,
    state ->> 'name' AS name,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'customer';

CREATE VIEW tallyhook.products AS
SELECT source, account, livemode, id, status,
    state ->> 'name' AS name,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'product';

CREATE VIEW tallyhook.prices AS
SELECT source, account, livemode, id, status,
    state ->> 'product_id' AS product_id,
    (state ->> 'unit_amount')::bigint AS unit_amount,
    state ->> 'currency' AS currency,
    (state ->> 'active')::boolean AS active,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'price';

CREATE VIEW tallyhook.subscriptions AS
SELECT source, account, livemode, id, status,
    customer_id,
    (state ->> 'current_period_start')::timestamptz AS current_period_start,
    (state ->> 'current_period_end')::timestamptz AS current_period_end,
    (state ->> 'cancel_at_period_end')::boolean AS cancel_at_period_end,
    (state ->> 'trial_end')::timestamptz AS trial_end,
    (state ->> 'ended_at')::timestamptz AS ended_at,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'subscription';

CREATE VIEW tallyhook.invoices AS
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

CREATE VIEW tallyhook.payments AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    (state ->> 'amount_captured')::bigint AS amount_captured,
    state ->> 'failure_code' AS failure_code,
    payment_intent_id,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'payment';

CREATE VIEW tallyhook.payment_intents AS
SELECT source, account, livemode, id, status,
    customer_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'payment_intent';

CREATE VIEW tallyhook.refunds AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'refund';

CREATE VIEW tallyhook.disputes AS
SELECT source, account, livemode, id, status,
    payment_id,
    state ->> 'currency' AS currency,
    (state ->> 'amount')::bigint AS amount,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'dispute';

CREATE VIEW tallyhook.checkouts AS
SELECT source, account, livemode, id, status,
    customer_id,
    subscription_id,
    payment_intent_id,
    state ->> 'mode' AS mode,
    reference,
    deleted, metadata, as_of, version, uncertain, data
FROM tallyhook.object_columns WHERE kind = 'checkout';

CREATE VIEW tallyhook.subscription_items AS
SELECT o.source, o.account, o.livemode, o.id AS subscription_id,
    item.price_id, item.product_id, item.quantity
FROM tallyhook.object_columns o,
    jsonb_to_recordset(o.state -> 'items') AS item(price_id text, product_id text, quantity bigint)
WHERE o.kind = 'subscription';

CREATE VIEW tallyhook.entitlements AS
SELECT o.source, o.account, o.livemode, o.customer_id, o.id AS subscription_id,
    item.price_id, item.product_id, item.quantity
FROM tallyhook.object_columns o,
    jsonb_to_recordset(o.state -> 'items') AS item(price_id text, product_id text, quantity bigint)
WHERE o.kind = 'subscription' AND o.status IN ('trialing', 'active', 'past_due') AND NOT o.deleted;

CREATE FUNCTION tallyhook.has_access(
    customer_id text, product_id text, source text DEFAULT NULL, livemode boolean DEFAULT NULL
) RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE
RETURN EXISTS (
    SELECT FROM tallyhook.entitlements e
    WHERE e.customer_id = has_access.customer_id AND e.product_id = has_access.product_id
        AND (has_access.source IS NULL OR e.source = has_access.source)
        AND (has_access.livemode IS NULL OR e.livemode = has_access.livemode)
);

CREATE TABLE tallyhook.ledger (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    source text NOT NULL,
    account text,
    livemode boolean NOT NULL,
    payment_id text NOT NULL,
    kind text NOT NULL,
    amount bigint NOT NULL CONSTRAINT entries_move_money CHECK (amount <> 0),
    currency text NOT NULL,
    event_id text NOT NULL,
    effective_at timestamptz NOT NULL,
    posted_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ledger_by_payment ON tallyhook.ledger (payment_id);
CREATE INDEX ledger_by_time ON tallyhook.ledger (effective_at);

CREATE FUNCTION tallyhook.refuse_ledger_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'tallyhook.ledger is append-only';
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE ON tallyhook.ledger
    FOR EACH STATEMENT EXECUTE FUNCTION tallyhook.refuse_ledger_change();

-- Takes the locks under which objects change, in order, and returns those still held by others
-- after `patience`. Giving up keeps one stuck object from holding back a whole batch.
CREATE FUNCTION tallyhook.lock_objects(keys integer[], patience interval) RETURNS integer[]
LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + patience;
    key integer;
    busy integer[] := '{}';
BEGIN
    -- `erase` takes this one exclusively. The class numbers spell "tale" and "talo".
    WHILE NOT pg_try_advisory_xact_lock_shared(1952541797, 0) LOOP
        IF clock_timestamp() > deadline + interval '2 seconds' THEN
            -- Workers take this for an outage, so it costs no event an attempt.
            RAISE insufficient_resources USING MESSAGE = 'an erasure has yet to commit';
        END IF;
        PERFORM pg_sleep(0.005);
    END LOOP;
    FOR key IN SELECT k FROM unnest(keys) k WHERE NOT pg_try_advisory_xact_lock(1952541807, k) LOOP
        WHILE NOT pg_try_advisory_xact_lock(1952541807, key) LOOP
            IF clock_timestamp() > deadline THEN
                busy := busy || key;
                EXIT;
            END IF;
            PERFORM pg_sleep(0.001);
        END LOOP;
    END LOOP;
    RETURN busy;
END $$;
