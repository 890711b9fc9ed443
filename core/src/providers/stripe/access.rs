//! What Stripe's statuses mean for access and for an order, and Stripe's own Entitlements.

use serde_json::Value;

use crate::billing::{Kind, Money, Signal, Standing, State};
use crate::payload::fields::Fields;

pub const SUMMARY: &str = "entitlements.active_entitlement_summary";
pub const FRAUD_WARNING: &str = "radar.early_fraud_warning";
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
    let listed =
        super::guide::GUIDE.standing(kind.as_str(), state.status.as_deref().unwrap_or_default());
    match (kind, listed) {
        (Kind::Subscription, _) if state.deleted => Some(Standing::Ended),
        (_, Some(Standing::Trial | Standing::Active)) if state.paused == Some(true) => {
            Some(Standing::Paused)
        }
        // What a subscription's checkout sells once is on its first invoice.
        (Kind::Checkout, _) => listed.filter(|_| sells_once(state)),
        (Kind::Invoice, _) => listed.filter(|_| !state.lines.is_empty() || state.more_lines),
        (Kind::Other(name), _) if name == SUMMARY => Some(Standing::Entitled),
        _ => listed,
    }
}

/// The oldest checkouts have no `mode`.
fn sells_once(checkout: &State) -> bool {
    checkout.mode.as_deref().map_or(checkout.subscription_id.is_none(), |mode| mode == "payment")
}

pub fn signal(kind: &Kind, state: &State) -> Option<Signal> {
    let is_released = matches!(state.money, Some(Money::Payment { released: 1.., .. }));
    match (kind.as_str(), state.status.as_deref().unwrap_or_default()) {
        ("payment", "succeeded") if state.amount_captured == Some(0) => {
            Some(if is_released { Signal::Cancelled } else { Signal::Held })
        }
        ("payment_intent", "requires_capture") => Some(Signal::Held),
        ("payment_intent", "succeeded") | ("checkout" | "invoice", "paid") => Some(Signal::Paid),
        ("payment_intent", "requires_payment_method" | "requires_source") => {
            state.failure_code.as_ref().map(|_| Signal::Declined)
        }
        ("payment" | "checkout", "failed") => Some(Signal::Declined),
        ("payment" | "checkout", "expired")
        | ("payment_intent", "canceled")
        | ("invoice", "void" | "uncollectible" | "deleted") => Some(Signal::Cancelled),
        ("checkout", "processing") => Some(Signal::AwaitsPayment),
        (FRAUD_WARNING, _) => Some(Signal::FraudWarning),
        _ => None,
    }
}
