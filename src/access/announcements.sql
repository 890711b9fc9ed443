-- The `tallyhook.*` messages. A user's access hangs on many objects, which different workers change
-- at once. So writers only leave a notice, and one announcer at a time compares what is true now
-- with what was last announced.

CREATE OR REPLACE FUNCTION tallyhook.notice(of_source text, of_kind text, of_id text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.notices (source, kind, id)
    SELECT of_source, of_kind, of_id FROM tallyhook.stored_policy WHERE announcing;
END;

-- The subscriptions and orders that a change of this object may bear on.
CREATE OR REPLACE FUNCTION tallyhook.holders_under(of_source text, of_kind text, of_id text)
RETURNS SETOF tallyhook.holders LANGUAGE plpgsql STABLE ROWS 1 AS $$
DECLARE
    ids text[] := ARRAY[CASE of_kind WHEN 'line_items' THEN left(of_id, -length(tallyhook.lines_id(''))) ELSE of_id END];
    intents text[];
BEGIN
    IF of_kind = 'customer' THEN
        RETURN QUERY SELECT * FROM tallyhook.holders WHERE customer_id = of_id AND source = of_source AND standing <> 'entitled';
    ELSIF of_kind = 'subscription' THEN
        RETURN QUERY SELECT * FROM tallyhook.holders
        WHERE (id = of_id AND kind = 'subscription' OR subscription_id = of_id) AND source = of_source;
    ELSIF of_kind <> 'user' THEN
        IF of_kind = 'payment' THEN
            SELECT array_agg(DISTINCT payment_intent_id), array_agg(DISTINCT invoice_id) INTO intents, ids
            FROM tallyhook.objects_by_ids WHERE (id = of_id AND kind = 'payment' OR payment_id = of_id) AND source = of_source;
            ids := ids || ARRAY(
                SELECT invoice_id FROM tallyhook.objects_by_ids WHERE payment_intent_id = ANY (intents) AND source = of_source);
        END IF;
        RETURN QUERY SELECT * FROM tallyhook.holders
        WHERE (id = ANY (ids) OR invoice_id = ANY (ids) OR payment_intent_id = ANY (intents))
            -- A subscription takes its user from the order that started it. That order's lines are no news
            -- about it, so they would take in, without a message, a change whose own notice is still waiting.
            AND (kind IN ('checkout', 'invoice') OR kind = 'subscription' AND invoice_id = ANY (ids) AND of_kind <> 'line_items')
            AND source = of_source;
    END IF;
END $$;

-- While this holds, a product that the checkout only names in its metadata may yet be corrected, or the
-- order may turn out to be a subscription's.
CREATE OR REPLACE FUNCTION tallyhook.awaits_lines(o tallyhook.holders) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (tallyhook.may_recur(o) OR EXISTS (
        SELECT FROM tallyhook.fetches WHERE (source, account, id) = (o.source, o.account, tallyhook.lines_id(o.id))
            AND EXISTS (SELECT FROM tallyhook.sources WHERE source = o.source AND reconcile_every IS NOT NULL)
        UNION ALL
        SELECT FROM tallyhook.events
        WHERE object_id = tallyhook.lines_id(o.id) AND source || '' = o.source AND status IS NOT DISTINCT FROM 'pending'
    )) AND NOT (tallyhook.listed_lines(o)).is_whole;
END $$;

-- For each plan of a user, all their grants of it as one. The one that lasts longest gives the state.
DROP FUNCTION IF EXISTS tallyhook.plans_of;
CREATE FUNCTION tallyhook.plans_of(of_user text, at timestamptz) RETURNS TABLE (
    plan text, has_access boolean, object jsonb, due_at timestamptz, source text, account text, livemode boolean,
    preexisting boolean
) LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (g.plan) g.plan, gives,
        jsonb_build_object('kind', 'access', 'plan', g.plan, 'until', g.until,
            'quantity', coalesce(sum(coalesce(g.quantity, 1)) FILTER (WHERE gives) OVER same_plan, 0),
            'state', CASE WHEN gives OR g.state IN ('paused', 'pending', 'refunded', 'disputed') THEN g.state ELSE 'ended' END),
        min(g.until) FILTER (WHERE gives) OVER same_plan, g.source, g.account, g.livemode,
        tallyhook.is_preexisting(g.source, g.holder_memory)
    FROM tallyhook.all_grants g, LATERAL (SELECT tallyhook.gives_access(g.state, g.until, at)) now(gives)
    WHERE g.user_id = of_user AND g.plan IS NOT NULL
        AND (g.livemode OR (SELECT test_mode FROM tallyhook.stored_policy WHERE only_row))
    WINDOW same_plan AS (PARTITION BY g.plan)
    ORDER BY g.plan, gives DESC, g.until DESC,
        array_position('{owned,active,given,trial,leaving,grace,disputed,refunded,paused,ended}', g.state), g.source, g.id;
END $$;

-- The holders that some notices bear on, each once, beside what was last remembered of it.
CREATE OR REPLACE FUNCTION tallyhook.noticed_holders(taken tallyhook.notices[]) RETURNS TABLE (
    holder tallyhook.holders, id text, source text, account text, livemode boolean, is_order boolean, cause tallyhook.notices,
    former_user_id text, unclaimed tstzrange, became_paid boolean, silent boolean, awaits_lines boolean, user_id text
) LANGUAGE sql STABLE AS $$
    WITH reached AS (
        SELECT h AS holder, CASE h.kind WHEN 'subscription' THEN h.id ELSE coalesce(h.invoice_id, h.id) END AS id, h.source, h.account, h.livemode,
            h.kind <> 'subscription' AS is_order, t.cause, t.number, t.silent, t.has_lines, t.became_paid
        FROM (
            SELECT DISTINCT ON (source, kind, id) source, kind, id, n AS cause, number, silent OR kind = 'line_items' AS silent,
                kind = 'line_items' AND NOT silent AS has_lines, bool_or(became_paid) OVER (PARTITION BY source, kind, id) AS became_paid
            FROM unnest(taken) n ORDER BY source, kind, id, n.silent, number DESC
        ) t, tallyhook.holders_under(t.source, t.kind, t.id) h
    )
    SELECT holder, id, source, account, livemode, is_order, cause, before.user_id, before.unclaimed, owed.became_paid,
        -- Lines are fetched for imported orders too. They are news if their order was.
        r.all_silent AND NOT (r.any_lines AND owed.became_paid) AND before.due_at IS NULL,
        owed.became_paid AND tallyhook.awaits_lines(holder),
        (SELECT user_id FROM tallyhook.claim_on(r.source, r.account, r.livemode, (holder).kind, (holder).id, (holder).invoice_id,
            (holder).subscription_id, (holder).customer_id))
    FROM (
        SELECT DISTINCT ON (id, source, account, livemode, is_order) holder, id, source, account, livemode, is_order, cause,
            silent AS all_silent, bool_or(has_lines) OVER same AS any_lines, bool_or(became_paid) OVER same AS any_paid
        FROM reached WINDOW same AS (PARTITION BY id, source, account, livemode, is_order)
        ORDER BY id, source, account, livemode, is_order, silent, number DESC
    ) r
    LEFT JOIN tallyhook.announced_holders before USING (id, source, account, livemode, is_order),
    LATERAL (SELECT r.any_paid OR before.became_paid IS TRUE) owed(became_paid)
$$;

-- Each of an order's purchases as it is now to be remembered, and the `type` of its message, if it is news.
CREATE OR REPLACE FUNCTION tallyhook.purchase_news(o tallyhook.holders, buyer text, became_paid boolean, awaits_lines boolean, silent boolean)
RETURNS TABLE (
    purchase_id text, status text, amount_returned bigint, sold jsonb, bears_on_access boolean, previous_status text,
    paid_was_sent boolean, object jsonb, type text
) LANGUAGE sql STABLE AS $$
    SELECT p.id, p.status, p.amount_returned, line.sold,
        line.sold <> before.sold OR EXISTS (
            SELECT FROM tallyhook.stored_plans WHERE products && tallyhook.sold_as(o.source, p.product_id, p.price_id)),
        before.status, before.paid_was_sent IS TRUE,
        to_jsonb(p) - 'is_guess' || jsonb_build_object('kind', 'purchase', 'source', o.source,
            'account', nullif(o.account, ''), 'livemode', o.livemode, 'order_id', o.id, 'user_id', buyer,
            'customer_id', o.customer_id, 'uncertain', p.is_guess OR tallyhook.is_uncertain(o)),
        CASE WHEN became_paid AND before.paid_was_sent IS NOT TRUE THEN
                CASE WHEN is_sold AND NOT awaits_lines AND NOT silent THEN 'tallyhook.purchase.paid' END
            -- An imported purchase has had no `paid`, but the application may have filled it by other means.
            WHEN NOT silent AND (before.paid_was_sent OR is_sold AND before.status NOT IN ('pending', 'failed'))
                AND (p.status, p.amount_returned, buyer, line.sold)
                    IS DISTINCT FROM (before.status, before.amount_returned, before.user_id, before.sold)
            THEN 'tallyhook.purchase.changed' END
    FROM tallyhook.purchases_of(o) p
    LEFT JOIN tallyhook.announced_purchases before
        ON (before.id, before.source, before.account, before.livemode) = (p.id, o.source, o.account, o.livemode),
    LATERAL (
        SELECT p.paid_at IS NOT NULL AND coalesce(p.product_id, p.price_id) IS NOT NULL, jsonb_build_array(p.product_id, p.quantity, p.amount)
    ) line(is_sold, sold)
$$;

-- Each plan that a user has or had, where that differs from what was last remembered.
CREATE OR REPLACE FUNCTION tallyhook.access_news(of_user text, at timestamptz) RETURNS TABLE (
    plan text, has_access boolean, object jsonb, before jsonb, due_at timestamptz, source text, account text, livemode boolean,
    preexisting boolean
) LANGUAGE sql STABLE AS $$
    SELECT plan, has_access, object, before, due_at, source, account, livemode, preexisting FROM (
        SELECT plan, bool_or(has_access) IS TRUE AS has_access, (array_agg(object) FILTER (WHERE is_now))[1] AS object,
            (array_agg(object) FILTER (WHERE NOT is_now))[1] AS before,
            min(due_at) FILTER (WHERE is_now) AS due_at, min(due_at) FILTER (WHERE NOT is_now) AS was_due_at,
            (array_agg(source ORDER BY is_now DESC))[1] AS source, (array_agg(account ORDER BY is_now DESC))[1] AS account,
            (array_agg(livemode ORDER BY is_now DESC))[1] AS livemode, (array_agg(preexisting ORDER BY is_now DESC))[1] AS preexisting,
            bool_or(preexisting) FILTER (WHERE NOT is_now) AS was_preexisting
        FROM (
            SELECT true AS is_now, * FROM tallyhook.plans_of(of_user, at)
            UNION ALL
            SELECT false, plan, NULL, object, due_at, source, account, livemode, preexisting FROM tallyhook.announced_access WHERE user_id = of_user
        ) both_times GROUP BY plan
    ) compared
    WHERE CASE WHEN has_access THEN (object, due_at, preexisting) IS DISTINCT FROM (before, was_due_at, was_preexisting) ELSE before IS NOT NULL END
$$;

-- Turns the next notices into announcements, and returns how many it took. The caller holds `lock_announcer`.
--
-- It is one statement so that it sees one moment. Silent notices are taken only once no other is left
-- in that moment; otherwise they would take in a change whose own notice is still waiting.
CREATE OR REPLACE FUNCTION tallyhook.announce(notices_max integer) RETURNS integer LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = on SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
SET plan_cache_mode = force_generic_plan SET timezone = 'UTC' AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
    policy constant tallyhook.stored_policy := (SELECT p FROM tallyhook.stored_policy p WHERE only_row);
    taken_count integer;
BEGIN
    WITH ran_out AS (
        UPDATE tallyhook.announced_access SET due_at = NULL WHERE due_at <= moment RETURNING user_id
    ), waited AS (
        UPDATE tallyhook.announced_holders SET due_at = NULL WHERE due_at <= moment RETURNING source, id
    )
    INSERT INTO tallyhook.notices (source, kind, id, origin)
    SELECT '', 'user', user_id, 'clock' FROM ran_out UNION SELECT source, 'order', id, 'clock' FROM waited;

    WITH taken AS (
        DELETE FROM tallyhook.notices n WHERE ctid = ANY (ARRAY(SELECT ctid FROM tallyhook.notices ORDER BY silent, number LIMIT notices_max))
        RETURNING n AS cause
    ), notices AS MATERIALIZED (
        SELECT ARRAY(TABLE taken) AS causes
    ), holders AS MATERIALIZED (
        SELECT h.* FROM notices, tallyhook.noticed_holders(causes) h
    ), remembered_holders AS (
        INSERT INTO tallyhook.announced_holders AS a
        SELECT id, source, account, livemode, is_order, user_id, became_paid, CASE WHEN awaits_lines THEN moment + interval '5 seconds' END,
            CASE WHEN user_id IS NULL AND (livemode OR policy.test_mode) THEN (
                SELECT tstzrange(least(lower(unclaimed), moment), max(coalesce(g.until, 'infinity'))) FROM tallyhook.grants_of(holder) g
                WHERE g.plan IS NOT NULL AND tallyhook.gives_access(g.state, g.until, moment) HAVING count(*) > 0) END
        FROM holders ON CONFLICT ON CONSTRAINT announced_holders_pkey DO UPDATE
        SET user_id = excluded.user_id, became_paid = excluded.became_paid, due_at = excluded.due_at, unclaimed = excluded.unclaimed
        WHERE a IS DISTINCT FROM excluded
    ), purchases AS MATERIALIZED (
        SELECT * FROM holders, tallyhook.purchase_news(holder, user_id, became_paid, awaits_lines, silent) WHERE is_order
    ), remembered_purchases AS (
        INSERT INTO tallyhook.announced_purchases AS a
        SELECT purchase_id, source, account, livemode, user_id, status, amount_returned, sold,
            paid_was_sent OR type IS NOT DISTINCT FROM 'tallyhook.purchase.paid'
        FROM purchases ON CONFLICT ON CONSTRAINT announced_purchases_pkey DO UPDATE SET user_id = excluded.user_id,
            status = excluded.status, amount_returned = excluded.amount_returned, sold = excluded.sold, paid_was_sent = excluded.paid_was_sent
        WHERE a IS DISTINCT FROM excluded
    ), users AS (
        SELECT DISTINCT ON (user_id) * FROM (
            SELECT unnest(ARRAY[user_id, former_user_id]), silent, cause FROM holders WHERE NOT is_order
            UNION ALL SELECT unnest(ARRAY[user_id, former_user_id]), silent, cause FROM purchases WHERE bears_on_access
            UNION ALL SELECT (cause).id, (cause).silent, cause FROM taken WHERE (cause).kind = 'user'
        ) named(user_id, silent, cause)
        WHERE user_id IS NOT NULL AND policy.has_had_listener AND EXISTS (SELECT FROM tallyhook.stored_plans)
        ORDER BY user_id, silent, (cause).number DESC
    ), access AS MATERIALIZED (
        SELECT * FROM users, tallyhook.access_news(user_id, moment)
    ), remembered_access AS (
        INSERT INTO tallyhook.announced_access SELECT user_id, plan, object, due_at, source, account, livemode, preexisting FROM access
        WHERE has_access ON CONFLICT ON CONSTRAINT announced_access_pkey DO UPDATE SET object = excluded.object, due_at = excluded.due_at,
            source = excluded.source, account = excluded.account, livemode = excluded.livemode, preexisting = excluded.preexisting
    ), forgotten_access AS (
        DELETE FROM tallyhook.announced_access WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM tallyhook.announced_access a WHERE (a.user_id, a.plan) = (lost.user_id, lost.plan))
            FROM access lost WHERE NOT has_access))
    ), news AS (
        SELECT 1 AS step, type, source, account, livemode, cause, tallyhook.is_preexisting(source, (holder).memory) AS preexisting,
            previous_status, user_id, object
        FROM purchases WHERE type IS NOT NULL
        UNION ALL
        -- On a change of plan the old one is revoked first, so that the last message names what the user has.
        SELECT CASE WHEN has_access THEN 3 ELSE 2 END,
            'tallyhook.access.' || CASE WHEN NOT has_access THEN 'revoked' WHEN before IS NULL THEN 'granted' ELSE 'changed' END,
            source, account, livemode, cause, preexisting, before ->> 'state', user_id,
            coalesce(object, before || '{"quantity": 0, "state": "ended", "until": null}')
        FROM access WHERE NOT silent AND (NOT has_access OR object IS DISTINCT FROM before)
    ), announced AS (
        INSERT INTO tallyhook.announcements (head)
        SELECT tallyhook.compose((cause).occurred_at, jsonb_build_object('type', type, 'source', coalesce(source, (cause).source), 'account', nullif(account, ''),
            'livemode', livemode, 'event_id', (cause).event_id, 'origin', (cause).origin,
            'preexisting', preexisting, 'previous_status', previous_status, 'user_id', user_id, 'object', object,
            'first_time', type IN ('tallyhook.purchase.paid', 'tallyhook.access.granted')))
        FROM news ORDER BY step, (cause).number, object ->> 'id', object ->> 'plan'
    )
    SELECT count(*) INTO taken_count FROM taken;
    RETURN taken_count;
