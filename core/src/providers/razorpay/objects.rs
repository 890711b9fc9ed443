//! Razorpay's entities as neutral snapshots.

use serde_json::Value;

use crate::billing::{
    Bill, BillStatus, Costs, Ending, EntryKind, Item, Kind, Line, Money, Movement, Period, Purpose,
    Snapshot, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, plain_snapshot, step};

pub const PAYMENT_STATUSES: &[&[&str]] =
    &[&["created"], &["authorized"], &["captured"], &["refunded"]];
const REFUND_STATUSES: &[&[&str]] = &[&["pending"], &["processed", "failed"]];
const SUBSCRIPTION_STATUSES: &[&[&str]] = &[
    &["created"],
    &["authenticated"],
    &["active", "pending", "halted", "paused"],
    &["cancelled", "completed", "expired"],
];
/// A payment's facts. Its copy in a later event may show none of them.
const CAPTURED: &str = "captured";
const FEE: &str = "fee";
const SUBSCRIPTION: &str = "subscription:";
/// A checkout's facts: what its order says, and that format 2 gave access for a payment alone.
const ORDER_IS_PAID: &str = "order_is_paid";
const WAS_TAKEN_FOR_PAID: &str = "was_taken_for_paid";

/// `entities` are all those of one event, by kind.
pub fn read(entities: &[(&str, &Value)], as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
    let beside = |wanted| {
        entities.iter().find(|(kind, _)| *kind == wanted).map_or(&Value::Null, |one| one.1)
    };
    let (mut snapshots, mut derived) = (Vec::new(), Vec::new());
    for &(kind, entity) in entities {
        let Some(id) = entity.id("id") else { continue };
        let mut own = plain_snapshot(kind, id, as_of, entity);
        own.updated_at = entity.time("updated_at");
        let status = entity["status"].as_str();
        match kind {
            "subscription" => subscription(entity, &mut own),
            "invoice" => invoice(entity, &mut own)?,
            "payment" => {
                payment(entity, beside("subscription").id("id"), &mut own)?;
                derived.extend(checkout(&own, [beside("order"), beside("payment_link")]));
            }
            "refund" => {
                let amount =
                    if status == Some("processed") { money(entity, "amount")? } else { Some(0) };
                own.state.money = amount.map(|amount| Money::Refund { amount, returned: false });
                own.state.unclear = amount.is_none();
                own.evidence.steps = vec![step(status, REFUND_STATUSES)];
                own.in_progress = !matches!(status, Some("processed" | "failed"));
            }
            "dispute" => dispute(entity, &mut own)?,
            _ => {}
        }
        snapshots.push(own);
    }
    snapshots.extend(derived);
    Ok(snapshots)
}

/// `None` unless it has a currency too.
fn money(entity: &Value, field: &str) -> Result<Option<i64>, Unreadable> {
    Ok(entity.unsigned_amount(field)?.filter(|_| entity["currency"].is_string()))
}

fn subscription(entity: &Value, own: &mut Snapshot) {
    let (state, status) = (&mut own.state, entity["status"].as_str());
    state.current_period_start = entity.time("current_start");
    state.current_period_end = entity.time("current_end");
    state.trial_end = entity.time("start_at").filter(|_| status == Some("authenticated"));
    state.paused = Some(status == Some("paused"));
    state.ended_at = entity.time("ended_at");
    // It is completed by its last charge, which pays for one more period.
    if status == Some("completed") {
        state.paid_until = state.current_period_end;
    }
    state.ending = match status {
        Some("halted") => Some(Ending::Unpaid),
        // A buyer can cancel from their bank's app, and nothing says who did.
        Some("cancelled") => Some(Ending::Early),
        _ => None,
    };
    let quantity = entity["quantity"].as_i64().or(Some(1));
    state.items = vec![Item { price_id: entity.id("plan_id"), product_id: None, quantity }];
    let place = step(status, SUBSCRIPTION_STATUSES);
    own.evidence.steps = vec![place, entity["paid_count"].as_i64()];
    own.in_progress = place != Some(3);
}

