-- Finds the objects that have a shop's order number, for `gather` to read.

-- The place of the first of `keys` that the object has, and the number that is there. Erasure drops an object's
-- metadata, and its order goes on under the number that it had. If the erased buy again, `gather` lends what was dropped.
CREATE OR REPLACE FUNCTION tallyhook.order_number(keys text[], of_source text, of_kind text, of_id text, state jsonb, is_erased boolean)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    value jsonb;
BEGIN
    IF of_kind <> ALL (tallyhook.kinds_of_sale()) THEN
        RETURN NULL;
    END IF;
    IF is_erased THEN
        state := coalesce(nullif(current_setting('tallyhook.unerased', true), '')::jsonb -> of_id, state);
    END IF;
    FOR place IN 1 .. cardinality(keys) LOOP
        value := CASE keys[place] WHEN 'reference' THEN state -> 'reference' ELSE state -> 'metadata' -> substr(keys[place], 10) END;
        IF jsonb_typeof(value) IN ('string', 'number') AND tallyhook.fault_in_name(value #>> '{}') IS NULL THEN
            RETURN json_build_array(place, btrim(value #>> '{}'));
        END IF;
    END LOOP;
    RETURN CASE WHEN is_erased THEN (
        SELECT json_build_array(0, CASE account WHEN '' THEN id ELSE substr(id, length(account) + 2) END) FROM tallyhook.holdings
        WHERE holder_id = of_id AND source || '' = of_source AND holder_kind || '' = 'attempt' LIMIT 1) END;
END $$;

-- Whether an object has a number, or had one when its attempt was last worked out.
CREATE OR REPLACE FUNCTION tallyhook.is_of_order(keys text[], of_source text, of_kind text, of_id text, state jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN tallyhook.order_number(keys, of_source, of_kind, of_id, state, is_erased => true) IS NOT NULL;

-- These ids and all the sales that are linked to them, if any of those is of an order.
CREATE OR REPLACE FUNCTION tallyhook.sales_around(of_source text, ids text[], keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN RETURN (
    WITH RECURSIVE near(id, is_of_order) AS (
        SELECT unnest(ids), false
        UNION
        SELECT next, next = near.id AND o.id = near.id AND tallyhook.is_of_order(keys, of_source, o.kind, o.id, o.state)
        FROM near, LATERAL (
            SELECT * FROM tallyhook.objects_by_ids WHERE id = near.id
            UNION ALL SELECT * FROM tallyhook.objects_by_ids WHERE payment_intent_id = near.id
            UNION ALL SELECT * FROM tallyhook.objects_by_ids WHERE invoice_id = near.id
            UNION ALL SELECT * FROM tallyhook.objects_by_ids WHERE payment_id = near.id
        ) o, unnest(ARRAY[o.id, o.payment_intent_id, o.invoice_id, o.payment_id]) next
        WHERE NOT near.is_of_order AND o.source = of_source AND o.kind = ANY (tallyhook.kinds_of_sale() || '{invoice_payment}') AND next IS NOT NULL
    )
    SELECT CASE WHEN bool_or(is_of_order) THEN array_agg(DISTINCT id) END FROM near);
END $$;

-- The next of a source's objects that new `order_keys` bear on, or null if all have been read.
CREATE OR REPLACE FUNCTION tallyhook.take_stale_sales(of_source text) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    after text;
    ids text[];
BEGIN
    SELECT after_id INTO after FROM tallyhook.stale_sales WHERE source = of_source FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT max(id), array_agg(id) FILTER (WHERE source = of_source AND tallyhook.is_of_order(order_keys, source, kind, id, state))
    INTO after, ids FROM tallyhook.stored_policy, (
        SELECT id, source, kind, state FROM tallyhook.stored_objects WHERE id > after ORDER BY id FETCH FIRST 500 ROWS WITH TIES) page
    WHERE only_row;
    DELETE FROM tallyhook.stale_sales WHERE source = of_source AND after IS NULL;
    UPDATE tallyhook.stale_sales SET after_id = after WHERE source = of_source;
    RETURN ids;
END $$;
