//! Stripe's quirks, where they bend the common rules.

use super::endings::keep_ending;
use super::{failed_refunds, release};
use crate::billing::{Kind, Payment, Refunds, Rules, Signal, Snapshot, Standing, State};

pub struct StripeRules;

impl Rules for StripeRules {
    fn carry_over(&self, snapshot: &Snapshot, state: &mut State, stored: &State) {
        keep_ending(&snapshot.kind, state, stored);
        keep_links(state, stored);
        release::carry_over(snapshot, state, stored);
        failed_refunds::carry_over(snapshot, state, stored);
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_links(state, &snapshot.state);
        release::absorb(snapshot, state);
        failed_refunds::absorb(state, &snapshot.state);
        keep_ending(&snapshot.kind, state, &snapshot.state)
    }

    fn updates_list_their_changes(&self) -> bool {
        true
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        super::access::standing(kind, state)
    }

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        super::access::signal(kind, state)
    }

    fn refunded(&self, payment: &Payment, refunds: &Refunds) -> i64 {
        // A refund of a hold is its release, whether all of it or what a capture leaves over.
        if payment.captured == 0 {
            return 0;
        }
        // Before basil, capturing 700 of 1,000 makes a refund object of 300, and no money moves.
        let release = if refunds.has_amount(payment.released) { payment.released } else { 0 };
        let failed_since = refunds.failed_since(payment.as_of);
        (refunds.total(&payment.currency) - release).max(payment.refunded - failed_since)
    }
}

/// From basil a charge does not name its invoice, so a fetch would clear what an event had said.
/// Nor does a balance transaction name its payout.
fn keep_links(state: &mut State, other: &State) {
    if state.invoice_id.is_none() {
        state.invoice_id.clone_from(&other.invoice_id);
    }
    if state.payout_id.is_none() {
        state.payout_id.clone_from(&other.payout_id);
    }
}

/// For an object that is read again without its event, whose type and API version decided this.
pub fn keep_what_the_event_said(state: &mut State, kind: &Kind, stored: &State) {
    if *kind == Kind::Payment && state.amount != state.amount_captured {
        state.money.clone_from(&stored.money);
    } else if *kind == Kind::Checkout && state.status.as_deref() == Some("processing") {
        state.status.clone_from(&stored.status);
    }
}
