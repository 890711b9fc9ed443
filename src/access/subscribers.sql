-- What a user's subscriptions say beyond access: whether one is failing, and whether one is too many.

-- A plan that may be bought again, since each unit adds to what the user has.
CREATE OR REPLACE FUNCTION tallyhook.is_add_on(features text[], limits jsonb, allowance jsonb, per_seat boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN NOT per_seat AND (limits @? '$.*.each' OR allowance @? '$.*.each' AND features = '{}' AND limits = '{}');

-- Keeps `announced_duplicates` true of these users. A subscription that is cancelled has been dealt with.
CREATE OR REPLACE FUNCTION tallyhook.note_duplicates(users text[], moment timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    suspect text;
BEGIN
    FOR suspect IN
        SELECT u FROM unnest(users) u
        WHERE EXISTS (SELECT FROM tallyhook.announced_holders WHERE user_id = u AND is_order IS NOT TRUE OFFSET 1)
            OR EXISTS (SELECT FROM tallyhook.announced_duplicates WHERE user_id = u OFFSET 0)
    LOOP
        WITH present AS (
            SELECT plan, (array_agg(until ORDER BY until DESC))[2] AS until FROM (
                SELECT plan, max(least(until, cut_off_at, 'infinity')) AS until FROM tallyhook.planned
                WHERE user_id = suspect AND kind = 'subscription' AND state IN ('trial', 'active', 'grace') AND is_counted
                    AND NOT tallyhook.is_add_on(features, limits, allowance, per_seat)
                GROUP BY plan, source, holder_id
            ) renewing WHERE until > moment GROUP BY plan HAVING count(*) > 1
        ), ended AS (
            DELETE FROM tallyhook.announced_duplicates WHERE user_id = suspect AND plan NOT IN (SELECT plan FROM present)
        )
        INSERT INTO tallyhook.announced_duplicates AS d SELECT suspect, plan, tstzrange(moment, until) FROM present
        ON CONFLICT (user_id, plan) DO UPDATE SET during = tstzrange(least(lower(d.during), moment), upper(excluded.during));
    END LOOP;
END $$;

CREATE OR REPLACE VIEW tallyhook.duplicate_subscriptions AS
SELECT user_id, plan, lower(during) AS since FROM tallyhook.announced_duplicates WHERE upper(during) > now();

CREATE OR REPLACE FUNCTION tallyhook.unpaid_invoice(of_source text, of_subscription text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT id FROM (SELECT * FROM tallyhook.objects_by_ids WHERE subscription_id = of_subscription OFFSET 0) o
        WHERE source = of_source AND kind = 'invoice' AND state #>> '{bill,status}' = 'open' ORDER BY (memory ->> 'created_at')::timestamptz DESC, id LIMIT 1);
END $$;

-- The message, if any, for a subscription whose `failure` has changed. One that began a day later is another run,
-- though the recovery between them was never heard of.
CREATE OR REPLACE FUNCTION tallyhook.payment_news(of_source text, of_subscription text, before jsonb, failure jsonb)
RETURNS TABLE (type text, object jsonb) LANGUAGE plpgsql STABLE ROWS 1 AS $$
DECLARE
    run constant jsonb := coalesce(failure, before);
BEGIN
    IF failure IS NOT NULL AND before IS NOT NULL
        AND ((failure ->> 'since')::timestamptz > (before ->> 'since')::timestamptz + interval '20 hours') IS NOT TRUE THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT CASE WHEN failure IS NULL THEN 'tallyhook.payment.recovered' ELSE 'tallyhook.payment.failed' END,
        run || jsonb_build_object('kind', 'payment_failure', 'id', of_subscription, 'subscription_id', of_subscription,
            'amount', i.state -> 'amount_due', 'currency', i.state -> 'currency',
            'url', i.data::jsonb #>> string_to_array(tallyhook.payment_url_paths() ->> s.provider, '.'))
    FROM tallyhook.sources s LEFT JOIN LATERAL (
        SELECT * FROM tallyhook.stored_objects WHERE id = run ->> 'invoice_id' AND source || '' = of_source AND kind || '' = 'invoice' LIMIT 1
    ) i ON true WHERE s.source = of_source;
END $$;
