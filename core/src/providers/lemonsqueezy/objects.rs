//! Lemon Squeezy's objects as neutral snapshots. Each kind counts its ids by itself.

use serde_json::{Map, Value};

use crate::billing::{
    Bill, BillStatus, Costs, Ending, Item, Kind, Line, Money, Purpose, Snapshot, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, plain_snapshot, step};
use crate::providers::fetched::lines_snapshot;

/// A subscription's facts: what its first invoice says was refunded, and in which currency.
pub const FIRST_REFUNDED: &str = "first_refunded";
pub const CURRENCY: &str = "currency:";
/// A customer's fact: when the newest sale that names them was made.
pub const NAMED_AT: &str = "named_at";
/// As an invoice and a payment, a subscription invoice has this before its id. An order keeps its own.
pub const INVOICE_PREFIX: &str = "subscription_invoice_";
const SALE_STATUSES: &[&[&str]] =
    &[&["pending"], &["paid"], &["partial_refund", "partial_refunded"], &["refunded"]];

pub fn kind_of(resource: &Value) -> Option<String> {
    Some(resource.text("type")?.trim_end_matches('s').replace('-', "_"))
}

pub fn was_paid(status: &str) -> bool {
    step(Some(status), SALE_STATUSES) > Some(0)
}

pub fn read(
    kind: &str,
    id: String,
    attributes: &Value,
    custom_data: Map<String, Value>,
    as_of: Timestamp,
) -> Result<Vec<Snapshot>, Unreadable> {
    let mut own = plain_snapshot(kind, id, as_of, attributes);
    own.updated_at = attributes.time("updated_at");
    own.state.metadata.extend(custom_data);
    let mut derived = match kind {
        "subscription" => {
            subscription(attributes, &mut own);
            Vec::new()
        }
        "order" | "subscription_invoice" => sale(attributes, &mut own)?,
        _ => return Ok(vec![own]),
    };
    // Few endpoints are sent customers, and every sale names its own.
    if let Some((id, email)) = own.state.customer_id.clone().zip(attributes.text("user_email")) {
        let mut customer =
            State { email: Some(email), name: attributes.text("user_name"), ..State::default() };
        customer.facts.note(NAMED_AT, [own.created_at.unwrap_or_default().timestamp()]);
        derived.push(own.about_other(Kind::Customer, id, customer));
    }
    derived.insert(0, own);
    Ok(derived)
}

fn subscription(attributes: &Value, snapshot: &mut Snapshot) {
    let (state, status) = (&mut snapshot.state, attributes["status"].as_str().unwrap_or_default());
    let ends_at = attributes.time("ends_at");
    // The SDK has both spellings.
    let is_paused = matches!(status, "paused" | "pause");
    // The order that started it, which is an invoice and a payment.
    (state.invoice_id, state.payment_id) = (attributes.id("order_id"), attributes.id("order_id"));
    state.current_period_end = attributes.time("renews_at").filter(|_| !is_paused);
    state.cancel_at_period_end = Some(status == "cancelled");
    state.cancel_at = ends_at.filter(|_| status == "cancelled");
    state.ended_at = ends_at.filter(|_| status == "expired");
    state.ending = (status == "unpaid").then_some(Ending::Unpaid);
    state.trial_end = attributes.time("trial_ends_at");
    (state.paused, state.mode) = (Some(is_paused), attributes.text("pause.mode"));
    state.items = vec![Item {
        price_id: attributes.id("variant_id"),
        product_id: attributes.id("product_id"),
        quantity: attributes.at("first_subscription_item.quantity").as_i64().or(Some(1)),
    }];
    snapshot.in_progress = status != "expired";
    snapshot.evidence.steps = vec![Some(i64::from(status == "expired"))];
}

