-- Whose each subscription and order is. It is worked out when asked, since the checkout, the
-- customer, the link and the policy that decide it can come in any order.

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
            SELECT id, kind || '' AS kind, source || '' AS source, account, livemode IS TRUE AS livemode, uncertain FROM tallyhook.object_columns
            WHERE id = ANY (payments || o.id) OR payment_id = ANY (payments)
        ) near
        WHERE (id <> o.id OR kind = o.kind OR kind = 'payment' AND payments IS NOT NULL) AND uncertain
            AND (source, coalesce(account, ''), livemode) = (o.source, o.account, o.livemode));
END $$;

-- Each value on an object that may be a user's id. Some processors let a buyer write any number of them.
CREATE OR REPLACE FUNCTION tallyhook.user_ids_in(reference text, metadata jsonb) RETURNS TABLE (key text, user_id text)
LANGUAGE sql IMMUTABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT * FROM (
        SELECT 'reference', reference
        UNION ALL SELECT 'metadata.' || key, value #>> '{}' FROM jsonb_each(metadata) WHERE jsonb_typeof(value) IN ('string', 'number')
    ) found(key, user_id) WHERE coalesce(tallyhook.fault_in_name(key), tallyhook.fault_in_name(user_id)) IS NULL LIMIT 500;
END;

-- The claim that counts. Links come before keys, and an object before those that it hangs from.
CREATE OR REPLACE FUNCTION tallyhook.claim_on(
    of_source text, of_account text, of_livemode boolean, of_kind text,
    own_id text, invoice_id text, subscription_id text, customer_id text
) RETURNS SETOF tallyhook.user_claims LANGUAGE sql STABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT c.* FROM tallyhook.user_claims c, LATERAL (
        SELECT CASE
            WHEN c.id = own_id AND c.kind = CASE WHEN of_kind IN ('checkout', 'invoice') THEN 'order' ELSE of_kind END THEN 1
            WHEN c.id = invoice_id AND c.kind = 'order' THEN 2
            WHEN c.id = subscription_id AND c.kind = 'subscription' THEN 3
            WHEN c.id = customer_id AND c.kind = 'customer' THEN 4 END,
            array_position((SELECT user_keys FROM tallyhook.stored_policy WHERE only_row), c.key)
    ) near(distance, key_place)
    WHERE c.id = ANY (ARRAY[own_id, invoice_id, subscription_id, customer_id]) AND c.source || '' = of_source AND distance IS NOT NULL
        AND (c.key = 'link' OR key_place IS NOT NULL AND (c.account, c.livemode) = (of_account, of_livemode))
    ORDER BY c.key <> 'link', distance, c.checkout_id, key_place
    LIMIT 1;
END;

-- The same for views, whose readers have no right to the claims.
CREATE OR REPLACE FUNCTION tallyhook.best_claim(
    of_source text, of_account text, of_livemode boolean, of_kind text,
    own_id text, invoice_id text, subscription_id text, customer_id text
) RETURNS tallyhook.user_claims LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT c FROM tallyhook.claim_on(of_source, of_account, of_livemode, of_kind, own_id, invoice_id, subscription_id, customer_id) c);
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

-- The checkout or invoice whose user a payment, or an invoice, has.
CREATE OR REPLACE FUNCTION tallyhook.order_of(of_source text, of_kind text, of_id text, its_invoice text, its_intent text)
RETURNS TABLE (kind text, id text) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT kind, id FROM tallyhook.objects_by_ids
    WHERE of_kind IN ('payment', 'payment_intent', 'refund', 'dispute', 'invoice') AND kind = 'checkout' AND source = of_source
        AND payment_intent_id = CASE of_kind WHEN 'payment_intent' THEN of_id ELSE its_intent END
    UNION ALL SELECT kind, id FROM tallyhook.objects_by_ids
    WHERE of_kind = 'invoice' AND invoice_id = of_id AND kind = 'checkout' AND standing IS NOT NULL AND source = of_source
    UNION ALL SELECT 'invoice', its_invoice WHERE of_kind = 'payment' AND its_invoice IS NOT NULL
    UNION ALL SELECT 'invoice', invoice_id FROM (
        SELECT * FROM tallyhook.objects_by_ids WHERE payment_id = of_id
        UNION ALL SELECT * FROM tallyhook.objects_by_ids WHERE payment_intent_id = its_intent
    ) link WHERE of_kind = 'payment' AND kind = 'invoice_payment' AND source = of_source AND state ->> 'status' <> 'detached'
    ORDER BY 1, 2 LIMIT 1;
