-- What a buyer who is back from a checkout is waiting for.

-- What has to be stored, beside a paid checkout, before its buyer has all that they paid for. Without
-- a part that `is_vital` they have no access at all.
CREATE OR REPLACE FUNCTION tallyhook.missing_parts(of_source text, of_account text, of_livemode boolean, of_id text)
RETURNS TABLE (kind text, id text, is_vital boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT part.kind, part.id, part.is_vital
    FROM tallyhook.objects_by_ids o, LATERAL (VALUES
        ('subscription', o.subscription_id, true),
        -- Paddle names the subscription only once the transaction is completed.
        (o.kind, CASE WHEN o.kind = 'invoice' AND o.subscription_id IS NULL THEN o.id END, true),
        ('line_items', CASE WHEN o.kind = 'checkout' AND o.standing IS NOT NULL THEN tallyhook.lines_id(o.id) END,
            NOT o.state ? 'product_id'),
        ('invoice', CASE WHEN o.standing IS NULL THEN o.invoice_id END, false),
        ('customer', o.customer_id, false)
    ) part(kind, id, is_vital)
    WHERE (o.id, o.source, o.account, o.livemode) = (of_id, of_source, of_account, of_livemode)
        AND (o.kind = 'checkout' OR o.kind = 'invoice' AND o.state ->> 'mode' = 'subscription')
        AND o.state ->> 'status' IN ('paid', 'completed') AND part.id IS NOT NULL
        AND (part.id = o.id OR NOT EXISTS (
            SELECT FROM tallyhook.objects_by_ids p
            WHERE (p.id, p.source, p.kind, p.account, p.livemode) = (part.id, o.source, part.kind, o.account, o.livemode)
                AND p.standing IS DISTINCT FROM 'pending'));
END;
