-- The plans of the sample accounts, and a record of what is announced. Histories begin an hour ago, so
-- the grace of `starter` and a `pass` run out around now. `grants.rs` has the same figures.

SELECT tallyhook.set_policy(user_keys => '{metadata.user_id}', test_mode => true);
SELECT tallyhook.define_plan('starter', '{prod_starter,pro_starter,plan_starter,101}', grace => '3560 seconds');
SELECT tallyhook.define_plan('pro', '{prod_pro,pro_pro,plan_pro,102}', '{export}', grace => '7 days');
SELECT tallyhook.define_plan('team', '{prod_team,pro_team,plan_team,103}', '{export,sso}', grace => '7 days');
SELECT tallyhook.define_plan('lifetime', '{prod_lifetime,pro_lifetime,104}', '{export}');
SELECT tallyhook.define_plan('pass', '{prod_pass,pro_pass,105}', lasts => '3590 seconds');

CREATE SCHEMA tallyhook_sample;
-- What was there before is not announced as new.
CREATE TABLE tallyhook_sample.earlier AS SELECT id FROM tallyhook.grants;
CREATE TABLE tallyhook_sample.earlier_users AS SELECT user_id FROM tallyhook.grants WHERE user_id IS NOT NULL;
CREATE TABLE tallyhook_sample.heard (number bigserial, message jsonb);
CREATE FUNCTION tallyhook_sample.hear(message jsonb) RETURNS void LANGUAGE sql
    AS 'INSERT INTO tallyhook_sample.heard (message) VALUES (message)';
SELECT tallyhook.add_handler('tallyhook_sample', 'tallyhook.access.*, tallyhook.purchase.*', 'tallyhook_sample.hear', after_commit => false);

-- Where the messages so far disagree with the views, or one came twice.
CREATE VIEW tallyhook_sample.disagreements AS
WITH heard AS (
    SELECT message ->> 'user_id' AS user_id, message -> 'object' AS object, split_part(message ->> 'type', '.', 3) AS verb,
        lag(split_part(message ->> 'type', '.', 3)) OVER same AS verb_before, lead(false, 1, true) OVER same AS is_last
    FROM tallyhook_sample.heard
    WHERE (message ->> 'user_id' IN (TABLE tallyhook_sample.earlier_users)) IS NOT TRUE
    WINDOW same AS (
        PARTITION BY coalesce(message #>> '{object,id}', concat(message ->> 'user_id', ' ', message #>> '{object,plan}'))
        ORDER BY number)
), held AS (
    SELECT a.user_id, plan, sum(quantity) AS quantity, array_agg(state) AS states
    FROM (SELECT DISTINCT user_id FROM tallyhook.grants WHERE user_id IS NOT NULL) u, tallyhook.access(u.user_id) a
    WHERE plan IS NOT NULL AND a.id NOT IN (TABLE tallyhook_sample.earlier) GROUP BY 1, 2
)
SELECT format('%s came after %s for %s %s', verb, coalesce(verb_before, 'nothing'), user_id, object) AS what FROM heard
WHERE (verb IN ('granted', 'paid')) <> (coalesce(verb_before, 'revoked') = 'revoked')
UNION ALL
SELECT format('the last message for %s is %s, but access() has %s', user_id, object, held)
FROM (SELECT *, object ->> 'plan' AS plan FROM heard WHERE is_last AND object ? 'plan' AND verb <> 'revoked') last
FULL JOIN held USING (user_id, plan)
WHERE ((object -> 'quantity')::numeric = quantity AND object ->> 'state' = ANY (states)) IS NOT TRUE
UNION ALL
SELECT format('entitlements and has_access differ from access() for %s', g) FROM tallyhook.grants g,
    LATERAL (SELECT EXISTS (SELECT FROM tallyhook.access(g.user_id) a WHERE a.id = g.id)) a(gives)
WHERE user_id IS NOT NULL AND kind = 'subscription' AND customer_id IS NOT NULL AND state <> 'pending' AND (
    gives <> EXISTS (SELECT FROM tallyhook.entitlements e WHERE (e.customer_id, e.subscription_id) = (g.customer_id, g.id))
    OR gives > tallyhook.has_access(customer_id, coalesce(product_id, price_id)))
UNION ALL
SELECT format('the last message for %s is %s, but the purchase is %s', p.id, object, p)
FROM tallyhook.purchases p LEFT JOIN heard ON is_last AND object ->> 'id' = p.id
WHERE (p.paid_at IS NOT NULL AND p.product_id IS NOT NULL OR object IS NOT NULL) AND p.id NOT IN (TABLE tallyhook_sample.earlier) AND (
    object @> jsonb_build_object('status', p.status, 'amount_returned', p.amount_returned, 'user_id', p.user_id)) IS NOT TRUE;
