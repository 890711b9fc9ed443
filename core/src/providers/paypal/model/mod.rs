//! PayPal. A subscription's payments are dated months apart, ending yesterday, though its events all come now.

mod life;

use axum::http::StatusCode;
use chrono::{Months, TimeDelta};
use serde_json::{Value, json};

use crate::billing::Timestamp;
use crate::model::grants::Sale;
use crate::model::plot::{Return, Turn, Verdict, text, time};
use crate::model::request::{ALWAYS, PAGE_SIZE, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::story::{Story, merge};
use crate::model::{Answers, Model};

pub const MODEL: Model = Model {
    play: |mut story| {
        play(&mut story);
        story.history
    },
    lives: Some(life::TELLER),
    api: Some(Answers::new(answer)),
    salt: 2,
    options: &[("client_id", "rzp_test_sample")],
    keys: None,
    lists_events: true,
    signs_the_time: false,
};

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

/// Adds a row to the search of transactions. `amount` is positive towards the merchant.
fn record(story: &mut Story, id: &Value, code: &str, amount: i64, of_payment: Option<&str>) {
    let value = format!("{}{}", if amount < 0 { "-" } else { "" }, decimal(amount.abs()));
    let info = json!({
        "transaction_id": id, "transaction_event_code": code, "transaction_status": "S", "paypal_reference_id": of_payment,
        "transaction_amount": {"value": value, "currency_code": "USD"}, "transaction_initiation_date": story.now.format("%FT%T%z").to_string(),
    });
    story.shelve("transactions", &json!({"id": id, "transaction_info": info}));
}

fn play(story: &mut Story) {
    let person = story.customer_facts();
    let payer = json!({"payer_id": story.id("PY"), "email_address": person["email"], "name": {"given_name": person["name"]}});
    story.is("customer", &payer["payer_id"], json!({"email": person["email"]}));
    if story.chance(0.7) { subscribe(story, &payer) } else { buy_once(story, &payer) }
}

fn buy_once(story: &mut Story, payer: &Value) {
    let ((name, price), user, paid_at) = (story.pick_one_off(), story.reference(0.9), story.unix());
    let product_id = format!("prod_{name}");
    let discount = if story.chance(0.3) { 500 } else { 0 };
    let item = json!({"sku": product_id, "quantity": "1", "unit_amount": money(price + discount)});
    let mut amount = money(price);
    amount["breakdown"] =
        json!({"item_total": money(price + discount), "discount": money(discount)});
    let mut order = json!({
        "id": story.id("O"), "status": "APPROVED", "payer": payer, "create_time": time(paid_at),
        "purchase_units": [{"custom_id": user, "invoice_id": story.order_number(), "amount": amount, "items": [item]}],
    });
    raise(story, "CHECKOUT.ORDER.APPROVED", "checkout-order", &order);
    let mut capture = json!({
        "id": story.id("C"), "status": "PENDING", "amount": money(price), "custom_id": user, "create_time": time(paid_at),
        "update_time": time(paid_at), "invoice_id": story.order_number(),
        "supplementary_data": {"related_ids": {"order_id": order["id"]}},
    });
    order["status"] = json!("COMPLETED");
    story.shelve("orders", &order);
    if story.chance(0.3) {
        raise(story, "PAYMENT.CAPTURE.PENDING", "capture", &capture);
        if story.chance(0.3) {
            return decline(story, &order, capture, &product_id, price);
        }
    }
    merge(
        &mut capture,
        json!({"status": "COMPLETED", "update_time": time(story.unix()), "seller_receivable_breakdown": {"paypal_fee": money(49 + price / 29)}}),
    );
    raise(story, "PAYMENT.CAPTURE.COMPLETED", "capture", &capture);
    raise(story, "CHECKOUT.ORDER.COMPLETED", "checkout-order", &order);
    story.shelve("captures", &capture);
    record(story, &capture["id"], "T0006", price, None);
    paid(story, &capture, price);
    let is_disputed = take_back(story, &capture, price);
    story.sold(&order["id"], &capture["id"], &product_id, paid_at, is_disputed);
}

/// The order is complete, and the buyer's bank then refuses to pay.
fn decline(story: &mut Story, order: &Value, mut capture: Value, product_id: &str, amount: i64) {
    raise(story, "CHECKOUT.ORDER.COMPLETED", "checkout-order", order);
    merge(&mut capture, json!({"status": "DECLINED", "update_time": time(story.unix())}));
    raise(story, "PAYMENT.CAPTURE.DECLINED", "capture", &capture);
    story.shelve("captures", &capture);
    story.is("payment", &capture["id"], json!({"status": "DECLINED", "amount_captured": 0}));
    story.expect_unpaid_order(&story.order_number(), "failed");
    // The search has only what moved the balance.
    story.history.only_in_events.push(text(&capture["id"]));
    let (id, status) = (format!("{}:1", text(&order["id"])), "failed");
    story.expect_sale(Sale {
        id,
        product_id,
        quantity: 1,
        amount,
        returned: 0,
        status,
        paid_at: None,
    });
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
                let stated = if is_sale && story.chance(0.3) { "sale" } else { "refund" };
                raise(story, name, stated, resource);
                story.shelve("refunds", &refund);
                record(story, &refund["id"], "T1107", -amount, Some(&id));
                story.book(&id, "refund", -amount);
                story.is("refund", &refund["id"], json!({"amount": amount, "payment_id": id}));
            }
            Return::Dispute(verdict) => {
                refund["amount"] = money(total);
                // A sale's reversal looks like the sale, with its id and a negative total.
                let sale = json!({"id": id, "state": "completed", "amount": {"total": format!("-{}", decimal(total)), "currency": "USD"}});
                is_disputed =
                    dispute(story, &id, total, verdict, if is_sale { &sale } else { &refund });
            }
        }
    }
    is_disputed
}

