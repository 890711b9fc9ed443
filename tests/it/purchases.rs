//! One-off purchases: their lines, and the money that comes back.

use crate::support::*;

const STATE: &str = "SELECT status, amount_returned, can('ada', 'lifetime') FROM purchases";

#[tokio::test]
async fn a_purchase_follows_its_refunds_and_disputes_and_their_reversals() {
    let app = shop("").await;
    app.apply(&[&adas_order(json!({})), &order_charge()]).await;
    let select = format!(
        "SELECT id, order_id, user_id, payment_id, product_id, quantity, currency, amount, paid_at = {}, uncertain FROM purchases",
        at(0)
    );
    app.check(&select, "cs_1:1|cs_1|ada|ch_1|prod_life|1|usd|1000|t|f").await;
    let failed = |number: i64, amount| {
        let object = with(
            order_refund(number, amount)["data"]["object"].clone(),
            json!({"status": "failed"}),
        );
        event(&format!("evt_failed_{number}"), "refund.failed", 10, object)
    };
    let steps = [
        (order_refund(1, 400), "paid|400|t"),
        (order_refund(2, 600), "refunded|1000|f"),
        (failed(2, 600), "paid|400|t"),
        (failed(1, 400), "paid|0|t"),
        (order_dispute(20, "warning_needs_response"), "paid|0|t"),
        (order_dispute(21, "needs_response"), "disputed|1000|f"),
        (order_dispute(22, "won"), "paid|0|t"),
    ];
    for (event, expected) in steps {
        app.apply(&[&event]).await;
        assert_eq!(app.sql(STATE).await, expected, "{}", event["id"]);
    }
    app.sql("SELECT define_plan('lifetime', '{prod_life}', lasts => '1 month')").await;
    app.check(&format!("SELECT state, until = {} FROM grants", at(31 * DAY)), "owned|t").await;
}

#[tokio::test]
async fn only_a_completed_checkout_that_sells_once_is_a_purchase() {
    let app = shop("").await;
    let order = |id: &str, changes| adas_order(with(json!({"id": id}), changes));
    let unpaid = json!({"payment_status": "unpaid"});
    let orders = [
        order("cs_open", json!({"status": "open", "payment_status": "unpaid"})),
        order("cs_setup", json!({"mode": "setup"})),
        order("cs_plan", json!({"mode": "subscription", "subscription": "sub_1"})),
        order("cs_slow", unpaid.clone()),
        with(order("cs_failed", unpaid), json!({"type": "checkout.session.async_payment_failed"})),
        order(
            "cs_free",
            json!({"payment_status": "no_payment_required", "amount_total": 0, "payment_intent": null}),
        ),
        order("cs_bare", json!({"metadata": {}})),
    ];
    app.apply(&Vec::from_iter(&orders)).await;
    app.check(
        "SELECT order_id, status, state, p.product_id, p.uncertain, g.uncertain FROM purchases p JOIN grants g USING (id) ORDER BY 1",
        "cs_bare|paid|owned|NULL|t|t\ncs_failed|failed|ended|prod_life|f|f\ncs_free|paid|owned|prod_life|f|f\ncs_slow|pending|pending|prod_life|f|f",
    )
    .await;
}

#[tokio::test]
async fn lines_are_fetched_once_and_share_a_refund_in_units_that_add_up() {
    let (app, api) = App::with_api("").await;
    app.sql(PLANS).await;
    app.witness("tallyhook.purchase.*").await;
    app.handler(
        Inside,
        "changes",
        "changed.*",
        "ASSERT message ->> 'type' <> 'changed.line_items'",
    )
    .await;
    put_lines(&api, "cs_1", &[("prod_a", 1, 333), ("prod_b", 3, 333), ("prod_c", 1, 334)]);
    app.apply(&[&order_refund(1, 100), &adas_order(json!({}))]).await;
    app.until("SELECT count(*) FROM seen", "3").await;
    // The product in the metadata was never announced.
    assert_eq!(
        app.news("product_id,quantity,amount,amount_returned").await,
        "purchase.paid|ada|prod_a 1 333 33\npurchase.paid|ada|prod_b 3 333 33\npurchase.paid|ada|prod_c 1 334 34"
    );
    app.apply(&[
        &with(
            adas_order(json!({"locale": "fr"})),
            json!({"id": "evt_again", "created": EPOCH + 5}),
        ),
        &order_refund(2, 900),
    ])
    .await;
    app.check(
        "SELECT DISTINCT status, amount = amount_returned, uncertain FROM purchases",
        "refunded|t|f",
    )
    .await;
    app.until("SELECT count(*) FROM fetches", "0").await;
    assert_eq!(calls_to(&api, "/v1/checkout/sessions/cs_1/line_items"), 1);
    app.check("SELECT count(*) FROM dead_letters", "0").await;
}

