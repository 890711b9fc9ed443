-- Takes credits, and gives them back, in the caller's transaction.

-- Adds to what has been used of a grant, and returns its number in `credit_uses`.
CREATE OR REPLACE FUNCTION tallyhook.use_credits(
    of_holder text, of_name text, ending timestamptz, of_source text, of_kind text, of_part text, amount bigint, ceiling bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    use bigint;
BEGIN
    INSERT INTO tallyhook.credit_uses AS u VALUES (of_holder, of_name, ending, of_source, of_kind, of_part, amount)
    ON CONFLICT ON CONSTRAINT credit_uses_pkey DO UPDATE SET used = u.used + amount WHERE (u.used + amount > ceiling) IS NOT TRUE
    RETURNING number INTO use;
    IF NOT FOUND THEN
        RAISE serialization_failure USING MESSAGE = 'these credits passed from another user, who was spending them';
    END IF;
    RETURN use;
END $$;

-- Takes from what expires soonest, and returns the `draws` of a spend, or null if there is too little. Any debt is paid off
-- as well, or it would be taken out of every month's allowance. The caller holds the user's lock.
CREATE OR REPLACE FUNCTION tallyhook.draw_credits(of_user text, of_name text, wanted bigint, may_overdraw boolean, at timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    g record;
    draws bigint[] := '{}';
    taken bigint;
    repaid bigint := 0;
    repaying bigint;
BEGIN
    FOR g IN
        SELECT *, sum(remaining) OVER () AS balance, sum(greatest(-remaining, 0)) OVER () AS debt FROM tallyhook.credits_by_grant(of_user, of_name, at)
        WHERE remaining <> 0 ORDER BY remaining < 0, expires_at, starts_at, holder_id, part
    LOOP
        IF g.balance < wanted AND draws = '{}' AND NOT may_overdraw THEN
            RETURN NULL;
        END IF;
        taken := least(greatest(g.remaining, 0), wanted);
        repaying := CASE WHEN g.remaining > 0 THEN least(g.remaining - taken, g.debt - repaid) ELSE greatest(g.remaining, -repaid) END;
        IF taken > 0 THEN
            draws := draws || ARRAY[[tallyhook.use_credits(g.holder_id, of_name, g.ends_at, g.source, g.kind, g.part, taken + repaying,
                greatest(g.amount, g.used + g.remaining)), taken]];
        ELSIF repaying <> 0 THEN
            PERFORM tallyhook.use_credits(g.holder_id, of_name, g.ends_at, g.source, g.kind, g.part, repaying, NULL);
        END IF;
        wanted := wanted - taken;
        repaid := repaid + repaying;
    END LOOP;
    RETURN CASE WHEN wanted = 0 THEN draws
        WHEN may_overdraw THEN draws || ARRAY[[tallyhook.use_credits(md5(of_user), of_name, 'infinity', '', 'overdraft', '', wanted, NULL), wanted]] END;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.spend_at(of_user text, of_name text, wanted bigint, of_key text, moment timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    earlier record;
    draws bigint[];
BEGIN
    PERFORM tallyhook.lock_user(of_user, 'credits');
    IF of_key IS NOT NULL THEN
        SELECT name, first_amount INTO earlier FROM tallyhook.spends WHERE (user_id, key) = (of_user, of_key);
        IF FOUND AND (earlier.name, earlier.first_amount) <> (of_name, wanted) THEN
            PERFORM tallyhook.refuse(format('key %s was used to spend %s of %s, and not %s of %s', of_key, earlier.first_amount, earlier.name, wanted, of_name),
                'To change a spend, call adjust_spend.');
        ELSIF FOUND THEN
            RETURN true;
        END IF;
    END IF;
    draws := tallyhook.draw_credits(of_user, of_name, wanted, false, moment);
    IF draws IS NOT NULL THEN
        INSERT INTO tallyhook.spends (user_id, key, name, at, amount, first_amount, draws) VALUES (of_user, of_key, of_name, moment, wanted, wanted, draws);
    END IF;
    RETURN draws IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.spend(user_id text, name text, amount numeric, key text DEFAULT NULL) RETURNS boolean LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_question(user_id, name, now()), tallyhook.check_amount('amount', amount, 1),
        CASE WHEN key IS NOT NULL THEN tallyhook.check_name('key', key) END;
    RETURN tallyhook.spend_at(user_id, name, amount::bigint, key, now());
END $$;

-- For the HTTP route, which must not go on waiting after its caller has been told that it failed.
CREATE OR REPLACE FUNCTION tallyhook.spend_and_count(of_user text, of_name text, amount numeric, of_key text, OUT spent boolean, OUT balance bigint)
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    spent := tallyhook.spend(of_user, of_name, amount, of_key);
    balance := tallyhook.credits(of_user, of_name);
END $$;

-- What was taken last is given back first.
CREATE OR REPLACE FUNCTION tallyhook.adjust_spend_at(of_user text, of_key text, cost bigint, moment timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s tallyhook.spends;
    last integer;
    returned bigint;
BEGIN
    PERFORM tallyhook.lock_user(of_user, 'credits');
    SELECT * INTO s FROM tallyhook.spends WHERE (user_id, key) = (of_user, of_key);
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the user % has no spend with the key %', of_user, of_key USING ERRCODE = 'no_data_found';
    ELSIF cost > s.amount THEN
        s.draws := s.draws || tallyhook.draw_credits(of_user, s.name, cost - s.amount, true, moment);
    END IF;
    WHILE s.amount > cost LOOP
        last := array_length(s.draws, 1);
        returned := least(s.draws[last][2], s.amount - cost);
        UPDATE tallyhook.credit_uses SET used = used - returned WHERE number = s.draws[last][1];
        s.amount := s.amount - returned;
        s.draws[last][2] := s.draws[last][2] - returned;
        s.draws := s.draws[1:last - (s.draws[last][2] = 0)::integer];
    END LOOP;
    UPDATE tallyhook.spends SET amount = cost, draws = s.draws WHERE number = s.number;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.adjust_spend(user_id text, key text, amount numeric) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_name('key', key), tallyhook.check_amount('amount', amount, 0);
    PERFORM tallyhook.adjust_spend_at(user_id, key, amount::bigint, now());
END $$;

CREATE OR REPLACE FUNCTION tallyhook.give_credits(user_id text, name text, amount numeric, until timestamptz DEFAULT NULL, note text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_question(user_id, name, now()), tallyhook.check_amount('amount', amount, 1);
    until := tallyhook.checked_until(until);
    IF until <= now() THEN
        PERFORM tallyhook.refuse(format('until has passed: %s', until));
    END IF;
    PERFORM tallyhook.lock_user(user_id, 'credits');
    INSERT INTO tallyhook.credit_uses (holder_id, name, ends_at, source, kind, part, used, given, given_at, note)
    VALUES (md5(user_id), btrim(name), coalesce(until, 'infinity'), '', 'gift', gen_random_uuid(), 0, amount, clock_timestamp(), note);
    PERFORM tallyhook.audit('give_credits', NULL, NULL, note, jsonb_build_object('user_id', user_id, 'name', name, 'amount', amount, 'until', until));
END $$;

CREATE OR REPLACE VIEW tallyhook.credit_spends AS
SELECT user_id, name, amount, key, at, first_amount, (
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'source', nullif(source, ''), 'id', CASE WHEN source <> '' THEN holder_id END, 'amount', draws[place][2]) ORDER BY place), '[]')
    FROM generate_subscripts(draws, 1) place, LATERAL (SELECT * FROM tallyhook.credit_uses u WHERE u.number = draws[place][1] LIMIT 1) u
) AS taken_from
FROM tallyhook.spends;
