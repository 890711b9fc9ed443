-- The processor's own balance, what it takes to prove the ledger against it, and what more processors
-- need. No table is rewritten.

ALTER TABLE tallyhook.sources
    -- `billing::Books`. Null if its money is not booked.
    ADD books jsonb,
    -- The settings that change what is derived from its events, as they are and as they were last rebuilt.
    ADD reading text,
    ADD rebuilt_reading text;

-- The body that each signed transmission id came with, where a signature could also fit another body.
CREATE TABLE tallyhook.transmissions (
    id text NOT NULL,
    source text NOT NULL,
    body_hash bytea NOT NULL,
    PRIMARY KEY (id, source)
);

CREATE TRIGGER never_emptied BEFORE TRUNCATE ON tallyhook.ledger
    FOR EACH STATEMENT EXECUTE FUNCTION tallyhook.refuse_ledger_change();

ALTER TABLE tallyhook.sweeps DROP CONSTRAINT sweeps_sweep_check,
    ADD CONSTRAINT sweeps_sweep_check CHECK (sweep IN ('events', 'objects', 'backfill', 'balance'));

-- A narrow copy of the entries in `stored_objects`, so that a month adds up quickly. The first five
-- columns are the key of the object that states the entry.
CREATE TABLE tallyhook.stored_balance (
    id text NOT NULL,
    source text NOT NULL,
    kind text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    category text NOT NULL,
    effective_at timestamptz NOT NULL,
    gross bigint NOT NULL,
    fee bigint,
    tax bigint,
    currency text NOT NULL,
    -- The object whose money moved. Its kind is '' unless it is a payment, a refund, a dispute or a payout.
    object_kind text NOT NULL,
    object_id text,
    payout_id text,
    type text,
    exchange_rate numeric,
    PRIMARY KEY (id, source, kind, account, livemode, category)
);
CREATE INDEX balance_by_time ON tallyhook.stored_balance (effective_at);
CREATE INDEX balance_by_object ON tallyhook.stored_balance (object_id) WHERE object_id IS NOT NULL;
CREATE INDEX balance_by_payout ON tallyhook.stored_balance (payout_id) WHERE payout_id IS NOT NULL;

-- The period for which an account's balance has been read from the API and applied. A key reads one mode.
CREATE TABLE tallyhook.balance_periods (
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    read_from timestamptz NOT NULL,
    -- Null until the first sweep ends.
    read_through timestamptz,
    PRIMARY KEY (source, account, livemode)
);

-- How far each payout's list of entries has been read.
CREATE TABLE tallyhook.itemisations (
    payout_id text NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    next_page text,
    -- The payout's own entry is not counted.
    entries bigint NOT NULL DEFAULT 0,
    finished boolean NOT NULL DEFAULT false,
    PRIMARY KEY (source, account, payout_id)
);

-- Money that has moved in the ledger or in the balance since the two were last seen to agree about its
-- payment. Rows are added and deleted but never merged, so a comparison deletes only those that it saw.
CREATE TABLE tallyhook.unproved (
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    effective_at timestamptz NOT NULL,
    -- A payment, or one of its refunds or disputes.
    object_id text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    -- When the payment was first fetched because of it.
    fetched_at timestamptz,
    PRIMARY KEY (source, account, livemode, effective_at, number)
);
CREATE INDEX unproved_fetched ON tallyhook.unproved (fetched_at) WHERE fetched_at IS NOT NULL;

-- As a trigger, it also sees what a rebuild, an older release or a person posts.
CREATE FUNCTION tallyhook.note_unproved() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO tallyhook.unproved
    SELECT p.source, p.account, p.livemode, l.effective_at, l.payment_id
    FROM posted l JOIN tallyhook.balance_periods p
        ON (p.source, p.account, p.livemode) = (l.source, coalesce(l.account, ''), l.livemode);
    RETURN NULL;
END $$;
CREATE TRIGGER unproved AFTER INSERT ON tallyhook.ledger REFERENCING NEW TABLE AS posted
    FOR EACH STATEMENT EXECUTE FUNCTION tallyhook.note_unproved();
