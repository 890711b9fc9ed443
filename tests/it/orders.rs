//! A shop's orders, by its own numbers.

use crate::support::*;

const ROW: &str = "status, captured, refunded, disputed, payments, fraud_warning, uncertain";

async fn start() -> App {
    let app = App::start("sources.stripe.since = '2025-01-01T00:00:00Z'").await;
    app.witness("tallyhook.shop_order.*").await;
    app
}

/// `renamed` gives each copy of the order `ada` a number of its own.
fn numbered() -> Value {
    json!({"metadata": {"order_id": "ada"}})
}

fn checkout() -> Value {
    adas_order(numbered())
}

fn unpaid_checkout() -> Value {
    adas_order(with(numbered(), json!({"payment_status": "unpaid"})))
}

fn intent(second: i64, name: &str, status: &str, more: Value) -> Value {
    let received = if status == "succeeded" { 1000 } else { 0 };
    let object = json!({
        "object": "payment_intent", "id": "pi_1", "status": status, "amount": 1000, "amount_received": received,
        "currency": "usd", "created": EPOCH,
    });
    event(
        &format!("evt_pi_{second}"),
        &format!("payment_intent.{name}"),
        second,
        with(object, more),
    )
}

fn charged(second: i64, name: &str, captured: i64) -> Value {
    let object = charge(
        json!({"payment_intent": "pi_1", "amount_captured": captured, "captured": captured > 0}),
    );
    event(&format!("evt_ch_{second}"), &format!("charge.{name}"), second, object)
}

fn hold() -> Value {
    intent(1, "amount_capturable_updated", "requires_capture", json!({}))
}

/// A second attempt at the same order.
fn again(events: &[Value]) -> Vec<Value> {
    Vec::from_iter(
        renamed(9, events).iter().map(|event| parse(&event.to_string().replace("ada9", "ada"))),
    )
}

