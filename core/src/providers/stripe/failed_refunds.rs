//! Stripe does not say whether a charge's `amount_refunded` falls when a refund fails. If it does
//! not, each later snapshot would book that refund again. A charge that lists all its refunds shows
//! how much of the figure is such refunds, and its later snapshots inherit that.

use serde_json::Value;

use crate::billing::{Money, Snapshot, State};
use crate::payload::fields::Fields;

/// A note on a snapshot that has the whole list.
const LISTED: &str = "refunds_listed";

pub fn has_failed(refund: &Value) -> bool {
    refund["status"] == "failed" || refund["status"] == "canceled"
}

/// The part of `reported`, the charge's `amount_refunded`, that only failed refunds explain.
pub fn still_counted(snapshot: &mut Snapshot, charge: &Value, reported: i64) -> i64 {
    if charge.at("refunds.has_more") != false {
        return 0;
    }
    snapshot.notes.insert(LISTED.into(), true.into());
    let sum = |failed| {
        let refunds = charge.list("refunds.data").iter().filter(|one| has_failed(one) == failed);
        refunds.filter_map(|refund| refund["amount"].as_i64()).fold(0, i64::saturating_add).max(0)
    };
    (reported - sum(false)).clamp(0, sum(true))
}

pub fn carry_over(snapshot: &Snapshot, state: &mut State, stored: &State) {
    if !snapshot.notes.contains_key(LISTED) {
        absorb(state, stored);
    }
}

pub fn absorb(state: &mut State, other: &State) {
    if let (Some(Money::Payment { failed, .. }), Some(Money::Payment { failed: known, .. })) =
        (&mut state.money, &other.money)
    {
        *failed = (*failed).max(*known);
    }
}
