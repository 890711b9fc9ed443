-- What the console's other pages ask.

-- An error without its addresses, ids and numbers, so that failures with one cause stand together. A status is a cause.
CREATE OR REPLACE FUNCTION tallyhook.error_pattern(error text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN regexp_replace(regexp_replace(error, '[^\s"''<(]+@[^\s"''>),]+', '…', 'g'),
    '\m(?<!(?:SQLSTATE|answered|returned|HTTP|[Ss]tatus|[Cc]ode)[ :=]{1,2})([\w-]*\d[\w-]*|[a-z]+_[[:alpha:]]{14,})', '…', 'g');

CREATE OR REPLACE VIEW tallyhook.letters AS
SELECT id, source, event_id, type, attempts, last_error, died_at, overtaken, event_row,
    coalesce('handler ' || handler, 'queue ' || queue, 'destination ' || destination, 'tallyhook') AS failed_in,
    (SELECT head FROM tallyhook.stored_messages m WHERE m.event_row = d.event_row AND m.type = d.type
        AND m.id = (SELECT message_id FROM tallyhook.jobs WHERE id = d.outbox_id)) AS message
FROM tallyhook.dead_letters d;

-- The audit log, with what has since become of each event or message that was replayed or resolved.
CREATE OR REPLACE VIEW tallyhook.actions AS
SELECT a.*, e.id AS event, CASE
    WHEN a.action = 'replay' AND EXISTS (
        SELECT FROM tallyhook.audit_log later WHERE later.event_id = a.event_id AND later.id > a.id AND later.action IN ('replay', 'resolve')
            AND (later.source, later.details -> 'outbox_id') IS NOT DISTINCT FROM (a.source, a.details -> 'outbox_id')) THEN 'failed'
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
    state ->> 'name' AS name, coalesce(state ->> 'amount', state ->> 'amount_due')::bigint AS amount, state ->> 'currency' AS currency, payment_id
FROM tallyhook.object_columns;

-- `objects WHERE uncertain`, through the indexes.
CREATE OR REPLACE VIEW tallyhook.uncertain_objects AS
SELECT * FROM tallyhook.summaries WHERE uncertain AND id = ANY (ARRAY(
    SELECT id FROM tallyhook.stored_objects WHERE undecided UNION SELECT object_id FROM tallyhook.doubts));

-- What is paid for, and gives no plan or has no user.
CREATE OR REPLACE VIEW tallyhook.loose_ends AS
SELECT u.*, h.kind, h.holder_id, h.user_id, h.plans, h.products, h.amount, h.currency, c.name, coalesce(c.email, h.email) AS email
FROM (SELECT 'unclaimed' AS problem, * FROM tallyhook.unclaimed UNION ALL SELECT 'unplanned', * FROM tallyhook.unplanned) u
LEFT JOIN LATERAL (
    SELECT min(g.kind) AS kind, min(holder_id) AS holder_id, min(user_id) AS user_id, min(g.customer_id) AS customer_id,
        string_agg(DISTINCT plan, ', ') AS plans, string_agg(DISTINCT coalesce(product_id, price_id), ', ') AS products, min(o.email) AS email,
        coalesce(max(o.amount), max(bill.amount)) AS amount, coalesce(min(o.currency) FILTER (WHERE o.amount IS NOT NULL), min(bill.currency)) AS currency
    FROM tallyhook.planned g
    LEFT JOIN LATERAL (SELECT * FROM tallyhook.summaries WHERE id = g.holder_id AND (source || '', kind || '') = (g.source, g.holder_kind) LIMIT 1) o ON true
    LEFT JOIN LATERAL (
        SELECT (state ->> 'amount_due')::bigint AS amount, state ->> 'currency' AS currency FROM tallyhook.objects_by_ids
        WHERE subscription_id = g.holder_id AND (source, kind) = (g.source, 'invoice') ORDER BY as_of DESC LIMIT 1) bill ON true
    WHERE (g.holder_id = u.id OR g.invoice_id = u.id) AND g.source || '' = u.source
) h ON true
LEFT JOIN LATERAL (SELECT * FROM tallyhook.summaries WHERE id = h.customer_id AND (source || '', kind || '') = (u.source, 'customer') LIMIT 1) c ON true;
