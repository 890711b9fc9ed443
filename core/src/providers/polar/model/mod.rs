//! Polar. One change raises several events with the same data, and disputes raise none.

mod life;

use axum::http::StatusCode;
use chrono::TimeDelta;
use serde_json::{Value, json};

use crate::model::plot::{Return, Turn, Verdict, number, text, time};
use crate::model::request::{ALWAYS, PAGE_SIZE, Refusal, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::story::{MONTH, Story, merge};
use crate::model::{Answers, Model};

pub const MODEL: Model = Model {
    play: |mut story| {
        play(&mut story);
        story.history
    },
    lives: Some(life::TELLER),
    api: Some(Answers {
        error: |Refusal(status, code)| json!({"error": status.canonical_reason(), "detail": code}),
        ..Answers::new(answer)
    }),
    salt: 4,
    options: &[("endpoint_id", "endpoint_1")],
    keys: None,
    lists_events: true,
    signs_the_time: true,
};

const ORGANIZATION: &str = "0a-organization";

fn open(story: &mut Story, collection: &'static str, mut object: Value, event: &str) -> Value {
    merge(
        &mut object,
        json!({"id": story.id("0b-"), "created_at": time(story.unix()), "modified_at": null}),
    );
    raise(story, collection, &object, event);
    object
}

fn change(
    story: &mut Story,
    collection: &'static str,
    object: &mut Value,
    changes: Value,
    events: &[&str],
) {
    story.tick();
    story.now += TimeDelta::microseconds(story.rng.i64(1..500));
    merge(object, changes);
    object["modified_at"] = json!(story.now);
    events.iter().for_each(|event| raise(story, collection, object, event));
}

fn raise(story: &mut Story, collection: &'static str, object: &Value, event: &str) {
    let r#type = format!("{}.{event}", collection.trim_end_matches('s'));
    story.shelve(collection, object);
    story.emit(&r#type, json!({"type": r#type, "timestamp": story.now, "data": object}));
}

/// Returns what each of its objects has. With this chance it names the user.
fn open_customer(story: &mut Story, share_named: f64) -> Value {
    let person = story.customer_facts();
    let facts = json!({"email": person["email"], "name": person["name"], "external_id": story.reference(share_named), "organization_id": ORGANIZATION});
    let customer = open(story, "customers", facts, "created");
    story.is("customer", &customer["id"], json!({"email": person["email"]}));
    json!({"customer_id": customer["id"], "customer": customer, "currency": "usd", "metadata": story.metadata(0.9)})
}

fn play(story: &mut Story) {
    let mut common = open_customer(story, 0.4);
    if story.chance(0.7) {
        return subscribe(story, &common);
    }
    let ((name, price), paid_at) = (story.pick_one_off(), story.unix());
    let product_id = format!("prod_{name}");
    common["metadata"]["order_id"] = json!(story.order_number());
    let mut order = bill(
        story,
        &common,
        json!({"billing_reason": "purchase", "product_id": product_id}),
        price,
    );
    pay(story, &mut order);
    take_back(story, &mut order);
    story.sold(&order["id"], &order["id"], &product_id, paid_at, false);
}

/// The customer's balance may pay some of a renewal.
fn bill(story: &mut Story, common: &Value, order: Value, total: i64) -> Value {
    let is_renewal = order["billing_reason"] == "subscription_cycle";
    let balance = if is_renewal && story.chance(0.2) { -total / 4 } else { 0 };
    open_order(story, common, order, total, balance)
}

/// A fifth of `total` is tax.
fn open_order(
    story: &mut Story,
    common: &Value,
    mut order: Value,
    total: i64,
    balance: i64,
) -> Value {
    merge(&mut order, common.clone());
    let amounts = json!({
        "status": "pending", "paid": false, "total_amount": total, "tax_amount": total / 5,
        "net_amount": total - total / 5, "applied_balance_amount": balance, "due_amount": total + balance,
        "refunded_amount": 0, "refunded_tax_amount": 0, "platform_fee_amount": 0, "platform_fee_currency": null,
    });
    merge(&mut order, amounts);
    let order = open(story, "orders", order, "created");
    story.is("payment", &order["id"], json!({"amount_captured": 0}));
    order
}

fn pay(story: &mut Story, order: &mut Value) {
    let total = number(&order["due_amount"]);
    change(story, "orders", order, json!({"status": "paid", "paid": true}), &["updated", "paid"]);
    change(
        story,
        "orders",
        order,
        json!({"platform_fee_amount": 40 + total / 25, "platform_fee_currency": "usd"}),
        &["updated"],
    );
    story.book(&text(&order["id"]), "payment", total);
    story.is(
        "payment",
        &order["id"],
        json!({"amount_captured": total, "customer_id": order["customer_id"]}),
    );
}

fn refund(story: &mut Story, order: &mut Value, amount: i64, fails: bool) {
    let total = number(&order["due_amount"]);
    let mut object =
        json!({"order_id": order["id"], "customer_id": order["customer_id"], "currency": "usd"});
    merge(
        &mut object,
        json!({"status": "pending", "amount": amount - amount / 5, "tax_amount": amount / 5}),
    );
    let refund = &mut open(story, "refunds", object, "created");
    change(story, "refunds", refund, json!({"status": "succeeded"}), &["updated"]);
    let totals = |order: &Value, sign: i64| {
        let [net, tax] = [("refunded_amount", "amount"), ("refunded_tax_amount", "tax_amount")]
            .map(|(total, part)| number(&order[total]) + sign * number(&refund[part]));
        let status = if net + tax == total {
            "refunded"
        } else if net > 0 {
            "partially_refunded"
        } else {
            "paid"
        };
        json!({"status": status, "refunded_amount": net, "refunded_tax_amount": tax})
    };
    let (raised, mut lowered) = (totals(order, 1), totals(order, 0));
    change(story, "orders", order, raised, &["updated", "refunded"]);
    story.book(&text(&order["id"]), "refund", if fails { 0 } else { -amount });
    if fails {
        change(story, "refunds", refund, json!({"status": "failed"}), &["updated"]);
        change(story, "orders", order, lowered.take(), &["updated"]);
    }
    story.is(
        "refund",
        &refund["id"],
        json!({"status": refund["status"], "payment_id": order["id"]}),
    );
}

fn take_back(story: &mut Story, order: &mut Value) {
    let total = number(&order["due_amount"]);
    for one in story.returns(total) {
        match one {
            Return::Refund { amount, fails } => refund(story, order, amount, fails),
            // Only the API tells of it, and one that is won moves nothing.
            Return::Dispute(Verdict::Won) => {
                let object = json!({
                    "id": story.id("0d-"), "order_id": order["id"], "status": "won", "currency": "usd", "amount": total - total / 5,
                    "tax_amount": total / 5, "customer": order["customer"], "created_at": time(story.unix()), "modified_at": null,
                });
                story.shelve("disputes", &object);
            }
            Return::Dispute(_) => {}
        }
    }
}

fn subscribe(story: &mut Story, common: &Value) {
    let ((mut plan, price), mut period_end) = (story.pick_plan(), story.unix() + MONTH);
    let (mut state, mut since) = (if story.chance(0.3) { "trial" } else { "active" }, None);
    let mut object = json!({
        "status": if state == "trial" { "trialing" } else { "active" }, "product_id": format!("prod_{plan}"),
        "seats": null, "units": null,
        "prices": [{"id": "price_1"}], "current_period_end": time(period_end), "cancel_at_period_end": false,
    });
    object[if story.chance(0.5) { "seats" } else { "units" }] = json!(3);
    merge(&mut object, common.clone());
    let subscription = &mut open(story, "subscriptions", object, "created");
    raise(story, "subscriptions", subscription, "active");
    let cycle = json!({"billing_reason": "subscription_cycle", "subscription_id": subscription["id"], "product_id": subscription["product_id"]});
    let (mut owed, mut paid) = (None, Vec::new());
    for turn in story.turns() {
        let is_running = matches!(state, "trial" | "active");
        let (changes, event) = match turn {
            Turn::Pay if is_running || state == "grace" => {
                let mut order =
                    owed.take().unwrap_or_else(|| bill(story, common, cycle.clone(), price));
                pay(story, &mut order);
                story.history.truth.access.no_purchases.push(text(&order["id"]));
                paid.push(order);
                (state, since, period_end) = ("active", None, period_end + MONTH);
                (
                    json!({"status": "active", "past_due_at": null, "current_period_end": time(period_end)}),
                    "active",
                )
            }
            Turn::Fail if is_running => {
                owed = Some(bill(story, common, cycle.clone(), price));
                (state, since) = ("grace", Some(story.unix()));
                (json!({"status": "past_due", "past_due_at": time(story.unix())}), "past_due")
            }
            Turn::ChangePlan if is_running => {
                plan = story.pick_plan().0;
                (json!({"product_id": format!("prod_{plan}")}), "updated")
            }
            Turn::Cancel if is_running => {
                (state, since) = ("leaving", Some(period_end));
                (json!({"cancel_at_period_end": true, "ends_at": time(period_end)}), "canceled")
            }
            Turn::Pause if is_running => {
                state = "paused";
                (json!({"status": "paused"}), "paused")
            }
            Turn::Resume if matches!(state, "paused" | "leaving") => {
                (state, since) = ("active", None);
                (
                    json!({"status": "active", "cancel_at_period_end": false, "ends_at": null}),
                    "uncanceled",
                )
            }
            Turn::End if state != "ended" => {
                (state, since) = ("ended", None);
                (
                    json!({"status": "canceled", "ends_at": time(story.unix()), "ended_at": time(story.unix())}),
                    "revoked",
                )
            }
            Turn::TakeBack => {
                paid.pop().iter_mut().for_each(|order| take_back(story, order));
                continue;
            }
            _ => continue,
        };
        change(story, "subscriptions", subscription, changes, &["updated", event]);
    }
    story.is(
        "subscription",
        &subscription["id"],
        json!({"status": subscription["status"], "current_period_end": period_end}),
    );
    story.expect_grant(&text(&subscription["id"]), plan, 3, state, since);
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_bearer(request.key)?;
    let (collection, id) =
        request.path.trim_start_matches("/v1/").split_once('/').ok_or(StatusCode::NOT_FOUND)?;
    let skip = (request.number("page").unwrap_or(1) - 1) * PAGE_SIZE;
    let (items, total) = match (id, request.parameters.get("id")) {
        ("deliveries", _) => {
            let (events, total) = shelves.page(
                "events",
                request.period("start_timestamp", "end_timestamp"),
                skip,
                PAGE_SIZE,
            );
            let delivery = |event: &Value| json!({"webhook_event": {"id": event["id"], "payload": event["body"].to_string()}});
            (events.iter().map(delivery).collect(), total)
        }
        ("", Some(id)) => {
            let found = Vec::from_iter(shelves.one(collection, id));
            let total = found.len();
            (found, total)
        }
        ("", None) => shelves.page(collection, ALWAYS, skip, PAGE_SIZE),
        _ if collection == "refunds" => return Err(StatusCode::METHOD_NOT_ALLOWED.into()),
        _ => return shelves.found(collection, id),
    };
    Ok(
        json!({"items": items, "pagination": {"total_count": total, "max_page": total.div_ceil(PAGE_SIZE)}}),
    )
}
