-- What an operator decides: plans, the policy, and gifts. Deciding the same again changes nothing,
-- so an application can do it at every start.

CREATE OR REPLACE VIEW tallyhook.plans AS
SELECT name, products, features, grace, lasts, limits, allowance, every, credits, per_seat FROM tallyhook.stored_plans;

CREATE OR REPLACE VIEW tallyhook.policy AS
SELECT user_keys, grace, test_mode, order_keys, default_plan, user_claim, test_users FROM tallyhook.stored_policy;

-- The entries of plans that begin with the name of no source, so that their buyers get nothing.
CREATE OR REPLACE VIEW tallyhook.misnamed_products AS
SELECT p.name AS plan, product, named AS source
FROM tallyhook.stored_plans p, unnest(p.products) product, split_part(product, ':', 1) named
WHERE named <> product AND NOT EXISTS (SELECT FROM tallyhook.sources s WHERE s.source = named)
    -- A seller may have put a colon in an id.
    AND NOT EXISTS (SELECT FROM tallyhook.stored_objects o WHERE o.id = product)
    -- So does an app store, between a subscription and its base plan.
    AND NOT (named ~ '^[a-z0-9][a-z0-9_.]*$' AND product ~ '^[^:]*:[a-z0-9][a-z0-9-]*$'
        AND EXISTS (SELECT FROM tallyhook.sources s WHERE s.provider = ANY (tallyhook.app_stores())));

-- What plans list, of the sources' own accounts, and no event has shown to exist.
CREATE OR REPLACE VIEW tallyhook.unseen_products AS
SELECT p.name AS plan, s.source, named.id FROM tallyhook.stored_plans p, unnest(products) product
LEFT JOIN tallyhook.sources s ON starts_with(product, s.source || ':'), substr(product, coalesce(length(s.source) + 2, 1)) named(id)
WHERE id !~ ':' AND id NOT IN (SELECT unnest(ARRAY[product_id, price_id] || entitlement_ids) FROM tallyhook.holdings EXCEPT SELECT NULL)
    AND NOT EXISTS (SELECT FROM tallyhook.objects_by_ids o WHERE o.id = named.id AND kind IN ('product', 'price'));

CREATE OR REPLACE VIEW tallyhook.missing_default_plan AS
SELECT default_plan AS name FROM tallyhook.stored_policy
WHERE default_plan IS NOT NULL AND NOT EXISTS (SELECT FROM tallyhook.stored_plans WHERE name = default_plan);

