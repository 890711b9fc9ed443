//! Stripe's balance transactions.

use serde_json::Value;

use crate::billing::{BalanceEntry, Category, Kind, State};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};

/// A transaction does not name its payout. We add this field to those that a payout lists.
pub const PAYOUT: &str = "payout";

/// Its status is left out. It changes with no event, and moves no money.
pub fn state(transaction: &Value) -> Result<State, Unreadable> {
    let amount = required(transaction.amount("amount")?, "amount")?;
    let currency = required(transaction.currency("currency"), "currency")?;
    let (category, fee) = (category(transaction), transaction.amount("fee")?);
    // A fee that is billed by itself has its cost in `amount`, where a sum of fees would miss it.
    let (gross, fee) = match category {
        Category::Fee => (0, Some(fee.unwrap_or(0) - amount)),
        _ => (amount, fee),
    };
    // Stripe counts the tax that it remits for a seller among its fees.
    let withheld =
        transaction.list("fee_details").iter().filter(|part| part["type"] == "withheld_tax");
    let tax = withheld.map(|part| part.amount("amount")).try_fold(0_i64, |sum, amount| {
        amount.map(|amount| sum.saturating_add(amount.unwrap_or(0)))
    })?;
    let rate = transaction["exchange_rate"].as_f64().filter(|rate| *rate > 0.0);
    let entry = BalanceEntry {
        fee: fee.map(|fee| fee.saturating_sub(tax)),
        tax: Some(tax),
        about: transaction.id("source").map(|id| (kind_of(&id), id)),
        r#type: transaction.text("type"),
        exchange_rate: rate.map(|rate| rate.to_string()),
        ..BalanceEntry::new(category, gross, currency, transaction.time("created"))
    };
    Ok(State { balance: vec![entry], payout_id: transaction.id(PAYOUT), ..State::default() })
}

fn category(transaction: &Value) -> Category {
    match transaction["reporting_category"].as_str().unwrap_or_default() {
        // Before basil, a partial capture is the whole hold and then a reversal of the rest.
        "charge" | "charge_failure" | "partial_capture_reversal" => Category::Payment,
        "refund" | "refund_failure" => Category::Refund,
        "dispute" | "dispute_reversal" => Category::Dispute,
        // `tax` is the tax on Stripe's own fees.
        "fee" | "network_cost" | "tax" => Category::Fee,
        "payout" | "payout_reversal" => Category::Payout,
        _ => Category::Other,
    }
}

fn kind_of(id: &str) -> Kind {
    match id.split('_').next() {
        Some("ch" | "py") => Kind::Payment,
        Some("re" | "pyr") => Kind::Refund,
        Some("dp" | "du") => Kind::Dispute,
        Some("po") => "payout".into(),
        _ => Kind::default(),
    }
}

/// A transaction names no customer, so no erasure would find it. Its description is a copy of the
/// seller's own text, unless it is Stripe's for a fee.
pub fn drop_personal_fields(object: &mut Value) {
    if object["object"] == "balance_transaction" && category(object) != Category::Fee {
        object["description"] = Value::Null;
    }
}
