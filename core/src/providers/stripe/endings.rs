//! When a Stripe object has ended, which the object itself does not always say.

use chrono::TimeDelta;
use serde_json::Value;

use crate::billing::{Kind, Snapshot, State};

/// The longest card hold lasts 30 days.
const HOLD_MAX: TimeDelta = TimeDelta::days(31);
/// No delayed payment method takes this long.
const DELAYED_PAYMENT_MAX: TimeDelta = TimeDelta::days(90);

/// The status that an event's type gives its object, where the object shows none of it.
pub fn status_in(event_type: &str) -> Option<&'static str> {
    match event_type {
        "charge.expired" => Some("expired"),
        "payment_method.detached" | "invoice_payment.detached" => Some("detached"),
        "account.application.authorized" => Some("authorized"),
        "account.application.deauthorized" => Some("deauthorized"),
        _ => None,
    }
}

/// Gives `state` the ending that `other` has from an event's type, if `state` only fails to show
/// it. Returns whether it did.
pub fn keep_ending(kind: &Kind, state: &mut State, other: &State) -> bool {
    let applies = match (kind.as_str(), state.status.as_deref(), other.status.as_deref()) {
        ("checkout", Some("processing"), Some("failed" | "paid")) => true,
        ("payment", Some("succeeded"), Some("expired")) => state.amount_captured == Some(0),
        ("payment_method", None, Some("detached")) => true,
        ("invoice_payment", Some("open" | "paid" | "canceled"), Some("detached")) => true,
        _ => false,
    };
    if applies {
        state.status.clone_from(&other.status);
    }
    applies
}

pub fn in_progress(snapshot: &Snapshot, object: &Value) -> bool {
    let status = snapshot.state.status.as_deref().unwrap_or_default();
    // If the event that ended it was lost, its age is the only sign.
    let within = |limit| snapshot.created_at.is_none_or(|at| snapshot.as_of - at < limit);
    match snapshot.kind {
        Kind::Subscription => !matches!(status, "canceled" | "incomplete_expired"),
        Kind::Invoice => matches!(status, "draft" | "open"),
        Kind::Payment => {
            let is_held = object["captured"] == false && object["refunded"] != true;
            status == "pending" || status == "succeeded" && is_held && within(HOLD_MAX)
        }
        Kind::PaymentIntent => matches!(status, "processing" | "requires_capture"),
        Kind::Refund => matches!(status, "pending" | "requires_action"),
        Kind::Dispute => {
            !matches!(status, "won" | "lost" | "warning_closed" | "prevented" | "charge_refunded")
        }
        Kind::Checkout => status == "open" || status == "processing" && within(DELAYED_PAYMENT_MAX),
        _ => false,
    }
}
