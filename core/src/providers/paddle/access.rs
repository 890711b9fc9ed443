//! What Paddle's statuses mean for access, and what its transactions sell once.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use crate::billing::{EntryKind, Kind, Line, Money, Standing, State};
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
