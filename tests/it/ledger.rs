//! Money: totals in any order, and when each entry took effect.

use crate::state::hold_in_every_order;
use crate::support::*;

fn refund(id: &str, amount: i64, status: &str) -> Value {
    json!({"object": "refund", "id": id, "charge": "ch_TEST", "amount": amount, "currency": "usd", "status": status, "created": EPOCH + 10})
}

fn dispute(status: &str, movements: &[(i64, i64, i64)]) -> Value {
    let movement = |(amount, fee, second): &(i64, i64, i64)| json!({"amount": amount, "fee": fee, "currency": "eur", "created": EPOCH + second});
    json!({
        "object": "dispute", "id": "dp_TEST", "charge": "ch_TEST", "amount": 1000, "currency": "usd",
        "status": status, "balance_transactions": Vec::from_iter(movements.iter().map(movement)),
    })
}

pub fn paid(changes: Value) -> Value {
    with(charge(changes), json!({"id": "ch_TEST"}))
}

pub fn history(steps: &[(&str, Value)]) -> Vec<Value> {
    let step = |((name, object), n): (&(&str, Value), i64)| {
        event(&format!("evt_TEST{n}"), name, n * 10, object.clone())
    };
    steps.iter().zip(0..).map(step).collect()
}

#[tokio::test]
async fn reversals_converge_in_every_order() {
    let scenario = |why: &str, steps: &[(&str, Value)], totals: Value| json!({"why": why, "events": history(steps), "expect": [{"ledger": "ch_TEST", "totals": totals}]});
    let succeeded = ("charge.succeeded", paid(json!({})));
    hold_in_every_order(&[
        scenario(
            "a late win",
            &[
                succeeded.clone(),
                ("charge.dispute.closed", dispute("lost", &[(-900, 1500, 10)])),
                ("charge.dispute.funds_reinstated", dispute("won", &[(-900, 1500, 10), (900, -1500, 20)])),
            ],
            json!({"payment": 1000}),
        ),
        scenario(
            "an inquiry moves no money",
            &[succeeded.clone(), ("charge.dispute.created", dispute("warning_needs_response", &[]))],
            json!({"payment": 1000}),
        ),
        scenario(
            "a debit that fails",
            &[("charge.pending", paid(json!({"status": "pending"}))), ("charge.failed", paid(json!({"status": "failed"})))],
            json!({}),
        ),
        scenario(
            "a refund is canceled, and another made",
            &[
                succeeded.clone(),
                ("charge.refunded", paid(json!({"amount_refunded": 400}))),
                ("refund.updated", refund("re_TEST1", 400, "canceled")),
                ("refund.created", with(refund("re_TEST2", 250, "succeeded"), json!({"created": EPOCH + 30}))),
            ],
            json!({"payment": 1000, "refund": -250}),
        ),
        scenario(
            "an old charge lists its refund",
            &[
                ("charge.refunded", paid(json!({"amount_refunded": 400, "refunds": {"data": [refund("re_TEST1", 400, "succeeded")]}}))),
                ("charge.refund.updated", refund("re_TEST1", 400, "succeeded")),
            ],
            json!({"payment": 1000, "refund": -400}),
        ),
    ])
    .await;
}

#[tokio::test]
async fn entries_are_dated_when_the_money_moved_and_never_change() {
    let app = App::start("").await;
    let lone = with(refund("re_lone", 70, "succeeded"), json!({"charge": null}));
    let events = history(&[
        ("charge.succeeded", paid(json!({"captured": false, "amount_captured": 0}))),
        ("charge.captured", paid(json!({}))),
        ("refund.updated", refund("re_1", 300, "succeeded")),
        ("refund.failed", refund("re_1", 300, "failed")),
        ("charge.dispute.created", dispute("needs_response", &[(-900, 1500, 35)])),
        ("refund.created", lone),
    ]);
    app.apply(&Vec::from_iter(&events)).await;
    app.check(
        &format!("SELECT payment_id, kind, amount, currency, extract(epoch FROM effective_at)::int - {EPOCH} FROM ledger ORDER BY id"),
        "ch_TEST|payment|1000|usd|10\nch_TEST|refund|-300|usd|10\nch_TEST|refund|300|usd|30\n\
         ch_TEST|dispute|-900|eur|35\nch_TEST|dispute_fee|-1500|eur|35\nre_lone|refund|-70|usd|10",
    )
    .await;
    for change in ["DELETE FROM ledger", "UPDATE ledger SET amount = 1", "TRUNCATE ledger"] {
        assert_has(&app.try_sql(change).await.unwrap_err(), "append-only");
    }
}
