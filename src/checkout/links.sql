-- One open link for each request, across replicas. No transaction stays open while the processor is called, so a
-- request takes its user's turn, and renews it for as long as it works.

CREATE OR REPLACE FUNCTION tallyhook.take_turn(of_user text, of_holder text, length interval) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.checkout_turns AS t VALUES (of_user, of_holder, clock_timestamp() + length)
    ON CONFLICT (user_id) DO UPDATE SET holder = of_holder, until = excluded.until
    WHERE t.until NOT BETWEEN clock_timestamp() AND clock_timestamp() + 2 * length;
    RETURN FOUND;
END $$;

-- It also clears away what others have left.
CREATE OR REPLACE FUNCTION tallyhook.end_turn(of_user text, of_holder text) RETURNS void LANGUAGE sql AS $$
    DELETE FROM tallyhook.checkout_turns WHERE (user_id, holder) = (of_user, of_holder);
    DELETE FROM tallyhook.checkout_turns WHERE user_id = ANY (ARRAY(
        SELECT user_id FROM tallyhook.checkout_turns WHERE until < now() - interval '1 minute' LIMIT 10 FOR UPDATE SKIP LOCKED));
    DELETE FROM tallyhook.checkout_links WHERE attempt = ANY (ARRAY(
        SELECT attempt FROM tallyhook.checkout_links WHERE expires_at < now() LIMIT 10 FOR UPDATE SKIP LOCKED));
$$;

-- A user's own holdings that bear on a sale in this mode. A team's, and a gift, are not theirs to pay for.
CREATE OR REPLACE FUNCTION tallyhook.bought_by(of_user text, of_livemode boolean) RETURNS SETOF tallyhook.planned LANGUAGE sql STABLE AS $$
    SELECT * FROM tallyhook.planned WHERE user_id = of_user AND kind IN ('subscription', 'purchase') AND (is_counted OR livemode = of_livemode)
$$;

CREATE OR REPLACE FUNCTION tallyhook.count_subscriptions(of_user text, of_livemode boolean, of_plans text[]) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN count(DISTINCT (source, holder_id)) FROM tallyhook.bought_by(of_user, of_livemode)
    WHERE kind = 'subscription' AND plan = ANY (of_plans) AND state <> 'pending';
END $$;

-- Says what a request is to do `next`, as `Start` in `checkout/store.rs` reads it. It has been going on for `waited`.
CREATE OR REPLACE FUNCTION tallyhook.begin_checkout(
    of_user text, of_source text, of_livemode boolean, product text, price text, recurs boolean, asked text, turn text, turn_length interval, waited interval
) RETURNS json LANGUAGE plpgsql SET enable_bitmapscan = on AS $$
DECLARE
    keys constant text[] := (SELECT user_keys FROM tallyhook.stored_policy WHERE only_row);
    all_plans text[];
    once_plans text[];
    listed text[];
    had_trial boolean;
    customer text;
    found_row record;