fn invoice(entity: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    let state = &mut own.state;
    state.subscription_id = entity.id("subscription_id");
    (state.amount_due, state.amount_paid) =
        (entity.unsigned_amount("amount")?, entity.unsigned_amount("amount_paid")?);
    // An event may leave `subscription_id` out, but a subscription's invoice has a line for its plan.
    let items = entity.list("line_items");
    if state.subscription_id.is_none() && items.iter().all(|item| item["type"] != "plan") {
        let line = |item: &Value| Line {
            product_id: item.id("item_id"),
            quantity: item["quantity"].as_i64(),
            amount: item["gross_amount"].as_i64(),
            ..Line::default()
        };
        state.lines = items.iter().map(line).collect();
    }
    let status = match entity["status"].as_str() {
        Some("draft" | "issued" | "partially_paid") => Some(BillStatus::Open),
        Some("paid") => Some(BillStatus::Paid),
        Some("cancelled" | "expired" | "deleted") => Some(BillStatus::Void),
        _ => None,
    };
    if state.subscription_id.is_some() {
        state.bill = Some(Bill::new(Purpose::Renewal, status));
        state.periods = Vec::from_iter(Period::new(
            Item::default(),
            entity.time("billing_start"),
            entity.time("billing_end"),
        ));
    }
    own.captured_at = entity.time("paid_at");
    Ok(())
}

fn payment(
    entity: &Value,
    subscription_id: Option<String>,
    own: &mut Snapshot,
) -> Result<(), Unreadable> {
    let (state, status) = (&mut own.state, entity["status"].as_str());
    state.invoice_id = entity.id("invoice_id");
    state.payment_intent_id = entity.id("order_id").or(Some(own.id.clone()));
    state.failure_code = entity.text("error_code");
    // A card payment that has failed, or is only authorised, can have the flag too. `refunded` needs it,
    // since an authorisation that is never captured is refunded as well.
    let has_flag = entity["captured"] == true || entity["captured"] == "1";
    if status == Some("captured") || status == Some("refunded") && has_flag {
        // An amount that is missing loses to any that is given.
        state.facts.note(CAPTURED, [money(entity, "amount")?.unwrap_or(-1)]);
        // It includes the tax on the fee. That of a foreign payment is in rupees.
        let fee = entity.unsigned_amount("fee")?.filter(|_| entity["base_currency"].is_null());
        fee.into_iter().for_each(|fee| state.facts.note(FEE, [fee]));
    }
    subscription_id.into_iter().for_each(|id| state.facts.note(format!("{SUBSCRIPTION}{id}"), [1]));
    // A bank can authorise a payment after it has failed.
    let has_failed = status == Some("failed");
    own.evidence.steps = vec![step(status, PAYMENT_STATUSES).or(has_failed.then_some(0))];
    own.in_progress = !matches!(status, Some("created" | "captured" | "refunded" | "failed"));
    Ok(())
}

pub fn fold_payment(state: &mut State) {
    let captured = state.facts.get(CAPTURED).map(|[amount]| amount);
    // A payment that has failed can still be captured, and its events can be stamped out of order.
    let is_behind =
        matches!(state.status.as_deref(), None | Some("created" | "authorized" | "failed"));
    if captured.is_some() && is_behind {
        (state.status, state.failure_code) = (Some("captured".into()), None);
    }
    state.amount_captured = Some(captured.unwrap_or(0)).filter(|amount| *amount >= 0);
    state.unclear = state.amount_captured.is_none();
    state.money = Some(Money::payment(state.amount_captured.unwrap_or(0), 0));
    let fee = state.facts.get(FEE).map(|[fee]| fee);
    state.costs = captured.map(|of| Costs { of, fee, ..Costs::default() });
    state.subscription_id = state.facts.under::<1>(SUBSCRIPTION).next().map(|(id, _)| id.into());
}

