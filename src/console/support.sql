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

-- The customers that the words lead to, and the objects that have no customer. User 42 and order 42
-- are not the same person, so only the first way of matching that finds anything `is_meant`.
CREATE OR REPLACE FUNCTION tallyhook.find(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (source text, kind text, id text, matched_by text, is_meant boolean) LANGUAGE plpgsql STABLE ROWS 2
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
BEGIN
    IF of_source <> '' THEN
        RETURN QUERY SELECT of_source, unnest(tallyhook.kinds_meant(of_source, who, of_kind)), who, 'id', true;
        RETURN;
    END IF;
    RETURN QUERY
    WITH matched(way, source, kind, id, customer_id) AS (
        SELECT 1, c.source, coalesce(o.kind, nullif(c.kind, 'order'), ''), coalesce(o.id, c.id), o.customer_id
        FROM tallyhook.user_claims c LEFT JOIN tallyhook.objects_by_ids o
            ON o.id = coalesce(nullif(c.checkout_id, ''), c.id) AND o.source = c.source
                AND (o.kind = c.kind OR o.kind IN ('checkout', 'invoice') AND (c.kind = 'order' OR c.checkout_id <> ''))
        WHERE c.kind <> 'gift' AND c.key || '' = ANY (ARRAY(SELECT unnest(claim_keys) FROM tallyhook.stored_policy WHERE only_row))
            AND c.user_id = who
        UNION SELECT 1, NULL, NULL, NULL, NULL FROM tallyhook.gifts WHERE user_id = who
        UNION SELECT CASE WHEN tallyhook.fold_case(who) IN (SELECT tallyhook.own_emails(data::jsonb)) THEN 2 ELSE 5 END,
            source, kind, id, customer_id
        FROM tallyhook.stored_objects
        WHERE strpos(who, '@') > 0 AND strpos(data, '@') > 0 AND tallyhook.email_keys(data) && tallyhook.email_keys(who)
            AND tallyhook.fold_case(who) IN (SELECT tallyhook.fold_case(unnest(tallyhook.emails_in(data))))
        UNION SELECT 2, source, kind, id, customer_id FROM tallyhook.stored_objects WHERE lower(email) = lower(who) AND email IS NOT NULL
        UNION SELECT 3, source, kind, id, customer_id FROM tallyhook.stored_objects WHERE reference = who
    ), roots(way, source, kind, id, is_likeliest) AS (
        SELECT way, source, CASE WHEN customer_id IS NULL THEN kind ELSE 'customer' END, coalesce(customer_id, id), true FROM matched
        UNION
        SELECT 4, s.source, known, who, known = ANY (tallyhook.kinds_meant(s.source, who, NULL))
        FROM (
            SELECT source FROM tallyhook.stored_objects WHERE id = who OR customer_id = who
            UNION SELECT source FROM tallyhook.events WHERE object_id = who OR customer_id = who
        ) s, unnest(coalesce(nullif(tallyhook.kinds_with(s.source, who), '{}'), '{""}')) known
    )
    SELECT DISTINCT ON (source, kind, id) source, kind, id, (ARRAY['user id', 'email', 'reference', 'id', 'mention'])[way],
        is_likeliest AND way = (SELECT min(way) FROM roots)
    FROM roots WHERE id IS NOT NULL ORDER BY source, kind, id, way;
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

-- Their grants, and all others of the same users. `why_not` is null for those that give access now.
-- If the words are a user's id, then what has gone to another user gives this one nothing.
CREATE OR REPLACE FUNCTION tallyhook.person_access(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS TABLE (
    user_id text, plan text, features text[], product_id text, price_id text, quantity bigint, state text,
    until timestamptz, renews_at timestamptz, why_not text, uncertain boolean, source text, kind text, holder_id text, reason text
) LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
#variable_conflict use_column
DECLARE
    is_user constant boolean := EXISTS (SELECT FROM tallyhook.find(who, of_source, of_kind) WHERE matched_by = 'user id');
BEGIN
    RETURN QUERY
    WITH theirs AS MATERIALIZED (
        SELECT DISTINCT h.user_id, h.source, h.holder_id, h.holder_kind FROM tallyhook.belongings(who, of_source, of_kind) b, LATERAL (
            SELECT * FROM tallyhook.claimed h WHERE h.holder_id = b.id AND h.source = b.source AND tallyhook.same_kind(b.id, h.holder_kind, b.kind) OFFSET 0) h
    )
    SELECT g.user_id, g.plan, g.features, g.product_id, g.price_id, g.quantity, g.state, CASE g.reason WHEN 'silent' THEN g.cut_off_at ELSE g.ends_at END,
        CASE WHEN g.kind = 'subscription' AND g.state IN ('trial', 'active') THEN g.period_end END,
        CASE WHEN is_user AND g.user_id <> who THEN 'other_user'
            WHEN NOT tallyhook.gives_access(g.state, least(g.ends_at, g.cut_off_at), now()) THEN g.state
            WHEN g.reason = 'other_account' THEN g.reason
            WHEN g.user_id IS NULL THEN 'unclaimed'
            WHEN NOT g.is_counted THEN 'test_data' END,
        g.uncertain, nullif(g.source, ''), g.kind, CASE WHEN g.kind <> 'gift' THEN g.holder_id END, g.reason
    FROM (
        SELECT other.* FROM theirs t, LATERAL (
            SELECT * FROM tallyhook.timed WHERE (holder_id, source, holder_kind) = (t.holder_id, t.source, t.holder_kind) OFFSET 0) other
        WHERE t.user_id IS NULL OR is_user AND t.user_id <> who
        UNION ALL
        SELECT own.* FROM (SELECT user_id FROM theirs WHERE NOT is_user UNION SELECT who WHERE of_source = '') users,
            LATERAL (SELECT * FROM tallyhook.timed_by_user WHERE user_id = users.user_id OFFSET 0) own
    ) g;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.ledger_of(who text, of_source text DEFAULT '', of_kind text DEFAULT '')
RETURNS SETOF tallyhook.ledger LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT l.* FROM (
        SELECT DISTINCT source, id FROM tallyhook.belongings(who, of_source, of_kind) WHERE kind = 'payment' OR id ~ '[^0-9]'
    ) b JOIN tallyhook.ledger l ON (l.payment_id, l.source) = (b.id, b.source)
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
            SELECT a.user_id FROM tallyhook.person_access(who, of_source, of_kind) a WHERE a.why_not IS DISTINCT FROM 'other_user'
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
