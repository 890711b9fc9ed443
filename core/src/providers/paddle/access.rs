//! What Paddle's statuses mean for access, and what its transactions sell.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use crate::billing::{
    Bill, BillStatus, EntryKind, Item, Kind, Length, Line, Money, Period, Purpose, Standing, State,
    Timestamp,
};
use crate::payload::fields::Fields;

pub fn standing(kind: &Kind, state: &State) -> Option<Standing> {
    let status = state.status.as_deref().unwrap_or_default();
    match (kind, &state.money) {
        (Kind::Invoice, _) if state.lines.is_empty() => None,
        (Kind::Dispute, Some(Money::Movements(movements))) if status == "approved" => {
            let moved = movements.iter().find(|movement| movement.kind == EntryKind::Dispute)?;
            Some(if moved.amount < 0 { Standing::Disputed } else { Standing::Reinstated })
        }
        _ => super::guide::GUIDE.standing(kind.as_str(), status),
    }
}

/// Whether a transaction is the checkout of a subscription, even if it does not name one yet.
pub fn starts_subscription(transaction: &Value) -> bool {
    let is_later =
        transaction["origin"].as_str().is_some_and(|origin| origin.starts_with("subscription_"));
    !is_later
        && transaction.list("items").iter().any(|item| item.at("price.billing_cycle").is_object())
}

fn purpose(transaction: &Value) -> Purpose {
    match transaction["origin"].as_str() {
        Some("subscription_recurring") => Purpose::Renewal,
        Some("subscription_update") => Purpose::Change,
        _ if starts_subscription(transaction) => Purpose::First,
        _ => Purpose::Other,
    }
}

/// `None` unless it is a subscription's, and is owed or paid.
pub fn bill(transaction: &Value) -> Option<Bill> {
    transaction.id("subscription_id")?;
    let status = match transaction["status"].as_str()? {
        "draft" | "ready" => return None,
        "billed" | "past_due" => Some(BillStatus::Open),
        "paid" | "completed" => Some(BillStatus::Paid),
        "canceled" => Some(BillStatus::Void),
        _ => None,
    };
    let terms = transaction.at("billing_details.payment_terms");
    let terms = terms["interval"]
        .as_str()
        .zip(terms["frequency"].as_i64())
        .and_then(|(unit, count)| Length::of(unit, count));
    let billed_at =
        transaction.time("billed_at").filter(|_| transaction["collection_mode"] == "manual");
    Some(Bill {
        purpose: purpose(transaction),
        status,
        due_at: terms.zip(billed_at).map(|(terms, at)| terms.after(at)),
    })
}

/// All of a subscription's items have one period. A change of payment method states it too, and buys none of it.
pub fn period(transaction: &Value) -> Option<Period> {
    let purpose =
        bill(transaction).map(|bill| bill.purpose).filter(|purpose| *purpose != Purpose::Other)?;
    let [start, end] =
        ["billing_period.starts_at", "billing_period.ends_at"].map(|path| transaction.time(path));
    // A change of interval bills a whole new period.
    let is_whole =
        |item: &Value| item["proration"].is_null() && item["quantity"].as_i64() > Some(0);
    let is_proration =
        purpose == Purpose::Change && !transaction.list("items").iter().any(is_whole);
    Some(Period { is_proration, ..Period::new(Item::default(), start, end)? })
}

/// When its latest attempt was, if that failed.
pub fn failed_at(transaction: &Value) -> Option<Timestamp> {
    let latest =
        transaction.list("payments").iter().max_by_key(|attempt| attempt.time("created_at"))?;
    latest.time("created_at").filter(|_| latest["status"] == "error")
}

/// One transaction can hold recurring prices too, so each item is judged by itself.
pub fn one_off_lines(transaction: &Value) -> Vec<Line> {
    let is_one_off = |item: &&Value| match item["price"].get("billing_cycle") {
        Some(cycle) => cycle.is_null(),
        None => transaction["subscription_id"].is_null(),
    };
    let mut items = transaction.list("items").iter().filter(is_one_off).peekable();
    if items.peek().is_none() || transaction["origin"] == "subscription_payment_method_change" {
        return Vec::new();
    }
    let mut billed = HashMap::<_, VecDeque<_>>::new();
    for line in transaction.list("details.line_items") {
        billed.entry(line.id("price_id")).or_default().push_back(line);
    }
    let line = |item: &Value| {
        let price_id = item.id("price").or_else(|| item.id("price_id"));
        let billed =
            billed.get_mut(&price_id).and_then(VecDeque::pop_front).unwrap_or(&Value::Null);
        Line {
            product_id: item.id("price.product_id").or_else(|| billed.id("product")),
            price_id,
            quantity: item["quantity"].as_i64(),
            amount: amount(billed, "totals.total"),
            id: billed.id("id"),
        }
    };
    items.map(line).filter(|line| line.amount.unwrap_or(0) >= 0).collect()
}

pub fn adjusted_lines(adjustment: &Value) -> Vec<Line> {
    let line = |item: &Value| Line {
        id: item.id("item_id"),
        amount: amount(item, "totals.total").or_else(|| amount(item, "amount")).map(i64::abs),
        ..Line::default()
    };
    adjustment.list("items").iter().map(line).collect()
}

/// The ledger does not use lines, so an odd one is no reason to hold up its event.
fn amount(object: &Value, path: &str) -> Option<i64> {
    object.quoted_amount(path).ok().flatten()
}
