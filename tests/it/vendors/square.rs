//! Square, as its own sources describe it.

use super::paypal::scripted_api;
use crate::support::*;

fn usd(amount: i64) -> Value {
    json!({"amount": amount, "currency": "USD"})
}

fn told(kind: &str, second: u8, object: Value) -> Value {
    let at = format!("2026-01-01T00:00:0{second}Z");
    let data = json!({"type": kind, "object": {kind: with(object, json!({"created_at": "2026-01-01T00:00:00Z", "updated_at": at}))}});
    json!({"event_id": fastrand::u64(..).to_string(), "type": format!("{kind}.updated"), "created_at": at, "data": data})
}

fn completed(id: &str, amount: i64, more: Value) -> Value {
    with(json!({"id": id, "status": "COMPLETED", "amount_money": usd(amount)}), more)
}

#[tokio::test]
async fn the_balance_has_only_what_the_seller_is_paid() {
    let shop = Seller::start(Processor::named("square"), "").await;
    let fees = |own, app| json!({"processing_fee": [{"amount_money": usd(own)}], "app_fee_money": usd(app)});
    let gift_card = json!({"card_details": {"card": {"card_brand": "SQUARE_GIFT_CARD"}}});
    shop.hear(&[
        &told("payment", 1, completed("app", 2000, fees(90, 200))),
        &told("refund", 2, completed("back", 1000, fees(-30, 100))),
        &told("payment", 1, completed("early", 2000, json!({"app_fee_money": usd(200)}))),
        &told("payment", 1, completed("gift", 2000, gift_card.clone())),
        &told("refund", 2, completed("to_gift", 500, json!({"destination_details": gift_card}))),
    ])
    .await;
    shop.check(
        "SELECT id, gross, net FROM balance_entries ORDER BY 1",
        "app|2000|1710\nback|-1000|-870\nearly|2000|NULL",
    )
    .await;
}

#[tokio::test]
async fn a_dispute_withholds_a_purchase_unless_it_is_an_inquiry_or_is_won() {
    let shop = Seller::start(Processor::named("square"), "").await;
    shop.hear(&[&told("payment", 0, completed("p1", 900, json!({"order_id": "o1"})))]).await;
    for (second, state, purchase) in [
        (1, "INQUIRY_PROCESSING", "paid"),
        (2, "PROCESSING", "disputed"),
        (3, "A_NEW_STATE", "disputed"),
        (4, "WON", "paid"),
    ] {
        let dispute = json!({"id": "d1", "state": state, "amount_money": usd(900), "disputed_payment": {"payment_id": "p1"}});
        shop.hear(&[&told("dispute", second, dispute)]).await;
        shop.check("SELECT status FROM purchases", purchase).await;
    }
}

#[tokio::test]
async fn an_invoice_in_a_new_status_is_still_owed() {
    let shop = Seller::start(Processor::named("square"), "").await;
    shop.hear(&[&told("subscription", 0, json!({"id": "s1", "status": "ACTIVE"}))]).await;
    for (version, status, standing) in
        [(1, "UNPAID", "failing"), (2, "A_NEW_STATUS", "failing"), (3, "PAID", "active")]
    {
        let invoice =
            json!({"id": "i1", "subscription_id": "s1", "status": status, "version": version});
        shop.hear(&[&told("invoice", version, invoice)]).await;
        shop.check("SELECT standing FROM stored_objects WHERE id = 's1'", standing).await;
    }
}

/// An account with a payment at each of two locations. The one that is listed first gets this reply.
async fn seller_where(status: u16, reply: Value) -> Seller {
    let api = scripted_api("square", move |path, query| match path {
        "/v2/merchants/me" => (200, json!({"merchant": {"id": "M1"}})),
        "/v2/locations" => (200, json!({"locations": [{"id": "open"}, {"id": "odd"}]})),
        "/v2/payments" if query["location_id"] == "odd" => (status, reply.clone()),
        "/v2/payments" => (200, json!({"payments": [completed("p1", 900, json!({}))]})),
        _ => (200, json!({})),
    });
    Seller::start(Processor::named("square"), &api.await).await
}

#[tokio::test]
async fn a_location_that_is_empty_or_refused_does_not_end_a_list() {
    for (status, reply) in [(200, json!({})), (403, json!({"errors": [{"code": "FORBIDDEN"}]}))] {
        let shop = seller_where(status, reply).await;
        shop.run(&["backfill"]).await;
        shop.until("SELECT id FROM payments", "p1").await;
    }
}

#[tokio::test]
async fn neither_an_error_nor_a_missing_permission_passes_for_an_empty_list() {
    for (status, reply, error) in [
        (200, json!({"errors": [{"code": "INTERNAL_SERVER_ERROR"}], "payments": []}), "has errors"),
        (200, json!({"message": "Try later"}), "no list `payments`"),
        (403, json!({"errors": [{"code": "INSUFFICIENT_SCOPES"}]}), "lacks a permission"),
    ] {
        assert_has(&seller_where(status, reply).await.run(&["backfill"]).await.failure(), error);
    }
}

#[tokio::test]
async fn a_merged_customer_has_the_user_of_the_old_ones_and_each_subscription_keeps_its_own() {
    let shop = Seller::start(Processor::named("square"), "").await;
    let subscribed = |id: &str, second, customer: &str| {
        told(
            "subscription",
            second,
            json!({"id": id, "status": "ACTIVE", "customer_id": customer, "plan_variation_id": "V", "version": second}),
        )
    };
    let merged = |id: &str, from: Value| {
        let mut event = told("customer", 2, json!({"id": id}));
        event["data"]["object"]["event_context"] =
            json!({"merge": {"from_customer_ids": from, "to_customer_id": id}});
        event
    };
    shop.sql("SELECT link_user(id, 'square', id) FROM unnest('{ada,bob,eve}'::text[]) id").await;
    shop.hear(&[
        &merged("one_user", json!(["ada", "nobody"])),
        &subscribed("new", 3, "one_user"),
        &subscribed("bobs", 1, "bob"),
        &subscribed("eves", 1, "eve"),
        &subscribed("bobs", 3, "two_users"),
        &subscribed("eves", 3, "two_users"),
        &subscribed("whose", 3, "two_users"),
        &merged("two_users", json!(["bob", "eve"])),
    ])
    .await;
    shop.check(
        "SELECT id, user_id FROM grants ORDER BY 1",
        "bobs|bob\neves|eve\nnew|ada\nwhose|NULL",
    )
    .await;
}
