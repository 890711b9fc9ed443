-- Whose each subscription and order is. It is worked out when asked, since the checkout, the
-- customer, the link and the policy that decide it can come in any order.

-- `stored_objects`, with only its ids left for an index to use. A function keeps its plans, and one
-- made while the table was small would otherwise walk a whole index to test `source` or `kind`.
CREATE OR REPLACE VIEW tallyhook.objects_by_ids AS
SELECT source || '' AS source, account || '' AS account, livemode IS TRUE AS livemode, kind || '' AS kind,
    id, customer_id, subscription_id, invoice_id, payment_id, payment_intent_id, standing, as_of, state, memory, settled
FROM tallyhook.stored_objects;

-- The objects that can give access: subscriptions, orders, and a processor's own lists of features.
CREATE OR REPLACE VIEW tallyhook.holders AS
SELECT source, account, livemode, kind, id,
    -- As they are indexed, which passes over a customer's many invoices and payments.
    CASE WHEN standing IS NOT NULL THEN customer_id END AS customer_id,
    CASE WHEN standing IS NOT NULL THEN subscription_id END AS subscription_id,
    invoice_id, payment_intent_id, standing, as_of, state, memory
FROM tallyhook.objects_by_ids o
WHERE standing IS NOT NULL AND kind <> 'dispute' AND (kind <> 'invoice' OR NOT EXISTS (
    -- A sale that has both is counted under its checkout.
    SELECT FROM tallyhook.objects_by_ids c
    WHERE c.invoice_id = o.id AND c.kind = 'checkout' AND c.standing IS NOT NULL
        AND (c.source, c.account, c.livemode) = (o.source, o.account, o.livemode)
    OFFSET 0));

-- Whether it was created before its source's `since`. `is_preexisting` in Rust has the same rule.
CREATE OR REPLACE FUNCTION tallyhook.is_preexisting(of_source text, memory jsonb) RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN ((memory ->> 'created_at')::timestamptz < (SELECT since FROM tallyhook.sources WHERE source = of_source)) IS TRUE;
END $$;

-- An order is also uncertain if one of its payments, refunds or disputes is.
CREATE OR REPLACE FUNCTION tallyhook.is_uncertain(o tallyhook.holders) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    payments constant text[] := CASE WHEN o.kind IN ('checkout', 'invoice') THEN tallyhook.payments_of(o) END;
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT id, kind, source, account, livemode, uncertain FROM tallyhook.object_columns
            WHERE id = ANY (payments || o.id) OR payment_id = ANY (payments) OFFSET 0
        ) near
        WHERE (id <> o.id OR kind = o.kind OR kind = 'payment' AND payments IS NOT NULL) AND uncertain
            AND (source, coalesce(account, ''), livemode) = (o.source, o.account, o.livemode));
END $$;

-- The claim that counts. Links come before keys, and an object before those that it hangs from.
CREATE OR REPLACE FUNCTION tallyhook.best_claim(
    of_source text, of_account text, of_livemode boolean, of_kind text,
    own_id text, invoice_id text, subscription_id text, customer_id text
) RETURNS tallyhook.user_claims LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    best tallyhook.user_claims;
    own_kind constant text := CASE WHEN of_kind IN ('checkout', 'invoice') THEN 'order' ELSE of_kind END;
BEGIN
    SELECT c.* INTO best
    FROM tallyhook.stored_policy p, tallyhook.user_claims c, LATERAL (
        SELECT CASE (c.kind, c.id)
            WHEN (own_kind, own_id) THEN 1 WHEN ('order'::text, invoice_id) THEN 2
            WHEN ('subscription'::text, subscription_id) THEN 3 WHEN ('customer'::text, customer_id) THEN 4 END
    ) near(distance)
    WHERE p.only_row AND c.id = ANY (ARRAY[own_id, invoice_id, subscription_id, customer_id])
        AND c.source = of_source AND distance IS NOT NULL
        AND (c.key = 'link' OR c.key = ANY (p.user_keys) AND (c.account, c.livemode) = (of_account, of_livemode))
    ORDER BY c.key <> 'link', distance, c.checkout_id, array_position(p.user_keys, c.key)
    LIMIT 1;
    RETURN best;