/// Returns whether the payment is still disputed.
fn dispute(story: &mut Story, id: &str, total: i64, verdict: Verdict, reversal: &Value) -> bool {
    let is_inquiry = verdict != Verdict::Lost && story.chance(0.4);
    let mut case = json!({
        "dispute_id": story.id("PP-D-"), "status": "OPEN", "dispute_life_cycle_stage": if is_inquiry { "INQUIRY" } else { "CHARGEBACK" },
        "disputed_transactions": [{"seller_transaction_id": id}], "dispute_amount": money(total),
        "create_time": story.now, "update_time": story.now,
    });
    raise(story, "CUSTOMER.DISPUTE.CREATED", "dispute", &case);
    if verdict != Verdict::Open && !is_inquiry {
        match reversal["state"].is_string() {
            true => raise(story, "PAYMENT.SALE.REVERSED", "sale", reversal),
            false => raise(story, "PAYMENT.CAPTURE.REVERSED", "refund", reversal),
        }
        let [taken, returned] = ["T", "T"].map(|prefix| json!(story.id(prefix)));
        record(story, &taken, "T1201", -total, Some(id));
        match verdict {
            Verdict::Won => record(story, &returned, "T1202", total, Some(id)),
            _ => story.book(id, "dispute", -total),
        }
    }
    if verdict != Verdict::Open {
        story.pause();
        let outcome = if verdict == Verdict::Won {
            "RESOLVED_SELLER_FAVOUR"
        } else {
            "RESOLVED_BUYER_FAVOUR"
        };
        merge(
            &mut case,
            json!({"status": "RESOLVED", "dispute_outcome": {"outcome_code": outcome}, "update_time": story.now}),
        );
        raise(story, "CUSTOMER.DISPUTE.RESOLVED", "dispute", &case);
    }
    story.shelve("disputes", &case);
    story.is("dispute", &case["dispute_id"], json!({"status": case["status"], "payment_id": id}));
    verdict != Verdict::Won && !is_inquiry
}

fn sell(story: &mut Story, subscription: &mut Value, price: i64, at: Timestamp) -> Value {
    let sale = json!({
        "id": story.id("S"), "state": "completed", "amount": old_money(price), "billing_agreement_id": subscription["id"],
        "transaction_fee": {"value": decimal(49 + price / 29), "currency": "USD"}, "create_time": at,
    });
    raise(story, "PAYMENT.SALE.COMPLETED", "sale", &sale);
    story.shelve("sale", &sale);
    record(story, &sale["id"], "T0002", price, None);
    paid(story, &sale, price);
    let billing = &mut subscription["billing_info"];
    let cycles = billing["cycle_executions"][0]["cycles_completed"].as_i64().unwrap_or(0) + 1;
    billing["cycle_executions"][0]["cycles_completed"] = json!(cycles);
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
    let plan_object = json!({"id": plan_id, "product_id": format!("prod_{plan}"), "status": "ACTIVE", "billing_cycles": cycles, "create_time": story.settings.start});
    story.shelve("plans", &plan_object);

    let mut due_at =
        story.now - TimeDelta::days(1) - Months::new(pays as u32) + Months::new(is_trial.into());
    let mut executions = vec![json!({"tenure_type": "REGULAR", "cycles_completed": 0})];
    executions.extend(is_trial.then(|| json!({"tenure_type": "TRIAL", "cycles_completed": 1})));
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

/// An empty list is left out.
fn listed(name: &str, items: Vec<Value>, links: Value) -> Value {
    if items.is_empty() { json!({"links": links}) } else { json!({name: items, "links": links}) }
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    if request.path == "/v1/oauth2/token" {
        request.require_basic()?;
        return Ok(
            json!({"access_token": format!("token-{}", request.number), "expires_in": 32_400}),
        );
    }
    let issued_at: Option<usize> = request
        .authorization()
        .strip_prefix("Bearer token-")
        .and_then(|number| number.parse().ok());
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
            listed("items", items, links)
        }
        ["balances"] => json!({"account_id": "SAMPLEACCOUNT", "balances": []}),
        ["webhooks"] => json!({"webhooks": []}),
        ["transactions"] => {
            let period = request.period("start_date", "end_date");
            if *period.end() - *period.start() > TimeDelta::days(31) {
                return Err(StatusCode::BAD_REQUEST.into());
            }
            let (items, total) = shelves.page("transactions", period, (page - 1) * size, size);
            json!({"transaction_details": items, "total_pages": total.div_ceil(size)})
        }
        [_] if size > 20 => return Err(StatusCode::BAD_REQUEST.into()),
        [collection] => listed(
            collection,
            shelves.page(collection, ALWAYS, (page - 1) * size, size).0,
            json!([]),
        ),
        ["subscriptions", id] => {
            let mut subscription = shelves.found("subscriptions", id)?;
            let fields = request.parameters.get("fields");
            if let Some(billing) = subscription["billing_info"].as_object_mut()
                && !fields.is_some_and(|fields| fields.contains("last_failed_payment"))
            {
                billing.remove("last_failed_payment");
            }
            subscription
        }
        [collection, id] => shelves.found(collection, id)?,
        _ => return Err(StatusCode::NOT_FOUND.into()),
    })
}
