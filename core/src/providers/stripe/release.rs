//! What becomes of the part of a card hold that is not captured.
//!
//! Captured by a call from before basil, 600 of 1,000 shows as 400 refunded, though no money moved.
//! Captured by a later call, it shows as nothing. No field says which call it was, so a charge with
//! 400 refunded is unclear until we have seen it as it was when it was captured, or its
//! balance transaction.

use serde_json::Value;

use super::occasion::Occasion;
use crate::billing::{Money, Snapshot, State, Timestamp};

const BASIL: &str = "2025-03-31";
/// A note on a snapshot that came from the API.
const FETCHED: &str = "fetched";

pub struct Release {
    /// The part of `amount_refunded` that was only released.
    pub released: i64,
    pub is_known: bool,
}

/// `reported` is the charge's `amount_refunded`.
pub fn read(
    snapshot: &mut Snapshot,
    charge: &Value,
    captured: i64,
    reported: i64,
    occasion: &Occasion,
) -> Release {
    let uncaptured = (snapshot.state.amount.unwrap_or(captured) - captured).max(0);
    // The old way puts the whole hold into the balance, and then takes the rest out again.
    let by_balance = credited(&charge["balance_transaction"])
        .map(|credited| credited > captured as f64 + uncaptured as f64 / 2.0);
    let proved = if reported < uncaptured {
        Some(false)
    } else {
        (reported > captured || occasion.event_type == "charge.captured")
            .then_some(true)
            .or(by_balance)
    };
    // The best guess is that the call was as old as the endpoint, or as the charge.
    let guessed = || match occasion.api_version {
        Some(version) => version < BASIL,
        None => snapshot.created_at.is_some_and(|at: Timestamp| at.to_rfc3339().as_str() < BASIL),
    };
    let released = if proved.unwrap_or_else(guessed) { uncaptured } else { 0 };
    let is_fetched = occasion.api_version.is_none();
    if is_fetched {
        snapshot.notes.insert(FETCHED.into(), true.into());
    }
    // A fetch is in our API version, which may not show a release that the endpoint's does.
    let is_sure = proved.is_some() && (!is_fetched || proved == by_balance);
    Release { released, is_known: is_sure && captured > 0 && uncaptured > 0 }
}

/// An embedded transaction's amount, in the charge's currency.
fn credited(transaction: &Value) -> Option<f64> {
    Some(transaction["amount"].as_f64()? / transaction["exchange_rate"].as_f64().unwrap_or(1.0))
}

/// Splits `state` again, if the row that it replaces knew better.
pub fn carry_over(snapshot: &Snapshot, state: &mut State, stored: &State) {
    split_like(state, stored, snapshot.notes.contains_key(FETCHED));
}

/// Splits the stored `state` again, if `snapshot` knows better.
pub fn absorb(snapshot: &Snapshot, state: &mut State) {
    split_like(state, &snapshot.state, false);
}

fn split_like(state: &mut State, other: &State, is_fetched: bool) {
    if let Some(Money::Payment { captured, refunded, released, release_known, .. }) =
        &mut state.money
        && let Some(Money::Payment {
            captured: other_captured,
            refunded: other_refunded,
            released: other_released,
            release_known: other_known,
            ..
        }) = other.money
        && *captured == other_captured
        && !*release_known
        && (other_known || is_fetched && other_released > *released)
    {
        let reported = *refunded + *released;
        let refunded_before = if is_fetched { other_refunded } else { 0 };
        let holds_release = reported >= refunded_before + other_released;
        *refunded = (reported - if holds_release { other_released } else { 0 }).min(*captured);
        (*released, *release_known) = (other_released, other_known);
    }
}
