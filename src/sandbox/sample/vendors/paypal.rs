//! PayPal. A subscription's payments are dated months apart, ending yesterday, though its events all come now.

use axum::http::StatusCode;
use chrono::{Months, TimeDelta};
use serde_json::{Value, json};

use super::plot::{Return, Turn, Verdict, text, time};
use super::request::{ALWAYS, PAGE_SIZE, Reply, Request, Shelves};
use crate::billing::Timestamp;
use crate::sandbox::sample::story::{Story, merge};

/// A token runs out after this many calls.
const CALLS_PER_TOKEN: usize = 40;

fn decimal(amount: i64) -> String {
    format!("{}.{:02}", amount / 100, amount % 100)
}

fn money(amount: i64) -> Value {
    json!({"value": decimal(amount), "currency_code": "USD"})
}

fn old_money(amount: i64) -> Value {
    json!({"total": decimal(amount), "currency": "USD"})
}

fn raise(story: &mut Story, name: &str, r#type: &str, resource: &Value) {
    story.tick();
    let body = json!({"id": story.id("WH-"), "event_type": name, "resource_type": r#type, "create_time": story.now, "resource": resource});
    story.emit(name, body);
}

/// Puts a payment or a refund where the API lists and retrieves it.
fn shelve_money(story: &mut Story, collection: &'static str, code: &str, resource: &Value) {
    story.shelve(collection, resource);
    let value = if collection == "refunds" { "-1.00" } else { "1.00" };
    let info = json!({"transaction_id": resource["id"], "transaction_event_code": code, "transaction_amount": {"value": value}});
    story.shelve("transactions", &json!({"id": resource["id"], "transaction_info": info}));
}

pub fn play(story: &mut Story) {
    let person = story.customer_facts();
    let payer = json!({"payer_id": story.id("PY"), "email_address": person["email"], "name": {"given_name": person["name"]}});
    story.is("customer", &payer["payer_id"], json!({"email": person["email"]}));
    if story.chance(0.7) { subscribe(story, &payer) } else { buy_once(story, &payer) }
}

fn buy_once(story: &mut Story, payer: &Value) {
    let ((name, price), user, paid_at) = (story.pick_one_off(), story.reference(0.9), story.unix());
    let product_id = format!("prod_{name}");
    let item = json!({"sku": product_id, "quantity": "1", "unit_amount": money(price)});
    let mut order = json!({
        "id": story.id("O"), "status": "APPROVED", "payer": payer, "create_time": time(paid_at),
        "purchase_units": [{"custom_id": user, "amount": money(price), "items": [item]}],
    });
    raise(story, "CHECKOUT.ORDER.APPROVED", "checkout-order", &order);
    let mut capture = json!({
        "id": story.id("C"), "status": "PENDING", "amount": money(price), "custom_id": user, "create_time": time(paid_at),
        "supplementary_data": {"related_ids": {"order_id": order["id"]}},
    });
    if story.chance(0.2) {
        raise(story, "PAYMENT.CAPTURE.PENDING", "capture", &capture);
    }
    merge(
        &mut capture,
        json!({"status": "COMPLETED", "seller_receivable_breakdown": {"paypal_fee": money(49 + price / 29)}}),
    );
    raise(story, "PAYMENT.CAPTURE.COMPLETED", "capture", &capture);
    order["status"] = json!("COMPLETED");
    raise(story, "CHECKOUT.ORDER.COMPLETED", "checkout-order", &order);
    story.shelve("orders", &order);
    shelve_money(story, "captures", "T0006", &capture);
    paid(story, &capture, price);
    let is_disputed = take_back(story, &capture, price);
    story.sold(&order["id"], &capture["id"], &product_id, paid_at, is_disputed);
}

fn paid(story: &mut Story, payment: &Value, amount: i64) {
    story.book(&text(&payment["id"]), "payment", amount);
    story.is("payment", &payment["id"], json!({"amount_captured": amount, "currency": "usd"}));
}

/// Returns whether a dispute has the money.
fn take_back(story: &mut Story, payment: &Value, total: i64) -> bool {
    let (id, is_sale, mut is_disputed) =
        (text(&payment["id"]), payment["state"].is_string(), false);
    let up =
        json!([{"rel": "up", "href": format!("https://api.paypal.com/v2/payments/captures/{id}")}]);
    for one in story.returns(total) {
        let mut refund = json!({"id": story.id("R"), "status": "COMPLETED", "links": up, "create_time": time(story.unix())});
        match one {
            Return::Refund { fails: true, .. } => {}
            Return::Refund { amount, .. } => {
                merge(
                    &mut refund,
                    json!({"amount": money(amount), "seller_payable_breakdown": {"paypal_fee": money(0)}}),
                );
                let old = json!({"id": refund["id"], "state": "completed", "sale_id": id, "amount": old_money(amount), "create_time": refund["create_time"]});
                let (name, resource) = if is_sale {
                    ("PAYMENT.SALE.REFUNDED", &old)
                } else {
                    ("PAYMENT.CAPTURE.REFUNDED", &refund)
                };
                raise(story, name, "refund", resource);
                shelve_money(story, "refunds", "T1107", &refund);
                story.book(&id, "refund", -amount);
                story.is("refund", &refund["id"], json!({"amount": amount, "payment_id": id}));
            }
            Return::Dispute(verdict) => {
                let dispute = json!({
                    "dispute_id": story.id("PP-D-"), "status": if verdict == Verdict::Open { "OPEN" } else { "RESOLVED" },
                    "disputed_transactions": [{"seller_transaction_id": id}], "dispute_amount": money(total),
                    "create_time": story.now,
                });
                raise(story, "CUSTOMER.DISPUTE.UPDATED", "dispute", &dispute);
                story.shelve("disputes", &dispute);
                story.is(
                    "dispute",
                    &dispute["dispute_id"],
                    json!({"status": dispute["status"], "payment_id": id}),
                );
                is_disputed = verdict == Verdict::Lost;
                if is_disputed {
                    // A sale's reversal looks like the sale, with its id and a negative total.
                    let sale = json!({"id": id, "state": "completed", "amount": {"total": format!("-{}", decimal(total)), "currency": "USD"}});
                    refund["amount"] = money(total);
                    match is_sale {
                        true => raise(story, "PAYMENT.SALE.REVERSED", "sale", &sale),
                        false => raise(story, "PAYMENT.CAPTURE.REVERSED", "refund", &refund),
                    }
                    story.book(&id, "dispute", -total);
                    story.history.only_in_events.push(id.clone());
                }
            }
        }
    }
    is_disputed
}

fn sell(story: &mut Story, subscription: &mut Value, price: i64, at: Timestamp) -> Value {
    let sale = json!({
        "id": story.id("S"), "state": "completed", "amount": old_money(price), "billing_agreement_id": subscription["id"],
        "transaction_fee": {"value": decimal(49 + price / 29), "currency": "USD"}, "create_time": at,
    });
    raise(story, "PAYMENT.SALE.COMPLETED", "sale", &sale);
    shelve_money(story, "sale", "T0002", &sale);
    paid(story, &sale, price);
    let billing = &mut subscription["billing_info"];
    let cycles = billing["cycle_executions"][1]["cycles_completed"].as_i64().unwrap_or(0) + 1;
    billing["cycle_executions"][1]["cycles_completed"] = json!(cycles);
    merge(
        billing,
        json!({"last_payment": {"time": at}, "next_billing_time": at + Months::new(1), "failed_payments_count": 0}),
    );
    sale
}

fn subscribe(story: &mut Story, payer: &Value) {
    let ((plan, price), turns, is_trial) = (story.pick_plan(), story.turns(), story.chance(0.3));
    let (pays, plan_id) =
        (turns.iter().filter(|turn| **turn == Turn::Pay).count(), format!("plan_{plan}"));
    let cycles = json!([{"tenure_type": "REGULAR", "frequency": {"interval_unit": "MONTH", "interval_count": 1}}]);
    let plan_object = json!({"id": plan_id, "product_id": format!("prod_{plan}"), "status": "ACTIVE", "billing_cycles": cycles, "create_time": story.generator.start});
    story.shelve("plans", &plan_object);

    let mut due_at =
        story.now - TimeDelta::days(1) - Months::new(pays as u32) + Months::new(is_trial.into());
    let executions = json!([{"tenure_type": if is_trial { "TRIAL" } else { "NONE" }}, {"tenure_type": "REGULAR", "cycles_completed": 0}]);
    let subscription = &mut json!({
        "id": story.id("I-"), "status": "APPROVAL_PENDING", "plan_id": plan_id, "quantity": "2", "custom_id": story.reference(0.9),
        "subscriber": payer, "create_time": story.now,
    });
    raise(story, "BILLING.SUBSCRIPTION.CREATED", "subscription", subscription);
    merge(
        subscription,
        json!({"status": "ACTIVE", "billing_info": {"cycle_executions": executions, "next_billing_time": due_at}}),
    );
    let (mut state, mut since, mut sales) =
        (if is_trial { "trial" } else { "active" }, None, Vec::new());
    if !is_trial {
        sales.push(sell(story, subscription, price, due_at));
        due_at = due_at + Months::new(1);
    }
    raise(story, "BILLING.SUBSCRIPTION.ACTIVATED", "subscription", subscription);
    for turn in turns {
        let (status, name) = match turn {
            // Only the sale tells of it.
            Turn::Pay if matches!(state, "trial" | "active" | "grace") => {
                let paid_at = due_at + TimeDelta::hours(1);
                sales.push(sell(story, subscription, price, paid_at));
                (state, since, due_at) = ("active", None, paid_at + Months::new(1));
                continue;
            }
            Turn::Fail if matches!(state, "trial" | "active") => {
                (state, since) = ("grace", Some(due_at.timestamp()));
                let failure = json!({"failed_payments_count": 1, "last_failed_payment": {"time": due_at}, "next_billing_time": due_at + TimeDelta::days(5)});
                merge(&mut subscription["billing_info"], failure);
                ("ACTIVE", "PAYMENT.FAILED")
            }
            Turn::Cancel | Turn::End | Turn::Pause
                if matches!(state, "trial" | "active" | "grace") =>
            {
                story.pause();
                merge(subscription, json!({"status_update_time": story.now}));
                subscription["billing_info"]["next_billing_time"].take();
                // Only an event from before says when a trial was to end.
                story
                    .history
                    .only_in_events
                    .extend(sales.is_empty().then(|| text(&subscription["id"])));
                (state, since) = match turn {
                    Turn::Pause => ("paused", Some(due_at.timestamp())),
                    _ if due_at > story.now => ("leaving", Some(due_at.timestamp())),
                    _ => ("ended", None),
                };
                if turn == Turn::Pause {
                    ("SUSPENDED", "SUSPENDED")
                } else {
                    ("CANCELLED", "CANCELLED")
                }
            }
            Turn::TakeBack => {
                sales.pop().iter().for_each(|sale| _ = take_back(story, sale, price));
                continue;
            }
            _ => continue,
        };
        subscription["status"] = json!(status);
        raise(story, &format!("BILLING.SUBSCRIPTION.{name}"), "subscription", subscription);
    }
    story.shelve("subscriptions", subscription);
    story.is(
        "subscription",
        &subscription["id"],
        json!({"status": subscription["status"], "customer_id": payer["payer_id"]}),
    );
    story.expect_grant(&text(&subscription["id"]), plan, 2, state, since);
}

pub fn answer(shelves: &dyn Shelves, request: &Request) -> Reply {
    if request.path == "/v1/oauth2/token" {
        request.require_basic()?;
        return Ok(
            json!({"access_token": format!("token-{}", request.number), "expires_in": 32_400}),
        );
    }
    let issued_at: Option<usize> =
        request.authorization.strip_prefix("Bearer token-").and_then(|number| number.parse().ok());
    issued_at.filter(|at| request.number < at + CALLS_PER_TOKEN).ok_or(StatusCode::UNAUTHORIZED)?;
    let parts = Vec::from_iter(request.path.split('/').skip(3));
    let (page, size) =
        (request.number("page").unwrap_or(1), request.number("page_size").unwrap_or(10));
    let linked = |collection, period| {
        let (items, total) = shelves.page(collection, period, (page - 1) * PAGE_SIZE, PAGE_SIZE);
        let kept = request
            .parameters
            .iter()
            .filter(|(name, _)| *name != "page")
            .map(|(name, value)| format!("&{name}={value}"));
        let next = json!({"rel": "next", "href": format!("https://api.paypal.com{}?page={}{}", request.path, page + 1, String::from_iter(kept))});
        (items, Value::from_iter((page * PAGE_SIZE < total).then_some(next)))
    };
    Ok(match parts[..] {
        ["webhooks-events"] => {
            let (events, links) = linked("events", request.period("start_time", "end_time"));
            json!({"events": Value::from_iter(events.iter().map(|event| event["body"].clone())), "links": links})
        }
        ["disputes"] => {
            let (items, links) = linked("disputes", ALWAYS);
            json!({"items": items, "links": links})
        }
        ["transactions"] => {
            let (items, total) = shelves.page(
                "transactions",
                request.period("start_date", "end_date"),
                (page - 1) * size,
                size,
            );
            json!({"transaction_details": items, "total_pages": total.div_ceil(size)})
        }
        [collection] => {
            json!({collection: shelves.page(collection, ALWAYS, (page - 1) * size, size).0})
        }
        [collection, id] => shelves.found(collection, id)?,
        _ => return Err(StatusCode::NOT_FOUND),
    })
}
