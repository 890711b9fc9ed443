//! Values that a processor's payload does not state plainly: endings, links and implied statuses.

use crate::ledger::{history, paid};
use crate::state::hold_in_every_order;
use crate::support::*;

/// After these steps, the row `id` of `relation` has these columns.
fn row_has(why: &str, steps: &[(&str, Value)], relation: &str, id: &str, columns: Value) -> Value {
    let expect = json!([{"relation": relation, "where": {"id": id}, "rows": [columns]}]);
    json!({"why": why, "events": history(steps), "expect": expect})
}

fn held() -> Value {
    paid(json!({"captured": false, "amount_captured": 0}))
}

#[tokio::test]
async fn a_subscription_shows_when_it_ends_and_whether_it_is_paused() {
    let scenario = |why, changes, columns| {
        let base = with(
            subscription("sub_TEST", "active"),
            json!({"current_period_end": EPOCH + 60, "cancel_at_period_end": false}),
        );
        let steps = [("customer.subscription.updated", with(base, changes))];
        row_has(why, &steps, "subscriptions", "sub_TEST", columns)
    };
    hold_in_every_order(&[
        scenario(
            "cancelled in the portal, in flexible billing mode",
            json!({"cancel_at": EPOCH + 60}),
            json!({"cancel_at_period_end": true, "cancel_at": "2026-01-01T00:01:00+00:00", "paused": false}),
        ),
        scenario(
            "it ends after a later period",
            json!({"cancel_at": EPOCH + 120}),
            json!({"cancel_at_period_end": false, "cancel_at": "2026-01-01T00:02:00+00:00"}),
        ),
        scenario(
            "collection is paused",
            json!({"pause_collection": {"behavior": "void"}}),
            json!({"status": "active", "paused": true, "cancel_at": null}),
        ),
    ])
    .await;
}

#[tokio::test]
async fn endings_that_only_the_event_type_tells_show_in_any_order() {
    let setup = json!({"object": "checkout.session", "id": "cs_TEST", "mode": "setup", "status": "complete", "payment_status": "no_payment_required"});
    let card = json!({"object": "payment_method", "id": "pm_TEST"});
    let product = |created: i64| json!({"object": "product", "id": "prod_TEST", "created": EPOCH + created, "name": format!("made at {created}")});
    hold_in_every_order(&[
        row_has(
            "a saved card is no purchase",
            &[("checkout.session.completed", setup)],
            "checkouts",
            "cs_TEST",
            json!({"status": "saved"}),
        ),
        row_has(
            "an expired hold stays expired",
            &[("charge.succeeded", held()), ("charge.expired", held()), ("charge.updated", held())],
            "payments",
            "ch_TEST",
            json!({"status": "expired", "uncertain": false}),
        ),
        row_has(
            "a detached card",
            &[("payment_method.attached", card.clone()), ("payment_method.detached", card)],
            "objects",
            "pm_TEST",
            json!({"status": "detached"}),
        ),
        row_has(
            "an id that is made again is alive",
            &[
                ("product.created", product(0)),
                ("product.deleted", product(0)),
                ("product.created", product(20)),
            ],
            "products",
            "prod_TEST",
            json!({"deleted": false, "name": "made at 20"}),
        ),
    ])
    .await;
}

#[tokio::test]
async fn the_sweeps_stop_fetching_a_hold_that_has_expired() {
    let (app, api) = App::with_api("").await;
    app.prove_key(&api).await;
    let hold = charge(json!({"captured": false, "amount_captured": 0, "created": now() - 60}));
    put(&api, "", "charges", hold.clone());
    app.apply(&[&event("e1", "charge.succeeded", now() - 60 - EPOCH, hold.clone())]).await;
    app.run(&["reconcile"]).await.success();
    assert_eq!(calls_to(&api, "/v1/charges/ch_1"), 1);
    app.apply(&[&event("e2", "charge.expired", now() - 30 - EPOCH, hold)]).await;
    app.run(&["reconcile"]).await.success();
    assert_eq!(calls_to(&api, "/v1/charges/ch_1"), 1);
}

#[tokio::test]
async fn the_captured_snapshot_says_whether_a_release_counts_as_refunded() {
    let scenario = |endpoint: &str, released: i64| {
        let captured = |refunded: i64| {
            paid(json!({"amount_captured": 600, "amount_refunded": released + refunded}))
        };
        let mut events = history(&[
            ("charge.succeeded", held()),
            ("charge.captured", captured(0)),
            ("charge.refunded", captured(400)),
        ]);
        events.iter_mut().for_each(|event| event["api_version"] = json!(endpoint));
        json!({
            "why": format!("an endpoint on {endpoint}, and a capture that showed {released} as refunded"),
            "events": events, "expect": [{"ledger": "ch_TEST", "totals": {"payment": 600, "refund": -400}}],
        })
    };
    let endpoints = ["2023-10-16", "2025-03-31.basil"];
    hold_in_every_order(
        endpoints.map(|version| [scenario(version, 0), scenario(version, 400)]).as_flattened(),
    )
    .await;
}

#[tokio::test]
async fn a_payment_knows_its_invoice_in_either_api_shape() {
    let link = |payment: Value| json!({"object": "invoice_payment", "id": "inpay_TEST", "invoice": "in_TEST", "status": "paid", "payment": payment});
    let scenario = |why, steps: &[(&str, Value)]| {
        row_has(why, steps, "payments", "ch_TEST", json!({"invoice_id": "in_TEST"}))
    };
    let with_intent = paid(json!({"payment_intent": "pi_TEST"}));
    hold_in_every_order(&[
        scenario(
            "before basil, and then a snapshot in the newer shape",
            &[
                ("charge.succeeded", paid(json!({"invoice": "in_TEST"}))),
                ("charge.updated", paid(json!({}))),
            ],
        ),
        scenario(
            "by its intent",
            &[
                ("charge.succeeded", with_intent),
                ("invoice_payment.paid", link(json!({"payment_intent": "pi_TEST"}))),
            ],
        ),
        scenario(
            "by its own id",
            &[
                ("charge.succeeded", paid(json!({}))),
                ("invoice_payment.paid", link(json!({"charge": "ch_TEST"}))),
            ],
        ),
    ])
    .await;
}

