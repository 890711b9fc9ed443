-- One person, as support asks about them: by a user id, any email address, or an object's id.
-- Each function takes those words, or else an object's id with its source and perhaps its kind.

-- `lower` knows only ASCII in some locales, so this uses whichever collation knows Unicode.
DO $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION tallyhook.fold_case(text) RETURNS text LANGUAGE sql STABLE AS %L',
        format('SELECT lower($1 COLLATE %I)', (
            SELECT name FROM unnest('{pg_c_utf8,und-x-icu,C.utf8,en_US.UTF-8,default}'::text[]) WITH ORDINALITY known(name, place)
            WHERE to_regcollation(quote_ident(name)) IS NOT NULL ORDER BY place LIMIT 1)));
END $$;

-- An object's own email fields, at any depth. A gift's recipient in the metadata is somebody else.
CREATE OR REPLACE FUNCTION tallyhook.own_emails(data jsonb) RETURNS SETOF text LANGUAGE sql STABLE ROWS 2
BEGIN ATOMIC
    WITH RECURSIVE fields(name, value) AS (
        SELECT '', data
        UNION ALL SELECT inside.key, inside.value
        FROM fields, jsonb_each(CASE WHEN jsonb_typeof(value) = 'object' THEN value END) inside
        WHERE inside.key !~ '^(metadata|custom_|notes)'
    )
    SELECT tallyhook.fold_case(btrim(value #>> '{}')) FROM fields WHERE name ~* 'email';
END;

-- The users whose an object is, or who have something through this customer.
CREATE OR REPLACE FUNCTION tallyhook.users_of_object(of_source text, of_kind text, of_id text) RETURNS SETOF text LANGUAGE plpgsql STABLE ROWS 1
SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT user_id FROM (
        SELECT f.user_id FROM tallyhook.objects_by_ids o, tallyhook.find_user(o.source, o.account, o.livemode, o.kind, o.id) f
        WHERE (o.id, o.source) = (of_id, of_source) AND tallyhook.same_kind(of_id, of_kind, o.kind)
        UNION SELECT user_id FROM tallyhook.claimed h
        WHERE h.customer_id = of_id AND h.source || '' = of_source AND tallyhook.same_kind(of_id, of_kind, 'customer')
        UNION SELECT user_id FROM tallyhook.user_claims c
        WHERE c.id = of_id AND (c.source || '', c.key || '') = (of_source, 'link') AND tallyhook.same_kind(of_id, of_kind, c.kind)
    ) found WHERE user_id IS NOT NULL;
END $$;

-- The customer of an object, or of its payment.
CREATE OR REPLACE FUNCTION tallyhook.customers_of_object(of_source text, of_kind text, of_id text) RETURNS SETOF text LANGUAGE sql STABLE ROWS 1
BEGIN ATOMIC
    SELECT DISTINCT customer_id FROM (
        SELECT coalesce(o.customer_id, (
            SELECT min(p.customer_id) FROM tallyhook.objects_by_ids p WHERE (p.id, p.source, p.kind) = (o.payment_id, o.source, 'payment')))
        FROM tallyhook.objects_by_ids o
        WHERE o.source = of_source AND (o.id = of_id AND tallyhook.same_kind(of_id, of_kind, o.kind) OR o.payment_intent_id = of_id)
    ) found(customer_id) WHERE customer_id IS NOT NULL;
END;

-- The customers that name a user, and the objects that do and have no customer.
CREATE OR REPLACE FUNCTION tallyhook.roots_of_user(of_user text) RETURNS TABLE (source text, kind text, id text) LANGUAGE sql STABLE ROWS 2
BEGIN ATOMIC
    SELECT c.source, CASE WHEN o.customer_id IS NULL THEN coalesce(o.kind, nullif(c.kind, 'order'), '') ELSE 'customer' END, coalesce(o.customer_id, o.id, c.id)
    FROM tallyhook.user_claims c LEFT JOIN tallyhook.objects_by_ids o
        ON o.id = coalesce(nullif(c.checkout_id, ''), c.id) AND o.source = c.source
            AND (o.kind = c.kind OR o.kind IN ('checkout', 'invoice') AND (c.kind = 'order' OR c.checkout_id <> ''))
    WHERE c.kind <> 'gift' AND c.key || '' = ANY (ARRAY(SELECT unnest(claim_keys) FROM tallyhook.stored_policy WHERE only_row)) AND c.user_id = of_user;
END;

CREATE OR REPLACE FUNCTION tallyhook.is_user(who text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM tallyhook.roots_of_user(who)) OR EXISTS (SELECT FROM tallyhook.gifts WHERE user_id = who)
    OR EXISTS (SELECT FROM tallyhook.user_locks WHERE user_id = who);

-- The customers that the words lead to, and the objects that have no customer. User 42 and order 42
-- are not the same person, so only the first way of matching that finds anything `is_meant`.
CREATE OR REPLACE FUNCTION tallyhook.find(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (source text, kind text, id text, matched_by text, is_meant boolean) LANGUAGE plpgsql STABLE ROWS 2
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
#variable_conflict use_column
BEGIN
    IF of_source <> '' THEN
        RETURN QUERY SELECT of_source, unnest(tallyhook.kinds_meant(of_source, who, of_kind)), who, 'id', true;
        RETURN;
    END IF;
    RETURN QUERY
    WITH matched(way, source, kind, id, customer_id) AS (
        SELECT 1, *, NULL FROM tallyhook.roots_of_user(who)
        UNION SELECT 1, NULL, NULL, NULL, NULL WHERE tallyhook.is_user(who)
        UNION SELECT CASE WHEN tallyhook.fold_case(who) IN (SELECT tallyhook.own_emails(data::jsonb)) THEN 2 ELSE 7 END,
            source, kind, id, customer_id
        FROM tallyhook.stored_objects
        WHERE strpos(who, '@') > 0 AND strpos(data, '@') > 0 AND tallyhook.email_keys(data) && tallyhook.email_keys(who)
            AND tallyhook.fold_case(who) IN (SELECT tallyhook.fold_case(unnest(tallyhook.emails_in(data))))
        UNION SELECT 2, source, kind, id, customer_id FROM tallyhook.stored_objects WHERE lower(email) = lower(who) AND email IS NOT NULL
        UNION SELECT 3, source, object_kind, object_id, NULL FROM tallyhook.events
        WHERE strpos(who, '@') > 0 AND object_kind = 'customer' AND tallyhook.email_keys(payload::text) && tallyhook.email_keys(who)
            AND tallyhook.fold_case(who) IN (SELECT tallyhook.own_emails(payload::jsonb))
        UNION SELECT 4, source, attempt_kind, holder_id, NULL FROM tallyhook.holdings WHERE holder_kind = 'attempt' AND id = who
        UNION SELECT 5, source, kind, id, customer_id FROM tallyhook.stored_objects WHERE reference = who
    ), roots(way, source, kind, id, is_likeliest) AS (
        SELECT way, source, CASE WHEN customer_id IS NULL THEN kind ELSE 'customer' END, coalesce(customer_id, id), true FROM matched
        UNION
        SELECT 6, s.source, known, who, known = ANY (tallyhook.kinds_meant(s.source, who, NULL))
        FROM (
            SELECT source FROM tallyhook.stored_objects WHERE id = who OR customer_id = who OR payment_intent_id = who
            UNION SELECT source FROM tallyhook.events WHERE object_id = who OR customer_id = who
        ) s, unnest(coalesce(nullif(tallyhook.kinds_with(s.source, who), '{}'), '{""}')) known
    ), direct AS MATERIALIZED (
        SELECT way, source, kind, id, is_likeliest AND way = (SELECT min(way) FROM roots) AS is_meant FROM roots WHERE id IS NOT NULL
    ), followed AS MATERIALIZED (
        -- So many are hardly one person's, and are only listed.
        SELECT * FROM direct WHERE is_meant AND way BETWEEN 2 AND 6 AND (SELECT count(*) FROM direct) <= 500
    )
    SELECT DISTINCT ON (source, kind, id) source, kind, id,
        (ARRAY['user id', 'email', 'earlier email', 'order number', 'reference', 'id', 'mention', 'same person'])[way], is_meant
    FROM (
        TABLE direct
        UNION ALL SELECT 8, source, 'customer', tallyhook.customers_of_object(source, kind, id), true FROM followed
        UNION ALL SELECT 8, r.*, true FROM (SELECT DISTINCT tallyhook.users_of_object(source, kind, id) FROM followed) u(id), tallyhook.roots_of_user(u.id) r
    ) found ORDER BY source, kind, id, NOT is_meant, way;
END $$;

-- Those, and all that hangs from them. A refund or a dispute stands for its payment too.
CREATE OR REPLACE FUNCTION tallyhook.belongings(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (source text, kind text, id text) LANGUAGE sql STABLE ROWS 30
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
BEGIN ATOMIC
    SELECT DISTINCT r.source, f.kind, f.id
    FROM tallyhook.find(who, of_source, of_kind) r, LATERAL (
        SELECT r.kind, r.id
        UNION SELECT 'payment', o.payment_id FROM tallyhook.objects_by_ids o
        WHERE (o.id, o.source, o.kind) = (r.id, r.source, r.kind) AND o.payment_id IS NOT NULL
    ) root(kind, id), tallyhook.family(r.source, ARRAY[root.kind], root.id) f
    WHERE r.is_meant;
END;

-- The user who is meant, or else those whose the objects are.
CREATE OR REPLACE FUNCTION tallyhook.users_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '') RETURNS SETOF text
LANGUAGE plpgsql STABLE ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF of_source = '' AND tallyhook.is_user(who) THEN
        RETURN NEXT who;
    ELSE
        RETURN QUERY SELECT DISTINCT tallyhook.users_of_object(f.source, near.kind, near.id) FROM tallyhook.find(who, of_source, of_kind) f,
            LATERAL (SELECT f.kind, f.id UNION SELECT 'customer', tallyhook.customers_of_object(f.source, f.kind, f.id)) near WHERE is_meant;
    END IF;
END $$;

-- All that gives them access, or might have. `why_not` is null for just the rows by which `can` gives a plan or a feature.
-- If the words are a user's id, then what has gone to another user gives this one nothing.
DROP FUNCTION IF EXISTS tallyhook.failures_of, tallyhook.person_access;
CREATE FUNCTION tallyhook.person_access(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (
    user_id text, team_id text, plan text, features text[], product_id text, price_id text, quantity bigint, state text,
    until timestamptz, renews_at timestamptz, cut_off_at timestamptz, as_of timestamptz, why_not text, uncertain boolean,
    source text, kind text, holder_id text, reason text
) LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
#variable_conflict use_column
DECLARE
    users constant text[] := ARRAY(SELECT tallyhook.users_of(who, of_source, of_kind));
BEGIN
    RETURN QUERY
    WITH giving AS MATERIALIZED (
        SELECT asked, g.* FROM unnest(users) asked, tallyhook.giving(asked, now()) g
    ), theirs AS MATERIALIZED (
        SELECT * FROM tallyhook.belongings(who, of_source, of_kind)
    ), others AS MATERIALIZED (
        SELECT h.source, h.holder_id, h.holder_kind FROM theirs b, LATERAL (
            SELECT * FROM tallyhook.claimed h WHERE h.holder_id = b.id AND h.source = b.source AND tallyhook.same_kind(b.id, h.holder_kind, b.kind) OFFSET 0) h
        WHERE (h.user_id = ANY (users)) IS NOT TRUE
        UNION SELECT h.source, h.holder_id, h.holder_kind
        FROM tallyhook.find(who, of_source, of_kind) f, tallyhook.customers_of_object(f.source, f.kind, f.id) customer, LATERAL (
            SELECT * FROM tallyhook.claimed h WHERE h.customer_id = customer AND h.source || '' = f.source OFFSET 0) h
        WHERE is_meant AND h.user_id IS NULL
    )
    SELECT coalesce(asked, g.user_id), CASE WHEN asked <> g.user_id THEN g.user_id END, g.plan, g.features, g.product_id, g.price_id, g.quantity, g.state,
        CASE WHEN g.reason = 'silent' THEN g.cut_off_at ELSE coalesce(g.ends_at, CASE g.state WHEN 'ended' THEN (o.state ->> 'ended_at')::timestamptz END) END,
        CASE WHEN g.kind = 'subscription' AND g.state IN ('trial', 'active') THEN g.period_end END, g.cut_off_at,
        greatest(o.as_of, (SELECT max(effective_at) FROM tallyhook.ledger l, tallyhook.holdings h
            WHERE (h.holder_id, h.source) = (g.holder_id, g.source) AND l.payment_id = ANY (h.payment_ids) AND l.source = h.source)),
        CASE WHEN is_giving THEN CASE WHEN g.plan IS NULL AND g.kind <> 'entitlements' THEN 'unplanned' END
            WHEN asked IS NULL AND g.user_id IS NOT NULL THEN 'other_user'
            WHEN NOT tallyhook.gives_access(g.state, least(g.ends_at, g.cut_off_at), now()) THEN g.state
            WHEN g.reason = 'other_account' THEN g.reason
            WHEN g.user_id IS NULL THEN 'unclaimed'
            WHEN NOT g.is_counted THEN 'test_data'
            ELSE 'no_seat' END,
        g.uncertain, nullif(g.source, ''), g.kind, CASE WHEN g.kind <> 'gift' THEN g.holder_id END, g.reason
    FROM (
        SELECT NULL AS asked, other.* FROM others t, LATERAL (
            SELECT * FROM tallyhook.timed WHERE (holder_id, source, holder_kind) = (t.holder_id, t.source, t.holder_kind) OFFSET 0) other
        UNION ALL
        SELECT asked, own.* FROM unnest(users) asked, LATERAL (SELECT asked UNION ALL SELECT team_id FROM tallyhook.team_members WHERE user_id = asked) payer(id),
            LATERAL (SELECT * FROM tallyhook.timed_by_user WHERE user_id = payer.id OFFSET 0) own
    ) g LEFT JOIN LATERAL (
        SELECT as_of, state FROM tallyhook.objects_by_ids WHERE (id, source, kind) = (g.holder_id, g.source, g.holder_kind) LIMIT 1
    ) o ON true, LATERAL (
        SELECT (g.asked, g.user_id, g.source, g.kind, g.id, coalesce(g.plan, ''), g.reason, coalesce(g.price_id, g.product_id, ''))
            IN (SELECT asked, user_id, coalesce(source, ''), kind, id, coalesce(plan, ''), reason, coalesce(price_id, product_id, '') FROM giving) AND g.asked IS NOT NULL
    ) answer(is_giving)
    UNION ALL
    SELECT asked, NULL, plan, features, NULL, NULL, NULL, state, NULL, NULL, NULL, NULL, NULL, false, NULL, kind, NULL, reason FROM giving WHERE kind = 'default'
    UNION ALL
    SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, o.as_of, 'no_subscription', false, o.source, o.kind, o.id, NULL
    FROM theirs b, LATERAL (SELECT * FROM tallyhook.objects_by_ids WHERE (id, source, kind) = (b.id, b.source, 'checkout') OFFSET 0) o
    WHERE o.subscription_id IS NOT NULL AND NOT EXISTS (
        SELECT FROM tallyhook.holdings h WHERE (h.holder_id = o.subscription_id OR h.subscription_id = o.subscription_id) AND h.source = o.source AND holder_kind <> 'attempt');
END $$;

-- The shop's orders among them.
CREATE OR REPLACE FUNCTION tallyhook.orders_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (
    source text, number text, livemode boolean, status text, currency text, captured bigint, refunded bigint, disputed bigint,
    fraud_warning boolean, uncertain boolean, paid_twice boolean
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT (SELECT source FROM tallyhook.order_attempts a WHERE a.number = numbers.id AND a.livemode = o.livemode AND rank = 1),
        number, livemode, status, currency, captured, refunded, disputed, fraud_warning, uncertain, paid_twice
    FROM (
        SELECT DISTINCT h.id FROM tallyhook.belongings(who, of_source, of_kind) b, LATERAL (
            SELECT id FROM tallyhook.holdings WHERE holder_id = b.id AND (source || '', holder_kind || '') = (b.source, 'attempt') OFFSET 0) h
    ) numbers, LATERAL (SELECT * FROM tallyhook.shop_orders WHERE number = numbers.id OFFSET 0) o
$$;

CREATE OR REPLACE FUNCTION tallyhook.ledger_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS SETOF tallyhook.ledger LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT l.* FROM (
        SELECT DISTINCT source, id FROM tallyhook.belongings(who, of_source, of_kind) WHERE kind = 'payment' OR id ~ '[^0-9]'
    ) b JOIN tallyhook.ledger l ON (l.payment_id, l.source) = (b.id, b.source)
$$;

-- What the business kept of their money, in the currencies of its balances. It is null unless the balance shows all that the ledger has.
CREATE OR REPLACE FUNCTION tallyhook.kept_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (source text, livemode boolean, currency text, fees numeric, tax numeric, kept numeric)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH payments AS MATERIALIZED (
        SELECT source, coalesce(account, '') AS account, livemode, payment_id, min(currency) AS currency, sum(amount) FILTER (WHERE kind <> 'dispute_fee') AS gross
        FROM tallyhook.ledger_of(who, of_source, of_kind) GROUP BY 1, 2, 3, 4
    ), entries AS (
        SELECT p.source, p.livemode, coalesce(e.currency, p.currency) AS currency, fee, tax, net,
            CASE WHEN sum(e.gross) FILTER (WHERE e.currency = p.currency) OVER (PARTITION BY p.source, p.payment_id) = p.gross THEN true
                WHEN e.currency IS NOT NULL THEN (SELECT bool_and(verdict = 'agrees') FROM tallyhook.compare_payment(p.source, p.account, p.livemode, p.payment_id))
            END IS TRUE AS is_whole
        FROM payments p LEFT JOIN LATERAL (
            SELECT * FROM tallyhook.balance_entries e WHERE e.payment_id = p.payment_id AND (e.source || '', e.livemode) = (p.source, p.livemode) OFFSET 0) e ON true
    )
    SELECT source, livemode, currency, CASE WHEN bool_and(is_whole AND fee IS NOT NULL) THEN sum(fee) END,
        CASE WHEN bool_and(is_whole AND tax IS NOT NULL) AND (sum(tax) <> 0 OR bool_and(books -> 'keeps_tax' = 'true')) THEN sum(tax) END,
        CASE WHEN bool_and(is_whole AND net IS NOT NULL) THEN sum(net) END
    FROM entries JOIN tallyhook.sources USING (source) GROUP BY 1, 2, 3
$$;

-- Their events that have not taken effect, and their messages that failed. An event that failed
-- before anything was stored may be all that names them, so the newest failures are read for the words.
CREATE OR REPLACE FUNCTION tallyhook.failures_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (at timestamptz, event bigint, type text, recipient text, status text, last_error text, is_mention boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
BEGIN ATOMIC
    WITH theirs AS MATERIALIZED (
        SELECT * FROM tallyhook.belongings(who, of_source, of_kind)
    ), found(event_row, is_mention) AS (
        SELECT a.event_row, false FROM theirs b, tallyhook.events_about(b.source, b.kind, b.id) a
        UNION ALL SELECT m.event_row, false FROM theirs b, tallyhook.messages_about(ARRAY[b.id]) m
        WHERE m.head ->> 'source' = b.source
        UNION ALL SELECT m.event_row, false FROM tallyhook.stored_messages m WHERE m.event_row < 0 AND m.head ->> 'user_id' = ANY (ARRAY(
            SELECT tallyhook.users_of(who, of_source, of_kind)
            UNION SELECT who WHERE of_source = ''))
        UNION ALL SELECT failed.id, true FROM (
            (SELECT d.event_row AS id FROM tallyhook.dead_letters d WHERE d.outbox_id IS NULL ORDER BY d.event_row DESC LIMIT 1000)
            UNION ALL (SELECT event_row FROM tallyhook.pending_jobs WHERE handlers IS NOT NULL AND attempts > 0 ORDER BY 1 DESC LIMIT 1000)
        ) failed
        WHERE of_source = '' AND (
            SELECT strpos(tallyhook.fold_case(e.payload::text), '"' || tallyhook.fold_case(who) || '"') > 0
            FROM tallyhook.events e WHERE e.id = failed.id)
    ), about AS MATERIALIZED (
        SELECT event_row, bool_and(is_mention) AS is_mention FROM found GROUP BY event_row
    )
    SELECT e.occurred_at, e.id, e.type, e.failed_handler, e.status, e.last_error, about.is_mention
    FROM about JOIN tallyhook.events e ON e.id = about.event_row AND e.id = ANY (ARRAY(SELECT event_row FROM about))
    WHERE e.status <> 'processed' AND NOT e.overtaken
    UNION ALL
    SELECT o.created_at, nullif(greatest(o.event_row, 0), 0), (SELECT m.type FROM tallyhook.stored_messages m WHERE m.id = o.message_id),
        coalesce(o.handler, o.queue, o.destination), o.status, o.last_error, about.is_mention
    FROM about JOIN tallyhook.jobs o USING (event_row)
    WHERE o.event_row = ANY (ARRAY(SELECT event_row FROM about)) AND o.handlers IS NULL
        AND (o.status = 'dead' OR o.status = 'pending' AND o.last_error IS NOT NULL);
END;