CREATE OR REPLACE FUNCTION tallyhook.check_plan(plan text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM tallyhook.check_name('plan', plan);
    IF NOT EXISTS (SELECT FROM tallyhook.stored_plans WHERE name = plan) THEN
        RAISE EXCEPTION 'there is no plan named %', plan
            USING ERRCODE = 'no_data_found', HINT = 'The view tallyhook.plans lists them.';
    END IF;
END $$;

-- Replicas of an application define the same plans at the same moment. It comes before the policy's row
-- and `lock_announcer`. The class spells "tali".
CREATE OR REPLACE FUNCTION tallyhook.lock_plans() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock(1952541801, 0);

-- A pack that is sold keeps what it held then, whatever becomes of its plan.
CREATE OR REPLACE FUNCTION tallyhook.keep_pack_version(of_plan text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    UPDATE tallyhook.pack_versions v SET until = now() WHERE plan = of_plan AND until = 'infinity' AND NOT EXISTS (
        SELECT FROM tallyhook.stored_plans p WHERE name = of_plan AND (p.products, p.credits, p.lasts)::text = (v.products, v.credits, v.lasts)::text);
    INSERT INTO tallyhook.pack_versions (plan, products, credits, lasts, since)
    SELECT name, products, credits, lasts, now() FROM tallyhook.stored_plans
    WHERE name = of_plan AND coalesce((SELECT max(until) < 'infinity' FROM tallyhook.pack_versions WHERE plan = of_plan), credits <> '{}');
END;

CREATE OR REPLACE FUNCTION tallyhook.define_plan(
    name text, products text[], features text[] DEFAULT '{}', grace interval DEFAULT NULL, lasts interval DEFAULT NULL,
    limits jsonb DEFAULT NULL, allowance jsonb DEFAULT NULL, every interval DEFAULT NULL, credits jsonb DEFAULT NULL, per_seat boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plan constant tallyhook.plans := (
        btrim(name), tallyhook.checked_names('products', products, 1000), tallyhook.checked_names('features', features, 1000), grace, lasts,
        tallyhook.checked_terms('limits', limits), tallyhook.checked_terms('allowance', allowance), coalesce(every, '1 month'),
        tallyhook.checked_terms('credits', credits), per_seat IS TRUE);
    first_notice bigint;
    misnamed text;
BEGIN
    PERFORM tallyhook.check_name('name', name), tallyhook.check_interval('grace', grace),
        tallyhook.check_interval('lasts', lasts), tallyhook.check_every(plan.every);
    IF products IS NULL THEN
        PERFORM tallyhook.refuse('products must not be null', 'A plan that is only given away has the products ''{}''.');
    ELSIF products = '{}' AND plan.credits <> '{}' THEN
        PERFORM tallyhook.refuse('credits are given for each unit bought, so the plan needs products', 'Use allowance, or give_credits.');
    END IF;
    -- As text, because a month is equal to 30 days but does not end with them.
    IF EXISTS (SELECT FROM tallyhook.plans p WHERE p.name = plan.name AND p::text = plan::text) THEN
        RETURN;
    END IF;
    PERFORM tallyhook.lock_plans();
    DELETE FROM tallyhook.stored_plans p WHERE p.name = plan.name RETURNING p.first_notice INTO first_notice;
    IF (SELECT count(*) FROM tallyhook.stored_plans) >= 1000 THEN
        RAISE EXCEPTION 'there are already 1000 plans' USING ERRCODE = 'program_limit_exceeded';
    END IF;
    INSERT INTO tallyhook.stored_plans (name, products, features, grace, lasts, limits, allowance, every, credits, per_seat, first_notice)
    VALUES (plan.*, coalesce(first_notice, nextval('tallyhook.notices_number_seq')));
    PERFORM tallyhook.keep_pack_version(plan.name);
    -- Not an error, since a deploy may define its plans before a new source first starts.
    SELECT string_agg(DISTINCT source, ', ') INTO misnamed FROM tallyhook.misnamed_products m WHERE m.plan = btrim(define_plan.name);
    IF misnamed IS NOT NULL THEN
        RAISE WARNING 'there is no source named %, so those products give this plan to nobody', misnamed;
    END IF;
    PERFORM tallyhook.audit('define_plan', NULL, NULL, NULL, to_jsonb(plan));
    PERFORM tallyhook.remember_everything();
    -- Even with no recipient, the alert `unclaimed` needs the announcer's record.
    PERFORM tallyhook.start_announcing(false);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_plan(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_name('name', name), tallyhook.check_plan(name);
    PERFORM tallyhook.lock_plans();
    DELETE FROM tallyhook.stored_plans p WHERE p.name = remove_plan.name;
    PERFORM tallyhook.keep_pack_version(name);
    PERFORM tallyhook.audit('remove_plan', NULL, NULL, NULL, jsonb_build_object('name', name));
    PERFORM tallyhook.remember_everything();
END $$;

-- Places on an object, such as `metadata.user_id`.
CREATE OR REPLACE FUNCTION tallyhook.checked_keys(argument text, keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    keys := tallyhook.checked_names(argument, keys, 20);
    PERFORM tallyhook.refuse(format('unknown key %s in %s', key, argument), 'A key is reference, or metadata.NAME.')
    FROM unnest(keys) key WHERE key !~ '^(reference$|metadata\..)';
    RETURN keys;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.set_policy(
    user_keys text[] DEFAULT NULL, grace interval DEFAULT NULL, test_mode boolean DEFAULT NULL, order_keys text[] DEFAULT NULL,
    default_plan text DEFAULT NULL, user_claim text DEFAULT NULL, test_users text[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- As JSON, a month differs from 30 days.
    given constant jsonb := jsonb_strip_nulls(jsonb_build_object('grace', grace, 'test_mode', test_mode,
        'user_keys', tallyhook.checked_keys('user_keys', user_keys), 'order_keys', tallyhook.checked_keys('order_keys', order_keys),
        'user_claim', btrim(user_claim), 'test_users', CASE WHEN test_users IS NOT NULL THEN tallyhook.checked_names('test_users', test_users, 1000) END))
        || CASE WHEN default_plan IS NULL THEN '{}' ELSE jsonb_build_object('default_plan', nullif(btrim(default_plan), '')) END;
BEGIN
    PERFORM tallyhook.check_interval('grace', grace);
    PERFORM tallyhook.check_name(key, value) FROM jsonb_each_text(given) WHERE key IN ('default_plan', 'user_claim') AND value IS NOT NULL;
    IF given ->> 'user_claim' ~ '^user_metadata(\.|$)' THEN
        PERFORM tallyhook.refuse('user_claim must not be in user_metadata, which a user can write', 'Use app_metadata.NAME.');
    END IF;
    IF (SELECT to_jsonb(p) || given = to_jsonb(p) FROM tallyhook.policy p) THEN
        RETURN;
    END IF;
    PERFORM tallyhook.lock_plans();
    INSERT INTO tallyhook.stale_sales SELECT source FROM tallyhook.sources, tallyhook.policy p WHERE to_jsonb(p.order_keys) <> given -> 'order_keys'
    ON CONFLICT (source) DO UPDATE SET after_id = '';
    UPDATE tallyhook.stored_policy p SET (user_keys, grace, test_mode, order_keys, default_plan, user_claim, test_users) = (
        SELECT new.user_keys, new.grace, new.test_mode, new.order_keys, new.default_plan, new.user_claim, new.test_users FROM jsonb_populate_record(p, given) new)
    WHERE only_row;
    PERFORM tallyhook.audit('set_policy', NULL, NULL, NULL, given);
    -- Not an error, since a script may define its plans next.
    IF given ? 'default_plan' AND EXISTS (TABLE tallyhook.missing_default_plan) THEN
        RAISE WARNING 'there is no plan named %, so nobody has the default plan yet', default_plan;
    END IF;
    PERFORM tallyhook.remember_everything();
END $$;

CREATE OR REPLACE FUNCTION tallyhook.give_plan(
    user_id text, plan text, until timestamptz DEFAULT NULL, note text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_plan(plan);
    until := tallyhook.checked_until(until);
    -- A month's apology must not end a gift for life.
    INSERT INTO tallyhook.gifts AS g VALUES (user_id, plan, until) ON CONFLICT ON CONSTRAINT gifts_pkey
    DO UPDATE SET until = nullif(greatest(coalesce(g.until, 'infinity'), coalesce(excluded.until, 'infinity')), 'infinity'),
        given_at = CASE WHEN g.until <= now() THEN now() ELSE g.given_at END;
    PERFORM tallyhook.audit('give_plan', NULL, NULL, note, jsonb_build_object('user_id', user_id, 'plan', plan, 'until', until));
    PERFORM tallyhook.notice('', 'user', user_id);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.take_plan(user_id text, plan text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM tallyhook.check_name('user_id', user_id), tallyhook.check_name('plan', plan);
    DELETE FROM tallyhook.gifts g WHERE (g.user_id, g.plan) = (take_plan.user_id, take_plan.plan);
    IF NOT FOUND THEN
        PERFORM tallyhook.check_plan(plan);
        RAISE EXCEPTION 'the user % was not given the plan %', user_id, plan
            USING ERRCODE = 'no_data_found', HINT = 'A plan that was paid for ends at the processor.';
    END IF;
    PERFORM tallyhook.audit('take_plan', NULL, NULL, NULL, jsonb_build_object('user_id', user_id, 'plan', plan));
    PERFORM tallyhook.notice('', 'user', user_id);
END $$;
