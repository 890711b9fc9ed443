-- What the console's other pages ask.

-- An error without its ids and numbers, so that failures with one cause stand together.
CREATE OR REPLACE FUNCTION tallyhook.error_pattern(error text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN regexp_replace(error, '\m(?<!SQLSTATE |answered |HTTP )([\w-]*\d[\w-]*|[a-z]+_[[:alpha:]]{14,})', '…', 'g');

CREATE OR REPLACE VIEW tallyhook.letters AS
SELECT id, source, event_id, type, attempts, last_error, died_at, overtaken, event_row,
    coalesce('handler ' || handler, 'queue ' || queue, 'destination ' || destination, 'tallyhook') AS failed_in
FROM tallyhook.dead_letters;

-- The audit log, with what has since become of each event or message that was replayed or resolved.
CREATE OR REPLACE VIEW tallyhook.actions AS
SELECT a.*, e.id AS event, CASE
    WHEN a.details ? 'outbox_id' THEN (SELECT status FROM tallyhook.jobs WHERE id = (a.details ->> 'outbox_id')::bigint)
    WHEN a.action IN ('replay', 'resolve') AND NOT a.details ?| '{destination,queue}' THEN e.status
END AS status_now
FROM tallyhook.audit_log a LEFT JOIN tallyhook.events e USING (event_id, source);

-- Each message with each recipient for which it waited. A handler that ran with its event has no row of its own.
CREATE OR REPLACE VIEW tallyhook.sent_messages AS
SELECT m.event_row AS event, m.id, m.type,
    coalesce('handler ' || o.handler, 'queue ' || o.queue, 'destination ' || o.destination) AS recipient,
    o.status, o.attempts, o.last_error
FROM tallyhook.stored_messages m LEFT JOIN tallyhook.jobs o ON (o.event_row, o.message_id) = (m.event_row, m.id);

-- Each object in a line.
CREATE OR REPLACE VIEW tallyhook.summaries AS
SELECT source, account, livemode, kind, id, status, customer_id, deleted, uncertain, as_of, created_at, email,
    state ->> 'name' AS name, coalesce(state ->> 'amount', state ->> 'amount_due')::bigint AS amount, state ->> 'currency' AS currency
FROM tallyhook.object_columns;

-- `objects WHERE uncertain`, through the indexes.
CREATE OR REPLACE VIEW tallyhook.uncertain_objects AS
SELECT * FROM tallyhook.summaries WHERE uncertain AND id = ANY (ARRAY(
    SELECT id FROM tallyhook.stored_objects WHERE undecided UNION SELECT object_id FROM tallyhook.doubts));
