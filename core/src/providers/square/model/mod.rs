//! Square, for a seller in Tokyo with two locations. A subscription's version never rises.

mod life;

use axum::http::StatusCode;
use chrono::TimeDelta;
use serde_json::{Value, json};

use crate::model::plot::{Return, Turn, Verdict, number, text, time};
use crate::model::request::{ALWAYS, PAGE_SIZE, Reply, Request};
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
    salt: 5,
    options: &[("url", "https://shop.example.com/webhooks/square")],
    keys: None,
    lists_events: true,
    signs_the_time: false,
};

const LOCATIONS: [&str; 2] = ["LMAIN", "LOTHER"];
const TOKYO: i64 = 9 * 3600;
const DAY: i64 = 86_400;

fn money(amount: i64) -> Value {
    json!({"amount": amount, "currency": "USD"})
}

fn open(story: &mut Story, collection: &'static str, mut object: Value) -> Value {
    merge(&mut object, json!({"id": story.id("Sq"), "created_at": time(story.unix())}));
    change(story, collection, &mut object, json!({}), "created");
    object
}

fn change(
    story: &mut Story,
    collection: &'static str,
    object: &mut Value,
    changes: Value,
    action: &str,
) {
    let kind = collection.trim_end_matches('s');
    story.now += TimeDelta::milliseconds(story.rng.i64(0..3));
    merge(object, changes);
    match kind {
        "subscription" => object["version"] = json!(1),
        "payment" => object["updated_at"] = json!(story.now),
        _ => merge(
            object,
            json!({"updated_at": story.now, "version": number(&object["version"]) + 1}),
        ),
    }
    let r#type = format!("{kind}.{action}");
    let data = json!({"type": kind, "id": object["id"], "object": {kind: object}});
    let body = json!({"event_id": story.id("e-"), "type": r#type, "merchant_id": "M1", "created_at": story.now, "data": data});
    story.shelve(collection, object);
    story.emit(&r#type, body);
}

/// Returns its id. With this chance it names the user.
fn open_customer(story: &mut Story, share_named: f64) -> Value {
    let person = story.customer_facts();
    let facts = json!({"email_address": person["email"], "given_name": person["name"], "reference_id": story.reference(share_named)});
    let customer = open(story, "customers", facts)["id"].take();
    story.is("customer", &customer, json!({"email": person["email"], "name": person["name"]}));
    customer
}

fn play(story: &mut Story) {
    let customer = open_customer(story, 0.9);
    if story.chance(0.7) {
        return subscribe(story, &customer);
    }
    let ((name, price), paid_at) = (story.pick_one_off(), story.unix());
    let (product_id, order) = (format!("prod_{name}"), json!(story.id("Or")));
    let item =
        json!({"catalog_object_id": product_id, "quantity": "1", "total_money": money(price)});
    story.shelve("orders", &json!({"id": order, "line_items": [item]}));
    let facts = json!({"customer_id": customer, "order_id": order, "note": story.order_number()});
    let payment = pay(story, facts, price, 0);
    let is_disputed = take_back(story, &payment);
    story.sold(&order, &payment["id"], &product_id, paid_at, is_disputed);
}

fn pay(story: &mut Story, mut payment: Value, amount: i64, tip: i64) -> Value {
    let location = LOCATIONS[story.rng.usize(..2)];
    merge(
        &mut payment,
        json!({"status": "APPROVED", "source_type": "CARD", "location_id": location, "amount_money": money(amount), "total_money": money(amount + tip)}),
    );
    let mut payment = open(story, "payments", payment);
    change(story, "payments", &mut payment, json!({"status": "COMPLETED"}), "updated");
    story.tick();
    change(
        story,
        "payments",
        &mut payment,
        json!({"processing_fee": [{"type": "INITIAL", "amount_money": money(30 + amount / 34)}]}),
        "updated",
    );
    story.book(&text(&payment["id"]), "payment", amount + tip);
    story.is(
        "payment",
        &payment["id"],
        json!({"status": "COMPLETED", "amount": amount, "amount_captured": amount + tip}),
    );
    payment
}

fn open_dispute(story: &mut Story, payment: &Value) -> Value {
    let facts = json!({"state": "EVIDENCE_REQUIRED", "disputed_payment": {"payment_id": payment["id"]}, "amount_money": payment["total_money"]});
    open(story, "disputes", facts)
}

/// Returns whether a dispute has the money.
fn take_back(story: &mut Story, payment: &Value) -> bool {
    let (total, id, mut is_disputed) =
        (number(&payment["total_money"]["amount"]), &payment["id"], false);
    for one in story.returns(total) {
        match one {
            Return::Refund { amount, fails } => {
                let refund = &mut open(
                    story,
                    "refunds",
                    json!({"status": "PENDING", "payment_id": id, "amount_money": money(amount)}),
                );
                change(
                    story,
                    "refunds",
                    refund,
                    json!({"status": if fails { "FAILED" } else { "COMPLETED" }}),
                    "updated",
                );
                story.book(&text(id), "refund", if fails { 0 } else { -amount });
                story.is(
                    "refund",
                    &refund["id"],
                    json!({"status": refund["status"], "payment_id": id}),
                );
            }
            Return::Dispute(verdict) => {
                let dispute = &mut open_dispute(story, payment);
                let state = [(Verdict::Won, "WON"), (Verdict::Lost, "LOST")]
                    .into_iter()
                    .find(|(one, _)| *one == verdict);
                change(
                    story,
                    "disputes",
                    dispute,
                    json!({"state": state.map_or("PROCESSING", |one| one.1)}),
                    "state.updated",
                );
                story.book(&text(id), "dispute", if verdict == Verdict::Lost { -total } else { 0 });
                story.is(
                    "dispute",
                    &dispute["id"],
                    json!({"status": dispute["state"], "payment_id": id}),
                );
                is_disputed = verdict != Verdict::Won;
            }
        }
    }
    is_disputed
}

fn bill(story: &mut Story, subscription: &Value, price: i64) -> Value {
    story.pause();
    let facts = json!({
        "status": "DRAFT", "subscription_id": subscription["id"], "order_id": story.id("Or"), "location_id": LOCATIONS[1],
        "primary_recipient": {"customer_id": subscription["customer_id"]}, "payment_requests": [{"computed_amount_money": money(price)}],
    });
    let mut invoice = open(story, "invoices", facts);
    invoice["_made_at"] = json!(
        text(&invoice["created_at"])
            .parse::<crate::billing::Timestamp>()
            .ok()
            .map(|at| at.timestamp())
    );
    change(story, "invoices", &mut invoice, json!({"status": "UNPAID"}), "published");
    story.history.truth.access.no_purchases.push(text(&invoice["order_id"]));
    story.is("invoice", &invoice["id"], json!({"status": "UNPAID", "amount_due": price}));
    invoice
}

fn subscribe(story: &mut Story, customer: &Value) {
    let (mut plan, price) = story.pick_plan();
    // The day in Tokyo on which the period ends, and the moment at which that day does.
    let last_day = (story.unix() + MONTH + TOKYO) / DAY * DAY;
    let (date, period_end) = (json!(text(&time(last_day))[..10]), last_day + DAY - TOKYO);
    let facts = json!({
        "status": "ACTIVE", "customer_id": customer, "plan_variation_id": format!("plan_{plan}"), "timezone": "Asia/Tokyo",
        "charged_through_date": date,
    });
    let subscription = &mut open(story, "subscriptions", facts);
    let (mut state, mut owed, mut paid) = ("active", Vec::<Value>::new(), Vec::new());
    for turn in story.turns() {
        story.tick();
        let changes = match turn {
            Turn::Pay if state == "active" => {
                // Whatever is older stays unpaid.
                let mut invoice = owed.pop().unwrap_or_else(|| bill(story, subscription, price));
                owed.clear();
                // Not every payment says that it is an invoice's.
                let product = story.chance(0.7).then_some("INVOICES");
                let payment = json!({"customer_id": customer, "order_id": invoice["order_id"], "application_details": {"square_product": product}});
                let tip = story.rng.i64(0..2) * 100;
                paid.push(pay(story, payment, price, tip));
                change(story, "invoices", &mut invoice, json!({"status": "PAID"}), "payment_made");
                story.is(
                    "invoice",
                    &invoice["id"],
                    json!({"status": "PAID", "subscription_id": subscription["id"]}),
                );
                continue;
            }
            Turn::Fail if state == "active" => {
                owed.push(bill(story, subscription, price));
                continue;
            }
            Turn::TakeBack => {
                paid.pop().iter().for_each(|payment| _ = take_back(story, payment));
                continue;
            }
            Turn::ChangePlan if state == "active" => {
                plan = story.pick_plan().0;
                json!({"plan_variation_id": format!("plan_{plan}")})
            }
            Turn::Cancel if state == "active" && owed.is_empty() => {
                state = "leaving";
                json!({"canceled_date": date})
            }
            Turn::Pause if state == "active" => {
                state = "paused";
                json!({"status": "PAUSED"})
            }
            Turn::Resume if matches!(state, "paused" | "leaving") => {
                state = "active";
                json!({"status": "ACTIVE", "canceled_date": null})
            }
            Turn::End if state != "ended" => {
                state = "ended";
                json!({"status": "CANCELED"})
            }
            _ => continue,
        };
        change(story, "subscriptions", subscription, changes, "updated");
    }
    let (state, since) = match owed.first() {
        Some(invoice) if state == "active" => ("grace", invoice["_made_at"].as_i64()),
        _ => (state, Some(period_end).filter(|_| state == "leaving")),
    };
    story.is(
        "subscription",
        &subscription["id"],
        json!({"status": subscription["status"], "current_period_end": period_end}),
    );
    story.expect_grant(&text(&subscription["id"]), plan, 1, state, since);
}

/// Only its webhooks give a refund a version.
fn as_read(collection: &str, mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut().filter(|_| collection == "refunds") {
        fields.remove("version");
    }
    object
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_bearer(request.key)?;
    let path = request.path.trim_start_matches("/v2/").trim_end_matches("/search");
    if path == "merchants/me" {
        return Ok(json!({"merchant": {"id": "M1", "country": "JP", "status": "ACTIVE"}}));
    }
    if let Some((collection, id)) = path.split_once('/') {
        let object = as_read(collection, shelves.found(collection, id)?);
        return Ok(json!({collection.trim_end_matches('s'): object}));
    }
    let skip = request
        .number("cursor")
        .or(request.body["cursor"].as_str().and_then(|cursor| cursor.parse().ok()))
        .unwrap_or(0);
    let made = &request.body["query"]["filter"]["created_at"];
    let period = text(&made["start_at"])
        .parse()
        .and_then(|from| Ok(from..=text(&made["end_at"]).parse()?))
        .unwrap_or(ALWAYS);
    let (mut items, _) = shelves.page(path, period, 0, usize::MAX);
    let location = request.parameters.get("location_id").map(String::as_str);
    match path {
        "locations" => items = LOCATIONS.map(|id| json!({"id": id})).into(),
        "events" => items = items.iter().map(|event| event["body"].clone()).collect(),
        "invoices" if location.is_none() => return Err(StatusCode::BAD_REQUEST.into()),
        "invoices" | "payments" => {
            items.retain(|item| item["location_id"] == location.unwrap_or(LOCATIONS[0]))
        }
        _ => {}
    }
    // An empty list is left out, and so is the last page's cursor.
    let mut reply = json!({});
    if skip + PAGE_SIZE < items.len() {
        reply["cursor"] = json!((skip + PAGE_SIZE).to_string());
    }
    if skip < items.len() {
        let page = items.into_iter().skip(skip).take(PAGE_SIZE);
        reply[path] = page.map(|item| as_read(path, item)).collect();
    }
    Ok(reply)
}
