//! Square's objects as neutral snapshots. An order is known here only by the payments and the invoice
//! that name it, and is stored as a checkout.

use serde_json::Value;

use super::subscriptions;
use crate::billing::{
    BalanceEntry, EntryKind, Kind, Line, Money, Movement, Snapshot, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, plain_snapshot, step};
use crate::providers::fetched::lines_snapshot;

/// A checkout's facts: each payment's amount, and its invoice's.
const PAYMENT: &str = "payment:";
const INVOICED: &str = "invoiced";
const MONEY_STATUSES: &[&[&str]] =
    &[&["APPROVED", "PENDING"], &["COMPLETED", "CANCELED", "FAILED", "REJECTED"]];

/// The object's own snapshot comes first.
pub fn read(
    kind: &str,
    id: String,
    object: &Value,
    as_of: Timestamp,
) -> Result<Vec<Snapshot>, Unreadable> {
    if Kind::from(kind) == Kind::lines() {
        return Ok(vec![lines_snapshot(id, as_of, lines(object))]);
    }
    let mut own = plain_snapshot(kind, id, as_of, object);
    (own.sequence, own.updated_at) = (object["version"].as_i64(), object.time("updated_at"));
    let mut derived = None;
    match kind {
        "customer" => {
            let names = ["given_name", "family_name"].map(|field| object.text(field));
            let name = Vec::from_iter(names.into_iter().flatten()).join(" ");
            own.state.name =
                Some(name).filter(|name| !name.is_empty()).or(object.text("company_name"));
            own.state.reference = object.text("reference_id");
        }
        "subscription" => subscriptions::read(object, &mut own),
        "invoice" => derived = invoice(object, &mut own)?,
        "payment" => derived = payment(object, &mut own)?,
        "refund" => refund(object, &mut own)?,
        "dispute" => dispute(object, &mut own)?,
        _ => {}
    }
    Ok([own].into_iter().chain(derived).collect())
}

fn sum(objects: &[Value], path: &str) -> Result<Option<i64>, Unreadable> {
    let amounts: Vec<_> =
        objects.iter().map(|object| object.amount(path)).collect::<Result<_, _>>()?;
    Ok(amounts.into_iter().flatten().reduce(i64::saturating_add))
}

fn invoice(object: &Value, own: &mut Snapshot) -> Result<Option<Snapshot>, Unreadable> {
    let (state, requests) = (&mut own.state, object.list("payment_requests"));
    state.subscription_id = object.id("subscription_id");
    state.payment_intent_id = object.id("order_id");
    state.currency =
        requests.iter().find_map(|request| request.currency("computed_amount_money.currency"));
    state.amount_due = sum(requests, "computed_amount_money.amount")?;
    state.amount_paid = sum(requests, "total_completed_amount_money.amount")?;
    let status = object["status"].as_str().unwrap_or_default();
    own.in_progress =
        matches!(status, "SCHEDULED" | "UNPAID" | "PARTIALLY_PAID" | "PAYMENT_PENDING");
    let is_paid = matches!(status, "PAID" | "REFUNDED")
        || status == "PARTIALLY_REFUNDED" && own.state.amount_paid >= own.state.amount_due;
    own.state.bill =
        own.state.subscription_id.as_ref().and_then(|_| subscriptions::bill(object, is_paid));
    Ok(match own.state.amount_due {
        _ if own.state.subscription_id.is_some() => subscriptions::told_by(own, object),
        Some(amount) if is_paid => checkout(own, INVOICED.into(), amount),
        _ => None,
    })
}

fn payment(object: &Value, own: &mut Snapshot) -> Result<Option<Snapshot>, Unreadable> {
    // `amount_money` leaves out the tip.
    let total = object
        .unsigned_amount("total_money.amount")?
        .or(object.unsigned_amount("amount_money.amount")?);
    let (state, is_completed) = (&mut own.state, object["status"] == "COMPLETED");
    state.currency = state.currency.take().or(object.currency("total_money.currency"));
    state.amount_captured =
        if is_completed { total.filter(|_| state.currency.is_some()) } else { Some(0) };
    state.money = state.amount_captured.map(|captured| Money::payment(captured, 0));
    state.payment_intent_id = object.id("order_id");
    state.reference = object.text("reference_id");
    state.metadata.extend(object.text("note").map(|note| ("note".into(), note.into())));
    state.failure_code =
        object.list("card_details.errors").first().and_then(|error| error.text("code"));
    own.captured_at =
        object.time("card_details.card_payment_timeline.captured_at").or(own.created_at);
    finish(object, own, own.captured_at)?;
    // An invoice's payment does not say whether it is a subscription's. The invoice does.
    let is_sale = is_completed && object.at("application_details.square_product") != "INVOICES";
    let amount = own.state.amount.or(total).filter(|_| is_sale);
    Ok(amount.and_then(|amount| checkout(own, format!("{PAYMENT}{}", own.id), amount)))
}

