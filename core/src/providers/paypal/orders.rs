//! PayPal's orders. One is paid only by a capture's own event, which adds to the same row.

use serde_json::{Map, Value};

use super::amount;
use crate::billing::{Extent, Key, Kind, Line, Signal, Snapshot, Standing, State};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, step};
use crate::providers::fetched::lines_snapshot;

/// The fact that makes it paid.
const CAPTURED: &str = "captured";
/// Before the id of a capture whose money has not come: whether it never will.
const DECLINED: &str = "declined:";
/// Before the id of an authorisation: whether it has ended with nothing captured.
const VOIDED: &str = "voided:";
const STATUSES: &[&[&str]] = &[&["CREATED"], &["APPROVED"], &["COMPLETED", "VOIDED", "FAILED"]];

/// Returns its lines, if it lists them.
pub fn read(order: &Value, own: &mut Snapshot) -> Result<Option<Snapshot>, Unreadable> {
    let units = order.list("purchase_units");
    let amounts: Vec<_> =
        units.iter().map(|unit| amount::read(unit, "amount")).collect::<Result<_, _>>()?;
    let total = amounts
        .into_iter()
        .flatten()
        .reduce(|(sum, currency), (amount, _)| (sum.saturating_add(amount), currency));
    (own.state.amount, own.state.currency) = total.unzip();
    own.state.reference = units.iter().find_map(|unit| unit.text("custom_id"));
    own.state.metadata =
        units.iter().map(metadata).find(|found| !found.is_empty()).unwrap_or_default();
    (own.state.payment_intent_id, own.state.mode) = (Some(own.id.clone()), Some("payment".into()));
    // Its events can share a second, and a partial snapshot has no other evidence.
    own.sequence = step(own.state.status.as_deref(), STATUSES);
    own.extent = Extent::Partial;
    let id = own.id.clone() + Key::LINES_SUFFIX;
    Ok(lines(order).map(|lines| lines_snapshot(id, own.as_of, Some(lines))))
}

/// PayPal has no metadata. A seller's own number for the order is its `invoice_id`.
pub fn metadata(resource: &Value) -> Map<String, Value> {
    Map::from_iter(resource.text("invoice_id").map(|id| ("invoice_id".into(), id.into())))
}

fn told_by(payment: &Snapshot, fact: String, value: bool) -> Option<Snapshot> {
    let State { amount, currency, reference, metadata, payment_intent_id, .. } =
        payment.state.clone();
    let (id, mode) = (payment_intent_id.clone()?, Some("payment".into()));
    let mut state = State {
        amount,
        currency,
        reference,
        metadata,
        payment_intent_id,
        mode,
        ..State::default()
    };
    state.facts.note(fact, [value.into()]);
    Some(Snapshot {
        captured_at: payment.captured_at,
        ..payment.about_other(Kind::Checkout, id, state)
    })
}

/// What a capture tells its order. `status` is in lower case.
pub fn told_by_capture(capture: &Snapshot, has_come: bool, status: &str) -> Option<Snapshot> {
    let is_declined = matches!(status, "declined" | "denied" | "failed");
    match has_come {
        true => told_by(capture, CAPTURED.into(), true),
        false => told_by(capture, format!("{DECLINED}{}", capture.id), is_declined),
    }
}

pub fn told_by_authorization(authorization: &Snapshot) -> Option<Snapshot> {
    let status = authorization.state.status.as_deref().filter(|status| *status != "PENDING")?;
    let is_voided = matches!(status, "VOIDED" | "DENIED" | "EXPIRED");
    told_by(authorization, format!("{VOIDED}{}", authorization.id), is_voided)
}

/// Whether it has facts under this prefix, and each is true.
fn are_all(state: &State, prefix: &str) -> Option<bool> {
    state.facts.under(prefix).map(|(_, [is_so])| is_so == 1).min()
}

pub fn signal(state: &State) -> Option<Signal> {
    (are_all(state, VOIDED) == Some(false)).then_some(Signal::Held)
}

/// An order stays `COMPLETED` when its pending capture is declined.
pub fn standing(state: &State) -> Option<Standing> {
    let all_declined = are_all(state, DECLINED).or(are_all(state, VOIDED));
    let status = state.status.as_deref().unwrap_or("CREATED");
    match (super::guide::GUIDE.standing("checkout", status), all_declined) {
        _ if state.facts.get::<1>(CAPTURED).is_some() => Some(Standing::Paid),
        (Some(Standing::Failed), _) | (_, Some(true)) => Some(Standing::Failed),
        (_, None) if status == "CREATED" => None,
        _ => Some(Standing::Pending),
    }
}

/// `None` unless the order lists its items. An item's `sku` is its product.
pub fn lines(order: &Value) -> Option<Vec<Line>> {
    let lines = order.list("purchase_units").iter().flat_map(lines_of_unit);
    Some(Vec::from_iter(lines)).filter(|lines| !lines.is_empty())
}

fn lines_of_unit(unit: &Value) -> Vec<Line> {
    let amount = |holder, path| amount::read(holder, path).ok().flatten().map(|money| money.0);
    let items = unit.list("items");
    let line = |item| {
        let quantity: Option<i64> =
            Value::text(item, "quantity").and_then(|text| text.parse().ok());
        let each =
            amount(item, "unit_amount").map(|price| price + amount(item, "tax").unwrap_or(0));
        let amount = each.zip(quantity).and_then(|(each, quantity)| each.checked_mul(quantity));
        Line { product_id: item.id("sku"), quantity, amount, ..Line::default() }
    };
    let mut lines = Vec::from_iter(items.iter().map(line));
    // The discount is stated once for all the items, and the tax may be.
    let tax = amount(unit, "amount.breakdown.tax_total")
        .filter(|_| items.iter().all(|item| item["tax"].is_null()));
    let discount = amount(unit, "amount.breakdown.discount");
    share(&mut lines, tax.unwrap_or(0) - discount.unwrap_or(0));
    lines
}

/// Adds to each line its part of `change`. Rounding the running total makes the parts add up.
fn share(lines: &mut [Line], change: i64) {
    let before: i128 = lines.iter().filter_map(|line| line.amount).map(i128::from).sum();
    let after = (before + i128::from(change)).max(0);
    let (mut running, mut given) = (0, 0);
    for amount in lines.iter_mut().filter_map(|line| line.amount.as_mut()) {
        running += i128::from(*amount);
        let due = running.checked_mul(after).and_then(|product| product.checked_div(before));
        let Some(due) = due else { return };
        (*amount, given) = (i64::try_from(due - given).unwrap_or(*amount), due);
    }
}
