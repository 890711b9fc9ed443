//! Paystack, as its own sources describe it.

use crate::support::*;

const AT: &str = "2026-01-01T00:00:00.000Z";

fn paystack(name: &str, object: &Value, status: &str) -> Value {
    let customer = json!({"customer_code": "CUS_1", "email": "ada@example.com"});
    let common =
        json!({"domain": "live", "status": status, "currency": "NGN", "customer": customer});
    json!({"event": name, "data": with(common, object.clone())})
}

async fn hear(app: &App, events: impl IntoIterator<Item = Value>) {
    for event in events {
        send_all(&app.server, "paystack", encode([event])).await;
        app.drain().await;
    }
}

#[tokio::test]
async fn a_charge_makes_a_payment_and_its_dispute_names_it() {
    let app = App::start(&source("paystack")).await;
    app.witness("became.*").await;
    let charge = json!({"id": 71, "amount": 5000, "reference": "order-1", "metadata": 0, "created_at": AT, "paid_at": AT});
    let dispute = json!({"id": 8, "refund_amount": 2000, "transaction": {"id": 71}, "created_at": AT, "updated_at": AT});
    hear(
        &app,
        [
            paystack("charge.success", &charge, "success"),
            paystack("charge.dispute.create", &dispute, "pending"),
        ],
    )
    .await;
    let payment =
        "SELECT id, status, customer_id, currency, amount_captured, uncertain FROM payments";
    app.check(payment, "71|success|CUS_1|ngn|5000|f").await;
    app.check("SELECT payment_id, amount FROM disputes", "71|2000").await;
    app.until(
        "SELECT message ->> 'type' FROM seen ORDER BY n",
        "became.payment.success\nbecame.dispute.pending",
    )
    .await;
}

#[tokio::test]
async fn objects_with_no_clock_end_in_their_last_status_in_any_order() {
    let app = App::start(&source("paystack")).await;
    // Each id has its number in the place of `#`.
    for (kind, object, life) in [
        (
            "subscription",
            json!({"subscription_code": "SUB_#", "created_at": AT}),
            [("create", "active"), ("not_renew", "non-renewing"), ("disable", "complete")],
        ),
        (
            "invoice",
            json!({"invoice_code": "INV_#", "amount": 5000, "created_at": AT}),
            [("create", "pending"), ("payment_failed", "failed"), ("update", "success")],
        ),
        (
            "refund",
            json!({"transaction_reference": "order-#", "amount": "700"}),
            [("pending", "pending"), ("processing", "processing"), ("processed", "processed")],
        ),
    ] {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for (number, order) in orders.into_iter().enumerate() {
            let object = parse(&object.to_string().replace('#', &number.to_string()));
            let event = |(action, status)| paystack(&format!("{kind}.{action}"), &object, status);
            hear(&app, order.map(|at| event(life[at]))).await;
        }
        let rows = format!("SELECT status, uncertain, count(*) FROM {kind}s GROUP BY 1, 2");
        app.check(&rows, &format!("{}|f|6", life[2].1)).await;
    }
    app.check("SELECT DISTINCT amount FROM refunds", "700").await;
    app.check("SELECT DISTINCT amount_paid FROM invoices", "5000").await;
    assert_has(&app.run(&["rebuild", "--dry-run"]).await.success(), "0 objects would change");
}

#[tokio::test]
async fn an_event_that_cannot_be_placed_leaves_its_row_uncertain() {
    let app = App::start(&source("paystack")).await;
    let object = json!({"subscription_code": "SUB_1", "created_at": AT});
    let events = [("subscription.not_renew", "non-renewing"), ("subscription.enable", "active")];
    hear(&app, events.map(|(name, status)| paystack(name, &object, status))).await;
    app.check("SELECT status, uncertain FROM subscriptions", "active|t").await;
}

#[tokio::test]
async fn erasure_finds_a_mandate_and_a_refund_that_names_only_its_payment() {
    let app = App::start(&source("paystack")).await;
    let charge = json!({"id": 71, "amount": 5000, "reference": "order-1", "paid_at": AT});
    let refund = json!({"transaction_reference": "order-1", "amount": 700, "customer": {"email": "ada@example.com"}});
    let mandate = json!({"customer": {"code": "CUS_1", "email": "ada@example.com"}});
    let events = [
        paystack("refund.processed", &refund, "processed"),
        paystack("charge.success", &charge, "success"),
        paystack("direct_debit.authorization.active", &mandate, "active"),
    ];
    hear(&app, events).await;
    let kept = "SELECT (SELECT count(*) FROM events WHERE payload::text LIKE '%ada@%'), count(*) FROM objects WHERE data::text LIKE '%ada@%'";
    app.check(kept, "3|2").await;
    app.sql("SELECT erase('paystack', 'CUS_1')").await;
    app.check(kept, "0|0").await;
}
