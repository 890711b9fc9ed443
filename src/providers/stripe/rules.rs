//! Stripe's quirks, where they bend the common rules.

use serde_json::Value;

use super::money::UNCLEAR_RELEASE;
use crate::billing::{Kind, Money, Payment, Refunds, Rules, Snapshot, State};

pub struct StripeRules;

impl Rules for StripeRules {
    fn carry_over(&self, snapshot: &Snapshot, state: &mut State, stored: &State) {
        keep_checkout_failure(&snapshot.kind, state, stored);
        if let Some(unclear) = snapshot.notes.get(UNCLEAR_RELEASE).and_then(Value::as_i64) {
            keep_release(state, stored, unclear);
        }
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_checkout_failure(&snapshot.kind, state, &snapshot.state)
    }

    fn refunded(&self, payment: &Payment, refunds: &Refunds) -> i64 {
        // Before basil, capturing 700 of 1,000 makes a refund object of 300, and no money moves.
        let release = if refunds.has_amount(payment.released) { payment.released } else { 0 };
        // A charge's `amount_refunded` still counts a refund that failed after the charge was seen.
        let seen_at = Some(payment.as_of);
        let failed_since: i64 = (refunds.returned.iter())
            .filter(|refund| refund.created_at <= seen_at && refund.returned_at >= seen_at)
            .map(|refund| refund.amount)
            .sum();
        (refunds.total(&payment.currency) - release).max(payment.refunded - failed_since)
    }
}

/// Only an event's type says that a checkout failed. The object goes on saying `processing`.
fn keep_checkout_failure(kind: &Kind, state: &mut State, other: &State) -> bool {
    let applies = *kind == Kind::Checkout
        && state.status.as_deref() == Some("processing")
        && other.status.as_deref() == Some("failed");
    if applies {
        state.status.clone_from(&other.status);
    }
    applies
}

/// A fetch shows a charge in our API version, which need not be the one that captured it. If an
/// event has shown that the uncaptured part counts as refunded, that still holds.
fn keep_release(state: &mut State, stored: &State, unclear: i64) {
    if let Some(Money::Payment { refunded, released, .. }) = &mut state.money
        && let Some(Money::Payment { refunded: known_refunded, released: known_released, .. }) =
            stored.money
        && unclear == known_released
    {
        *released = unclear;
        if *refunded >= known_refunded + unclear {
            *refunded -= unclear;
        }
    }
}

/// For an object that is read again without its event, whose type and API version decided these.
pub fn keep_what_the_event_said(state: &mut State, kind: &Kind, stored: &State) {
    match kind {
        Kind::Checkout if state.status.as_deref() == Some("processing") => {
            state.status.clone_from(&stored.status)
        }
        Kind::Payment if state.amount != state.amount_captured => {
            state.money.clone_from(&stored.money)
        }
        _ => {}
    }
}