/// Whatever order the events come in, the row is this, and the messages lead to it one change at a time.
async fn assert_ends_as(events: &[Value], row: &str) -> App {
    let (app, orders) = (start().await, every_order(events));
    app.apply_side_by_side(&orders).await;
    app.until(
        &format!("SELECT {ROW}, count(*) FROM shop_orders GROUP BY {ROW}"),
        &format!("{row}|{}", orders.len()),
    )
    .await;
    app.settle().await;
    let wrong = "SELECT message FROM (
            SELECT message, message #>> '{object,status}' AS status, split_part(message ->> 'type', '.', 3) AS verb,
                lag(message #>> '{object,status}') OVER same AS before, lead(false, 1, true) OVER same AS is_last
            FROM seen WINDOW same AS (PARTITION BY message #>> '{object,number}' ORDER BY n)
        ) heard LEFT JOIN shop_orders o ON number = message #>> '{object,number}'
        WHERE verb <> CASE heard.status WHEN before THEN 'changed' ELSE heard.status END OR message ->> 'previous_status' IS DISTINCT FROM before
            OR is_last AND NOT message -> 'object' @> to_jsonb(o)";
    app.check(wrong, "").await;
    app.check(
        "SELECT count(DISTINCT message #>> '{object,number}') FROM seen",
        &orders.len().to_string(),
    )
    .await;
    app
}

#[tokio::test]
async fn money_that_three_objects_report_is_counted_once() {
    let events = [
        checkout(),
        intent(1, "succeeded", "succeeded", numbered()),
        order_charge(),
        order_refund(2, 300),
    ];
    assert_ends_as(&events, "paid|1000|300|0|1|f|f").await;
}

#[tokio::test]
async fn a_bare_intent_or_payment_needs_no_checkout() {
    assert_ends_as(
        &[
            intent(1, "succeeded", "succeeded", numbered()),
            order_charge(),
            order_dispute(3, "needs_response"),
        ],
        "disputed|1000|0|1000|1|f|f",
    )
    .await;
    assert_ends_as(
        &[event("evt_ch", "charge.succeeded", 0, charge(numbered())), refund(1, 1000)],
        "refunded|1000|1000|0|1|f|f",
    )
    .await;
}

#[tokio::test]
async fn a_hold_is_not_paid_until_it_is_captured() {
    let held = [unpaid_checkout(), hold(), charged(1, "succeeded", 0)];
    let app = assert_ends_as(&held, "authorized|0|0|0|0|f|f").await;
    app.check("SELECT count(*) FROM seen WHERE message ->> 'type' LIKE '%.paid'", "0").await;

    let app =
        assert_ends_as(&[&held[..], &[charged(2, "captured", 600)]].concat(), "paid|600|0|0|1|f|f")
            .await;
    app.until("SELECT DISTINCT status FROM checkouts", "paid").await;

    let cancelled = [unpaid_checkout(), hold(), intent(2, "canceled", "canceled", json!({}))];
    assert_ends_as(&cancelled, "failed|0|0|0|0|f|f")
        .await
        .until("SELECT DISTINCT status FROM checkouts", "failed")
        .await;
}

#[tokio::test]
async fn an_order_is_paid_though_another_attempt_failed() {
    let expired = adas_order(with(
        numbered(),
        json!({"id": "cs_0", "status": "expired", "payment_status": "unpaid", "payment_intent": null}),
    ));
    assert_ends_as(&[expired, checkout(), order_charge()], "paid|1000|0|0|1|f|f").await;
}

#[tokio::test]
async fn an_early_fraud_warning_reaches_its_order() {
    let warning = json!({"object": "radar.early_fraud_warning", "id": "dp_w", "charge": "ch_1", "payment_intent": "pi_1", "actionable": true, "created": EPOCH});
    let warning = event("evt_w", "radar.early_fraud_warning.created", 5, warning);
    assert_ends_as(&[checkout(), order_charge(), warning], "paid|1000|0|0|1|t|f").await;
}

#[tokio::test]
async fn an_order_that_is_already_refunded_is_never_announced_as_paid() {
    let app = start().await;
    app.apply(&[&order_refund(1, 1000), &checkout(), &order_charge()]).await;
    assert_eq!(app.news("number,refunded").await, "shop_order.refunded|NULL|ada 1000");
}

#[tokio::test]
async fn paying_twice_is_an_alert_until_one_payment_is_refunded() {
    let (app, first) =
        (start().await, [adas_order(with(numbered(), json!({"created": now()}))), order_charge()]);
    app.sql("SELECT set_policy(test_mode => true)").await;
    for event in [&first[..], &again(&first)].concat() {
        app.apply(&[&event]).await;
    }
    app.await_alerts("paid_twice").await;
    app.check("SELECT status, captured, payments, paid_twice FROM shop_orders", "paid|2000|2|t")
        .await;
    app.apply(&[&order_refund(1, 1000)]).await;
    app.await_alerts("").await;
    app.check("SELECT status, refunded FROM shop_orders", "paid|1000").await;
    app.check("SELECT count(*) FROM seen WHERE message ->> 'type' NOT LIKE '%.changed'", "1").await;
}

#[tokio::test]
async fn test_money_and_a_connected_account_pay_for_no_live_order() {
    let app = start().await;
    let connected = with(live(again(&[checkout()]).remove(0)), json!({"account": "acct_other"}));
    app.apply(&[&checkout(), &connected]).await;
    app.check("SELECT number, livemode FROM shop_orders ORDER BY 1", "acct_other:ada|t\nada|f")
        .await;
}

#[tokio::test]
async fn new_order_keys_find_old_orders_silently_and_until_then_nothing_is_stored() {
    let app = start().await;
    app.apply(&[&adas_order(json!({})), &order_charge()]).await;
    app.check("SELECT (SELECT count(*) FROM announced_orders) + count(*) FROM holdings WHERE holder_kind = 'attempt'", "0").await;
    assert_has(
        &app.try_sql("SELECT set_policy(order_keys => '{order_id}')").await.unwrap_err(),
        "unknown key order_id in order_keys",
    );
    app.sql("SELECT set_policy(order_keys => '{reference}')").await;
    app.until("SELECT number, status FROM shop_orders", "ada|paid").await;
    assert_eq!(app.news("number").await, "");
    app.check("SELECT catch_up('witness')", "1").await;
    assert_eq!(app.news("number").await, "shop_order.paid|NULL|ada");
    app.sql("SELECT set_policy(order_keys => '{metadata.order_id}')").await;
    app.until("SELECT count(*) FROM shop_orders", "0").await;
}

#[tokio::test]
async fn an_erased_buyers_order_keeps_its_money_and_loses_its_user() {
    let app = start().await;
    let order = adas_order(
        json!({"customer": "cus_1", "metadata": {"order_id": "1042", "user_id": "secret_name"}}),
    );
    app.apply(&[&signup(1), &order, &charged(1, "succeeded", 1000)]).await;
    assert_has(&app.news("number").await, "shop_order.paid|secret_name|1042");
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.apply(&[&order_refund(2, 1000)]).await;
    assert_has(&app.news("number").await, "shop_order.refunded|NULL|1042");
    let traces = "SELECT count(*) FROM (SELECT m::text FROM stored_messages m UNION ALL SELECT a::text FROM announced_orders a) t(text) WHERE text LIKE '%secret_name%'";
    app.check(traces, "0").await;
}

#[tokio::test]
async fn an_erased_buyer_can_order_again() {
    let app = start().await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.apply(&[
        &adas_order(with(numbered(), json!({"customer": "cus_1"}))),
        &charged(1, "succeeded", 1000),
    ])
    .await;
    assert_eq!(app.news("number,captured").await, "shop_order.paid|NULL|ada 1000");
    app.check("SELECT metadata FROM checkouts", "{}").await;
}

#[tokio::test]
async fn an_order_from_before_since_is_news_when_it_is_paid_and_not_when_it_is_edited() {
    let app = App::start("sources.stripe.since = '2026-01-01T00:00:01Z'").await;
    app.witness("tallyhook.shop_order.*").await;
    let edit = after(
        json!({"description": null}),
        event(
            "evt_ch",
            "charge.updated",
            5,
            charge(with(numbered(), json!({"payment_intent": "pi_1"}))),
        ),
    );
    app.apply(&[&edit]).await;
    assert_eq!(app.news("number").await, "");
    app.apply(&[&intent(6, "succeeded", "succeeded", json!({}))]).await;
    app.until(
        "SELECT message ->> 'type', message ->> 'previous_status' FROM seen",
        "tallyhook.shop_order.paid|NULL",
    )
    .await;
}

#[tokio::test]
async fn while_old_orders_are_being_found_a_refund_does_not_pay_for_one_again() {
    let app = start().await;
    app.apply(&[&adas_order(json!({})), &order_charge()]).await;
    app.settle().await;
    app.sql("UPDATE stored_policy SET order_keys = '{reference}'").await;
    // The search waits for nobody, so a row that is locked stays.
    let mut search = None;
    while search.is_none() {
        app.sql("INSERT INTO stale_sales VALUES ('stripe', 'zzz') ON CONFLICT DO NOTHING").await;
        let mut held = app.hold("SELECT").await;
        let locked = sqlx::query("SELECT FROM tallyhook.stale_sales FOR UPDATE")
            .fetch_optional(&mut *held)
            .await
            .unwrap();
        search = locked.map(|_| held);
    }
    app.apply(&[&renamed(2, &[checkout()])[0], &order_refund(1, 300)]).await;
    let heard = "SELECT message #>> '{object,number}', message ->> 'type' FROM seen ORDER BY 1";
    app.until(heard, "ada|tallyhook.shop_order.changed\nada2|tallyhook.shop_order.paid").await;
}

#[tokio::test]
async fn a_payment_that_is_given_another_number_fails_its_first_order() {
    let app = start().await;
    let payment = |second, name, number| {
        event(
            &format!("evt_{second}"),
            name,
            second,
            charge(json!({"metadata": {"order_id": number}})),
        )
    };
    app.apply(&[&payment(0, "charge.succeeded", "1042")]).await;
    app.settle().await;
    app.apply(&[&payment(1, "charge.updated", "1043")]).await;
    app.until("SELECT string_agg(concat(message #>> '{object,number}', ' ', message #>> '{object,status}'), ', ' ORDER BY message #>> '{object,number}', n) FROM seen",
        "1042 paid, 1042 failed, 1043 paid").await;
}

#[tokio::test]
async fn an_invoice_that_is_not_yet_tied_to_its_payment_is_not_a_second_one() {
    let app = start().await;
    let invoice = json!({"object": "invoice", "id": "in_1", "status": "paid", "amount_due": 1000, "amount_paid": 1000, "currency": "usd", "created": EPOCH});
    app.apply(&[
        &intent(1, "succeeded", "succeeded", numbered()),
        &event("evt_in", "invoice.paid", 2, with(invoice, numbered())),
    ])
    .await;
    let row = "SELECT captured, payments, paid_twice, uncertain FROM shop_orders";
    app.check(row, "1000|1|f|t").await;
    app.apply(&[&adas_order(json!({"invoice": "in_1"}))]).await;
    app.check(row, "1000|1|f|f").await;
}

#[tokio::test]
async fn a_rebuild_mends_an_old_captured_checkout_and_tells_nobody() {
    let app = start().await;
    app.apply(&[&unpaid_checkout(), &hold(), &charged(2, "captured", 1000)]).await;
    app.until("SELECT status FROM checkouts", "paid").await;
    app.settle().await;
    // As the previous release left it.
    app.sql("DELETE FROM processed_events WHERE event_id LIKE 'fetched%'; DELETE FROM events WHERE type = 'inferred.checkout';
        DELETE FROM stored_objects WHERE kind = 'checkout'; SELECT add_queue('old', 'became.*, changed.*, tallyhook.purchase.*')").await;
    app.run(&["rebuild"]).await.success();
    app.drain().await;
    app.until("SELECT status FROM checkouts", "paid").await;
    app.settle().await;
    assert_eq!(app.consume("old").await, Vec::<Value>::new());
}

#[tokio::test]
async fn each_unit_of_a_paypal_order_pays_for_its_own_number() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    shop.sql("SELECT set_policy(order_keys => '{metadata.invoice_id}')").await;
    for (number, value) in [("1042", "10.00"), ("1043", "5.00")] {
        let capture = json!({
            "id": format!("C{number}"), "status": "COMPLETED", "invoice_id": number, "amount": {"value": value, "currency_code": "USD"},
            "supplementary_data": {"related_ids": {"order_id": "O1"}},
        });
        let time = chrono::Utc::now();
        shop.hear(&[&json!({"id": number, "event_type": "PAYMENT.CAPTURE.COMPLETED", "resource_type": "capture", "create_time": time, "resource": capture})]).await;
    }
    shop.check(
        "SELECT number, status, captured FROM shop_orders ORDER BY 1",
        "1042|paid|1000\n1043|paid|500",
    )
    .await;
}

#[tokio::test]
async fn an_order_by_its_number_and_a_purchase_by_its_payment_read_few_rows() {
    let app = start().await;
    send_all(
        &app.server,
        "stripe",
        encode((0..600).flat_map(|number| renamed(number, &[checkout(), order_charge()]))),
    )
    .await;
    app.drain().await;
    app.settle().await;
    app.sql("ANALYZE").await;
    for question in [
        "SELECT * FROM shop_orders WHERE number = 'ada7'",
        "SELECT * FROM purchases WHERE payment_id = 'ch_7x1'",
    ] {
        assert_eq!(app.sql(question).await.lines().count(), 1);
        let rows = app.rows_read(question).await;
        assert!(rows < 100, "{question} read {rows} rows");
    }
}
