//! Razorpay. One payment recurs in many events, and its copy in a dispute's is out of date.

mod life;

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use crate::model::plot::{Return, Turn, Verdict, number, text};
use crate::model::request::{Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::story::{MONTH, Story, merge};
use crate::model::{Answers, Model};

pub const MODEL: Model = Model {
    play: |mut story| {
        play(&mut story);
        story.history
    },
    lives: Some(life::TELLER),
    api: Some(Answers::new(answer)),
    salt: 6,
    options: &[("client_id", "rzp_test_sample")],
    keys: None,
    lists_events: false,
    signs_the_time: false,
};

fn make(story: &mut Story, prefix: &str, kind: &str, mut entity: Value) -> Value {
    merge(
        &mut entity,
        json!({"id": story.id(prefix), "entity": kind, "created_at": story.unix(), "currency": "INR"}),
    );
    entity
}

/// The first of `entities` is as it now is.
fn raise(story: &mut Story, name: &str, entities: &[&Value]) -> String {
    let payload: Map<String, Value> =
        entities.iter().map(|one| (text(&one["entity"]), json!({"entity": one}))).collect();
    let collections = ["subscriptions", "payments", "refunds", "disputes", "orders"];
    let collection =
        collections.into_iter().find(|name| name.trim_end_matches('s') == entities[0]["entity"]);
    collection.into_iter().for_each(|collection| story.shelve(collection, entities[0]));
    story.emit(name, json!({"entity": "event", "account_id": "acc_1", "event": name, "payload": payload, "created_at": story.unix()}))
}

fn with(entity: &Value, changes: Value) -> Value {
    let mut entity = entity.clone();
    merge(&mut entity, changes);
    entity
}

fn play(story: &mut Story) {
    let common = json!({"customer_id": story.id("cust_"), "email": story.customer_facts()["email"], "notes": []});
    if story.chance(0.7) {
        return subscribe(story, &common);
    }
    let ((name, price), mut notes) = (story.pick_one_off(), story.metadata(0.9));
    let (product_id, paid_at) = (format!("prod_{name}"), story.unix());
    merge(&mut notes, json!({"product_id": product_id, "order_id": story.order_number()}));
    let order =
        make(story, "order_", "order", json!({"status": "paid", "amount": price, "notes": notes}));
    if story.chance(0.2) {
        fail(story, with(&common, json!({"order_id": order["id"], "notes": notes})), price);
    }
    let mut payment =
        capture(story, with(&common, json!({"order_id": order["id"], "notes": notes})), price);
    raise(story, "order.paid", &[&order, &payment]);
    let is_disputed = take_back(story, &mut payment);
    story.sold(&order["id"], &payment["id"], &product_id, paid_at, is_disputed);
}

/// A card's failure can say that it was captured.
fn fail(story: &mut Story, facts: Value, amount: i64) {
    let failure =
        json!({"status": "failed", "amount": amount, "captured": story.chance(0.5), "fee": null});
    let payment = make(story, "pay_", "payment", with(&facts, failure));
    raise(story, "payment.failed", &[&payment]);
    story.is("payment", &payment["id"], json!({"status": "failed", "amount_captured": 0}));
}

fn capture(story: &mut Story, facts: Value, amount: i64) -> Value {
    let has_flag = story.chance(0.3);
    let mut payment = make(
        story,
        "pay_",
        "payment",
        with(&facts, json!({"amount": amount, "captured": has_flag, "fee": null})),
    );
    // A bank can authorise a payment after it has timed out.
    for status in ["failed", "authorized"].into_iter().skip(usize::from(story.chance(0.85))) {
        payment["status"] = json!(status);
        raise(story, &format!("payment.{status}"), &[&payment]);
        story.tick();
    }
    merge(&mut payment, json!({"status": "captured", "captured": true, "fee": amount / 42}));
    raise(story, "payment.captured", &[&payment]);
    story.book(&text(&payment["id"]), "payment", amount);
    story.is("payment", &payment["id"], json!({"status": "captured", "amount_captured": amount}));
    payment
}

fn refund(story: &mut Story, payment: &mut Value, amount: i64, fails: bool) {
    story.tick();
    let mut refund = make(
        story,
        "rfnd_",
        "refund",
        json!({"status": "pending", "payment_id": payment["id"], "amount": amount}),
    );
    raise(story, "refund.created", &[&refund, payment]);
    if !fails {
        payment["amount_refunded"] = json!(number(&payment["amount_refunded"]) + amount);
    }
    if payment["amount_refunded"] == payment["amount"] {
        payment["status"] = json!("refunded");
    }
    refund["status"] = json!(if fails { "failed" } else { "processed" });
    raise(story, &format!("refund.{}", text(&refund["status"])), &[&refund, payment]);
    story.shelve("payments", payment);
    let captured = if payment["captured"] == true { number(&payment["amount"]) } else { 0 };
    story.book(&text(&payment["id"]), "refund", if fails || captured == 0 { 0 } else { -amount });
    story.is("refund", &refund["id"], json!({"status": refund["status"]}));
    story.is(
        "payment",
        &payment["id"],
        json!({"status": payment["status"], "amount_captured": captured}),
    );
}

/// Returns whether a dispute has the money.
fn take_back(story: &mut Story, payment: &mut Value) -> bool {
    let (total, mut is_disputed) = (number(&payment["amount"]), false);
    for one in story.returns(total) {
        let verdict = match one {
            Return::Refund { amount, fails } => {
                refund(story, payment, amount, fails);
                continue;
            }
            Return::Dispute(verdict) => verdict,
        };
        let copy = with(payment, json!({"status": "authorized", "captured": false, "fee": null}));
        let facts = json!({"status": "open", "phase": "chargeback", "payment_id": payment["id"], "amount": total, "amount_deducted": 0});
        story.pause();
        let mut dispute = make(story, "disp_", "dispute", facts);
        raise(story, "payment.dispute.created", &[&dispute, &copy]);
        if verdict != Verdict::Open {
            let (status, deducted) =
                if verdict == Verdict::Lost { ("lost", total) } else { ("won", 0) };
            story.pause();
            merge(&mut dispute, json!({"status": status, "amount_deducted": deducted}));
            raise(story, &format!("payment.dispute.{status}"), &[&dispute, &copy]);
            story.book(&text(&payment["id"]), "dispute", -deducted);
        }
        story.is(
            "dispute",
            &dispute["id"],
            json!({"status": dispute["status"], "payment_id": payment["id"]}),
        );
        is_disputed = verdict != Verdict::Won;
    }
    is_disputed
}

fn subscribe(story: &mut Story, common: &Value) {
    let ((mut plan, price), mut period_end) = (story.pick_plan(), story.unix() + MONTH);
    let facts = json!({
        "status": "authenticated", "customer_id": common["customer_id"], "plan_id": format!("plan_{plan}"), "quantity": 1,
        "paid_count": 0, "start_at": period_end, "notes": story.metadata(0.9),
    });
    let mut subscription = make(story, "sub_", "subscription", facts);
    raise(story, "subscription.authenticated", &[&subscription]);
    // A token amount proves the card, and is given back without being captured.
    let mut token = make(
        story,
        "pay_",
        "payment",
        with(common, json!({"status": "authorized", "amount": 500, "captured": false})),
    );
    raise(story, "payment.authorized", &[&token]);
    refund(story, &mut token, 500, false);

    let (mut state, mut since, mut paid) = ("trial", None, Vec::new());
    for turn in story.turns() {
        // Within one second, nothing could say when a run of failure began.
        if turn == Turn::Fail || state == "grace" {
            story.pause()
        } else {
            story.tick()
        }
        let (changes, event) = match turn {
            Turn::Pay | Turn::Cancel if matches!(state, "trial" | "active" | "grace") => {
                let facts = with(
                    common,
                    json!({"invoice_id": story.id("inv_"), "order_id": story.id("order_")}),
                );
                let payment = capture(story, facts, price);
                story.history.truth.access.no_purchases.push(text(&payment["order_id"]));
                (state, since, period_end) = ("active", None, period_end + MONTH);
                let count = number(&subscription["paid_count"]) + 1;
                merge(
                    &mut subscription,
                    json!({"status": "active", "paid_count": count, "current_end": period_end}),
                );
                let copy = with(&payment, json!({"captured": "1"}));
                let event_id = raise(story, "subscription.charged", &[&subscription, &copy]);
                story.history.irreplaceable.insert(event_id);
                paid.push(payment);
                if turn == Turn::Pay {
                    continue;
                }
                // That was the last charge of its term.
                (state, since) = ("leaving", Some(period_end));
                (json!({"status": "completed", "ended_at": story.unix()}), "completed")
            }
            Turn::Fail if state == "active" => {
                (state, since) = ("grace", Some(story.unix()));
                (json!({"status": "pending"}), "pending")
            }
            Turn::ChangePlan if state == "active" => {
                plan = story.pick_plan().0;
                (json!({"plan_id": format!("plan_{plan}")}), "updated")
            }
            Turn::Pause if state == "active" => {
                state = "paused";
                (json!({"status": "paused"}), "paused")
            }
            Turn::Resume if state == "paused" => {
                state = "active";
                (json!({"status": "active"}), "resumed")
            }
            Turn::End if !matches!(state, "ended" | "leaving") => {
                let status = if state == "grace" { "halted" } else { "cancelled" };
                (state, since) = ("ended", None);
                (json!({"status": status}), status)
            }
            Turn::TakeBack => {
                paid.pop().iter_mut().for_each(|payment| _ = take_back(story, payment));
                continue;
            }
            _ => continue,
        };
        merge(&mut subscription, changes);
        let event_id = raise(story, &format!("subscription.{event}"), &[&subscription]);
        // No API says when a run of failure began.
        story.history.irreplaceable.extend((turn == Turn::Fail).then_some(event_id));
    }
    story.is("subscription", &subscription["id"], json!({"status": subscription["status"]}));
    story.expect_grant(&text(&subscription["id"]), plan, 1, state, since);
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_basic()?;
    let path = request.path.trim_start_matches("/v1/");
    if let Some((collection, id)) = path.split_once('/') {
        // An id that it does not know is a bad request.
        return shelves.found(collection, id).map_err(|_| StatusCode::BAD_REQUEST.into());
    }
    let (skip, count) =
        (request.number("skip").unwrap_or(0), request.number("count").unwrap_or(10).min(100));
    let (items, _) = shelves.page(path, request.period("from", "to"), skip, count);
    Ok(json!({"entity": "collection", "count": items.len(), "items": items}))
}
