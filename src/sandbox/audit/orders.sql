-- A shop that keeps its stock by messages alone. A message that is lost, repeated or out of order leaves it wrong.

SELECT tallyhook.set_policy(order_keys => '{metadata.order_id,metadata.invoice_id,metadata.note}', test_mode => true);

CREATE SCHEMA tallyhook_stock;
CREATE TABLE tallyhook_stock.earlier AS SELECT number FROM tallyhook.shop_orders;
CREATE TABLE tallyhook_stock.taken (number text PRIMARY KEY, units integer, last_heard jsonb);
CREATE FUNCTION tallyhook_stock.follow(message jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tallyhook_stock.taken AS t VALUES (message #>> '{object,number}',
        (message ->> 'type' = 'tallyhook.shop_order.paid')::integer
            - (message @> '{"previous_status": "paid"}' AND message ->> 'type' <> 'tallyhook.shop_order.changed')::integer,
        message -> 'object')
    ON CONFLICT (number) DO UPDATE SET units = t.units + excluded.units, last_heard = excluded.last_heard
$$;
SELECT tallyhook.add_handler('tallyhook_stock', 'tallyhook.shop_order.*', 'tallyhook_stock.follow');

CREATE VIEW tallyhook_stock.disagreements AS
SELECT format('%s units were taken for %s, whose last message is %s', units, o, last_heard) AS what
FROM tallyhook.shop_orders o FULL JOIN tallyhook_stock.taken USING (number)
WHERE number NOT IN (TABLE tallyhook_stock.earlier) AND (units = (status = 'paid')::integer AND last_heard @> (to_jsonb(o) - 'uncertain')) IS NOT TRUE;
