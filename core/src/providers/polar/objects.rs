//! Polar's objects as neutral snapshots.

use serde_json::Value;

use crate::billing::{
    Bill, BillStatus, Costs, Ending, EntryKind, Item, Kind, Line, Money, Movement, Purpose,
    Snapshot, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, plain_snapshot};

/// `modified_at` is null until the first change.
pub fn changed_at(object: &Value) -> Option<Timestamp> {
    object.time("modified_at").or(object.time("created_at"))
}

pub fn read(kind: &str, object: &Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
    let Some(id) = object.id("id") else { return Ok(Vec::new()) };
    let mut snapshot = plain_snapshot(kind, id, as_of, object);
    snapshot.updated_at = changed_at(object);
    let (state, status) = (&mut snapshot.state, object["status"].as_str().unwrap_or_default());
    match kind {
        "customer" => {
            state.reference = object.text("external_id");
            state.deleted = object.time("deleted_at").is_some();
        }
        "product" => state.active = object.flag("is_archived").map(|archived| !archived),
        "subscription" => {
            subscription(object, state);
            snapshot.in_progress = !matches!(status, "canceled" | "incomplete_expired");
        }
        "order" => {
            snapshot.in_progress = status == "pending";
            let derived = order(object, &snapshot)?;
            return Ok([snapshot].into_iter().chain(derived).collect());
        }
        "refund" => {
            state.payment_id = object.id("order_id");
            let amount =
                with_tax(object, "amount", "tax_amount")?.filter(|_| state.currency.is_some());
            let returned = matches!(status, "failed" | "canceled");
            state.money = amount.map(|amount| Money::Refund {
                amount: if returned || status == "succeeded" { amount } else { 0 },
                returned,
            });
            state.costs = amount.map(|amount| stated_costs(object, amount));
            state.unclear = status == "succeeded" && amount.is_none();
            snapshot.in_progress = status == "pending";
        }
        "dispute" => {
            (state.payment_id, state.amount) =
                (object.id("order_id"), with_tax(object, "amount", "tax_amount")?);
            // One that was prevented is a refund instead.
            let lost = state.amount.zip(state.currency.clone()).filter(|_| status == "lost");
            let movement = |(amount, currency): (i64, String)| Movement {
                kind: EntryKind::Dispute,
                amount: -amount,
                currency,
                at: changed_at(object),
            };
            state.costs = state.amount.map(|amount| stated_costs(object, amount));
            state.unclear = status == "lost" && lost.is_none();
            state.money = Some(Money::Movements(Vec::from_iter(lost.map(movement))));
            snapshot.in_progress = !matches!(status, "prevented" | "won" | "lost");
        }
        _ => {}
    }
    Ok(vec![snapshot])
}

/// Refunds and disputes state their tax apart.
fn with_tax(object: &Value, amount: &str, tax: &str) -> Result<Option<i64>, Unreadable> {
    let tax = object.unsigned_amount(tax)?.unwrap_or(0);
    Ok(object.unsigned_amount(amount)?.map(|amount| amount + tax))
}

/// Where a balance paid a part of the order, their tax is not their share of the payment's.
fn stated_costs(object: &Value, of: i64) -> Costs {
    Costs { of, fee: None, tax: object["tax_amount"].as_i64(), refunds_are_free: true }
}

/// A price is by the seat, by the unit or neither.
fn quantity(object: &Value) -> Option<i64> {
    object["seats"].as_i64().or(object["units"].as_i64()).or(Some(1))
}

/// Polar calls an order paid if it is too small to charge, and adds it to the customer's next one.
/// Its minimum is this or more in every currency.
fn is_too_small(due: i64, currency: &str) -> bool {
    due < if currency == "gbp" { 40 } else { 50 }
}

fn subscription(object: &Value, state: &mut State) {
    state.reference = object.text("customer.external_id");
    state.current_period_start = object.time("current_period_start");
    state.current_period_end = object.time("current_period_end");
    state.cancel_at_period_end = object.flag("cancel_at_period_end");
    state.cancel_at = object.time("ends_at");
    state.paused = Some(object["status"] == "paused");
    (state.trial_end, state.ended_at) = (object.time("trial_end"), object.time("ended_at"));
    state.failing_since = object.time("past_due_at").filter(|_| object["status"] == "past_due");
    state.ending = matches!(object["status"].as_str(), Some("unpaid" | "incomplete_expired"))
        .then_some(Ending::Unpaid);
    (state.interval, state.interval_count) =
        (object.text("recurring_interval"), object["recurring_interval_count"].as_i64());
    // Its prices, such as a base fee and a metered one, are all for the one product.
    state.items = vec![Item {
        price_id: object.list("prices").first().and_then(|price| price.id("id")),
        product_id: object.id("product_id"),
        quantity: quantity(object),
    }];
}

