//! The money in PayPal's sales, captures, refunds and reversals.

use serde_json::Value;

use super::{amount, orders, subscriptions};
use crate::billing::{BalanceEntry, EntryKind, Money, Movement, Snapshot};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required, step};

const STATUSES: &[&[&str]] = &[
    &["pending"],
    &["completed", "denied", "declined", "failed", "cancelled"],
    &["partially_refunded"],
    &["refunded", "reversed"],
];

/// The id at the end of the link to a resource's parent, if that is in this collection.
fn parent_in(resource: &Value, collection: &str) -> Option<String> {
    let links = resource.list("links").iter().filter(|link| link["rel"] == "up");
    let mut parents = links.filter_map(|link| link["href"].as_str()?.rsplit_once('/'));
    parents.find(|(path, _)| path.ends_with(collection)).map(|(_, id)| id.into())
}

pub fn order_of(capture: &Value) -> Option<String> {
    capture
        .id("supplementary_data.related_ids.order_id")
        .or_else(|| parent_in(capture, "/checkout/orders"))
}

/// The payment that a refund, a reversal or a dispute is of.
pub fn payment_of(r#type: &str, resource: &Value) -> Option<String> {
    let named = || {
        let linked =
            || ["/captures", "/capture", "/sale"].iter().find_map(|one| parent_in(resource, one));
        resource.id("sale_id").or(resource.id("capture_id")).or_else(linked)
    };
    match r#type {
        "refund" => named(),
        "reversal" => named().or(resource.id("id")),
        "dispute" => resource.list("disputed_transactions").first()?.id("seller_transaction_id"),
        _ => None,
    }
}

/// The two versions differ in its name and in its case.
fn status_of(resource: &Value) -> String {
    resource.text("status").or(resource.text("state")).unwrap_or_default().to_lowercase()
}

/// Whether this is a payment that has been refunded, rather than the refund.
pub fn is_refunded_payment(resource: &Value) -> bool {
    status_of(resource).ends_with("refunded") && payment_of("refund", resource).is_none()
}

/// Whether a payment's money came, whatever became of it since.
pub fn has_come(payment: &Value) -> bool {
    matches!(&*status_of(payment), "completed" | "partially_refunded" | "refunded" | "reversed")
}

/// Sets what every kind of money has, and returns its amount and its status in lower case.
fn begin(resource: &Value, own: &mut Snapshot) -> Result<(i64, String), Unreadable> {
    let (amount, currency) = required(amount::read(resource, "amount")?, "amount")?;
    (own.state.amount, own.state.currency) = (Some(amount), Some(currency));
    let status = status_of(resource);
    let place = step(Some(&status), STATUSES);
    own.evidence.steps = vec![place];
    own.in_progress = place < Some(1);
    Ok((amount, status))
}

/// `sign` is positive if PayPal keeps the fee that is at one of `paths`.
fn add_entry(resource: &Value, paths: [&str; 2], sign: i64, own: &mut Snapshot) {
    let fee = paths.iter().find_map(|path| amount::read(resource, path).ok().flatten());
    let fee = fee
        .filter(|(_, currency)| Some(currency) == own.state.currency.as_ref())
        .map(|(fee, _)| sign * fee);
    let entry = |entry: BalanceEntry| BalanceEntry {
        fee,
        tax: Some(0),
        at: entry.at.or(own.created_at),
        ..entry
    };
    own.state.balance = own.state.balance_from_money().into_iter().map(entry).collect();
}

/// Returns what a payment tells its subscription or its order.
pub fn payment(
    r#type: &str,
    resource: &Value,
    own: &mut Snapshot,
) -> Result<Option<Snapshot>, Unreadable> {
    let (amount, status) = begin(resource, own)?;
    let has_come = has_come(resource);
    let captured = if has_come { amount } else { 0 };
    let state = &mut own.state;
    (state.amount_captured, state.money) = (Some(captured), Some(Money::payment(captured, 0)));
    state.reference = resource.text("custom_id").or(resource.text("custom"));
    state.metadata = orders::metadata(resource);
    (state.subscription_id, state.payment_intent_id) =
        (resource.id("billing_agreement_id"), order_of(resource));
    own.captured_at = own.created_at;
    add_entry(resource, ["seller_receivable_breakdown.paypal_fee", "transaction_fee"], 1, own);
    Ok(match r#type {
        "sale" => subscriptions::told_by(own).filter(|_| has_come),
        _ => orders::told_by_capture(own, has_come, &status),
    })
}

/// It holds money, and moves none. Returns what it tells its order.
pub fn authorization(resource: &Value, own: &mut Snapshot) -> Result<Option<Snapshot>, Unreadable> {
    let state = &mut own.state;
    (state.amount, state.currency) = amount::read(resource, "amount")?.unzip();
    (state.reference, state.metadata) = (resource.text("custom_id"), orders::metadata(resource));
    state.payment_intent_id = order_of(resource);
    own.evidence.steps = vec![Some((resource["status"] == "VOIDED").into())];
    Ok(orders::told_by_authorization(own))
}

/// A reversal is how a lost dispute takes its money.
pub fn taken_back(r#type: &str, resource: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    let (amount, status) = begin(resource, own)?;
    own.state.payment_id = payment_of(r#type, resource);
    own.state.money = Some(match r#type {
        "refund" => Money::Refund {
            amount: if status == "completed" { amount } else { 0 },
            returned: false,
        },
        _ => {
            (own.state.status, own.in_progress) = (Some("reversed".into()), false);
            // Where it is the sale itself, its creation is the sale's.
            let at = resource.time("update_time").max(own.created_at);
            let currency = own.state.currency.clone().unwrap_or_default();
            Money::Movements(vec![Movement {
                kind: EntryKind::Dispute,
                amount: -amount,
                currency,
                at,
            }])
        }
    });
    // A reversal's own figure would leave out the fee for the dispute.
    let paths = ["seller_payable_breakdown.paypal_fee", "refund_from_transaction_fee"];
    add_entry(if r#type == "refund" { resource } else { &Value::Null }, paths, -1, own);
    Ok(())
}

/// It books nothing, since a case that is lost also shows as a reversal or a refund.
pub fn dispute(resource: &Value, own: &mut Snapshot) -> Result<(), Unreadable> {
    (own.state.amount, own.state.currency) = amount::read(resource, "dispute_amount")?.unzip();
    own.state.payment_id = payment_of("dispute", resource);
    own.in_progress = resource["status"] != "RESOLVED";
    Ok(())
}