BEGIN
    SELECT array_agg(name), coalesce(array_agg(name) FILTER (WHERE recurs AND NOT tallyhook.is_add_on(features, limits, allowance, per_seat)), '{}')
    INTO all_plans, once_plans FROM tallyhook.stored_plans WHERE products && tallyhook.sold_as(of_source, '', product, price);
    IF all_plans IS NULL THEN
        RETURN json_build_object('next', 'not_in_plan');
    END IF;
    -- A subscription whose payment fails, or that is paused, will be billed again.
    SELECT plan, source INTO found_row FROM tallyhook.bought_by(of_user, of_livemode) g
    WHERE plan = ANY (once_plans) AND CASE kind WHEN 'purchase' THEN reason = 'bought' AND pass_length IS NULL
        ELSE reason NOT IN ('paid_period', 'replaced', 'silent') AND CASE WHEN state IN ('trial', 'active', 'leaving') THEN (until <= now()) IS NOT TRUE
            WHEN state IN ('grace', 'paused', 'disputed') THEN NOT EXISTS (
                SELECT FROM tallyhook.objects_by_ids o WHERE (o.id, o.source, o.standing) = (g.holder_id, g.source, 'ended')) END END LIMIT 1;
    IF FOUND THEN
        RETURN json_build_object('next', 'subscribed', 'plan', found_row.plan, 'source', found_row.source);
    END IF;
    listed := ARRAY(SELECT unnest(products) FROM tallyhook.stored_plans WHERE name = ANY (all_plans));
    had_trial := recurs AND EXISTS (
        SELECT FROM tallyhook.bought_by(of_user, of_livemode) g WHERE kind = 'subscription' AND (
            plan = ANY (all_plans) AND EXISTS (SELECT FROM tallyhook.objects_by_ids o WHERE (o.id, o.source) = (g.holder_id, g.source) AND o.state ? 'trial_end')
            OR EXISTS (
                SELECT FROM tallyhook.sightings s, jsonb_to_recordset(terms -> 'items') AS item(product_id text, price_id text)
                WHERE (s.subscription_id, s.source, s.standing) = (g.holder_id, g.source, 'trial')
                    AND listed && tallyhook.sold_as(g.source, g.account, item.product_id, item.price_id))));
    asked := md5(json_build_array(asked, of_livemode, had_trial, keys)::text);

    SELECT id, url INTO found_row FROM tallyhook.checkout_links
    WHERE (user_id, source, request) = (of_user, of_source, asked) AND open_at BETWEEN clock_timestamp() - waited AND clock_timestamp();
    IF FOUND THEN
        RETURN json_build_object('next', 'hand_out', 'id', found_row.id, 'url', found_row.url);
    ELSIF NOT tallyhook.take_turn(of_user, turn, turn_length) THEN
        RETURN json_build_object('next', 'wait');
    END IF;

    -- Once its subscription has been heard of, a link has nothing more to tell.
    DELETE FROM tallyhook.checkout_links WHERE user_id = of_user
        AND (expires_at < now() OR plans <> '{}' AND tallyhook.count_subscriptions(of_user, livemode, plans) > subscriptions_before);
    INSERT INTO tallyhook.checkout_links (user_id, source, livemode, request, plans, subscriptions_before, expires_at)
    SELECT of_user, of_source, of_livemode, asked, once_plans, tallyhook.count_subscriptions(of_user, of_livemode, once_plans), now() + interval '23 hours'
    WHERE NOT EXISTS (SELECT FROM tallyhook.checkout_links WHERE (user_id, source, request) = (of_user, of_source, asked) AND id IS NULL);
    customer := (SELECT customer_id FROM tallyhook.best_customer(of_user, ARRAY[of_source], ARRAY[of_livemode]));
    DELETE FROM tallyhook.made_customers WHERE (user_id, source, livemode) = (of_user, of_source, of_livemode) AND customer_id IS NULL AND customer IS NOT NULL;
    RETURN json_build_object('next', 'make', 'user_keys', keys, 'had_trial', had_trial, 'customer_id', customer,
        'account', (SELECT owner FROM tallyhook.source_keys WHERE source = of_source AND is_proved),
        'attempt', (SELECT attempt FROM tallyhook.checkout_links WHERE (user_id, source, request) = (of_user, of_source, asked) AND id IS NULL),
        'earlier', ARRAY(
            SELECT json_build_object('attempt', attempt, 'source', source, 'id', id, 'url', url, 'plans', plans,
                'is_reusable', (source, request) = (of_source, asked) AND expires_at > now() + interval '10 minutes',
                'status', (SELECT o.state ->> 'status' FROM tallyhook.objects_by_ids o WHERE (o.id, o.source) = (l.id, l.source) AND o.kind IN ('checkout', 'invoice') LIMIT 1))
            FROM tallyhook.checkout_links l
            WHERE user_id = of_user AND id IS NOT NULL AND livemode = of_livemode AND ((source, request) = (of_source, asked) OR plans && once_plans)
            ORDER BY (source, request) = (of_source, asked)));
END $$;

-- Records that a link is open, and returns false if the request's turn has passed to another.
CREATE OR REPLACE FUNCTION tallyhook.keep_link(of_user text, turn text, of_attempt text, of_id text, of_url text, expiry timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM tallyhook.checkout_turns WHERE (user_id, holder) = (of_user, turn) FOR UPDATE;
    IF FOUND THEN
        UPDATE tallyhook.checkout_links SET id = of_id, url = of_url, open_at = clock_timestamp(), expires_at = coalesce(expiry, expires_at)
        WHERE attempt = of_attempt::uuid;
    END IF;
    RETURN FOUND;
END $$;