#[tokio::test]
async fn the_timeline_of_an_invoice_or_a_subscription_shows_its_money() {
    let app = App::start("").await;
    let invoice =
        |id| json!({"object": "invoice", "id": id, "status": "paid", "subscription": "sub_1"});
    let link = json!({"object": "invoice_payment", "id": "inpay_1", "invoice": "in_new", "status": "paid", "payment": {"payment_intent": "pi_1"}});
    let events = history(&[
        ("invoice.paid", invoice("in_old")),
        ("charge.succeeded", charge(json!({"id": "ch_old", "invoice": "in_old"}))),
        ("invoice.paid", invoice("in_new")),
        ("invoice_payment.paid", link),
        ("charge.succeeded", charge(json!({"payment_intent": "pi_1"}))),
        (
            "refund.created",
            json!({"object": "refund", "id": "re_1", "charge": "ch_1", "amount": 50, "currency": "usd", "status": "succeeded"}),
        ),
        ("charge.succeeded", charge(json!({"id": "ch_unrelated"}))),
    ]);
    app.apply(&Vec::from_iter(&events)).await;
    let money = |id| {
        format!(
            "SELECT object_id, detail FROM timeline('{id}') WHERE entry = 'ledger' ORDER BY 1, 2"
        )
    };
    app.check(&money("in_old"), "ch_old|1000 usd").await;
    app.check(&format!("SELECT count(*) FROM ({}) m", money("in_new")), "2").await;
    app.check(&format!("SELECT count(*) FROM ({}) m", money("sub_1")), "3").await;
}

#[tokio::test]
async fn a_message_shows_the_columns_that_come_from_other_rows() {
    let app = App::start("").await;
    app.witness("changed.payment").await;
    let link = json!({"object": "invoice_payment", "id": "inpay_1", "invoice": "in_1", "status": "paid", "payment": {"charge": "ch_1"}});
    app.apply(&[&event("e1", "invoice_payment.paid", 0, link)]).await;
    app.apply(&[&event("e2", "charge.refunded", 1, charge(json!({"amount_refunded": 200})))]).await;
    let columns = "SELECT message #>> '{object,invoice_id}', message #>> '{object,amount_refunded}' FROM seen";
    app.check(columns, "in_1|200").await;
}

#[tokio::test]
async fn lemon_squeezy_keeps_custom_data_and_a_refunded_order_was_paid() {
    let app = App::start(&source("lemonsqueezy")).await;
    app.witness("became.order.paid").await;
    let order = |id: &str, status: &str, second: u8, custom_data: Value| {
        json!({
            "meta": {"event_name": "order_created", "custom_data": custom_data},
            "data": {"type": "orders", "id": id, "attributes": {"status": status, "updated_at": format!("2026-01-01T00:00:0{second}Z")}},
        })
    };
    let bought = |id| order(id, "paid", 1, json!({"user_id": "7"}));
    let refunded = |id| order(id, "refunded", 2, Value::Null);
    for step in [[bought("1"), refunded("2")], [refunded("1"), bought("2")]] {
        send_all(&app.server, "lemonsqueezy", encode(step)).await;
        app.drain().await;
    }
    app.check(
        "SELECT id, status, metadata ->> 'user_id' FROM objects WHERE kind = 'order' ORDER BY id",
        "1|refunded|7\n2|refunded|7",
    )
    .await;
    app.check("SELECT message #>> '{object,id}' FROM seen ORDER BY 1", "1\n2").await;
}

#[tokio::test]
async fn a_razorpay_payment_never_moves_backwards() {
    let app = App::start(&source("razorpay")).await;
    for (status, second) in [("captured", 0), ("authorized", 1)] {
        let event = json!({
            "event": format!("payment.{status}"), "created_at": EPOCH + second, "contains": ["payment"],
            "payload": {"payment": {"entity": {"id": "pay_1", "status": status}}},
        });
        send_all(&app.server, "razorpay", encode([event])).await;
        app.drain().await;
    }
    app.check("SELECT status FROM payments", "captured").await;
}

#[tokio::test]
async fn what_was_refunded_at_polar_or_square_had_been_paid() {
    let at = "2026-01-01T00:00:00Z";
    let invoice = json!({"id": "1", "status": "REFUNDED", "updated_at": at});
    let order = json!({"id": "1", "status": "refunded", "created_at": at, "modified_at": at});
    let app = App::start(
        "sources.polar = { provider = 'polar', secrets = ['k'], since = '2025-01-01T00:00:00Z' }
         sources.square = { provider = 'square', secrets = ['k'], url = 'https://example.com' }",
    )
    .await;
    app.witness("became.*").await;
    for (source, payload) in [
        ("polar", json!({"type": "order.refunded", "timestamp": at, "data": order})),
        ("square", json!({"data": {"type": "invoice", "object": {"invoice": invoice}}})),
    ] {
        app.sql(&format!("INSERT INTO events (source, event_id, type, object_id, payload) VALUES ('{source}', '1', '', '1', '{payload}')")).await;
        app.drain().await;
    }
    let announced =
        "became.order.paid\nbecame.order.refunded\nbecame.invoice.PAID\nbecame.invoice.REFUNDED";
    app.check("SELECT message ->> 'type' FROM seen ORDER BY n", announced).await;
}
