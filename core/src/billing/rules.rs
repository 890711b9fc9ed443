//! The places where a processor's quirks may bend the common rules.

use super::balance::BalanceEntry;
use super::kind::Kind;
use super::ledger_group::{Payment, Refunds};
use super::signal::Signal;
use super::snapshot::Snapshot;
use super::standing::Standing;
use super::state::State;

/// A processor that reports operations rather than states makes a partial snapshot of each, with the
/// operation among its facts, and adds them up in `fold`.
pub trait Rules: Send + Sync {
    /// Sets the fields that follow from `state.facts`. It runs again whenever those grow, so it must
    /// set each such field every time.
    fn fold(&self, _kind: &Kind, _state: &mut State) {}

    /// `state` is about to replace `stored`. Keeps in it what `snapshot` could not know.
    fn carry_over(&self, _snapshot: &Snapshot, _state: &mut State, _stored: &State) {}

    /// Adds to the stored `state` what `snapshot` proves, even if it is older. Returns whether
    /// that gave it another status, in which case the event is not stale.
    fn absorb(&self, _snapshot: &Snapshot, _state: &mut State) -> bool {
        false
    }

    /// The statuses that an object must have been through to have this one.
    fn implied_statuses(&self, _kind: &Kind, _status: &str) -> &'static [&'static str] {
        &[]
    }

    /// Whether each event that says `updated` also says which fields it changed.
    fn updates_list_their_changes(&self) -> bool {
        false
    }

    /// What the object means for access. `None` if it has no bearing on it.
    fn standing(&self, _kind: &Kind, _state: &State) -> Option<Standing> {
        None
    }

    /// What the object says about an attempt to pay, beyond its standing and its money.
    fn signal(&self, _kind: &Kind, _state: &State) -> Option<Signal> {
        None
    }

    /// What the object did to the processor's balance.
    fn balance_entries(&self, state: &State) -> Vec<BalanceEntry> {
        state.balance.clone()
    }

    /// How much of a payment has been given back, in its own currency. The payment and its refunds
    /// are two views of the same money. Either may be incomplete, so the larger is nearer the truth.
    fn refunded(&self, payment: &Payment, refunds: &Refunds) -> i64 {
        refunds.total(&payment.currency).max(payment.refunded)
    }
}

pub struct NoQuirks;

impl Rules for NoQuirks {}
