-- Formats for stored state, and what keeps the queue in order and fair. No table is rewritten.

ALTER TABLE tallyhook.events
    -- The handlers that an isolated event reaches. Events with the same ones share their slots.
    ADD lane text[],
    ADD leased boolean NOT NULL DEFAULT false,
    ADD failed_handler text,
    -- `plain` or `even_if_overtaken`, once it has been replayed.
    ADD replayed text,
    ADD thin boolean NOT NULL DEFAULT false,
    -- Null until a worker has read the event, and '' if it does not say.
    ADD object_kind text;

-- The other objects that an event names, where neither `customer_id` nor a stored row leads to it.
CREATE TABLE tallyhook.event_links (
    id text NOT NULL,
    kind text NOT NULL,
    source text NOT NULL,
    event_row bigint NOT NULL,
    -- False if the event only describes this object beside its own.
    is_parent boolean NOT NULL,
    PRIMARY KEY (id, event_row, kind)
);
CREATE INDEX links_by_event ON tallyhook.event_links (event_row);

-- The oldest format that has written the row since it was last rebuilt. It is a column because an
-- index on `memory` would make every update write every index.
ALTER TABLE tallyhook.stored_objects ADD format smallint NOT NULL DEFAULT 1;
-- A copy of `state -> 'invoice_id'`, for the same reason. A generated one would rewrite the table.
ALTER TABLE tallyhook.stored_objects ADD invoice_id text;

ALTER TABLE tallyhook.outbox ADD even_if_overtaken boolean NOT NULL DEFAULT false;
ALTER TABLE tallyhook.dead_letters ADD overtaken boolean NOT NULL DEFAULT false;

-- Running totals for payments with many refunds, so that each event need not read them all.
-- A row can be deleted at any time: it is worked out again from the objects and the ledger.
CREATE TABLE tallyhook.ledger_groups (
    payment_id text NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    format smallint NOT NULL,
    summary json NOT NULL,
    PRIMARY KEY (payment_id, source, account, livemode)
);

-- A replica of format 1 knows neither `format` nor `ledger_groups`, so this keeps them for it.
CREATE FUNCTION tallyhook.note_format_1() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.format := 1;
    DELETE FROM tallyhook.ledger_groups
    WHERE payment_id IN (NEW.id, NEW.state ->> 'payment_id', OLD.state ->> 'payment_id') AND source = NEW.source;
    RETURN NEW;
END $$;
CREATE TRIGGER format_1 BEFORE INSERT OR UPDATE OF memory ON tallyhook.stored_objects
    FOR EACH ROW WHEN (NOT NEW.memory ? 'format') EXECUTE FUNCTION tallyhook.note_format_1();

-- The `changed` and `became` messages that a failed attempt rolled back. If the object moves on
-- before the retry, these are all that is left to say that the event had news.
CREATE TABLE tallyhook.owed_messages (
    event_row bigint NOT NULL,
    source text NOT NULL,
    object_id text NOT NULL,
    kind text NOT NULL,
    -- Null for `changed`.
    became text,
    previous_status text,
    first_time boolean NOT NULL
);
CREATE INDEX owed_by_event ON tallyhook.owed_messages (event_row);
CREATE INDEX owed_by_object ON tallyhook.owed_messages (object_id) WHERE became IS NOT NULL;

-- Which of the objects with this id were erased. '' stands for a kind that is not known.
ALTER TABLE tallyhook.erasures ADD kinds text[] NOT NULL DEFAULT '{""}';

-- Format 1 erased every kind with a number. Only the customer and their own objects were meant.
WITH asked AS (
    SELECT source, details ->> 'id' AS id FROM tallyhook.audit_log WHERE action = 'erase'
), customers AS (
    SELECT source, id FROM asked a
    WHERE EXISTS (SELECT FROM tallyhook.stored_objects o WHERE (o.source, o.customer_id) = (a.source, a.id))
        OR EXISTS (SELECT FROM tallyhook.events e WHERE (e.source, e.customer_id) = (a.source, a.id))
        OR NOT EXISTS (
            SELECT FROM tallyhook.stored_objects o WHERE (o.source, o.id) = (a.source, a.id) AND kind <> 'customer')
)
UPDATE tallyhook.erasures x SET kinds = ARRAY(
    SELECT 'customer' WHERE (x.source, x.id) IN (TABLE customers)
    UNION SELECT kind FROM tallyhook.stored_objects o
    WHERE (o.source, o.id) = (x.source, x.id) AND (
        (o.source, o.customer_id) IN (TABLE customers)
        OR (o.source, o.id) IN (TABLE asked EXCEPT TABLE customers)))
WHERE id !~ '\D';

-- Events about somebody who was erased. They are scrubbed once they have had all their effects.
CREATE TABLE tallyhook.spared_events (event_row bigint PRIMARY KEY);

-- Erasures to repeat. A worker that began before one committed may still write personal data.
CREATE TABLE tallyhook.erasure_checks (
    source text NOT NULL,
    id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    due_at timestamptz NOT NULL DEFAULT now(),
    -- The first transaction that is sure to have seen the erasure.
    horizon xid8
);
CREATE INDEX erasure_checks_due ON tallyhook.erasure_checks (due_at);

-- The processor's id for the source's own account, once it is known. Its rows have the account ''.
ALTER TABLE tallyhook.sources ADD account text;
-- Why the sweeps have set the account aside.
ALTER TABLE tallyhook.accounts ADD last_error text;

-- Format 1 swept these accounts with another account's context, and so has not read them at all.
DELETE FROM tallyhook.sweeps s USING tallyhook.accounts a
WHERE (s.source, s.account) = (a.source, a.account) AND regexp_replace(a.context, '.*/', '') <> a.account;

-- Where an interrupted `tallyhook rebuild` resumes.
CREATE TABLE tallyhook.rebuilds (
    source text PRIMARY KEY,
    format smallint NOT NULL,
    after_id text NOT NULL
);

-- Which views and functions are installed. It has one row.
CREATE TABLE tallyhook.definitions (
    revision integer NOT NULL,
    checksum bytea NOT NULL
);
INSERT INTO tallyhook.definitions VALUES (1, '');
