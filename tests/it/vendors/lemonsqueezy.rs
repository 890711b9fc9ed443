//! Lemon Squeezy, as its own sources describe it.

use crate::support::*;

/// Customer 1 makes it at that second.
fn order(id: u8, second: u8, changes: Value) -> Value {
    let at = format!("2026-01-01T00:00:{second:02}.000000Z");
    let attributes = json!({
        "customer_id": 1, "status": "paid", "currency": "USD", "total": 1500, "tax": 0, "created_at": at, "updated_at": at,
        "first_order_item": {"product_id": 3, "variant_id": 4, "price_id": 5},
    });
    let data =
        json!({"type": "orders", "id": id.to_string(), "attributes": with(attributes, changes)});
    json!({"meta": {"event_name": "order_created", "test_mode": true}, "data": data})
}

#[tokio::test]
async fn every_amount_is_in_hundredths() {
    let seller = Seller::start(Processor::named("lemonsqueezy"), "").await;
    let won = order(2, 2, json!({"currency": "KRW", "total": 2_100_000}));
    seller.hear(&[&order(1, 1, json!({})), &won]).await;
    let report = seller.run(&["report", "--month", "2026-01", "--test", "--csv"]).await.success();
    assert_has(&report, "usd,15.00,");
    assert_has(&report, "krw,21000.00,");
}

#[tokio::test]
async fn a_customer_has_the_email_of_their_newest_sale_in_any_order() {
    let old = json!({"user_email": "old@example.com"});
    let refunded = json!({"status": "refunded", "updated_at": "2026-01-02T00:00:00Z"});
    let events = [
        order(1, 1, old.clone()),
        order(2, 2, json!({"user_email": "new@example.com"})),
        order(1, 1, with(old, refunded)),
    ];
    for sequence in [[0, 1, 2], [1, 2, 0]] {
        let seller = Seller::start(Processor::named("lemonsqueezy"), "").await;
        seller.hear(&sequence.map(|at| &events[at])).await;
        seller.check("SELECT email FROM customers", "new@example.com").await;
    }
}

#[tokio::test]
async fn an_error_with_the_status_200_does_not_settle_what_an_order_sold() {
    let api = FakeApi::start(Processor::named("lemonsqueezy")).unwrap();
    let seller =
        Seller::start(Processor::named("lemonsqueezy"), &api_settings("lemonsqueezy", &api)).await;
    seller.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    let order = order(1, 1, json!({}));
    put(&api, "", "orders", order["data"].clone());
    put(
        &api,
        "",
        "prices",
        json!({"type": "prices", "id": "5", "attributes": {"category": "one_time"}}),
    );
    let busy = || Twist::Answer(json!({"message": "Busy"}));
    api.twist(move |call| call.path.contains("prices").then(busy));
    seller.hear(&[&order]).await;
    seller.until("SELECT last_error LIKE '%not the object%' FROM fetches", "t").await;
    api.twist(|_| None);
    seller.until("SELECT status, uncertain FROM purchases", "paid|f").await;
}
