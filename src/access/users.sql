-- Whose each subscription and order is. It is worked out when asked, since the checkout, the
-- customer, the link and the policy that decide it can come in any order.

-- Whether it was created before its source's `since`. `is_preexisting` in Rust has the same rule.
CREATE OR REPLACE FUNCTION tallyhook.predates(of_source text, created_at timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN (created_at < (SELECT since FROM tallyhook.sources WHERE source = of_source)) IS TRUE;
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

-- The lowest is the claim that counts, and null is none. Links come before keys, and an object before those
-- that it hangs from. Former customers come last, and those that were merged are all level.
CREATE OR REPLACE FUNCTION tallyhook.claim_rank(
    kind text, id text, key text, checkout_id text, is_of_its_account boolean, keys text[], of_kind text,
    own_id text, invoice_id text, subscription_id text, customer_id text, former_customer_ids text[], first_merged integer
) RETURNS integer LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE kind
        WHEN 'customer' THEN CASE WHEN id = own_id AND of_kind = kind THEN 1000 WHEN id = customer_id THEN 4000
            WHEN id = ANY (former_customer_ids) THEN 2000000 + 1000 * least(array_position(former_customer_ids, id), first_merged) END
        WHEN 'order' THEN CASE WHEN id = own_id AND of_kind = ANY ('{checkout,invoice}') THEN 1000 WHEN id = invoice_id THEN 2000 END
        ELSE CASE WHEN id = own_id AND of_kind = kind THEN 1000 WHEN id = subscription_id AND kind = 'subscription' THEN 3000 END END
    + CASE WHEN key = 'link' THEN 0
        WHEN is_of_its_account THEN CASE checkout_id WHEN '' THEN 1000000 ELSE 1000100 END + array_position(keys, key) END;

-- `holdings` as this transaction is to see them.
CREATE OR REPLACE VIEW tallyhook.held AS
SELECT CASE WHEN holder_kind IN ('subscription', 'gift', 'attempt') THEN holder_kind WHEN holder_kind IN ('checkout', 'invoice') THEN 'purchase'
    ELSE 'entitlements' END AS kind, *
FROM tallyhook.holdings
WHERE CASE WHEN draft = '0' AND source || ' ' || holder_id = ANY ((
    SELECT holders FROM tallyhook.drafts WHERE transaction = pg_current_xact_id_if_assigned())::text[]) THEN false ELSE true END;

-- Each of those with its user. A condition on `user_id` makes this start from that user's claims, and
-- any other from the holding. Two claims that are level and name different users give it to neither.
CREATE OR REPLACE VIEW tallyhook.claimed AS
SELECT c.user_id, h.*, may_yet_recur, h.is_guess OR may_yet_recur OR h.kind <> 'gift' AND EXISTS (
        -- An order is also uncertain if one of its payments, refunds or disputes is.
        SELECT FROM (
            SELECT * FROM tallyhook.object_columns WHERE id = ANY (h.payment_ids || h.holder_id)
            UNION ALL SELECT * FROM tallyhook.object_columns WHERE payment_id = ANY (h.payment_ids)
        ) near
        WHERE (near.id <> h.holder_id OR near.kind || '' = h.holder_kind OR near.kind || '' IN ('payment', h.attempt_kind) AND h.kind <> 'subscription')
            AND near.uncertain AND (near.source || '', coalesce(near.account, ''), near.livemode IS TRUE) = (h.source, h.account, h.livemode)
    ) AS uncertain
FROM tallyhook.held h
CROSS JOIN LATERAL (
    -- Webhooks that are later than this are no longer retried by the one processor whose orders do not say.
    SELECT h.may_recur AND (
        SELECT min(processed_at) > now() - interval '4 minutes' FROM tallyhook.events
        WHERE object_id = h.holder_id AND source || '' = h.source AND object_kind || '' = 'order') IS TRUE
) early(may_yet_recur)
LEFT JOIN tallyhook.user_claims c ON c.key || '' = ANY ((SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row)::text[])
    -- Each of these two lets an index find one side from the other.
    -- While the tables are small, only the bound on the source makes the first look cheaper than the key alone.
    AND c.id = ANY (ARRAY[h.holder_id, h.invoice_id, h.subscription_id, h.customer_id] || h.former_customer_ids) AND c.source >= h.source || ''
    AND (h.holder_id = CASE WHEN c.kind <> 'customer' THEN c.id END OR h.customer_id = CASE c.kind WHEN 'customer' THEN c.id END
        OR h.invoice_id = CASE c.kind WHEN 'order' THEN c.id END OR h.subscription_id = CASE c.kind WHEN 'subscription' THEN c.id END
        OR h.first_merged IS NOT NULL AND h.former_customer_ids @> CASE c.kind WHEN 'customer' THEN ARRAY[c.id] END)
    AND CASE WHEN c.source <> h.source THEN false WHEN c.key = 'link' AND c.id = h.holder_id AND c.kind = h.holder_kind THEN true ELSE NOT EXISTS (
        SELECT FROM tallyhook.user_claims b
        WHERE b.id = ANY (ARRAY[h.holder_id, h.invoice_id, h.subscription_id, h.customer_id] || h.former_customer_ids) AND b.source || '' = h.source
            -- This also finds `c` itself, if it is no claim on the holding.
            AND (coalesce(tallyhook.claim_rank(b.kind, b.id, b.key, b.checkout_id, b.account = h.account AND b.livemode = h.livemode,
                (SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row), h.holder_kind, h.holder_id, h.invoice_id, h.subscription_id,
                h.customer_id, h.former_customer_ids, h.first_merged), 9999999), b.checkout_id, b.user_id = c.user_id, b.id)
            < (coalesce(tallyhook.claim_rank(c.kind, c.id, c.key, c.checkout_id, c.account = h.account AND c.livemode = h.livemode,
                (SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row), h.holder_kind, h.holder_id, h.invoice_id, h.subscription_id,
                h.customer_id, h.former_customer_ids, h.first_merged), 99999999), c.checkout_id, true, c.id)) END;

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
    WITH RECURSIVE chain(path, kind, id, customer_id, subscription_id, invoice_id, payment_id, payment_intent_id, own_words) AS (
        SELECT '', NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::text, NULL::jsonb
        UNION ALL
        SELECT c.path || up.step, up.kind, up.id, o.* FROM chain c CROSS JOIN LATERAL (
            SELECT '0', of_kind, of_id WHERE c.path = ''
            UNION ALL SELECT '1', 'payment', c.payment_id WHERE c.kind IN ('refund', 'dispute')
            UNION ALL SELECT '2', * FROM tallyhook.order_of(of_source, c.kind, c.id, c.invoice_id, c.payment_intent_id)
        ) up(step, kind, id) LEFT JOIN LATERAL (
            SELECT customer_id, subscription_id, invoice_id, payment_id, payment_intent_id,
                -- These are too many to have claims of their own.
                CASE WHEN standing IS NULL AND (kind IN ('invoice', 'payment', 'payment_intent') OR kind = 'checkout' AND subscription_id IS NULL)
                    AND (state -> 'metadata' <> '{}' OR state ? 'reference') THEN state END
            FROM tallyhook.objects_by_ids WHERE (id, source, kind, account, livemode) = (up.id, of_source, up.kind, of_account, of_livemode)
            LIMIT 1
        ) o ON true
    )
    SELECT found.user_id FROM (SELECT * FROM chain WHERE path <> '' ORDER BY path || '9' COLLATE "C") c
    LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT u.*, tallyhook.claim_rank(u.kind, u.id, u.key, u.checkout_id, u.account = of_account AND u.livemode = of_livemode,
                (SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row), c.kind, c.id, c.invoice_id, c.subscription_id, c.customer_id, NULL, NULL) AS rank
            FROM tallyhook.user_claims u WHERE u.id = ANY (ARRAY[c.id, c.invoice_id, c.subscription_id, c.customer_id]) AND u.source || '' = of_source
        ) ranked ORDER BY rank, checkout_id LIMIT 1
    ) claim ON claim.rank IS NOT NULL
    CROSS JOIN LATERAL coalesce(CASE WHEN c.own_words IS NOT NULL AND (claim.key = 'link' OR claim.id = c.id) IS NOT TRUE THEN (
        SELECT named.user_id FROM tallyhook.stored_policy p, tallyhook.user_ids_in(c.own_words ->> 'reference', c.own_words -> 'metadata') named
        WHERE p.only_row AND named.key = ANY (p.user_keys) ORDER BY array_position(p.user_keys, named.key) LIMIT 1
    ) END, claim.user_id, (
        -- Its customer may have been merged from others.
        SELECT user_id FROM tallyhook.claimed h WHERE h.holder_id = coalesce(c.subscription_id, c.id) AND h.source || '' = of_source
            AND h.first_merged > 0 LIMIT 1
    )) found(user_id)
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
    -- A plain number may be that of several kinds.
    kind := coalesce(kind, (
        SELECT min(o.kind) FROM tallyhook.objects_by_ids o WHERE (o.id, o.source) = (checked_link_kind.id, checked_link_kind.source)
            AND o.id ~ '[^0-9]' AND o.kind IN ('customer', 'subscription', 'checkout', 'invoice') AND NOT EXISTS (
                SELECT FROM tallyhook.objects_by_ids c WHERE (c.id, c.source, c.kind) = (o.id, o.source, 'customer'))), 'customer');
    PERFORM tallyhook.check_source(source), tallyhook.check_name('id', id), tallyhook.check_name('kind', kind);
    IF lower(kind) NOT IN ('customer', 'subscription', 'order', 'checkout', 'invoice') THEN
        PERFORM tallyhook.refuse(format('unknown kind %s; use customer, subscription or order', kind));
    END IF;
    RETURN CASE WHEN lower(kind) IN ('checkout', 'invoice') THEN 'order' ELSE lower(kind) END;
END $$;

-- The object need not have arrived yet.
CREATE OR REPLACE FUNCTION tallyhook.link_user(user_id text, source text, id text, kind text DEFAULT NULL)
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
        PERFORM tallyhook.notice(source, linked_kind, id),
            tallyhook.audit('link_user', source, NULL, NULL, jsonb_build_object('user_id', user_id, 'kind', linked_kind, 'id', id));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.unlink_user(source text, id text, kind text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    linked_kind constant text := tallyhook.checked_link_kind(source, id, kind);
    former_user text;
BEGIN
    DELETE FROM tallyhook.user_claims c
    WHERE (c.id, c.source, c.kind, c.key) = (unlink_user.id, unlink_user.source, linked_kind, 'link') RETURNING user_id INTO former_user;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the % % has no link', linked_kind, id USING ERRCODE = 'no_data_found';
    END IF;
    PERFORM tallyhook.notice(source, linked_kind, id),
        tallyhook.audit('unlink_user', source, NULL, NULL, jsonb_build_object('user_id', former_user, 'kind', linked_kind, 'id', id));
END $$;