#[tokio::test]
async fn a_key_that_may_not_read_lines_falls_back_on_the_metadata() {
    let (app, api) = App::with_api("").await;
    app.witness("tallyhook.purchase.*").await;
    api.twist(|call| call.path.ends_with("line_items").then_some(Twist::Refuse(403, &[])));
    app.apply(&[&adas_order(json!({}))]).await;
    app.until("SELECT message #>> '{object,product_id}' FROM seen", "prod_life").await;
    app.check("SELECT reconcile_error FROM health", "NULL").await;
}

#[tokio::test]
async fn a_key_that_is_added_later_fills_in_the_lines_of_earlier_orders() {
    let mut app = shop("").await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app.apply(&[&adas_order(json!({"metadata": {}}))]).await;
    assert_eq!(app.news("status").await, "");
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    put_lines(&api, "cs_1", &[("prod_life", 1, 1000)]);
    app.restart(&api_settings("stripe", &api)).await;
    app.until("SELECT count(*) FROM seen", "2").await;
    assert_eq!(app.news("plan").await, "purchase.paid|ada|-\naccess.granted|ada|lifetime");
}

fn invoice(lines: Value, changes: Value) -> Value {
    let invoice = json!({
        "object": "invoice", "id": "in_1", "customer": "cus_1", "status": "paid", "currency": "usd", "amount_paid": 1000,
        "created": EPOCH, "lines": {"data": lines, "has_more": false},
    });
    event("evt_in_1", "invoice.paid", 0, with(invoice, changes))
}

fn one_off(product: &str, amount: i64) -> Value {
    json!({
        "amount": amount, "quantity": 1, "parent": {"type": "invoice_item_details"},
        "pricing": {"price_details": {"price": product.replace("prod", "price"), "product": product}},
    })
}

