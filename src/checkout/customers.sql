-- Which of a processor's customers are a user's own. To own a subscription does not prove that: a processor may
-- attach a sale to whichever customer has the email that the buyer typed.

CREATE OR REPLACE VIEW tallyhook.own_customers AS
SELECT c.user_id, c.source, nullif(coalesce(o.account, c.account), '') AS account,
    coalesce(o.livemode, CASE WHEN c.key <> 'link' THEN c.livemode END,
        (SELECT livemode FROM tallyhook.made_customers m WHERE (m.customer_id, m.source) = (c.id, c.source) LIMIT 1)) AS livemode,
    c.id AS customer_id, c.key = 'link' AS linked, o.state ? 'deleted' IS TRUE AS deleted, (o.memory ->> 'created_at')::timestamptz AS created_at
FROM tallyhook.user_claims c LEFT JOIN LATERAL (
    SELECT * FROM tallyhook.stored_objects o
    WHERE o.id = c.id AND o.source || '' = c.source AND o.kind || '' = 'customer' AND (c.key = 'link' OR (o.account || '', o.livemode IS TRUE) = (c.account, c.livemode))
    OFFSET 0
) o ON true
WHERE c.kind = 'customer' AND c.key || '' = ANY ((SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row)::text[]) AND NOT EXISTS (
    SELECT FROM tallyhook.user_claims b, (SELECT claim_keys FROM tallyhook.stored_policy WHERE only_row) policy(keys)
    WHERE (b.id, b.source, b.kind) = (c.id, c.source, c.kind) AND (b.key = 'link' OR (b.account, b.livemode) = (c.account, c.livemode))
        AND array_position(keys, b.key) < array_position(keys, c.key)
    OFFSET 0);

CREATE OR REPLACE VIEW tallyhook.user_customers AS
SELECT user_id, source, account, livemode, customer_id, linked FROM tallyhook.own_customers WHERE NOT deleted;

-- The one to sell to, or to open the portal for, among those that these keys can reach. It is the one that has most to manage.
CREATE OR REPLACE FUNCTION tallyhook.best_customer(of_user text, of_sources text[], of_modes boolean[])
RETURNS TABLE (source text, customer_id text) LANGUAGE sql STABLE AS $$
    SELECT source, customer_id FROM (SELECT * FROM tallyhook.own_customers WHERE user_id = of_user OFFSET 0) c
    WHERE NOT deleted AND account IS NULL AND source = ANY (of_sources) AND (livemode <> of_modes[array_position(of_sources, source)]) IS NOT TRUE
    ORDER BY (
        SELECT max(CASE WHEN holder_kind <> 'subscription' THEN 1 WHEN reason IN ('ended', 'paid_period', 'not_paid') THEN 2 ELSE 3 END)
        FROM tallyhook.holdings h WHERE h.customer_id = c.customer_id AND h.source || '' = c.source
    ) DESC NULLS LAST, created_at DESC, customer_id LIMIT 1
$$;

-- The attempt to make a user's customer. One that was never answered is repeated, with the email that it had.
CREATE OR REPLACE FUNCTION tallyhook.attempt_customer(of_user text, of_source text, of_livemode boolean, of_email text)
RETURNS TABLE (attempt text, email text) LANGUAGE sql AS $$
    DELETE FROM tallyhook.made_customers WHERE (user_id, source, livemode) = (of_user, of_source, of_livemode) AND customer_id IS NOT NULL;
    INSERT INTO tallyhook.made_customers (user_id, source, livemode, email) VALUES (of_user, of_source, of_livemode, of_email) ON CONFLICT DO NOTHING;
    SELECT attempt::text, email FROM tallyhook.made_customers WHERE (user_id, source, livemode) = (of_user, of_source, of_livemode);
$$;

-- Returns whether the user now has that customer. Null says that the attempt made none.
CREATE OR REPLACE FUNCTION tallyhook.keep_customer(of_user text, of_source text, of_attempt text, made text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF made IS NULL OR EXISTS (SELECT FROM tallyhook.user_claims WHERE (id, source, kind, key) = (made, of_source, 'customer', 'link') AND user_id <> of_user) THEN
        DELETE FROM tallyhook.made_customers WHERE user_id = of_user AND attempt = of_attempt::uuid AND customer_id IS NULL;
        RETURN false;
    END IF;
    UPDATE tallyhook.made_customers SET customer_id = made, email = NULL WHERE user_id = of_user AND attempt = of_attempt::uuid;
    PERFORM set_config('tallyhook.via', 'checkout', true);
    PERFORM tallyhook.link_user(of_user, of_source, made);
    RETURN true;
END $$;
