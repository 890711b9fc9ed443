//! Stripe's objects as neutral snapshots, in the shapes from before 2022-11-15 to the present.

use serde_json::Value;

use super::occasion::Occasion;
use super::{endings, evidence, money};
use crate::billing::{Extent, Item, Snapshot, State};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, compact};

pub fn neutral_kind(object: &str) -> &str {
    match object {
        "charge" => "payment",
        "checkout.session" => "checkout",
        other => other,
    }
}

pub fn read(
    object: Value,
    previous: Value,
    occasion: &Occasion,
) -> Result<Vec<Snapshot>, Unreadable> {
    let preview =
        |id: &String| occasion.event_type == "invoice.upcoming" || id.starts_with("upcoming_in");
    let Some(id) = object.id("id").filter(|id| !preview(id)) else { return Ok(Vec::new()) };
    let kind = neutral_kind(object["object"].as_str().unwrap_or("unknown"));
    let mut snapshot = Snapshot {
        kind: kind.into(),
        id,
        as_of: occasion.as_of,
        created_at: object.time("created"),
        state: state(kind, &object, occasion.event_type)?,
        ..Snapshot::default()
    };
    money::read(&mut snapshot, &object, occasion)?;

    if object["deleted"] == true && object.as_object().is_some_and(|stub| stub.len() <= 3) {
        snapshot.extent = Extent::Tombstone;
    } else if kind == "subscription" && object.at("items.has_more") == true {
        snapshot.extent = Extent::Truncated;
    }
    snapshot.in_progress = endings::in_progress(&snapshot, &object);
    snapshot.evidence = evidence::read(&snapshot, &object, previous, occasion.event_type);

    // Before 2022-11-15, a charge's own list may be the only sight of its refunds.
    let mut refunds = Vec::new();
    if kind == "payment" {
        for refund in
            object.list("refunds.data").iter().filter(|refund| refund["object"] == "refund")
        {
            refunds.extend(read(
                refund.clone(),
                Value::Null,
                &Occasion { event_type: "", ..*occasion },
            )?);
        }
        refunds.iter_mut().for_each(|refund| refund.state.payment_id = Some(snapshot.id.clone()));
    }
    snapshot.data = compact(&object);
    Ok([snapshot].into_iter().chain(refunds).collect())
}

fn state(kind: &str, object: &Value, event_type: &str) -> Result<State, Unreadable> {
    let common = State {
        status: endings::status_in(event_type).map(String::from).or_else(|| object.text("status")),
        // A "deleted" subscription has only ended.
        deleted: object["deleted"] == true
            || event_type.ends_with(".deleted") && kind != "subscription",
        metadata: object.map("metadata"),
        customer_id: object.id("customer").or_else(|| object.id("customer_account")),
        ..State::default()
    };
    let currency = object.currency("currency");
    Ok(match kind {
        "customer" => State {
            email: object.text("email"),
            name: object.text("name"),
            customer_id: None,
            ..common
        },
        "product" => State { name: object.text("name"), active: object.flag("active"), ..common },
        "price" => State {
            product_id: object.id("product"),
            unit_amount: object.amount("unit_amount")?,
            currency,
            active: object.flag("active"),
            lookup_key: object.text("lookup_key"),
            interval: object.text("recurring.interval"),
            interval_count: object.at("recurring.interval_count").as_i64(),
            ..common
        },
        "subscription" => subscription(object, common),
        "invoice" => State {
            subscription_id: object
                .id("subscription")
                .or_else(|| object.id("parent.subscription_details.subscription")),
            currency,
            amount_due: object.amount("amount_due")?,
            amount_paid: object.amount("amount_paid")?,
            attempt_count: object["attempt_count"].as_i64(),
            next_attempt_at: object.time("next_payment_attempt"),
            billing_reason: object.text("billing_reason"),
            ..common
        },
        // From basil, this is all that leads from an invoice to its payment.
        "invoice_payment" => State {
            invoice_id: object.id("invoice"),
            payment_id: object.id("payment.charge"),
            payment_intent_id: object.id("payment.payment_intent"),
            ..common
        },
        "payment" => State {
            currency,
            amount: object.amount("amount")?,
            failure_code: object.text("failure_code"),
            invoice_id: object.id("invoice"),
            payment_intent_id: object.id("payment_intent"),
            ..common
        },
        "payment_intent" => State { currency, amount: object.amount("amount")?, ..common },
        // Only some versions name their customer. Reading it would make two versions disagree.
        "refund" | "dispute" => State {
            payment_id: object.id("charge"),
            currency,
            amount: object.amount("amount")?,
            customer_id: None,
            ..common
        },
        "checkout" => State {
            status: checkout_status(object, event_type),
            subscription_id: object.id("subscription"),
            payment_intent_id: object.id("payment_intent"),
            invoice_id: object.id("invoice"),
            mode: object.text("mode"),
            amount: object.amount("amount_total")?,
            currency,
            reference: object.text("client_reference_id"),
            ..common
        },
        _ => common,
    })
}

fn subscription(object: &Value, common: State) -> State {
    let listed = object.list("items.data");
    // From basil, each item has a period of its own.
    let periods = |field| listed.iter().filter_map(move |item| item.time(field));
    // Before items existed, the plan was on the subscription itself.
    let holders = if object["items"].is_null() && object["plan"].is_object() {
        std::slice::from_ref(object)
    } else {
        listed
    };
    let item = |holder: &Value| Item {
        price_id: holder.id("price").or_else(|| holder.id("plan")),
        product_id: holder.id("price.product").or_else(|| holder.id("plan.product")),
        quantity: holder["quantity"].as_i64(),
    };
    let current_period_end =
        object.time("current_period_end").or_else(|| periods("current_period_end").min());
    let flag = object.flag("cancel_at_period_end");
    let cancel_at = object.time("cancel_at").or(current_period_end.filter(|_| flag == Some(true)));
    // In flexible billing mode, the portal sets `cancel_at` and leaves the flag false.
    let ends_with_period = cancel_at.is_some() && cancel_at == current_period_end;
    State {
        current_period_start: object
            .time("current_period_start")
            .or_else(|| periods("current_period_start").max()),
        current_period_end,
        cancel_at_period_end: ends_with_period.then_some(true).or(flag),
        cancel_at,
        paused: Some(object["pause_collection"].is_object() || object["status"] == "paused"),
        trial_end: object.time("trial_end"),
        ended_at: object.time("ended_at"),
        items: holders.iter().map(item).collect(),
        ..common
    }
}

fn checkout_status(object: &Value, event_type: &str) -> Option<String> {
    let name = event_type.strip_prefix("checkout.session.");
    // Old versions have no `status`, and the oldest no `payment_status` either.
    let status = object["status"]
        .as_str()
        .or(name.map(|name| if name == "expired" { name } else { "complete" }))?;
    Some(String::from(match (status, object["payment_status"].as_str(), name) {
        // It says `no_payment_required`, as a free order does, but nothing was bought.
        ("complete", ..) if object["mode"] == "setup" => "saved",
        ("complete", Some("paid" | "no_payment_required"), _) => "paid",
        ("complete", _, Some("async_payment_failed")) => "failed",
        ("complete", None, Some("completed" | "async_payment_succeeded")) => "paid",
        ("complete", ..) => "processing",
        (other, ..) => other,
    }))
}