END $$;

-- A condition on `user_id` makes this start from that user's claims, and any other from the object.
CREATE OR REPLACE VIEW tallyhook.owned AS
SELECT c.user_id, o AS holder, o.source, o.account, o.livemode, o.kind, o.id, o.customer_id
FROM tallyhook.holders o
LEFT JOIN tallyhook.user_claims c
    ON (c.id = o.id OR c.id = o.invoice_id OR c.id = o.subscription_id OR c.id = o.customer_id)
    AND c.key || '' = ANY (ARRAY(SELECT unnest(user_keys || '{link}') FROM tallyhook.stored_policy WHERE only_row))
    -- Not `=`, on which the planner could join every object with every claim.
    AND c IS NOT DISTINCT FROM tallyhook.best_claim(
        o.source, o.account, o.livemode, o.kind, o.id, o.invoice_id, o.subscription_id, o.customer_id);

-- The `user_id` of a message about any object. A payment is its order's or subscription's, and a
-- refund or dispute is its payment's.
CREATE OR REPLACE FUNCTION tallyhook.user_of(of_source text, of_account text, of_livemode boolean, of_kind text, of_id text)
RETURNS text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    o record;
    parent record;
    claim tallyhook.user_claims;
    found_user text;
BEGIN
    SELECT customer_id, subscription_id, invoice_id, payment_id, payment_intent_id, standing, state -> 'metadata' AS metadata
    INTO o FROM tallyhook.objects_by_ids
    WHERE (id, source, kind, account, livemode) = (of_id, of_source, of_kind, of_account, of_livemode);
    IF of_kind IN ('refund', 'dispute') THEN
        found_user := tallyhook.user_of(of_source, of_account, of_livemode, 'payment', o.payment_id);
    END IF;
    IF found_user IS NULL AND of_kind IN ('payment', 'payment_intent', 'refund', 'dispute') OR of_kind = 'invoice' THEN
        SELECT kind, id INTO parent FROM (
            SELECT kind, id FROM tallyhook.objects_by_ids
            WHERE payment_intent_id = CASE of_kind WHEN 'payment_intent' THEN of_id ELSE o.payment_intent_id END
                AND kind = 'checkout' AND source = of_source
            UNION ALL SELECT kind, id FROM tallyhook.objects_by_ids
            WHERE of_kind = 'invoice' AND invoice_id = of_id AND kind = 'checkout' AND standing IS NOT NULL AND source = of_source
            UNION ALL SELECT 'invoice', o.invoice_id WHERE of_kind = 'payment' AND o.invoice_id IS NOT NULL
            UNION ALL SELECT 'invoice', invoice_id FROM tallyhook.objects_by_ids
            WHERE of_kind = 'payment' AND (payment_id = of_id OR payment_intent_id = o.payment_intent_id)
                AND kind = 'invoice_payment' AND source = of_source AND state ->> 'status' <> 'detached'
        ) parents ORDER BY kind, id LIMIT 1;
        IF FOUND THEN
            found_user := tallyhook.user_of(of_source, of_account, of_livemode, parent.kind, parent.id);
        END IF;
    END IF;
    IF found_user IS NOT NULL THEN
        RETURN found_user;
    END IF;
    claim := tallyhook.best_claim(
        of_source, of_account, of_livemode, of_kind, of_id, o.invoice_id, o.subscription_id, o.customer_id);
    IF claim.key = 'link' OR claim.id = of_id OR o.metadata IS NULL OR o.standing IS NOT NULL
        OR of_kind NOT IN ('invoice', 'payment', 'payment_intent') THEN
        RETURN claim.user_id;
    END IF;
    -- These kinds are too many to have claims of their own.
    RETURN coalesce((
        SELECT value #>> '{}' FROM tallyhook.stored_policy p, unnest(p.user_keys) WITH ORDINALITY listed(key, place),
            jsonb_extract_path(o.metadata, substring(key FROM '^metadata\.(.*)')) value
        WHERE p.only_row AND jsonb_typeof(value) IN ('string', 'number') AND btrim(value #>> '{}') <> ''
        ORDER BY place LIMIT 1
    ), claim.user_id);
END $$;

-- For each object's key, what its description takes from other rows. It is volatile, so that it
-- sees what the calling statement has written.
CREATE OR REPLACE FUNCTION tallyhook.joined_columns(keys json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_agg(json_build_array(k, coalesce(joined.columns, '{}')
            || jsonb_build_object('user_id', tallyhook.user_of(k.source, k.account, k.livemode, k.kind, k.id))))
        FROM json_to_recordset(keys) AS k(source text, account text, livemode boolean, kind text, id text) LEFT JOIN LATERAL (
            SELECT jsonb_build_object('amount_refunded', amount_refunded, 'invoice_id', invoice_id) AS columns
            FROM tallyhook.payments
            WHERE k.kind = 'payment' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
            UNION ALL
            SELECT jsonb_build_object('payment_id', payment_id) FROM tallyhook.checkouts
            WHERE k.kind = 'checkout' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
            OFFSET 0 -- Keeps this an index look-up per object.
        ) joined ON true);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.checked_link_kind(source text, id text, kind text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM tallyhook.check_source(source), tallyhook.check_name('id', id), tallyhook.check_name('kind', kind);
    IF lower(kind) NOT IN ('customer', 'subscription', 'order', 'checkout', 'invoice') THEN
        PERFORM tallyhook.refuse(format('unknown kind %s; use customer, subscription or order', kind));
    END IF;
    RETURN CASE WHEN lower(kind) IN ('checkout', 'invoice') THEN 'order' ELSE lower(kind) END;
END $$;

-- The object need not have arrived yet.
CREATE OR REPLACE FUNCTION tallyhook.link_user(user_id text, source text, id text, kind text DEFAULT 'customer')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    linked_kind constant text := tallyhook.checked_link_kind(source, id, kind);
    stored_kinds constant text[] := ARRAY(
        SELECT CASE WHEN o.kind IN ('checkout', 'invoice') THEN 'order' ELSE o.kind END
        FROM tallyhook.objects_by_ids o WHERE o.id = link_user.id AND o.source = link_user.source ORDER BY 1);
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id);
    -- A plain number may be that of several kinds, of which some have not arrived.
    IF stored_kinds <> '{}' AND linked_kind <> ALL (stored_kinds) AND id ~ '[^0-9]' THEN
        PERFORM tallyhook.refuse(format('kind is %s, but %s is the id of this kind: %s', linked_kind, id, stored_kinds[1]));
    END IF;
    PERFORM tallyhook.refuse(format('the id %s is that of a subscription''s checkout', o.id),
        format('Link its subscription, %s, or its customer.', o.subscription_id))
    FROM tallyhook.objects_by_ids o
    WHERE o.id = link_user.id AND o.source = link_user.source AND o.standing IS NULL AND o.state ->> 'mode' = 'subscription';
    INSERT INTO tallyhook.user_claims AS c VALUES (id, source, linked_kind, 'link', '', '', true, user_id)
    ON CONFLICT ON CONSTRAINT user_claims_pkey DO UPDATE SET user_id = excluded.user_id
    WHERE c.user_id <> excluded.user_id;
    IF FOUND THEN
        PERFORM tallyhook.notice(source, linked_kind, id);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.unlink_user(source text, id text, kind text DEFAULT 'customer')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    linked_kind constant text := tallyhook.checked_link_kind(source, id, kind);
BEGIN
    DELETE FROM tallyhook.user_claims c
    WHERE (c.id, c.source, c.kind, c.key) = (unlink_user.id, unlink_user.source, linked_kind, 'link');
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the % % has no link', linked_kind, id USING ERRCODE = 'no_data_found';
    END IF;
    PERFORM tallyhook.notice(source, linked_kind, id);
END $$;