/// An order or a subscription invoice, as an invoice and a payment.
fn sale(attributes: &Value, own: &mut Snapshot) -> Result<Vec<Snapshot>, Unreadable> {
    let status = attributes["status"].as_str().unwrap_or_default();
    let total = attributes.unsigned_amount("total")?.filter(|_| own.state.currency.is_some());
    // Older bodies have no `refunded_amount`.
    let stated = attributes.unsigned_amount("refunded_amount")?.filter(|amount| *amount > 0);
    let refunded = stated.or(total.filter(|_| status == "refunded"));
    own.in_progress = status == "pending";
    own.evidence.steps = vec![step(Some(status), SALE_STATUSES), Some(refunded.unwrap_or(0))];
    let subscription_id = attributes.id("subscription_id");

    if attributes["billing_reason"] == "initial" {
        let mut state = State { customer_id: own.state.customer_id.clone(), ..State::default() };
        let Some(((id, refunded), currency)) =
            subscription_id.zip(refunded).zip(own.state.currency.as_ref())
        else {
            return Ok(Vec::new());
        };
        state.facts.note(FIRST_REFUNDED, [refunded]);
        state.facts.note(format!("{CURRENCY}{currency}"), [1]);
        let mut snapshot = own.about_other(Kind::Subscription, id, state);
        snapshot.refunded_at = attributes.time("refunded_at").or(Some(own.as_of));
        return Ok(vec![snapshot]);
    }

    let captured = if was_paid(status) { total } else { Some(0) };
    let is_order = own.kind.as_str() == "order";
    let id = if is_order { own.id.clone() } else { format!("{INVOICE_PREFIX}{}", own.id) };
    // Nothing says whether a fraudulent order's money ever came, or how much of a partial refund went.
    let unclear = captured.is_none()
        || status == "fraudulent"
        || status.starts_with("partial") && refunded.is_none();
    let common = State { subscription_id, unclear, ..own.state.clone() };
    let lines = Vec::from_iter(is_order.then(|| line(attributes)));
    let invoice = State {
        amount_due: total,
        amount_paid: captured,
        billing_reason: attributes.text("billing_reason"),
        product_id: lines.first().and_then(|line| line.product_id.clone()),
        lines,
        more_lines: is_order,
        may_recur: is_order,
        bill: (!is_order).then(|| bill(attributes, status)),
        ..common.clone()
    };
    let payment = State {
        amount: total,
        amount_captured: captured,
        invoice_id: Some(id.clone()),
        money: captured
            .map(|captured| Money::payment(captured, refunded.unwrap_or(0).min(captured))),
        costs: Some(Costs {
            of: total.unwrap_or(0),
            tax: attributes.unsigned_amount("tax")?,
            ..Costs::default()
        }),
        ..common
    };
    let mut payment = own.as_kind(Kind::Payment, id.clone(), payment);
    payment.refunded_at = attributes.time("refunded_at").max(attributes.time("updated_at"));
    Ok(vec![own.as_kind(Kind::Invoice, id, invoice), payment])
}

fn bill(invoice: &Value, status: &str) -> Bill {
    let status = match status {
        "pending" => Some(BillStatus::Open),
        "void" => Some(BillStatus::Void),
        other => was_paid(other).then_some(BillStatus::Paid),
    };
    Bill::new(
        if invoice["billing_reason"] == "updated" { Purpose::Change } else { Purpose::Renewal },
        status,
    )
}

/// An order has one item.
fn line(order: &Value) -> Line {
    Line {
        product_id: order.id("first_order_item.product_id"),
        price_id: order.id("first_order_item.variant_id"),
        quantity: order.at("first_order_item.quantity").as_i64().or(Some(1)),
        amount: order["total"].as_i64(),
        id: None,
    }
}

/// `found` has an order's item and total, and the category of the item's price.
pub fn lines(id: String, found: &Value, as_of: Timestamp) -> Snapshot {
    let lines = found["category"]
        .as_str()
        .map(|category| Vec::from_iter((category != "subscription").then(|| line(found))));
    lines_snapshot(id, as_of, lines)
}