END $$;

-- `Lock::Announce` in Rust is the same lock.
CREATE OR REPLACE FUNCTION tallyhook.lock_announcer() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock(1952541806, 0);

-- Before a change of plan or policy, announces under the old rules what has already happened.
CREATE OR REPLACE FUNCTION tallyhook.before_new_rules() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tallyhook.lock_announcer();
    PERFORM tallyhook.announce(count(*)::integer) FROM (SELECT FROM tallyhook.notices WHERE NOT silent LIMIT 5000) waiting;
END $$;

-- Takes in the present state without a message. Servers finish what is too much to do here.
CREATE OR REPLACE FUNCTION tallyhook.remember_everything() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (SELECT announcing FROM tallyhook.stored_policy) THEN
        RETURN;
    END IF;
    DELETE FROM tallyhook.notices WHERE silent;
    INSERT INTO tallyhook.notices (silent, source, kind, id)
    SELECT true, source, kind, id FROM tallyhook.stored_objects
    WHERE standing IS NOT NULL AND kind IN ('subscription', 'checkout', 'invoice')
    UNION ALL SELECT DISTINCT true, '', 'user', user_id FROM tallyhook.gifts;
    PERFORM tallyhook.announce(2000);
END $$;

-- Users' access is compared only once somebody has asked for messages, which `for_listener` says.
-- It never stops again, so that a consumer that is taken away and put back finds the record in step.
CREATE OR REPLACE FUNCTION tallyhook.start_announcing(for_listener boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT NOT announcing OR for_listener > has_had_listener FROM tallyhook.stored_policy) THEN
        PERFORM tallyhook.before_new_rules();
        UPDATE tallyhook.stored_policy SET must_recheck = must_recheck OR NOT announcing, announcing = true,
            has_had_listener = has_had_listener OR for_listener;
        PERFORM tallyhook.remember_everything();
    END IF;
END $$;

-- The announcer calls this with each pass, and so only once `start_announcing` has committed.
CREATE OR REPLACE FUNCTION tallyhook.recheck_start() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tallyhook.stored_policy SET recheck_after = pg_current_xact_id() WHERE must_recheck AND recheck_after IS NULL;
    UPDATE tallyhook.stored_policy SET must_recheck = false
    WHERE must_recheck AND recheck_after <= pg_snapshot_xmin(pg_current_snapshot());
    IF FOUND THEN
        PERFORM tallyhook.remember_everything();
    END IF;
END $$;
