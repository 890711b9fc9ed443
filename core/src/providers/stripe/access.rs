//! What Stripe's statuses mean for access, and Stripe's own Entitlements.

use serde_json::Value;

use crate::billing::{Kind, Standing, State};
use crate::payload::fields::Fields;

pub const SUMMARY: &str = "entitlements.active_entitlement_summary";
const SUMMARY_PREFIX: &str = "entitlements:";

/// A summary has no id. There is one for each customer.
pub fn summary_id(customer_id: &str) -> String {
    format!("{SUMMARY_PREFIX}{customer_id}")
}

pub fn customer_of_summary(id: &str) -> Option<&str> {
    id.strip_prefix(SUMMARY_PREFIX)
}

pub fn features(summary: &Value) -> Vec<String> {
    summary.list("entitlements.data").iter().filter_map(|one| one.text("lookup_key")).collect()
}

pub fn standing(kind: &Kind, state: &State) -> Option<Standing> {
    let status = state.status.as_deref().unwrap_or_default();
    match kind {
        Kind::Subscription => Some(match status {
            _ if state.deleted => Standing::Ended,
            "trialing" | "active" if state.paused == Some(true) => Standing::Paused,
            "trialing" => Standing::Trial,
            "active" => Standing::Active,
            "past_due" => Standing::Failing,
            "paused" => Standing::Suspended,
            "incomplete" => Standing::Pending,
            _ => Standing::Ended,
        }),
        // What a subscription's checkout sells once is on its first invoice.
        Kind::Checkout if sells_once(state) => match status {
            "paid" => Some(Standing::Paid),
            "processing" => Some(Standing::Pending),
            "failed" => Some(Standing::Failed),
            _ => None,
        },
        Kind::Invoice if !state.lines.is_empty() || state.more_lines => match status {
            "paid" => Some(Standing::Paid),
            "open" => Some(Standing::Pending),
            "void" | "uncollectible" => Some(Standing::Failed),
            _ => None,
        },
        Kind::Dispute => match status {
            "won" | "prevented" => None,
            // Inquiries take no money.
            "warning_needs_response" | "warning_under_review" | "warning_closed" => None,
            _ => Some(Standing::Disputed),
        },
        Kind::Other(name) if name == SUMMARY => Some(Standing::Entitled),
        _ => None,
    }
}

/// The oldest checkouts have no `mode`.
fn sells_once(checkout: &State) -> bool {
    checkout.mode.as_deref().map_or(checkout.subscription_id.is_none(), |mode| mode == "payment")
}
