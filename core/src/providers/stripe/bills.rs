//! What a Stripe subscription and its invoices say of the time that is paid for.

use serde_json::Value;

use crate::billing::{Bill, BillStatus, Ending, Purpose};
use crate::payload::fields::Fields;

/// `None` for a draft.
pub fn bill(invoice: &Value) -> Option<Bill> {
    let status = match invoice["status"].as_str()? {
        "draft" | "deleted" => return None,
        // One that is written off can still be paid.
        "open" | "uncollectible" => Some(BillStatus::Open),
        "paid" => Some(BillStatus::Paid),
        "void" => Some(BillStatus::Void),
        _ => None,
    };
    let purpose = match invoice["billing_reason"].as_str() {
        Some("subscription_create") => Purpose::First,
        // Before 2018-10-31, `subscription` stood for all three.
        Some("subscription_cycle" | "subscription") | None => Purpose::Renewal,
        Some("subscription_update") => Purpose::Change,
        Some(_) => Purpose::Other,
    };
    Some(Bill { purpose, status, due_at: invoice.time("due_date") })
}

pub fn ending(subscription: &Value) -> Option<Ending> {
    match (
        subscription["status"].as_str()?,
        subscription.at("cancellation_details.reason").as_str(),
    ) {
        ("unpaid" | "incomplete_expired", _)
        | ("canceled", Some("payment_failed" | "payment_disputed")) => Some(Ending::Unpaid),
        ("canceled", Some("cancellation_requested")) => Some(Ending::Chosen),
        _ => None,
    }
}

/// The interval and its count, if all the items have the same.
pub fn shared_interval(items: &[Value]) -> Option<(String, i64)> {
    let interval = |item: &Value| {
        let cycle = [item.at("price.recurring"), &item["plan"]]
            .into_iter()
            .find(|cycle| cycle.is_object())?;
        Some((cycle.text("interval")?, cycle["interval_count"].as_i64().unwrap_or(1)))
    };
    let first = interval(items.first()?);
    first.clone().filter(|_| items.iter().all(|item| interval(item) == first))
}