END;

-- The `user_id` of a message about any object. A refund's or a dispute's is its payment's, and a
-- payment's is its order's. Failing that, it is the object's own. There is no row if it has none.
CREATE OR REPLACE FUNCTION tallyhook.find_user(of_source text, of_account text, of_livemode boolean, of_kind text, of_id text)
RETURNS TABLE (user_id text) LANGUAGE sql STABLE ROWS 1
BEGIN ATOMIC
    -- Sorted by `path`, what an object hangs from comes before it.
    WITH RECURSIVE chain(path, kind, id, customer_id, subscription_id, invoice_id, payment_id, payment_intent_id, metadata) AS (
        SELECT '', NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::jsonb
        UNION ALL
        SELECT c.path || up.step, up.kind, up.id, o.* FROM chain c CROSS JOIN LATERAL (
            SELECT '0', of_kind, of_id WHERE c.path = ''
            UNION ALL SELECT '1', 'payment', c.payment_id WHERE c.kind IN ('refund', 'dispute')
            UNION ALL SELECT '2', * FROM tallyhook.order_of(of_source, c.kind, c.id, c.invoice_id, c.payment_intent_id)
        ) up(step, kind, id) LEFT JOIN LATERAL (
            SELECT customer_id, subscription_id, invoice_id, payment_id, payment_intent_id,
                -- These kinds are too many to have claims of their own.
                CASE WHEN standing IS NULL AND kind IN ('invoice', 'payment', 'payment_intent') THEN nullif(state -> 'metadata', '{}') END
            FROM tallyhook.objects_by_ids WHERE (id, source, kind, account, livemode) = (up.id, of_source, up.kind, of_account, of_livemode)
            LIMIT 1
        ) o ON true
    )
    SELECT found.user_id FROM (SELECT * FROM chain WHERE path <> '' ORDER BY path || '9' COLLATE "C") c
    LEFT JOIN tallyhook.claim_on(of_source, of_account, of_livemode, c.kind, c.id, c.invoice_id, c.subscription_id, c.customer_id) claim ON true
    CROSS JOIN LATERAL coalesce(CASE WHEN c.metadata IS NOT NULL AND (claim.key = 'link' OR claim.id = c.id) IS NOT TRUE THEN (
        SELECT named.user_id FROM tallyhook.stored_policy p, tallyhook.user_ids_in(NULL, c.metadata) named
        WHERE p.only_row AND named.key = ANY (p.user_keys) ORDER BY array_position(p.user_keys, named.key) LIMIT 1
    ) END, claim.user_id) found(user_id)
    WHERE found.user_id IS NOT NULL ORDER BY c.path || '9' COLLATE "C" LIMIT 1;
END;

-- For each object's key, what its description takes from other rows. It is volatile, so that it
-- sees what the calling statement has written.
CREATE OR REPLACE FUNCTION tallyhook.joined_columns(keys json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_agg(json_build_array(k, coalesce(joined.columns, '{}') || coalesce((
                SELECT '{"uncertain": true}'::jsonb FROM tallyhook.object_columns
                WHERE (id, source, kind, coalesce(account, ''), livemode) = (k.id, k.source, k.kind, k.account, k.livemode) AND is_doubted), '{}')
            || jsonb_build_object('user_id', (SELECT * FROM tallyhook.find_user(k.source, k.account, k.livemode, k.kind, k.id)))))
        FROM json_to_recordset(keys) AS k(source text, account text, livemode boolean, kind text, id text) LEFT JOIN LATERAL (
            SELECT jsonb_build_object('amount_refunded', amount_refunded, 'invoice_id', invoice_id) AS columns
            FROM tallyhook.payments
            WHERE k.kind = 'payment' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
            UNION ALL
            SELECT jsonb_build_object('payment_id', payment_id) FROM tallyhook.checkouts
            WHERE k.kind = 'checkout' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
            LIMIT 1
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