#[tokio::test]
async fn a_sale_is_counted_and_announced_once_in_every_order_of_its_events() {
    let app = shop("").await;
    app.witness(ACCESS_AND_PURCHASES).await;
    let link = json!({
        "object": "invoice_payment", "id": "inpay_1", "invoice": "in_1", "status": "paid", "payment": {"payment_intent": "pi_1"},
    });
    let events = [
        adas_order(json!({"invoice": "in_1", "customer": "cus_1"})),
        invoice(json!([one_off("prod_life", 1000)]), json!({})),
        event("evt_link", "invoice_payment.paid", 0, link),
        order_charge(),
        refund(1, 1000),
    ];
    app.apply_side_by_side(&every_order(&events)).await;
    app.check(
        "SELECT count(*), count(DISTINCT user_id), left(order_id, 2), status, amount_returned FROM purchases GROUP BY 3, 4, 5",
        "120|120|cs|refunded|1000",
    )
    .await;
    let told = "SELECT count(*), paid, first, last FROM (
        SELECT count(*) FILTER (WHERE message ->> 'type' LIKE '%.paid') AS paid, (array_agg(message ->> 'type' ORDER BY n))[1] AS first,
            (array_agg(concat(message #>> '{object,status}', ' ', left(message ->> 'user_id', 3)) ORDER BY n DESC))[1] AS last
        FROM seen WHERE message ->> 'type' LIKE '%.purchase.%' GROUP BY message #>> '{object,id}') t GROUP BY 2, 3, 4";
    app.check(told, "120|1|tallyhook.purchase.paid|refunded ada").await;
    let balance = "SELECT count(*) > 0, sum(CASE message ->> 'type' WHEN 'tallyhook.access.granted' THEN 1 ELSE -1 END)
        FROM seen WHERE message ->> 'type' LIKE '%.access.%'";
    app.check(balance, "t|0").await;
}

#[tokio::test]
async fn an_invoice_sells_only_its_one_off_lines_after_discounts_and_with_tax() {
    let app = shop("").await;
    let taxed = json!({
        "discount_amounts": [{"amount": 100}],
        "taxes": [{"amount": 40, "tax_behavior": "exclusive"}, {"amount": 7, "tax_behavior": "inclusive"}],
    });
    let lines = json!([
        with(one_off("prod_life", 500), taxed),
        with(one_off("prod_1", 560), json!({"parent": {"type": "subscription_item_details"}})),
        with(one_off("prod_1", 20), json!({"parent": {"type": "invoice_item_details", "invoice_item_details": {"proration": true}}})),
        one_off("prod_credit", -20),
        {"type": "invoiceitem", "amount": 0, "quantity": 2, "price": {"id": "price_old", "product": "prod_old"}},
    ]);
    let paid = event("evt_ch", "charge.succeeded", 0, charge(json!({"invoice": "in_1"})));
    app.apply(&[
        &refund(1, 500),
        &invoice(lines, json!({"subscription": "sub_1"})),
        &paid,
        &adas(0, "active", json!({})),
    ])
    .await;
    app.check(
        "SELECT order_id, user_id, product_id, amount, amount_returned, status FROM purchases ORDER BY id",
        "in_1|ada|prod_life|440|220|paid\nin_1|ada|prod_old|0|0|paid",
    )
    .await;
}

#[tokio::test]
async fn an_invoice_with_more_lines_than_its_event_lists_is_uncertain_until_they_are_fetched() {
    let mut app = shop("").await;
    let recurring =
        with(one_off("prod_1", 1), json!({"parent": {"type": "subscription_item_details"}}));
    let cut_short = json!({"lines": {"data": [recurring], "has_more": true}});
    app.apply(&[&invoice(json!([]), cut_short)]).await;
    app.check("SELECT count(*), bool_and(uncertain) FROM purchases", "1|t").await;
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    for number in 0..1000 {
        let line = with(
            one_off(&format!("prod_{number}"), 1),
            json!({"id": format!("il_{number}"), "order": "in_1"}),
        );
        put(&api, "", "line_items", line);
    }
    app.restart(&api_settings("stripe", &api)).await;
    app.until("SELECT count(*), bool_or(uncertain) FROM purchases", "1000|f").await;
}

#[tokio::test]
async fn a_paddle_transaction_sells_its_one_off_items_and_adjustments_name_their_lines() {
    let app = shop(&source("paddle")).await;
    let send = async |second: i64, event_type: &str, data: Value| {
        let time = format!("2026-01-01T00:00:{second:02}Z");
        let data =
            with(json!({"created_at": time, "currency_code": "USD", "customer_id": "ctm_1"}), data);
        let event = json!({"event_id": format!("evt_{second}"), "event_type": event_type, "occurred_at": time, "data": data});
        send_all(&app.server, "paddle", encode([event])).await;
        app.drain().await;
    };
    let sold = [
        ("life", 600, Value::Null),
        ("pack", 300, Value::Null),
        ("1", 100, json!({"interval": "month"})),
    ];
    let items = sold.iter().map(|(name, _, cycle)| {
        json!({"quantity": 1, "price": {"id": format!("pri_{name}"), "product_id": format!("prod_{name}"), "billing_cycle": cycle}})
    });
    let lines = sold.iter().map(|(name, total, _)| {
        json!({"id": format!("txnitm_{name}"), "price_id": format!("pri_{name}"), "totals": {"total": total.to_string()}})
    });
    let transaction = json!({
        "id": "txn_1", "status": "completed", "custom_data": {"user_id": 7}, "subscription_id": "sub_1", "items": Value::from_iter(items),
        "details": {"totals": {"grand_total": "1000"}, "line_items": Value::from_iter(lines)},
    });
    let adjustment = |id: &str, action: &str, status: &str, total: &str, items: Value| json!({"id": id, "action": action, "status": status, "transaction_id": "txn_1", "totals": {"total": total}, "items": items});
    let of_pack = json!([{"item_id": "txnitm_pack", "totals": {"total": "300"}}]);
    let state = "SELECT string_agg(concat_ws(' ', user_id, product_id, status, amount_returned), ', ' ORDER BY id) FROM purchases";
    send(
        1,
        "adjustment.created",
        adjustment("adj_1", "refund", "pending_approval", "300", of_pack.clone()),
    )
    .await;
    send(0, "transaction.completed", transaction).await;
    app.check(state, "7 prod_life paid 0, 7 prod_pack paid 0").await;
    send(2, "adjustment.updated", adjustment("adj_1", "refund", "approved", "300", of_pack)).await;
    app.check(state, "7 prod_life paid 0, 7 prod_pack refunded 300").await;
    send(3, "adjustment.created", adjustment("adj_2", "chargeback", "approved", "700", json!([])))
        .await;
    app.check(state, "7 prod_life disputed 600, 7 prod_pack refunded 300").await;
    send(
        4,
        "adjustment.created",
        adjustment("adj_3", "chargeback_reverse", "approved", "700", json!([])),
    )
    .await;
    app.check(state, "7 prod_life paid 0, 7 prod_pack refunded 300").await;
    let of_plan = json!([{"item_id": "txnitm_1", "amount": "100"}]);
    send(5, "adjustment.created", adjustment("adj_4", "chargeback", "approved", "100", of_plan))
        .await;
    app.check(state, "7 prod_life paid 0, 7 prod_pack refunded 300").await;

    // The transaction is the checkout that made the subscription.
    let items = json!([{"quantity": 1, "price": {"id": "pri_1", "product_id": "prod_1"}}]);
    send(6, "subscription.created", json!({"id": "sub_1", "status": "active", "items": items}))
        .await;
    app.check("SELECT can('7', 'pro')", "t").await;
}
