-- The `tallyhook.*` messages. A user's access hangs on many objects, which different workers change
-- at once. So writers only leave a notice, and one announcer at a time compares what is true now
-- with what was last announced.

CREATE OR REPLACE FUNCTION tallyhook.notice(of_source text, of_kind text, of_id text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO tallyhook.notices (source, kind, id)
    SELECT of_source, of_kind, of_id FROM tallyhook.stored_policy WHERE announcing;
END;

-- For each plan of a user, all their grants of it as one. The one that lasts longest gives the state.
DROP FUNCTION IF EXISTS tallyhook.plans_of;
CREATE FUNCTION tallyhook.plans_of(of_user text, at timestamptz) RETURNS TABLE (
    plan text, has_access boolean, object jsonb, due_at timestamptz, source text, account text, livemode boolean,
    preexisting boolean, holder_id text
) LANGUAGE sql STABLE ROWS 1 AS $$
    SELECT DISTINCT ON (g.plan) g.plan, gives,
        jsonb_build_object('kind', 'access', 'plan', g.plan, 'until', g.ends_at,
            'quantity', coalesce(sum(coalesce(g.quantity, 1)) FILTER (WHERE gives) OVER same_plan, 0),
            'state', CASE WHEN gives OR g.state IN ('paused', 'pending', 'refunded', 'disputed') THEN g.state ELSE 'ended' END),
        min(least(g.ends_at, g.cut_off_at)) FILTER (WHERE gives) OVER same_plan, nullif(g.source, ''), nullif(g.account, ''), g.livemode,
        tallyhook.predates(g.source, g.created_at), CASE WHEN g.kind <> 'gift' THEN g.holder_id END
    FROM tallyhook.grants_of_user(of_user, at) g, LATERAL (SELECT tallyhook.gives_access(g.state, least(g.ends_at, g.cut_off_at), at)) now(gives)
    WHERE g.plan IS NOT NULL
    WINDOW same_plan AS (PARTITION BY g.plan)
    ORDER BY g.plan, gives DESC, g.ends_at DESC,
        array_position('{owned,active,given,trial,leaving,grace,disputed,refunded,paused,ended}', g.state), g.source, g.id
$$;

-- The holders that some notices bear on, each once. A checkout that has an invoice goes by the invoice's id.
CREATE OR REPLACE FUNCTION tallyhook.noticed_holders(taken tallyhook.notices[]) RETURNS TABLE (
    id text, source text, account text, livemode boolean, is_order boolean, holder_id text, holder_kind text, created_at timestamptz,
    lacks_lines boolean, may_recur boolean, cause tallyhook.notices, all_silent boolean, any_lines boolean, any_paid boolean
) LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (1, 2, 3, 4, 5) CASE WHEN is_order THEN coalesce(h.invoice_id, h.holder_id) ELSE h.holder_id END, h.source, h.account, h.livemode,
        is_order, h.holder_id, h.holder_kind, h.created_at, h.lacks_lines, h.may_recur, t.cause, t.silent, bool_or(t.has_lines) OVER same, bool_or(t.became_paid) OVER same
    FROM (
        SELECT DISTINCT ON (source, kind, id) source, kind, id, n AS cause, number, silent OR kind = 'line_items' AS silent,
            kind = 'line_items' AND NOT silent AS has_lines, bool_or(became_paid) OVER (PARTITION BY source, kind, id) AS became_paid
        FROM unnest(taken) n WHERE kind NOT IN ('user', 'shop_order') ORDER BY source, kind, id, n.silent, number DESC
    ) t, LATERAL (
        SELECT * FROM tallyhook.holdings h WHERE place + 0 = 1 AND h.source || '' = t.source AND holder_kind || '' IN ('subscription', 'checkout', 'invoice') AND (
            h.holder_id = CASE WHEN t.kind <> 'customer' THEN t.id END AND (holder_kind = 'subscription') = (t.kind = 'subscription')
            OR h.customer_id = CASE t.kind WHEN 'customer' THEN t.id END
            OR h.first_merged IS NOT NULL AND h.former_customer_ids @> CASE t.kind WHEN 'customer' THEN ARRAY[t.id] END
            OR h.invoice_id = CASE t.kind WHEN 'order' THEN t.id END OR h.subscription_id = CASE t.kind WHEN 'subscription' THEN t.id END)
        OFFSET 0
    ) h, LATERAL (SELECT h.holder_kind <> 'subscription') sort(is_order)
    WINDOW same AS (PARTITION BY h.holder_id, h.source, h.account, h.livemode, is_order)
    ORDER BY 1, 2, 3, 4, 5, t.silent, t.number DESC
$$;

-- While this holds, a product that the checkout only names in its metadata may yet be corrected.
CREATE OR REPLACE FUNCTION tallyhook.is_fetching_lines(of_source text, of_account text, order_id text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM tallyhook.fetches WHERE (source, account, id) = (of_source, of_account, tallyhook.lines_id(order_id))
            AND EXISTS (SELECT FROM tallyhook.sources WHERE source = of_source AND reconcile_every IS NOT NULL)
        UNION ALL
        SELECT FROM tallyhook.events
        WHERE object_id = tallyhook.lines_id(order_id) AND source || '' = of_source AND status IS NOT DISTINCT FROM 'pending');
END $$;

-- Each of those as it is now, beside what was last remembered of it. It is `unclaimed` while it gives a plan
-- to nobody. It is `unplanned` while it is a subscription in no plan, or for a month if it sold an unknown product.
CREATE OR REPLACE FUNCTION tallyhook.holder_news(taken tallyhook.notices[], moment timestamptz) RETURNS TABLE (
    id text, source text, account text, livemode boolean, is_order boolean, holder_id text, created_at timestamptz, cause tallyhook.notices,
    former_user_id text, user_id text, became_paid boolean, silent boolean, awaits_lines boolean, unclaimed tstzrange, unplanned tstzrange,
    former_failure jsonb, failure jsonb
) LANGUAGE sql STABLE AS $$
    SELECT id, source, account, livemode, is_order, r.holder_id, r.created_at, cause, before.user_id, present.user_id, owed.became_paid,
        -- Lines are fetched for imported orders too. They are news if their order was.
        r.all_silent AND NOT (r.any_lines AND owed.became_paid) AND before.due_at IS NULL,
        owed.became_paid AND lacks_lines AND (tallyhook.is_fetching_lines(source, account, r.holder_id) OR may_recur AND (
            SELECT bool_or(may_yet_recur) FROM tallyhook.claimed h WHERE h.holder_id = r.holder_id AND h.source || '' = r.source)),
        CASE WHEN present.user_id IS NULL AND planned_until > moment THEN tstzrange(least(lower(before.unclaimed), moment), planned_until) END,
        CASE WHEN account = '' AND planned_until IS NULL AND unplanned_until > moment
            THEN tstzrange(least(lower(before.unplanned), CASE WHEN is_order THEN paid_at END, moment), unplanned_until) END,
        before.failure,
        CASE WHEN is_failing THEN jsonb_build_object('since', failing_since, 'plan', present.plan, 'grace_until', grace_until,
                'invoice_id', coalesce(tallyhook.unpaid_invoice(source, r.holder_id), before.failure ->> 'invoice_id'))
            -- One that has ended unpaid may yet be paid.
            WHEN is_in_order IS NOT TRUE THEN before.failure END
    FROM tallyhook.noticed_holders(taken) r
    LEFT JOIN LATERAL (
        SELECT user_id, became_paid, due_at, unclaimed, unplanned, failure FROM tallyhook.announced_holders a
        WHERE (a.id, a.source, a.account, a.livemode, a.is_order) = (r.id, r.source, r.account, r.livemode, r.is_order) LIMIT 1
    ) before ON true,
    LATERAL (SELECT r.any_paid OR before.became_paid IS TRUE) owed(became_paid), LATERAL (
        SELECT min(g.user_id) AS user_id, min(period_start) AS paid_at, max(gives_until) FILTER (WHERE plan IS NOT NULL) AS planned_until,
            max(CASE WHEN NOT is_order THEN CASE WHEN state <> 'trial' THEN gives_until END
                WHEN is_guess AND product_id IS NULL AND gives_until IS NOT NULL THEN period_start + interval '30 days' END) AS unplanned_until,
            bool_or(state = 'grace') AS is_failing, bool_or(reason IN ('trial', 'renews', 'cancelled')) AS is_in_order,
            min(coalesce(failing_since, CASE reason WHEN 'payment_failed' THEN least(period_end, until) END)) AS failing_since,
            min(plan) FILTER (WHERE state = 'grace') AS plan, max(until) FILTER (WHERE state = 'grace') AS grace_until
        FROM tallyhook.planned g, LATERAL (
            SELECT CASE WHEN is_counted AND tallyhook.gives_access(state, until, '-infinity')
                THEN least(until, cut_off_at, tallyhook.add_time(NULL, period_start, pass_length), 'infinity') END) giving(gives_until)
        WHERE (g.holder_id, g.source, g.holder_kind, g.account, g.livemode) = (r.holder_id, r.source, r.holder_kind, r.account, r.livemode)
    ) present
$$;

-- Each of an order's purchases as it is now to be remembered, and the `type` of its message, if it is news.
CREATE OR REPLACE FUNCTION tallyhook.purchase_news(
    of_order text, of_source text, of_account text, of_livemode boolean, became_paid boolean, awaits_lines boolean, silent boolean
) RETURNS TABLE (
    purchase_id text, status text, amount_returned bigint, sold jsonb, bears_on_access boolean, previous_status text,
    paid_was_sent boolean, object jsonb, type text
) LANGUAGE sql STABLE AS $$
    SELECT p.id, p.status, p.amount_returned, line.sold,
        line.sold <> before.sold OR EXISTS (
            SELECT FROM tallyhook.stored_plans WHERE products && tallyhook.sold_as(of_source, of_account, p.product_id, p.price_id))
            OR EXISTS (SELECT FROM tallyhook.holdings WHERE holder_id = of_order AND entitlement_ids IS NOT NULL),
        before.status, before.paid_was_sent IS TRUE, to_jsonb(p) || '{"kind": "purchase"}',
        CASE WHEN became_paid AND before.paid_was_sent IS NOT TRUE THEN
                CASE WHEN is_sold AND NOT awaits_lines AND NOT silent THEN 'tallyhook.purchase.paid' END
            -- An imported purchase has had no `paid`, but the application may have filled it by other means.
            WHEN NOT silent AND (before.paid_was_sent OR is_sold AND before.status NOT IN ('pending', 'failed'))
                AND (p.status, p.amount_returned, p.user_id, line.sold)
                    IS DISTINCT FROM (before.status, before.amount_returned, before.user_id, before.sold)
            THEN 'tallyhook.purchase.changed' END
    FROM tallyhook.purchases p
    LEFT JOIN LATERAL (
        SELECT * FROM tallyhook.announced_purchases a WHERE (a.id, a.source, a.account, a.livemode) = (p.id, of_source, of_account, of_livemode) LIMIT 1
    ) before ON true,
    LATERAL (
        SELECT p.paid_at IS NOT NULL AND coalesce(p.product_id, p.price_id) IS NOT NULL, jsonb_build_array(p.product_id, p.quantity, p.amount)
    ) line(is_sold, sold)
    WHERE (p.order_id, p.source, coalesce(p.account, ''), p.livemode) = (of_order, of_source, of_account, of_livemode)
$$;

-- Each plan that a user has or had, where that differs from what was last remembered. A silent change
-- `is_news` only if it gives or takes a plan that they have had a message about.
CREATE OR REPLACE FUNCTION tallyhook.access_news(of_user text, at timestamptz, silent boolean, notice_number bigint) RETURNS TABLE (
    plan text, has_access boolean, object jsonb, before jsonb, due_at timestamptz, source text, account text, livemode boolean,
    preexisting boolean, holder_id text, was_told boolean, is_news boolean
) LANGUAGE sql STABLE AS $$
    SELECT plan, has_access, object, before, due_at, source, account, livemode, preexisting, holder_id, was_told,
        CASE WHEN silent OR notice_number < (SELECT first_notice FROM tallyhook.stored_plans WHERE name = plan)
            THEN was_told AND has_access = (before IS NULL) ELSE NOT has_access OR object IS DISTINCT FROM before END
    FROM (
        SELECT plan, bool_or(has_access) IS TRUE AS has_access, (array_agg(object) FILTER (WHERE is_now))[1] AS object,
            (array_agg(object) FILTER (WHERE NOT is_now))[1] AS before, bool_or(was_told) AS was_told,
            min(due_at) FILTER (WHERE is_now) AS due_at, min(holder_id) FILTER (WHERE is_now) AS holder_id,
            (array_agg(source ORDER BY is_now DESC))[1] AS source, (array_agg(account ORDER BY is_now DESC))[1] AS account,
            (array_agg(livemode ORDER BY is_now DESC))[1] AS livemode, (array_agg(preexisting ORDER BY is_now DESC))[1] AS preexisting,
            count(DISTINCT (object, due_at, preexisting, holder_id)) > 1 OR count(*) = 1 AS differs
        FROM (
            SELECT true AS is_now, false AS was_told, * FROM tallyhook.plans_of(of_user, at)
            UNION ALL
            SELECT false, was_told, plan, NULL, object, due_at, source, account, livemode, preexisting, holder_id
            FROM tallyhook.announced_access WHERE user_id = of_user
        ) both_times GROUP BY plan
    ) compared
    WHERE CASE WHEN has_access THEN differs ELSE before IS NOT NULL END
$$;

-- Turns the next notices into announcements, and returns how many it took. The caller holds `lock_announcer`.
--
-- It is one statement so that it sees one moment. Silent notices are taken only once no other is left
-- in that moment; otherwise they would take in a change whose own notice is still waiting. Its plan may have been
-- made while the tables were small, so what was remembered is looked up row by row, and never joined.
CREATE OR REPLACE FUNCTION tallyhook.announce(notices_max integer) RETURNS integer LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = on SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
SET plan_cache_mode = force_generic_plan SET timezone = 'UTC' AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
    policy constant tallyhook.stored_policy := (SELECT p FROM tallyhook.stored_policy p WHERE only_row);
    taken_count integer;
    subscribers text[];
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
        SELECT h.* FROM notices, tallyhook.holder_news(causes, moment) h
    ), remembered_holders AS (
        INSERT INTO tallyhook.announced_holders AS a
        SELECT id, source, account, livemode, is_order, user_id, became_paid, CASE WHEN awaits_lines THEN moment + interval '5 seconds' END,
            unclaimed, unplanned, failure
        FROM holders ON CONFLICT ON CONSTRAINT announced_holders_pkey DO UPDATE SET user_id = excluded.user_id,
            became_paid = excluded.became_paid, due_at = excluded.due_at, unclaimed = excluded.unclaimed, unplanned = excluded.unplanned,
            failure = excluded.failure
        WHERE a IS DISTINCT FROM excluded
    ), vanished AS (
        -- An order may turn out to be a subscription's.
        DELETE FROM tallyhook.announced_holders WHERE is_order IS NOT FALSE AND (id, source) NOT IN (SELECT id, source FROM holders WHERE is_order)
            AND ctid = ANY (ARRAY(
                SELECT unnest(ARRAY(SELECT ctid FROM tallyhook.announced_holders a WHERE (a.id, a.source) = ((cause).id, (cause).source))) FROM taken
                WHERE (cause).kind IN ('order', 'line_items')))
        RETURNING source, id, user_id
    ), purchases AS MATERIALIZED (
        SELECT * FROM holders, LATERAL (
            SELECT * FROM tallyhook.purchase_news(holder_id, source, account, livemode, became_paid, awaits_lines, silent) WHERE is_order OFFSET 0) news
    ), remembered_purchases AS (
        INSERT INTO tallyhook.announced_purchases AS a
        SELECT purchase_id, source, account, livemode, user_id, status, amount_returned, sold,
            paid_was_sent OR type IS NOT DISTINCT FROM 'tallyhook.purchase.paid'
        FROM purchases ON CONFLICT ON CONSTRAINT announced_purchases_pkey DO UPDATE SET user_id = excluded.user_id,
            status = excluded.status, amount_returned = excluded.amount_returned, sold = excluded.sold, paid_was_sent = excluded.paid_was_sent
        WHERE a IS DISTINCT FROM excluded
    ), users AS (
        SELECT DISTINCT ON (user_id) user_id, silent, cause FROM (
            SELECT unnest(ARRAY[user_id, former_user_id]), silent, cause FROM holders WHERE NOT is_order
            UNION ALL SELECT unnest(ARRAY[user_id, former_user_id]), silent, cause FROM purchases WHERE bears_on_access
            UNION ALL SELECT (cause).id, (cause).silent, cause FROM taken WHERE (cause).kind = 'user'
            UNION ALL SELECT user_id, (cause).silent, cause FROM vanished, LATERAL (
                SELECT cause FROM taken WHERE ((cause).id, (cause).source) = (id, source) ORDER BY (cause).silent LIMIT 1) own
            -- Somebody may have been told on the strength of a holder that was theirs only between its notices.
            UNION ALL SELECT unnest(ARRAY(SELECT a.user_id FROM tallyhook.announced_access a WHERE a.holder_id = h.holder_id)), silent, cause FROM holders h
        ) named(payer, silent, cause), LATERAL (SELECT payer UNION ALL SELECT user_id FROM tallyhook.team_members WHERE team_id = payer) with_members(user_id)
        WHERE user_id IS NOT NULL AND policy.has_had_listener
            AND (EXISTS (SELECT FROM tallyhook.stored_plans) OR EXISTS (SELECT FROM tallyhook.announced_access))
        ORDER BY user_id, silent, (cause).number DESC
    ), access AS MATERIALIZED (
        SELECT * FROM users, tallyhook.access_news(user_id, moment, silent, (cause).number)
    ), remembered_access AS (
        INSERT INTO tallyhook.announced_access
        SELECT user_id, plan, CASE WHEN has_access THEN object END, due_at, source, account, livemode, preexisting,
            CASE WHEN has_access THEN holder_id END, was_told OR is_news
        FROM access ON CONFLICT ON CONSTRAINT announced_access_pkey DO UPDATE SET object = excluded.object, due_at = excluded.due_at,
            source = excluded.source, account = excluded.account, livemode = excluded.livemode, preexisting = excluded.preexisting,
            holder_id = excluded.holder_id, was_told = excluded.was_told
    ), orders AS MATERIALIZED (
        SELECT (remembered).*, o.* FROM notices, tallyhook.order_news(causes, moment) o
    ), remembered_orders AS (
        INSERT INTO tallyhook.announced_orders SELECT (remembered).* FROM orders ON CONFLICT ON CONSTRAINT announced_orders_pkey DO UPDATE SET
            source = excluded.source, object = excluded.object, preexisting = excluded.preexisting, was_told = excluded.was_told, paid_twice = excluded.paid_twice
    ), news AS (
        SELECT 1 AS step, type, source, account, livemode, cause, tallyhook.predates(source, created_at) AS preexisting,
            previous_status, user_id, object
        FROM purchases WHERE type IS NOT NULL
        UNION ALL
        SELECT 1, type, nullif((cause).source, ''), '', livemode, cause, preexisting, previous_status, object ->> 'user_id', object
        FROM orders WHERE type IS NOT NULL
        UNION ALL
        SELECT 1, type, source, account, livemode, cause, tallyhook.predates(source, created_at), NULL, user_id, object || jsonb_build_object('user_id', user_id)
        FROM (SELECT * FROM holders WHERE failure IS DISTINCT FROM former_failure AND NOT silent OFFSET 0) changed,
            tallyhook.payment_news(source, id, former_failure, failure)
        UNION ALL
        -- On a change of plan the old one is revoked first, so that the last message names what the user has.
        SELECT CASE WHEN has_access THEN 3 ELSE 2 END,
            'tallyhook.access.' || CASE WHEN NOT has_access THEN 'revoked' WHEN before IS NULL THEN 'granted' ELSE 'changed' END,
            source, account, livemode, cause, preexisting, before ->> 'state', user_id,
            coalesce(object, before || '{"quantity": 0, "state": "ended", "until": null}')
        FROM access WHERE is_news
    ), announced AS (
        INSERT INTO tallyhook.announcements (head)
        SELECT tallyhook.compose((cause).occurred_at, jsonb_build_object('type', type, 'source', coalesce(source, (cause).source), 'account', nullif(account, ''),
            'livemode', livemode, 'event_id', (cause).event_id, 'origin', (cause).origin,
            'preexisting', preexisting, 'previous_status', previous_status, 'user_id', user_id, 'object', object,
            'first_time', type IN ('tallyhook.purchase.paid', 'tallyhook.access.granted', 'tallyhook.payment.failed')
                OR type LIKE 'tallyhook.shop_order.%' AND previous_status IS NULL))
        FROM news ORDER BY step, (cause).number, object ->> 'id', object ->> 'plan'
    )
    SELECT count(*), ARRAY(SELECT DISTINCT unnest(ARRAY[user_id, former_user_id]) FROM holders WHERE NOT is_order) INTO taken_count, subscribers FROM taken;
    PERFORM tallyhook.note_duplicates(subscribers, moment);
    RETURN taken_count;
