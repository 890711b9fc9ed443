-- What format 2 stored wrongly, where a rebuild alone would not mend it. This reads the large tables,
-- and locks only the rows that it changes.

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
