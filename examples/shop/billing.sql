-- Replace the ids with those of your own Stripe products.
SELECT tallyhook.define_plan('pro', products => '{prod_pro,prod_lifetime}', features => '{reports}');

-- A pack holds 100 credits. A refund or a chargeback takes back its share of them, and its reversal returns them.
CREATE OR REPLACE VIEW credits_bought AS
SELECT user_id, floor(100 * quantity * (1 - amount_returned::numeric / greatest(amount, 1))) AS credits
FROM tallyhook.purchases
WHERE product_id = 'prod_credits' AND status = 'paid' AND (livemode OR (SELECT test_mode FROM tallyhook.policy));
