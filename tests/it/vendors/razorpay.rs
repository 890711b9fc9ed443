//! Razorpay, as its own sources describe it.

use super::paypal::scripted_api;
use crate::support::*;

fn payment(status: &str) -> Value {
    json!({
        "id": "pay_1", "entity": "payment", "status": status, "captured": true, "amount": 700, "currency": "INR",
        "order_id": "order_1", "notes": {"user_id": "42", "product_id": "course"},
    })
}

fn told(name: &str, second: i64, entity: Value) -> Value {
    let kind = entity["entity"].as_str().unwrap().to_owned();
    json!({"event": name, "created_at": EPOCH + second, "payload": {kind: {"entity": entity}}})
}

#[tokio::test]
async fn a_payment_is_booked_by_its_status_and_not_by_its_flag() {
    let shop = Seller::start(Processor::named("razorpay"), "").await;
    let found = "SELECT status, amount_captured, (SELECT count(*) FROM ledger), (SELECT count(*) FROM purchases) FROM payments";
    for (second, status, expected) in [
        (0, "failed", "failed|0|0|0"),
        (1, "authorized", "authorized|0|0|0"),
        (2, "captured", "captured|700|1|1"),
    ] {
        shop.hear(&[&told(&format!("payment.{status}"), second, payment(status))]).await;
        shop.check(found, expected).await;
    }
}

#[tokio::test]
async fn a_dispute_withholds_a_purchase_unless_it_is_an_inquiry_or_is_over() {
    let shop = Seller::start(Processor::named("razorpay"), "").await;
    let mut paid = told("order.paid", 0, payment("captured"));
    paid["payload"]["order"] =
        json!({"entity": {"id": "order_1", "status": "paid", "amount": 700}});
    shop.hear(&[&paid]).await;
    for (second, phase, status, purchase) in [
        (1, "retrieval", "open", "paid"),
        (2, "chargeback", "open", "disputed"),
        (3, "chargeback", "a_new_status", "disputed"),
        (4, "chargeback", "won", "paid"),
    ] {
        let dispute = json!({
            "id": "disp_1", "entity": "dispute", "payment_id": "pay_1", "phase": phase, "status": status, "amount": 700,
            "amount_deducted": 0, "currency": "INR",
        });
        shop.hear(&[&told("payment.dispute.under_review", second, dispute)]).await;
        shop.check("SELECT status FROM purchases", purchase).await;
    }
}

/// An account with one payment, whose paths that begin with `odd` all get this reply.
async fn seller_where(odd: &'static str, status: u16) -> Seller {
    let api = scripted_api("razorpay", move |path, _| {
        let items = Vec::from_iter((path == "/v1/payments").then(|| payment("captured")));
        match path.starts_with(odd) {
            true => (status, json!({"error": {"description": "No"}})),
            false if path == "/v1/orders/order_1" => {
                (200, json!({"id": "order_1", "status": "paid", "amount": 700}))
            }
            false => (200, json!({"entity": "collection", "count": items.len(), "items": items})),
        }
    });
    Seller::start(Processor::named("razorpay"), &api.await).await
}

#[tokio::test]
async fn an_account_without_subscriptions_is_imported_and_a_bad_key_is_not_taken_for_one() {
    for status in [400, 401] {
        let shop = seller_where("/v1/subscriptions", status).await;
        shop.run(&["backfill"]).await.success();
        shop.until("SELECT id FROM payments", "pay_1").await;
    }
    assert_has(&seller_where("/", 401).await.run(&["backfill"]).await.failure(), "check `api_key`");
}

#[tokio::test]
async fn an_error_with_the_status_200_is_not_an_empty_list() {
    let shop = seller_where("/v1/refunds", 200).await;
    assert_has(&shop.run(&["backfill"]).await.failure(), "no list `items`");
}

#[test]
fn amounts_have_the_decimals_of_its_table() {
    let (_, razorpay) =
        tallyhook::internal::PROVIDERS.iter().find(|(name, _)| *name == "razorpay").unwrap();
    for (decimals, currencies) in [
        (0, "bif clp djf gnf isk jpy kmf krw pyg rwf ugx vnd vuv xaf xof xpf"),
        (2, "inr usd cve huf idr mga twd hrk sll"),
        (3, "bhd iqd jod kwd omr tnd"),
    ] {
        for currency in currencies.split(' ') {
            assert_eq!(razorpay.decimals(currency), decimals, "{currency}");
        }
    }
}

#[tokio::test]
async fn a_part_payment_buys_nothing_and_the_whole_is_one_purchase() {
    let shop = Seller::start(Processor::named("razorpay"), "").await;
    let found = "SELECT state, reason, can('42', 'course') FROM grants";
    shop.hear(&[&told("payment.captured", 0, payment("captured"))]).await;
    shop.check(found, "pending|paid_in_part|f").await;
    let mut paid = told("order.paid", 1, with(payment("captured"), json!({"id": "pay_2"})));
    paid["payload"]["order"] =
        json!({"entity": {"id": "order_1", "status": "paid", "amount": 1400}});
    shop.hear(&[&paid]).await;
    shop.check(found, "owned|bought|t").await;
}
