//! Stripe's objects as neutral snapshots, in the shapes from before 2022-11-15 to the present.

use serde_json::Value;

use super::occasion::Occasion;
use super::{access, balance, bills, endings, evidence, lines, money};
use crate::billing::{Extent, Item, Period, Snapshot, State};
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
    let kind = neutral_kind(object["object"].as_str().unwrap_or("unknown"));
    let id = match kind {
        access::SUMMARY => object.id("customer").map(|customer| access::summary_id(&customer)),
        _ => object.id("id").filter(|id| !preview(id)),
    };
    let Some(id) = id else { return Ok(Vec::new()) };
    let mut snapshot = Snapshot {
        kind: kind.into(),
        id,
        as_of: occasion.as_of,
        created_at: object.time("created"),
        updated_at: object.time("updated"),
        state: state(kind, &object, occasion.event_type)?,
        ..Snapshot::default()
    };
    money::read(&mut snapshot, &object, occasion)?;

    if object["deleted"] == true && object.as_object().is_some_and(|stub| stub.len() <= 3) {
        snapshot.extent = Extent::Tombstone;
    } else if kind == "subscription" && object.at("items.has_more") == true
        || kind == access::SUMMARY && object.at("entitlements.has_more") == true
    {
        snapshot.extent = Extent::Truncated;
    }
    match kind {
        "subscription" => {
            snapshot.previous_state = before(&snapshot.state, &previous).map(Box::new)
        }
        "invoice" => snapshot.captured_at = object.time("status_transitions.paid_at"),
        // A checkout does not say when it was paid, so only its event can.
        "checkout" if !occasion.event_type.is_empty() => {
            snapshot.captured_at = Some(occasion.as_of)
        }
        _ => {}
    }
    // An invoice counts an attempt that is still pending too, so only the event says that one failed.
    let has_failed = matches!(
        occasion.event_type,
        "invoice.payment_failed" | "checkout.session.async_payment_failed"
    );
    snapshot.failed_at = has_failed.then_some(occasion.as_of);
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
        "invoice" => {
            let subscription_id = object
                .id("subscription")
                .or_else(|| object.id("parent.subscription_details.subscription"));
            State {
                lines: lines::one_off(&object["lines"], subscription_id.is_some()),
                more_lines: object.at("lines.has_more") == true,
                bill: subscription_id.as_ref().and_then(|_| bills::bill(object)),
                periods: lines::periods(&object["lines"], subscription_id.is_some()),
                subscription_id,
                currency,
                amount_due: object.amount("amount_due")?,
                amount_paid: object.amount("amount_paid")?,
                attempt_count: object["attempt_count"].as_i64(),
                next_attempt_at: object.time("next_payment_attempt"),
                billing_reason: object.text("billing_reason"),
                ..common
            }
            .with_total(object["total"].as_i64())
        }
        "line_items" => State {
            lines: lines::one_off(object, false),
            more_lines: object["has_more"] == true,
            ..common
        },
        access::SUMMARY => State { features: access::features(object), ..common },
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
        "payment_intent" => State {
            currency,
            amount: object.amount("amount")?,
            amount_captured: object.amount("amount_received")?.filter(|amount| *amount > 0),
            failure_code: object
                .text("last_payment_error.code")
                .or(object.text("last_payment_error.type")),
            ..common
        },
        access::FRAUD_WARNING => State {
            payment_id: object.id("charge"),
            payment_intent_id: object.id("payment_intent"),
            ..common
        },
        // Only some versions name their customer. Reading it would make two versions disagree.
        "refund" | "dispute" => State {
            payment_id: object.id("charge"),
            payment_intent_id: object.id("payment_intent"),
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
            product_id: object.id("metadata.product_id"),
            items: Vec::from_iter(super::checkout::described_sale(object)),
            ..common
        },
        "balance_transaction" => balance::state(object)?,
        "payout" => State {
            currency,
            amount: object["amount"].as_i64(),
            arrives_at: object.time("arrival_date"),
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
    let own_period = |one: &Value| {
        Period::new(item(one), one.time("current_period_start"), one.time("current_period_end"))
    };
    let mut own_periods = Vec::from_iter(listed.iter().filter_map(own_period));
    own_periods.sort();
    let is_mixed = own_periods.first().map(|one| one.end) != own_periods.last().map(|one| one.end);
    let (interval, interval_count) = bills::shared_interval(holders).unzip();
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
        ending: bills::ending(object),
        items: holders.iter().map(item).collect(),
        periods: if is_mixed { own_periods } else { Vec::new() },
        interval,
        interval_count,
        ..common
    }
}

/// A subscription's terms before an event, if `previous` shows that it changed any.
fn before(now: &State, previous: &Value) -> Option<State> {
    let changed = |fields: &[&str]| fields.iter().any(|field| previous.get(field).is_some());
    let [cancellation, pause, items] = [
        changed(&["cancel_at", "cancel_at_period_end"]),
        changed(&["pause_collection"])
            || changed(&["status"]) && now.status.as_deref() == Some("paused"),
        changed(&["items"]),
    ];
    if !(cancellation || pause || items || changed(&["status"])) {
        return None;
    }
    let old = subscription(previous, State::default());
    let status = previous.text("status").or_else(|| now.status.clone());
    let was_leaving = previous["cancel_at_period_end"] == true;
    let lists_whole_items = items && old.items.iter().all(|item| item.price_id.is_some());
    Some(State {
        cancel_at: match cancellation {
            true => old.cancel_at.or(now.current_period_end.filter(|_| was_leaving)),
            false => now.cancel_at,
        },
        paused: if pause || status.as_deref() == Some("paused") { old.paused } else { now.paused },
        items: if lists_whole_items { old.items } else { now.items.clone() },
        status,
        ..State::default()
    })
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
