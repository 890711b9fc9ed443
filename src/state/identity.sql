-- Which object an id means, and what hangs from it. '' stands for a kind that is not known.

-- Whether two mentions of one id mean the same object. Processors that use plain numbers count each
-- kind by itself. `Identity::is` in Rust has the same rule.
CREATE OR REPLACE FUNCTION tallyhook.same_kind(id text, one text, other text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN one = other OR (
    one = '' OR other = '' OR one IN ('invoice', 'payment') AND other IN ('invoice', 'payment')
) AND id ~ '[^0-9]';

-- Whether a row only shows another object as an invoice or a payment. It goes wherever that object goes.
CREATE OR REPLACE FUNCTION tallyhook.is_alias(kind text, memory jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN kind IN ('invoice', 'payment') AND memory ? 'derived_from';

-- The kinds that are known to have this id.
CREATE OR REPLACE FUNCTION tallyhook.kinds_with(of_source text, of_id text) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT kind FROM tallyhook.stored_objects WHERE source = of_source AND id = of_id
    UNION SELECT object_kind FROM tallyhook.events WHERE source = of_source AND object_id = of_id AND object_kind <> ''
    UNION SELECT kind FROM tallyhook.event_links WHERE source = of_source AND id = of_id
    UNION SELECT 'customer'
    WHERE EXISTS (SELECT FROM tallyhook.stored_objects WHERE source = of_source AND customer_id = of_id)
        OR EXISTS (SELECT FROM tallyhook.events WHERE source = of_source AND customer_id = of_id)
    EXCEPT SELECT kind FROM tallyhook.stored_objects WHERE source = of_source AND id = of_id AND tallyhook.is_alias(kind, memory)
    ORDER BY 1);

-- What somebody means by an id. Unless they name the kind, a customer's id means the customer.
CREATE OR REPLACE FUNCTION tallyhook.kinds_meant(of_source text, of_id text, named text) RETURNS text[]
LANGUAGE sql STABLE
RETURN CASE WHEN named <> '' THEN ARRAY[lower(named)] ELSE (
    SELECT CASE WHEN 'customer' = ANY (known) THEN '{customer}' WHEN known = '{}' THEN '{""}' ELSE known END
    FROM tallyhook.kinds_with(of_source, of_id) known
) END;

-- The events about other objects that name this one.
CREATE OR REPLACE FUNCTION tallyhook.events_under(of_source text, of_kind text, of_id text)
RETURNS TABLE (event_row bigint, is_parent boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT id, true FROM tallyhook.events
    WHERE source = of_source AND customer_id = of_id AND tallyhook.same_kind(of_id, of_kind, 'customer')
        AND (object_id || '', object_kind) IS DISTINCT FROM (of_id, 'customer')
    UNION ALL
    SELECT l.event_row, l.is_parent FROM tallyhook.event_links l
    WHERE source = of_source AND id = of_id AND tallyhook.same_kind(of_id, of_kind, kind);
END;

-- Those, and the object's own events.
CREATE OR REPLACE FUNCTION tallyhook.events_about(of_source text, of_kind text, of_id text)
RETURNS TABLE (event_row bigint) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT id FROM tallyhook.events
    WHERE source = of_source AND object_id = of_id AND (
        tallyhook.same_kind(of_id, of_kind, coalesce(object_kind, ''))
        -- No worker has read it yet, or none ever will. It counts where the number is not shared.
        OR object_kind IS NULL AND (status = 'pending' OR payload IS NULL) AND ARRAY[of_kind] = ARRAY(
            SELECT DISTINCT kind FROM tallyhook.stored_objects
            WHERE source = of_source AND id = of_id AND NOT tallyhook.is_alias(kind, memory)))
    UNION ALL
    SELECT event_row FROM tallyhook.events_under(of_source, of_kind, of_id);
END;

-- An object and all that hangs from it: a customer's other ids and objects, a subscription's invoices,
-- an invoice's payments, a payment's intent and checkout, and the refunds and disputes of each payment.
CREATE OR REPLACE FUNCTION tallyhook.family(of_source text, kinds text[], root text)
RETURNS TABLE (kind text, id text) LANGUAGE sql STABLE ROWS 20
BEGIN ATOMIC
    WITH RECURSIVE found(kind, id) AS (
        SELECT unnest(kinds), root
        UNION SELECT 'payment_intent', o.payment_intent_id FROM tallyhook.stored_objects o, unnest(kinds) named
            WHERE o.source = of_source AND o.id = root AND tallyhook.same_kind(root, named, o.kind)
                AND o.payment_intent_id IS NOT NULL AND o.kind NOT IN ('refund', 'dispute')
        UNION
        SELECT child.kind, child.id FROM found f, LATERAL (
            SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.customer_id = f.id AND tallyhook.same_kind(f.id, f.kind, 'customer')
            UNION ALL SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.subscription_id = f.id AND tallyhook.same_kind(f.id, f.kind, 'subscription')
            UNION ALL SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.payment_intent_id = f.id AND tallyhook.same_kind(f.id, f.kind, 'payment_intent')
            UNION ALL SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.payment_id = f.id AND tallyhook.same_kind(f.id, f.kind, 'payment')
            UNION ALL
            -- The same object as an invoice and as a payment.
            SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.id IN (f.id, f.kind || '_' || f.id) AND o.kind IN ('invoice', 'payment')
                AND o.memory ->> 'derived_from' = f.kind
            UNION ALL
            -- A checkout can know the customer though its payment does not.
            SELECT 'payment_intent', o.payment_intent_id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.id = f.id AND o.kind = 'checkout' AND f.kind = 'checkout'
            UNION ALL SELECT o.kind, o.id FROM tallyhook.stored_objects o
            WHERE o.source = of_source AND o.id = tallyhook.lines_id(f.id) AND f.kind IN ('checkout', 'invoice')
            UNION ALL
            -- A payment names its invoice, or a link object names both.
            SELECT paid.kind, paid.id FROM tallyhook.stored_objects o, LATERAL (
                VALUES (o.kind, o.id), ('payment', o.payment_id), ('payment_intent', o.payment_intent_id)
            ) paid(kind, id)
            WHERE o.source = of_source AND o.invoice_id = f.id AND tallyhook.same_kind(f.id, f.kind, 'invoice')
                AND o.state ->> 'status' IS DISTINCT FROM 'detached'
            UNION ALL
            -- The object of each event under it. All else that a customer's event names is theirs too.
            SELECT named.kind, named.id FROM tallyhook.events_under(of_source, f.kind, f.id) u, LATERAL (
                SELECT coalesce(e.object_kind, ''), e.object_id FROM tallyhook.events e WHERE e.id = u.event_row
                UNION ALL
                SELECT l.kind, l.id FROM tallyhook.event_links l WHERE l.event_row = u.event_row AND f.kind = 'customer'
                OFFSET 0
            ) named(kind, id)
            WHERE u.is_parent AND (kinds <> '{customer}' OR NOT EXISTS (
                -- Unless its row says that it is another customer's now.
                SELECT FROM tallyhook.stored_objects o
                WHERE o.source = of_source AND o.id = named.id AND o.kind = named.kind AND o.customer_id <> root OFFSET 0))
            OFFSET 0 -- Keeps these index look-ups per parent.
        ) child
        WHERE child.id IS NOT NULL
    )
    SELECT found.kind, found.id FROM found;
END;

CREATE OR REPLACE FUNCTION tallyhook.related(root text) RETURNS TABLE (source text, id text)
LANGUAGE sql STABLE ROWS 20
BEGIN ATOMIC
    SELECT DISTINCT s.source, f.id
    FROM tallyhook.sources s, tallyhook.family(s.source, tallyhook.kinds_meant(s.source, root, NULL), root) f;
END;