/// A captured payment with no invoice is a sale. It names no product, unless its notes do.
fn checkout(payment: &Snapshot, holders_of_notes: [&Value; 2]) -> Option<Snapshot> {
    let State {
        customer_id,
        currency,
        amount,
        payment_intent_id,
        mut metadata,
        invoice_id,
        facts,
        ..
    } = payment.state.clone();
    if facts.get::<1>(CAPTURED).is_none()
        || invoice_id.is_some()
        || facts.under::<1>(SUBSCRIPTION).next().is_some()
    {
        return None;
    }
    metadata.extend(holders_of_notes.iter().flat_map(|holder| holder.map("notes")));
    let (id, product_id) =
        (payment_intent_id.clone()?, metadata.get("product_id").and_then(|id| id.id("")));
    let mut state = State {
        customer_id,
        currency,
        amount,
        payment_intent_id,
        metadata,
        product_id,
        ..State::default()
    };
    let statuses =
        Vec::from_iter(holders_of_notes.iter().filter_map(|holder| holder["status"].as_str()));
    // An order may allow part payments, so one of its payments alone does not say that it is paid.
    let has_order = id != payment.id;
    let is_paid =
        statuses.iter().all(|status| *status == "paid") && (!has_order || !statuses.is_empty());
    (state.status, state.mode) =
        (Some(if is_paid { "paid" } else { "open" }.into()), Some("payment".into()));
    // The order or the link knows better than a payment alone, which has no time, what was sold.
    let as_of = if statuses.is_empty() { Timestamp::default() } else { payment.as_of };
    if !statuses.is_empty() {
        state.facts.note(ORDER_IS_PAID, [is_paid.into()]);
        state.amount =
            holders_of_notes.iter().find_map(|holder| holder["amount"].as_i64()).or(state.amount);
    }
    let (created_at, captured_at) = (payment.created_at, payment.created_at);
    Some(Snapshot {
        as_of,
        created_at,
        captured_at,
        in_progress: !is_paid,
        ..payment.about_other(Kind::Checkout, id, state)
    })
}

/// What a fetched order tells the checkout that its payment made.
pub fn told_by_order(order: &Value, as_of: Timestamp) -> Option<Snapshot> {
    let (id, metadata) = (order.id("id")?, order.map("notes"));
    let product_id = metadata.get("product_id").and_then(|id| id.id(""));
    let mut state =
        State { amount: order["amount"].as_i64(), metadata, product_id, ..State::default() };
    let is_paid = order["status"].as_str()? == "paid";
    state.facts.note(ORDER_IS_PAID, [is_paid.into()]);
    let of_order = Snapshot { kind: "order".into(), ..Snapshot::default() };
    Some(Snapshot {
        as_of,
        created_at: order.time("created_at"),
        in_progress: !is_paid,
        ..of_order.about_other(Kind::Checkout, id, state)
    })
}

/// An order that has been paid stays so, whichever of its payments is heard of last.
pub fn fold_checkout(state: &mut State) {
    let by_order = state.facts.get(ORDER_IS_PAID).or(state.facts.get(WAS_TAKEN_FOR_PAID));
    if by_order == Some([1]) {
        state.status = Some("paid".into());
    }
}

/// `amount_deducted` is 0 until it is lost.
fn dispute(entity: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    let (state, status) = (&mut own.state, entity["status"].as_str().unwrap_or_default());
    let deducted = money(entity, "amount_deducted")?;
    let movement = |(amount, currency): (i64, String)| Movement {
        kind: EntryKind::Dispute,
        amount: -amount,
        currency,
        at: None,
    };
    state.money =
        Some(Money::Movements(Vec::from_iter(deducted.zip(state.currency.clone()).map(movement))));
    state.unclear = status == "lost" && deducted.is_none();
    state.mode = entity.text("phase");
    own.in_progress = !matches!(status, "won" | "lost" | "closed");
    Ok(())
}