END $$;

-- `Lock::Announce` in Rust is the same lock.
CREATE OR REPLACE FUNCTION tallyhook.lock_announcer() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock(1952541806, 0);

-- Announces what has already happened, before a change that would alter how.
CREATE OR REPLACE FUNCTION tallyhook.announce_waiting() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tallyhook.lock_announcer();
    PERFORM tallyhook.announce(count(*)::integer) FROM (SELECT FROM tallyhook.notices WHERE NOT silent LIMIT 5000) waiting;
END $$;

-- Has everybody's access looked at again, as the transaction commits. Until then it holds nobody up.
CREATE OR REPLACE FUNCTION tallyhook.remember_everything() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.notices (silent, kind, id) SELECT true, 'everybody', '' FROM tallyhook.stored_policy WHERE announcing;
END $$;

-- Servers finish what is too much to do here.
CREATE OR REPLACE FUNCTION tallyhook.notice_everybody() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM tallyhook.notices WHERE silent AND number = NEW.number) THEN
        PERFORM tallyhook.lock_announcer();
        DELETE FROM tallyhook.notices WHERE silent AND kind NOT IN ('user', 'shop_order');
        INSERT INTO tallyhook.notices (silent, source, kind, id)
        SELECT true, source, CASE holder_kind WHEN 'subscription' THEN holder_kind ELSE 'order' END, holder_id FROM tallyhook.holdings
        WHERE place = 1 AND holder_kind NOT IN ('gift', 'attempt')
        UNION ALL SELECT DISTINCT true, source, 'shop_order', id FROM tallyhook.holdings WHERE holder_kind = 'attempt'
        UNION ALL SELECT DISTINCT true, '', 'user', user_id FROM tallyhook.gifts;
        PERFORM tallyhook.announce(2000);
    END IF;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS notice_everybody ON tallyhook.notices;