fn refund(object: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    let amount = match object["status"] == "COMPLETED" {
        true => {
            object.unsigned_amount("amount_money.amount")?.filter(|_| own.state.currency.is_some())
        }
        false => Some(0),
    };
    own.state.money = amount.map(|amount| Money::Refund { amount, returned: false });
    finish(object, own, own.created_at)
}

/// What a payment and a refund share.
fn finish(object: &Value, own: &mut Snapshot, at: Option<Timestamp>) -> Result<(), Unreadable> {
    let place = step(object["status"].as_str(), MONEY_STATUSES);
    // The fee comes later, and may come without a later time.
    let fee = sum(object.list("processing_fee"), "amount_money.amount")?;
    // An application takes its fee out of a payment, and pays its share of a refund.
    let app_fee = object.unsigned_amount("app_fee_money.amount")?.unwrap_or(0);
    let app_fee = if own.kind == Kind::Refund { -app_fee } else { app_fee };
    let fee = fee.map(|fee| fee.saturating_add(app_fee));
    own.evidence.steps = vec![place, Some(object.list("processing_fee").len() as i64)];
    own.in_progress = place < Some(1);
    own.state.unclear = own.state.money.is_none();
    if moves_balance(object) {
        let entry = |entry| BalanceEntry { fee, tax: Some(0), at, ..entry };
        own.state.balance = own.state.balance_from_money().into_iter().map(entry).collect();
    }
    Ok(())
}

/// The money of the seller's own gift card was paid out when the card was loaded.
fn moves_balance(object: &Value) -> bool {
    let tender = object["source_type"].as_str().or(object["destination_type"].as_str());
    let is_gift_card = [object, &object["destination_details"]]
        .iter()
        .any(|holder| holder.at("card_details.card.card_brand") == "SQUARE_GIFT_CARD");
    !is_gift_card && !matches!(tender, Some("CASH" | "EXTERNAL"))
}

/// A dispute states no movement, so only one that is lost is booked.
fn dispute(object: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    let (state, status) = (&mut own.state, object["state"].as_str().unwrap_or_default());
    let is_lost = matches!(status, "LOST" | "ACCEPTED");
    let lost = object
        .unsigned_amount("amount_money.amount")?
        .zip(state.currency.clone())
        .filter(|_| is_lost);
    state.unclear = is_lost && lost.is_none();
    let at = object.time("updated_at");
    let movement = |(amount, currency): (i64, String)| Movement {
        kind: EntryKind::Dispute,
        amount: -amount,
        currency,
        at,
    };
    state.money = Some(Money::Movements(Vec::from_iter(lost.map(movement))));
    let entry = |entry| BalanceEntry { tax: Some(0), ..entry };
    state.balance = state.balance_from_money().into_iter().map(entry).collect();
    own.in_progress = !is_lost && !matches!(status, "WON" | "INQUIRY_CLOSED");
    Ok(())
}

/// The order that a payment or an invoice has paid.
fn checkout(paid: &Snapshot, fact: String, amount: i64) -> Option<Snapshot> {
    let State { customer_id, currency, reference, payment_intent_id, .. } = paid.state.clone();
    let id = payment_intent_id.clone()?;
    let mut state =
        State { customer_id, currency, reference, payment_intent_id, ..State::default() };
    (state.status, state.mode) = (Some("paid".into()), Some("payment".into()));
    state.facts.note(fact, [amount]);
    let (created_at, captured_at) = (paid.created_at, paid.captured_at.or(Some(paid.as_of)));
    Some(Snapshot { created_at, captured_at, ..paid.about_other(Kind::Checkout, id, state) })
}

pub fn fold_checkout(state: &mut State) {
    let paid = state.facts.under(PAYMENT).map(|(_, [amount])| amount).reduce(i64::saturating_add);
    state.amount = state.facts.get(INVOICED).map(|[amount]| amount).or(paid).or(state.amount);
    state.may_be_short = paid.is_some() && state.facts.get::<1>(INVOICED).is_none();
}

fn lines(order: &Value) -> Option<Vec<Line>> {
    let line = |item: &Value| Line {
        product_id: item.id("catalog_object_id"),
        quantity: item["quantity"].as_str().and_then(|quantity| quantity.parse().ok()),
        amount: item.at("total_money.amount").as_i64(),
        ..Line::default()
    };
    Some(order["line_items"].as_array()?.iter().map(line).collect())
}
