//! The messages about a failing payment, and the alert for a second subscription.

use crate::support::*;

fn invoice(second: i64, event_type: &str, status: &str) -> Value {
    let invoice = json!({
        "object": "invoice", "id": "in_1", "customer": "cus_1", "subscription": "sub_1", "status": status, "created": EPOCH + 10,
        "billing_reason": "subscription_cycle", "amount_due": 900, "currency": "eur", "hosted_invoice_url": "https://pay.example/in_1",
    });
    event(&format!("evt_in_{second}"), event_type, second, invoice)
}

#[tokio::test]
async fn each_run_of_failure_is_announced_once_and_so_is_its_end() {
    let app = shop("").await;
    app.witness("tallyhook.payment.*").await;
    let hear = async |events: &[Value], expected: &str| {
        app.apply(&Vec::from_iter(events)).await;
        assert_eq!(app.news("plan,amount,currency,grace_until,url").await, expected);
    };
    let status = |second, status| adas(second, status, json!({}));
    hear(&[status(0, "active"), invoice(10, "invoice.payment_failed", "open")], "").await;
    let about = "|ada|pro 900 eur 2026-01-08T00:00:10+00:00 https://pay.example/in_1";
    hear(&[status(10, "past_due")], &format!("payment.failed{about}")).await;
    hear(&[invoice(3 * DAY, "invoice.payment_failed", "open"), status(3 * DAY, "past_due")], "")
        .await;
    hear(&[status(9 * DAY, "unpaid")], "").await;
    hear(
        &[invoice(10 * DAY, "invoice.paid", "paid"), status(10 * DAY, "active")],
        &format!("payment.recovered{about}"),
    )
    .await;

    // The status alone is enough, and a recovery that was lost does not hide the next run.
    hear(&[status(31 * DAY, "past_due")], "payment.failed|ada|pro - - 2026-02-08T00:00:00+00:00 -")
        .await;
    let again = after(json!({"status": "active"}), status(59 * DAY, "past_due"));
    hear(&[again], "payment.failed|ada|pro - - 2026-03-08T00:00:00+00:00 -").await;
    app.run(&["rebuild"]).await.success();
    hear(&[status(70 * DAY, "canceled")], "").await;
}

#[tokio::test]
async fn two_subscriptions_to_one_plan_are_an_alert_until_one_is_cancelled() {
    let app = shop("").await;
    app.sql(
        "SELECT define_plan('more', '{prod_more}', limits => '{\"projects\": {\"each\": 10}}')",
    )
    .await;
    let add_on = |id| {
        adas(
            0,
            "active",
            json!({"id": id, "items": {"data": [{"price": {"id": "price_more", "product": "prod_more"}}]}}),
        )
    };
    let second =
        |at, changes| adas(at, "active", with(json!({"id": "sub_2", "metadata": {}}), changes));
    app.apply(&[
        &adas(0, "active", json!({})),
        &add_on("sub_3"),
        &add_on("sub_4"),
        &second(0, json!({})),
    ])
    .await;
    let listed = async |expected| {
        app.settle().await;
        app.check("SELECT user_id, plan FROM duplicate_subscriptions", expected).await;
        app.await_alerts(if expected.is_empty() { "" } else { "duplicate_subscription" }).await;
    };
    listed("").await;
    app.sql("SELECT link_user('ada', 'stripe', 'sub_2', 'subscription')").await;
    listed("ada|pro").await;
    app.apply(&[&second(1, json!({"cancel_at": now() + DAY}))]).await;
    listed("").await;
}
