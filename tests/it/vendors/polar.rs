//! Polar, as its own sources describe it.

use crate::support::*;

/// `changes` are to an object that last changed at that second.
fn polar(name: &str, second: u8, changes: Value) -> Value {
    let at = format!("2026-01-01T00:00:{second:02}Z");
    let object = json!({
        "created_at": "2026-01-01T00:00:00Z", "modified_at": at, "customer_id": "c1", "currency": "usd",
        "product_id": "p1", "metadata": {"user_id": "ada"},
    });
    json!({"type": name, "timestamp": at, "data": with(object, changes)})
}

fn paid(id: &str, total: i64, changes: Value) -> Value {
    let order =
        json!({"id": id, "status": "paid", "paid": true, "total_amount": total, "tax_amount": 0});
    polar("order.paid", 1, with(order, changes))
}

async fn with_api() -> (Seller, FakeApi) {
    let api = FakeApi::start(Processor::named("polar")).unwrap();
    let seller = Seller::start(Processor::named("polar"), &api_settings("polar", &api)).await;
    seller.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    (seller, api)
}

#[tokio::test]
async fn a_sweep_works_after_any_version_is_removed_and_an_unknown_dispute_counts() {
    let (seller, api) = with_api().await;
    api.twist(|call| call.headers.contains_key("polar-version").then_some(Twist::Refuse(404, &[])));
    seller.hear(&[&paid("o1", 1000, json!({}))]).await;
    let dispute =
        json!({"id": "d1", "order_id": "o1", "status": "not_invented_yet", "amount": 1000});
    put(&api, "", "disputes", polar("", 2, dispute)["data"].take());
    seller.reconcile().await;
    seller.until("SELECT status FROM purchases", "disputed").await;
}

#[tokio::test]
async fn units_count_as_seats_do() {
    let seller = Seller::start(Processor::named("polar"), "").await;
    let subscription = json!({"id": "s1", "status": "active", "seats": null, "units": 12});
    let order = paid("o1", 700, json!({"seats": null, "units": 7}));
    seller.hear(&[&polar("subscription.active", 1, subscription), &order]).await;
    seller.check("SELECT quantity FROM grants ORDER BY 1", "7\n12").await;
}

#[tokio::test]
async fn amounts_have_polars_own_decimals() {
    let seller = Seller::start(Processor::named("polar"), "").await;
    for currency in ["isk", "ugx", "mga", "jpy"] {
        seller.hear(&[&paid(currency, 250_000, json!({"currency": currency}))]).await;
    }
    let report = seller.run(&["report", "--month", "2026-01", "--test", "--csv"]).await.success();
    for line in ["isk,2500.00,", "ugx,2500.00,", "mga,250000,", "jpy,250000,"] {
        assert_has(&report, line);
    }
}

/// Of 6,000, with 1,000 of tax, the customer's balance pays half.
fn half_from_the_balance() -> Value {
    paid(
        "o1",
        6000,
        json!({"tax_amount": 1000, "applied_balance_amount": -3000, "due_amount": 3000}),
    )
}

const TAXES: &str = "SELECT gross, tax FROM balance_entries ORDER BY gross DESC";

#[tokio::test]
async fn all_of_an_orders_tax_comes_out_of_its_charge() {
    let seller = Seller::start(Processor::named("polar"), "").await;
    seller.hear(&[&half_from_the_balance()]).await;
    seller.check(TAXES, "3000|1000").await;
}

#[tokio::test]
async fn each_refund_gives_back_the_tax_that_it_states() {
    let seller = Seller::start(Processor::named("polar"), "").await;
    let refund = |second: u8, amount: i64, tax: i64| {
        let refund = json!({"id": second, "order_id": "o1", "status": "succeeded", "amount": amount, "tax_amount": tax});
        polar("refund.created", second, refund)
    };
    seller.hear(&[&half_from_the_balance(), &refund(2, 500, 100), &refund(3, 1500, 900)]).await;
    seller.check(TAXES, "3000|1000\n-600|-100\n-2400|-900").await;
}

#[tokio::test]
async fn an_order_too_small_to_charge_is_booked_once_with_the_next() {
    let seller = Seller::start(Processor::named("polar"), "").await;
    let next = paid("o2", 1000, json!({"applied_balance_amount": 30, "due_amount": 1030}));
    seller.hear(&[&paid("o1", 30, json!({"due_amount": 30})), &next]).await;
    seller.check("SELECT payment_id, amount FROM ledger", "o2|1030").await;
}