CREATE CONSTRAINT TRIGGER notice_everybody AFTER INSERT ON tallyhook.notices INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.kind = 'everybody') EXECUTE FUNCTION tallyhook.notice_everybody();

-- Users' access is compared only once somebody has asked for messages, which `for_listener` says.
-- It never stops again, so that a consumer that is taken away and put back finds the record in step.
CREATE OR REPLACE FUNCTION tallyhook.start_announcing(for_listener boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT NOT announcing OR for_listener > has_had_listener FROM tallyhook.stored_policy) THEN
        PERFORM tallyhook.lock_plans();
        PERFORM tallyhook.announce_waiting();
        UPDATE tallyhook.stored_policy SET must_recheck = must_recheck OR NOT announcing, announcing = true,
            has_had_listener = has_had_listener OR for_listener;
        PERFORM tallyhook.remember_everything();
    END IF;
END $$;

-- The announcer calls this with each pass, and so only once `start_announcing` has committed.
CREATE OR REPLACE FUNCTION tallyhook.recheck_start() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A change of policy may be waiting to commit.
    PERFORM FROM tallyhook.stored_policy WHERE must_recheck FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    UPDATE tallyhook.stored_policy SET recheck_after = pg_current_xact_id() WHERE must_recheck AND recheck_after IS NULL;
    UPDATE tallyhook.stored_policy SET must_recheck = false
    WHERE must_recheck AND recheck_after <= pg_snapshot_xmin(pg_current_snapshot());
    IF FOUND THEN
        PERFORM tallyhook.remember_everything();
    END IF;
END $$;