fn bill(order: &Value, is_paid: bool) -> Option<Bill> {
    let status = match order["status"].as_str() {
        _ if is_paid => Some(BillStatus::Paid),
        Some("draft") => return None,
        Some("pending") => Some(BillStatus::Open),
        Some("void") => Some(BillStatus::Void),
        _ => None,
    };
    let purpose = match order["billing_reason"].as_str().unwrap_or_default() {
        "subscription_create" => Purpose::First,
        "subscription_update" => Purpose::Change,
        "subscription_cycle" | "subscription_cycle_after_trial" => Purpose::Renewal,
        _ => Purpose::Other,
    };
    Some(Bill::new(purpose, status))
}

/// An order is also an invoice and a payment.
fn order(object: &Value, order: &Snapshot) -> Result<[Snapshot; 2], Unreadable> {
    // A downgrade's total is below zero. It goes to the customer's balance, and no money moves.
    let total = object.amount("total_amount")?;
    // The customer's balance may cover some of it.
    let applied = object.amount("applied_balance_amount")?.unwrap_or(0);
    let due = object.unsigned_amount("due_amount")?.or(total.map(|total| (total + applied).max(0)));
    let status = object["status"].as_str();
    let is_paid = object
        .flag("paid")
        .unwrap_or(matches!(status, Some("paid" | "partially_refunded" | "refunded")));
    let charged = due.zip(order.state.currency.as_deref());
    let charged = charged.map(|(due, currency)| if is_too_small(due, currency) { 0 } else { due });
    let captured = if is_paid { charged } else { Some(0) };
    let common = State {
        subscription_id: object.id("subscription_id"),
        reference: object.text("customer.external_id"),
        amount: None,
        unclear: captured.is_none(),
        ..order.state.clone()
    };
    let line = Line {
        product_id: object.id("product_id"),
        price_id: object.list("items").first().and_then(|item| item.id("product_price_id")),
        quantity: quantity(object),
        amount: due,
        id: None,
    };
    let is_one_off = common.subscription_id.is_none()
        && object["billing_reason"].as_str().is_none_or(|reason| reason == "purchase");
    let invoice = State {
        amount_due: due,
        amount_paid: captured,
        billing_reason: object.text("billing_reason"),
        product_id: line.product_id.clone().filter(|_| is_one_off),
        lines: Vec::from_iter(is_one_off.then_some(line)),
        bill: common.subscription_id.as_ref().and_then(|_| bill(object, is_paid)),
        // What is too small to charge is owed all the same, but no payment of it can go back.
        credited: total
            .zip(charged)
            .map(|(total, charged)| total - charged)
            .filter(|rest| *rest > 0),
        ..common.clone()
    };

    // The fee is 0, with no currency, until Polar has worked it out.
    let has_fee =
        object.currency("platform_fee_currency").is_some_and(|own| Some(own) == common.currency);
    let costs = Costs {
        of: due.unwrap_or(0),
        fee: object.unsigned_amount("platform_fee_amount")?.filter(|_| has_fee),
        // All of it comes out of the charge, even if the customer's balance pays a part.
        tax: object["tax_amount"].as_i64(),
        refunds_are_free: true,
    };
    let refunded = with_tax(object, "refunded_amount", "refunded_tax_amount")?.unwrap_or(0);
    let payment = State {
        amount: due,
        amount_captured: captured,
        invoice_id: Some(order.id.clone()),
        money: captured.map(|captured| Money::payment(captured, refunded.min(captured))),
        costs: Some(costs),
        ..common
    };
    let mut payment = order.as_kind(Kind::Payment, order.id.clone(), payment);
    payment.refunded_at = changed_at(object);
    Ok([order.as_kind(Kind::Invoice, order.id.clone(), invoice), payment])
}
