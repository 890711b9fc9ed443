//! Paddle, as its own sources describe it.

use crate::support::*;

#[tokio::test]
async fn a_simulated_event_is_never_live_money() {
    let sale = |id| paddle_event("transaction.completed", 1, paddle_sale(id, "completed"));
    let events = [sale("txn_real"), with(sale("txn_demo"), json!({"event_id": "ntfsimevt_1"}))];
    for (settings, booked) in
        [("", "txn_demo|f\ntxn_real|t"), ("sources.paddle.livemode = true", "txn_real|t")]
    {
        let app = App::start(&(source("paddle") + settings)).await;
        send_all(&app.server, "paddle", encode(events.clone())).await;
        app.drain().await;
        app.check("SELECT payment_id, livemode FROM ledger ORDER BY 1", booked).await;
    }
}

#[tokio::test]
async fn check_does_not_pass_a_destination_that_gets_only_simulations() {
    let api = FakeApi::start(Processor::PADDLE).unwrap();
    let database = Database::migrated(&(source("paddle") + &api_settings("paddle", &api))).await;
    for (traffic, finding) in [
        ("platform", "sends every event"),
        ("all", "sends every event"),
        ("simulation", "gets only simulated events"),
    ] {
        let destination = json!({
            "id": "ntfset_1", "destination": "https://example.com/webhooks/paddle", "active": true,
            "traffic_source": traffic, "subscribed_events": [{"name": "*"}],
        });
        put(&api, "", "notification-settings", destination);
        assert_has(&database.run(&["check"]).await.out, finding);
    }
}

fn adjustment(second: i64, action: &str, status: &str) -> Value {
    let adjustment = json!({
        "id": format!("adj_{action}"), "action": action, "status": status, "transaction_id": "txn_1",
        "currency_code": "EUR", "totals": {"total": "12000"},
    });
    paddle_event("adjustment.updated", second, adjustment)
}

#[tokio::test]
async fn an_adjustment_that_is_new_to_us_fails_safe() {
    let seller = Seller::start(Processor::PADDLE, "").await;
    let price = json!({"id": "pri_1", "product_id": "pro_1", "billing_cycle": null});
    let order =
        json!({"items": [{"quantity": 1, "price": price}], "custom_data": {"user_id": "ada"}});
    let sale =
        paddle_event("transaction.completed", 1, with(paddle_sale("txn_1", "completed"), order));
    seller
        .hear(&[
            &sale,
            &adjustment(2, "credit", "approved"),
            &adjustment(3, "clawback", "approved"),
        ])
        .await;
    let doubts = "SELECT id, uncertain FROM objects WHERE kind = 'adjustment' ORDER BY id";
    seller.check(doubts, "adj_clawback|t\nadj_credit|f").await;
    seller.check("SELECT status FROM purchases", "paid").await;
    seller.hear(&[&adjustment(4, "chargeback", "not_invented_yet")]).await;
    seller.check("SELECT status FROM purchases", "disputed").await;
}
