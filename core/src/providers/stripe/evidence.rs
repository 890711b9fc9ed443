//! What a Stripe event says about its place among others of the same second.

use serde_json::Value;

use crate::billing::{Evidence, Snapshot};
use crate::payload::fields::step;

pub fn read(snapshot: &Snapshot, object: &Value, previous: Value, event_type: &str) -> Evidence {
    let (kind, status) = (snapshot.kind.as_str(), snapshot.state.status.as_deref());
    let previous =
        Some(previous).filter(|previous| previous.as_object().is_some_and(|keys| !keys.is_empty()));
    let steps = scales(kind, status, |field| &object[field]);
    let reversal = previous.as_ref().is_some_and(|previous| {
        let old_status = previous["status"].as_str().or(status);
        let before =
            scales(kind, old_status, |field| previous.get(field).unwrap_or(&object[field]));
        before.iter().zip(&steps).any(|(before, now)| now.is_some() && before > now)
    });
    Evidence {
        first: event_type.ends_with(".created"),
        steps,
        // These fall again when a refund fails or a payment is detached.
        trend: object[if kind == "invoice" { "amount_paid" } else { "amount_refunded" }].as_i64(),
        reversal,
        previous,
        serial: None,
    }
}

/// An object's position on each scale along which its kind only moves forward.
fn scales<'a>(
    kind: &str,
    status: Option<&str>,
    field: impl Fn(&str) -> &'a Value,
) -> Vec<Option<i64>> {
    let lifecycle = |scale: &[&[&str]]| step(status, scale);
    let reached = |finals: &[&str]| status.map(|status| i64::from(finals.contains(&status)));
    let count = |name| field(name).as_i64();
    let flag = |name| field(name).as_bool().map(i64::from);
    match kind {
        "subscription" => vec![
            reached(&["incomplete"]).map(|first| -first),
            reached(&["canceled", "incomplete_expired"]),
        ],
        "invoice" => vec![
            lifecycle(&[&["draft"], &["open"], &["uncollectible"], &["paid"], &["void"]]),
            count("attempt_count"),
            flag("attempted"),
        ],
        "payment" => vec![
            lifecycle(&[&["pending"], &["succeeded"], &["failed", "expired"]]),
            flag("captured"),
            count("amount_captured"),
            flag("disputed"),
        ],
        "payment_intent" | "setup_intent" => vec![
            reached(&["succeeded", "canceled"]),
            lifecycle(&[
                &["requires_payment_method", "requires_confirmation", "requires_action"],
                &["requires_capture"],
            ]),
            count("amount_received"),
        ],
        "refund" => {
            vec![reached(&["failed", "canceled"]), lifecycle(&[&["pending"], &["succeeded"]])]
        }
        "dispute" => vec![
            lifecycle(&[
                &["warning_needs_response"],
                &["warning_under_review"],
                &["warning_closed", "needs_response"],
                &["under_review"],
                // A case can be appealed more than once.
                &["appeal_needs_response", "appeal_under_review"],
                &["lost"],
                &["won", "prevented"],
            ]),
            field("balance_transactions").as_array().map(|list| list.len() as i64),
        ],
        "checkout" => {
            vec![lifecycle(&[
                &["open"],
                &["processing"],
                &["failed"],
                &["paid", "saved", "expired"],
            ])]
        }
        "payout" => {
            vec![lifecycle(&[&["pending"], &["in_transit"], &["paid"], &["failed", "canceled"]])]
        }
        "invoice_payment" => vec![lifecycle(&[&["open"], &["paid", "canceled"], &["detached"]])],
        "credit_note" => vec![reached(&["void"])],
        "product" => vec![count("updated")],
        _ => Vec::new(),
    }
}
