//! The places where a processor's events say something other than they seem to.

use crate::support::*;

const GRANTS: &str = "SELECT kind, state, (until AT TIME ZONE 'UTC')::date, uncertain FROM grants WHERE user_id = '42' ORDER BY 1";
const TOTALS: &str =
    "SELECT kind, sum(amount) FROM ledger GROUP BY 1 HAVING sum(amount) <> 0 ORDER BY 1";

fn lemon(name: &str, r#type: &str, id: &str, attributes: Value) -> Value {
    let common = json!({"customer_id": 5, "test_mode": true, "created_at": "2026-01-01T00:00:00Z", "updated_at": "2026-01-01T00:00:00Z"});
    json!({"meta": {"event_name": name, "custom_data": {"user_id": 42}}, "data": {"type": r#type, "id": id, "attributes": with(common, attributes)}})
}

fn lemon_order(id: &str) -> Value {
    let item = json!({"product_id": 7, "variant_id": 77});
    lemon(
        "order_created",
        "orders",
        id,
        json!({"status": "paid", "total": 1200, "tax": 200, "currency": "USD", "first_order_item": item}),
    )
}

#[tokio::test]
async fn a_lemon_squeezy_order_that_starts_a_subscription_is_never_announced_as_a_purchase() {
    let shop = Seller::start(Processor::named("lemonsqueezy"), "").await;
    shop.sql("SELECT define_plan('pro', '{lemonsqueezy:77}')").await;
    shop.witness("tallyhook.purchase.*, became.*").await;
    let mut other = lemon_order("6");
    other["data"]["attributes"]["first_order_item"]["variant_id"] = json!(78);
    shop.hear(&[&lemon_order("5"), &other]).await;
    shop.settle().await;
    shop.check(GRANTS, "purchase|owned|NULL|t\npurchase|owned|NULL|t").await;

    let expired = json!({"status": "expired", "order_id": 5, "product_id": 7, "variant_id": 77});
    shop.hear(&[&lemon("subscription_expired", "subscriptions", "6", expired)]).await;
    shop.sql("UPDATE events SET processed_at = processed_at - interval '5 minutes'").await;
    let told = "SELECT message ->> 'type', message #>> '{object,id}' FROM seen ORDER BY n";
    shop.until(told, "became.order.paid|5\nbecame.order.paid|6\nbecame.subscription.expired|6\ntallyhook.purchase.paid|6:1").await;
    shop.check(GRANTS, "purchase|owned|NULL|f\nsubscription|ended|NULL|f").await;
    shop.check(
        "SELECT DISTINCT gross, fee, tax, net, customer_id FROM balance_entries",
        "1200|NULL|200|NULL|5",
    )
    .await;

    // One order's erasure reaches its copies, and not the subscription that has its number.
    shop.sql("SELECT erase('lemonsqueezy', '6', 'order')").await;
    shop.check(
        "SELECT kind FROM objects WHERE id = '6' AND data IS NULL ORDER BY 1",
        "invoice\norder\npayment",
    )
    .await;
}

#[tokio::test]
async fn a_lemon_squeezy_order_of_a_product_that_recurs_gives_one_period_at_most() {
    let subscription =
        json!({"status": "active", "order_id": 5, "product_id": 7, "variant_id": 77});
    let events =
        [lemon_order("6"), lemon("subscription_created", "subscriptions", "9", subscription)];
    for order in [[0, 1], [1, 0]] {
        let shop = Seller::start(Processor::named("lemonsqueezy"), "").await;
        shop.hear(&order.map(|at| &events[at])).await;
        shop.until(
            "SELECT reason, until - period_start FROM grants WHERE kind = 'purchase'",
            "one_period|365 days",
        )
        .await;
    }
}

#[tokio::test]
async fn after_a_paypal_plan_change_a_payment_buys_the_new_plans_period() {
    for (old, new, until) in [("MONTH", "YEAR", "2025-03-01"), ("YEAR", "MONTH", "2024-04-01")] {
        let shop = Seller::start(Processor::named("paypal"), "").await;
        let cycles = json!([{"tenure_type": "REGULAR", "frequency": {"interval_unit": new, "interval_count": 1}}]);
        let began = if old == "YEAR" { "2023-03-01T10:00:00Z" } else { "2024-02-01T10:00:00Z" };
        let due = "2024-03-01T10:00:00Z";
        let subscription = |plan: &str, status: &str, paid: &str, next: Option<&str>| json!({"id": "I-1", "status": status, "plan_id": plan, "custom_id": "42", "billing_info": {"last_payment": {"time": paid}, "next_billing_time": next}});
        shop.hear(&[
            &paypal("BILLING.PLAN.CREATED", "01-01", json!({"id": new, "billing_cycles": cycles})),
            &paypal(
                "BILLING.SUBSCRIPTION.ACTIVATED",
                "02-01",
                subscription(old, "ACTIVE", began, Some(due)),
            ),
            &paypal(
                "BILLING.SUBSCRIPTION.UPDATED",
                "02-20",
                subscription(new, "ACTIVE", began, Some(due)),
            ),
            &paypal(
                "BILLING.SUBSCRIPTION.CANCELLED",
                "03-02",
                subscription(new, "CANCELLED", due, None),
            ),
        ])
        .await;
        shop.check(GRANTS, &format!("subscription|leaving|{until}|f")).await;
    }
}

fn paypal(name: &str, day: &str, resource: Value) -> Value {
    json!({"id": format!("WH-{name}-{day}"), "event_type": name, "create_time": format!("2024-{day}T12:00:00Z"), "resource": resource})
}

#[tokio::test]
async fn the_lines_of_its_order_do_not_swallow_a_subscriptions_message() {
    let shop = Seller::start(Processor::named("lemonsqueezy"), "").await;
    shop.sql("SELECT define_plan('pro', '{lemonsqueezy:77}')").await;
    shop.witness("tallyhook.access.*").await;
    let subscription = json!({"status": "active", "order_id": 5, "variant_id": 77});
    let subscription = lemon("subscription_created", "subscriptions", "9", subscription);
    shop.hear(&[&subscription, &lemon_order("5")]).await;
    shop.settle().await;
    // As under a backlog: the access is not announced yet, and its notice is in a later batch.
    shop.sql(
        "SELECT lock_announcer(); DELETE FROM announced_access;
         SELECT notice('lemonsqueezy', 'line_items', lines_id('5')); SELECT notice('lemonsqueezy', 'subscription', '9');
         SELECT announce(1)",
    )
    .await;
    shop.until(
        "SELECT count(*) FROM seen WHERE message ->> 'type' = 'tallyhook.access.granted'",
        "2",
    )
    .await;
}

fn lemon_invoice(id: &str, changes: Value) -> Value {
    let invoice = json!({"status": "paid", "subscription_id": 9, "total": 1200, "currency": "USD", "billing_reason": "renewal"});
    lemon("subscription_payment_success", "subscription-invoices", id, with(invoice, changes))
}

#[tokio::test]
async fn a_sweep_finds_a_second_refund_that_shows_only_on_a_first_invoice() {
    let api = FakeApi::start(Processor::named("lemonsqueezy")).unwrap();
    let shop =
        Seller::start(Processor::named("lemonsqueezy"), &api_settings("lemonsqueezy", &api)).await;
    let refunded = |amount: i64| {
        let at = chrono::Utc::now() - Duration::from_secs(900 - amount as u64);
        let changes = json!({"billing_reason": "initial", "status": "partial_refund", "refunded_amount": amount, "created_at": at, "updated_at": at});
        lemon_invoice("70", changes)
    };
    let subscription = json!({"status": "active", "order_id": 5});
    let subscription = lemon("subscription_created", "subscriptions", "9", subscription);
    shop.hear(&[&lemon_order("5"), &subscription, &refunded(100)]).await;
    put(&api, "", "subscription-invoices", refunded(300)["data"].take());
    shop.run(&["reconcile", "--source", "lemonsqueezy"]).await.success();
    shop.until(TOTALS, "payment|1200\nrefund|-300").await;
}

#[tokio::test]
async fn a_rebuild_keeps_the_custom_data_of_a_renewals_payment() {
    let shop = Seller::start(Processor::named("lemonsqueezy"), "").await;
    let mut refund =
        lemon_invoice("70", json!({"status": "refunded", "updated_at": "2026-01-02T00:00:00Z"}));
    refund["meta"]["custom_data"].take();
    shop.hear(&[&lemon_invoice("70", json!({})), &refund]).await;
    // These put the invoice and its payment into different transactions of the rebuild.
    let others = encode((8000..8250).map(|id| lemon_order(&id.to_string())));
    shop.sender().send_all(&*shop.endpoint.scheme, others, 8).await;
    shop.drain().await;
    shop.run(&["rebuild"]).await.success();
    shop.check(
        "SELECT metadata ->> 'user_id' FROM payments WHERE id = 'subscription_invoice_70'",
        "42",
    )
    .await;
}

#[tokio::test]
async fn a_cancelled_paypal_subscription_lasts_as_long_as_it_is_paid_for_or_says_that_it_guesses() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    shop.sql("SELECT define_plan('pro', '{PROD-1}')").await;
    let subscription = json!({
        "id": "I-1", "status": "CANCELLED", "plan_id": "P-1", "custom_id": "42", "status_update_time": "2024-03-20T00:00:00Z",
        "billing_info": {"last_payment": {"time": "2024-03-15T10:00:00Z"}},
    });
    shop.hear(&[&paypal("BILLING.SUBSCRIPTION.CANCELLED", "03-20", subscription)]).await;
    shop.check(GRANTS, "subscription|leaving|2024-04-15|t").await;
    let cycle = json!({"tenure_type": "REGULAR", "frequency": {"interval_unit": "YEAR", "interval_count": 1}});
    let plan = json!({"id": "P-1", "product_id": "PROD-1", "billing_cycles": [cycle]});
    shop.hear(&[&paypal("BILLING.PLAN.CREATED", "01-01", plan)]).await;
    shop.check(GRANTS, "subscription|leaving|2025-03-15|f").await;
    shop.check("SELECT can('42', 'pro', '2025-03-14'), can('42', 'pro', '2025-03-16')", "t|f")
        .await;
}

#[tokio::test]
async fn neither_a_suspension_nor_a_trial_lengthens_what_a_paypal_payment_buys() {
    let at = |day: &str| format!("2024-{day}T10:00:00Z");
    for (tenure, steps, until) in [
        (
            "REGULAR",
            [("01-01", "01-01", "02-01"), ("06-10", "01-01", "07-01"), ("07-05", "07-01", "")],
            "2024-08-01",
        ),
        (
            "TRIAL",
            [("01-01", "01-01", "01-08"), ("01-02", "01-01", "01-08"), ("01-10", "01-08", "")],
            "2024-01-15",
        ),
    ] {
        let shop = Seller::start(Processor::named("paypal"), "").await;
        for (changed, paid, due) in steps {
            let billing = json!({
                "last_payment": {"time": at(paid)}, "next_billing_time": (!due.is_empty()).then(|| at(due)),
                "cycle_executions": [{"tenure_type": tenure, "cycles_completed": 1}],
            });
            let status = if due.is_empty() { "CANCELLED" } else { "ACTIVE" };
            let subscription = json!({"id": "I-1", "status": status, "plan_id": "P-1", "custom_id": "42", "status_update_time": at(changed), "billing_info": billing});
            let name = if due.is_empty() { "CANCELLED" } else { "ACTIVATED" };
            shop.hear(&[&paypal(&format!("BILLING.SUBSCRIPTION.{name}"), changed, subscription)])
                .await;
        }
        shop.check(GRANTS, &format!("subscription|leaving|{until}|f")).await;
    }
}

fn razorpay(name: &str, entities: &[(&str, &Value)]) -> Value {
    let payload =
        Value::from_iter(entities.iter().map(|(kind, entity)| (*kind, json!({"entity": entity}))));
    json!({"event": name, "created_at": EPOCH, "contains": Vec::from_iter(entities.iter().map(|one| one.0)), "payload": payload})
}

#[tokio::test]
async fn what_a_razorpay_buyer_owns_is_said_by_the_order_the_link_or_the_invoice() {
    let shop = Seller::start(Processor::named("razorpay"), "").await;
    for (id, kind, status) in [("1", "order", "paid"), ("2", "payment_link", "partially_paid")] {
        let notes =
            |product: &str| json!({"user_id": "42", "product_id": format!("{product}_{id}")});
        let payment = json!({"id": format!("pay_{id}"), "status": "captured", "amount": 100, "currency": "INR", "order_id": format!("order_{id}"), "notes": notes("pro")});
        let holder =
            json!({"id": format!("{kind}_{id}"), "status": status, "notes": notes("basic")});
        let told = razorpay(&format!("{kind}.{status}"), &[(kind, &holder), ("payment", &payment)]);
        shop.hear(&[&razorpay("payment.captured", &[("payment", &payment)]), &told]).await;
    }
    let lines = json!([{"item_id": "item_3", "type": "invoice", "gross_amount": 100}]);
    let invoice = json!({"id": "inv_3", "status": "paid", "amount": 100, "currency": "INR", "notes": {"user_id": "42"}, "line_items": lines});
    shop.hear(&[&razorpay("invoice.paid", &[("invoice", &invoice)])]).await;
    for _ in 0..2 {
        shop.check(
            "SELECT product_id, state FROM grants ORDER BY 1",
            "basic_1|owned\nbasic_2|pending\nitem_3|owned",
        )
        .await;
        shop.run(&["rebuild"]).await.success();
    }
}

#[tokio::test]
async fn a_square_invoice_that_is_first_seen_partly_refunded_was_bought() {
    let shop = Seller::start(Processor::named("square"), "").await;
    let money = json!({"amount": 900, "currency": "USD"});
    let request = json!({"computed_amount_money": money, "total_completed_amount_money": money});
    let invoice = json!({"id": "inv_1", "order_id": "o_1", "status": "PARTIALLY_REFUNDED", "version": 3, "updated_at": "2026-01-01T00:00:00Z", "payment_requests": [request]});
    let data = json!({"type": "invoice", "id": "inv_1", "object": {"invoice": invoice}});
    shop.hear(&[&json!({"event_id": "1", "type": "invoice.refunded", "created_at": "2026-01-01T00:00:00Z", "data": data})]).await;
    shop.check("SELECT id FROM checkouts", "o_1").await;
}

#[tokio::test]
async fn polars_credit_for_a_downgrade_moves_no_money() {
    let (shop, at) = (Seller::start(Processor::named("polar"), "").await, "2026-01-01T00:00:00Z");
    let order = json!({"id": "o_1", "status": "paid", "paid": true, "currency": "usd", "total_amount": -9000, "tax_amount": -900,
        "due_amount": 0, "billing_reason": "subscription_update", "created_at": at, "modified_at": at});
    shop.hear(&[&json!({"type": "order.paid", "timestamp": at, "data": order})]).await;
    shop.check("SELECT amount_captured, uncertain FROM payments", "0|f").await;
    shop.check(TOTALS, "").await;
}

#[tokio::test]
async fn paypals_amounts_are_exact_or_a_dead_letter() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    let amounts = [
        ("0.1", "USD"),
        ("19.990", "USD"),
        ("1200", "JPY"),
        ("300", "HUF"),
        ("1.005", "USD"),
        ("1e3", "USD"),
        (".5", "USD"),
        ("1.-5", "USD"),
    ];
    for (number, (total, currency)) in amounts.into_iter().enumerate() {
        let sale = json!({"id": format!("S{number}"), "state": "completed", "amount": {"total": total, "currency": currency}});
        shop.hear(&[&paypal("PAYMENT.SALE.COMPLETED", &format!("01-1{number}"), sale)]).await;
    }
    shop.check("SELECT amount FROM ledger ORDER BY id", "10\n1999\n1200\n30000").await;
    shop.check("SELECT count(*) FROM dead_letters WHERE last_error LIKE '%amount.total%'", "4")
        .await;
}

#[tokio::test]
async fn polars_tax_and_balance_count_and_only_a_lost_dispute_does() {
    let api = FakeApi::start(Processor::named("polar")).unwrap();
    let shop = Seller::start(Processor::named("polar"), &api_settings("polar", &api)).await;
    let order = json!({
        "id": "o-1", "status": "paid", "paid": true, "currency": "usd", "total_amount": 1200, "tax_amount": 200, "due_amount": 600,
        "platform_fee_amount": 64, "platform_fee_currency": "usd", "product_id": "p-1", "customer": {"external_id": "42"},
        "created_at": "2026-01-01T00:00:00Z",
    });
    shop.hear(&[&json!({"type": "order.paid", "data": order})]).await;
    shop.check(GRANTS, "purchase|owned|NULL|f").await;
    for status in ["prevented", "won", "lost"] {
        let dispute = json!({"id": status, "status": status, "order_id": "o-1", "amount": 500, "tax_amount": 100, "currency": "usd"});
        put(&api, "", "disputes", dispute);
    }
    shop.reconcile().await;
    shop.check(
        "SELECT category, gross, fee, tax FROM balance_entries ORDER BY 2",
        "dispute|-600|NULL|-100\npayment|600|64|200",
    )
    .await;
    // The customer's balance paid the other half, and that has not gone back.
    shop.check("SELECT status, amount_returned FROM purchases", "paid|600").await;
}

#[tokio::test]
async fn squares_cash_is_in_the_ledger_and_not_in_its_balance() {
    let shop = Seller::start(Processor::named("square"), "").await;
    for tender in ["CARD", "CASH"] {
        let money = |amount| json!({"amount": amount, "currency": "USD"});
        let payment = json!({
            "id": tender, "status": "COMPLETED", "source_type": tender, "amount_money": money(1000), "total_money": money(1100),
            "processing_fee": [{"amount_money": money(62)}, {"amount_money": money(-2)}], "updated_at": "2026-01-01T00:00:00Z",
        });
        shop.hear(&[&json!({"event_id": tender, "type": "payment.updated", "data": {"type": "payment", "object": {"payment": payment}}})]).await;
    }
    shop.check(TOTALS, "payment|2200").await;
    shop.check("SELECT id, gross, fee, net FROM balance_entries", "CARD|1100|60|1040").await;
}

fn adyen(code: &str, reference: &str, second: u8, more: Value) -> Value {
    let item = json!({
        "eventCode": code, "pspReference": reference, "success": "true", "eventDate": format!("2026-01-01T00:00:0{second}Z"),
        "amount": {"value": 1000, "currency": "ISK"}, "originalReference": (reference != "P1").then_some("P1"),
    });
    json!({"live": "false", "notificationItems": [{"NotificationRequestItem": with(item, more)}]})
}

#[tokio::test]
async fn adyen_has_a_ledger_only_once_it_is_told_how_payments_are_captured() {
    let mut shop = Seller::start(Processor::named("adyen"), "").await;
    let plain: String = shop
        .endpoint
        .settings("adyen")
        .lines()
        .filter(|line| !line.contains("capture"))
        .map(|line| format!("{line}\n"))
        .collect();
    shop.app.restart(&plain).await;
    shop.witness("became.*, changed.*").await;
    shop.hear(&[
        &adyen("REFUND", "R1", 2, json!({"amount": {"value": 300, "currency": "ISK"}})),
        &adyen("AUTHORISATION", "P1", 1, json!({})),
    ])
    .await;
    shop.check("SELECT count(*) FROM objects", "0").await;
    assert_has(&shop.run(&["check"]).await.success(), "warn  source adyen: `capture` is not set");
    let report = async |shop: &Seller| {
        shop.run(&["report", "--test", "--month", "2026-01", "--csv"]).await.success()
    };
    assert_has(&report(&shop).await, "No ledger is kept");

    for (capture, totals) in [("manual", "refund|-300"), ("Automatic", "payment|1000\nrefund|-300")]
    {
        shop.app.restart(&format!("{plain}sources.adyen.capture = '{capture}'")).await;
        shop.until("SELECT sum(rebuilding) FROM health", "0").await;
        shop.check(TOTALS, totals).await;
    }
    shop.check("SELECT count(*) FROM seen", "0").await;
    assert_has(
        &report(&shop).await,
        "adyen,,isk,10.00,3.00,0.00,unknown,unknown,0.00,unknown,unknown",
    );

    // It may be recovered under the same reference, which would be taken for a duplicate.
    shop.hear(&[&adyen("CAPTURE_FAILED", "C1", 3, json!({}))]).await;
    shop.check("SELECT status, amount_captured, uncertain FROM payments", "capture_failed|0|t")
        .await;
    shop.hear(&[&adyen("CAPTURE", "C2", 4, json!({}))]).await;
    shop.check("SELECT status, amount_captured, uncertain FROM payments", "captured|1000|f").await;
}

#[tokio::test]
async fn a_payment_with_a_thousand_captures_in_one_second_adds_up() {
    let shop = Seller::start(Processor::named("adyen"), "").await;
    let capture = |number| {
        adyen(
            "CAPTURE",
            &format!("C{number}"),
            1,
            json!({"amount": {"value": 1, "currency": "ISK"}}),
        )
    };
    let events = (0..1000).map(capture).chain([adyen("AUTHORISATION", "P1", 0, json!({}))]);
    shop.sender().send_all(&*shop.endpoint.scheme, encode(events), 8).await;
    shop.drain().await;
    shop.check(
        "SELECT amount_captured, uncertain, (SELECT sum(amount) FROM ledger) FROM payments",
        "1000|f|1000",
    )
    .await;
}
