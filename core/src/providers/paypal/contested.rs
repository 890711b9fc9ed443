//! What reversals and cases come to for one payment.
//!
//! A reversal's event and its row in the search of transactions need not share an id, and only a case
//! tells that the money came back. So each adds a fact to one more dispute of the payment, which books
//! and withholds only what the reversals' own rows do not.

use serde_json::Value;

use super::amount;
use crate::billing::{
    BalanceEntry, EntryKind, Kind, Money, Movement, Snapshot, Standing, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};

/// The type of a reversal, or of its undoing, that the search of transactions gave.
pub const LISTED: &str = "listed_reversal";

/// Each is before an id, and its value is a time and an amount. A reversal that has a row of its own:
const TOLD: &str = "told:";
/// What the search says was taken, and what it says came back.
const TAKEN: &str = "taken:";
const RETURNED: &str = "returned:";
/// A case when it was last seen as won. It may be opened again.
const WON: &str = "won:";
/// A case as it now is, with the amount that it contests.
const CASE: &str = "case:";

pub fn id_for(payment_id: &str) -> String {
    format!("contested_{payment_id}")
}

fn snapshot(payment_id: String, at: Timestamp, state: State) -> Snapshot {
    let (id, dispute) =
        (id_for(&payment_id), Snapshot { kind: Kind::Dispute, ..Snapshot::default() });
    let state = State { payment_id: Some(payment_id), ..state };
    // Its creation is its latest news, since a dispute reinstates only those that were made before it.
    Snapshot { as_of: at, created_at: Some(at), ..dispute.about_other(Kind::Dispute, id, state) }
}

pub fn told_by_reversal(reversal: &Snapshot) -> Option<Snapshot> {
    let State { amount, currency, payment_id, .. } = reversal.state.clone();
    let mut state = State { currency, ..State::default() };
    state.facts.note(format!("{TOLD}{}", reversal.id), [reversal.as_of.timestamp(), amount?]);
    Some(snapshot(payment_id?, reversal.as_of, state))
}

pub fn told_by_case(case: &Snapshot, resource: &Value) -> Option<Snapshot> {
    let outcome = resource.at("dispute_outcome.outcome_code").as_str();
    let is_won = resource["status"] == "RESOLVED"
        && matches!(outcome, Some("RESOLVED_SELLER_FAVOUR" | "CANCELED_BY_BUYER" | "DENIED"));
    // An inquiry takes no money by itself.
    if !is_won && resource["dispute_life_cycle_stage"] == "INQUIRY" {
        return None;
    }
    let (at, amount) = (case.updated_at.or(case.created_at)?, case.state.amount?);
    let mut state = State::default();
    // Within one second, a case is won after it was open.
    let news = [at.timestamp(), is_won.into(), amount];
    state.facts.note(format!("{CASE}{}", case.id), news);
    if is_won {
        state.facts.note(format!("{WON}{}", case.id), [at.timestamp(), amount]);
    }
    Some(snapshot(case.state.payment_id.clone()?, at, state))
}

pub fn told_by_search(movement: &Value) -> Result<Snapshot, Unreadable> {
    let (amount, currency) = required(amount::read(movement, "amount")?, "amount")?;
    let (id, at) = (required(movement.id("id"), "id")?, required(movement.time("time"), "time")?);
    let is_taken = movement.text("amount.value").is_some_and(|value| value.starts_with('-'));
    let mut state = State { currency: Some(currency), ..State::default() };
    let way = if is_taken { TAKEN } else { RETURNED };
    state.facts.note(format!("{way}{id}"), [at.timestamp(), amount]);
    Ok(snapshot(required(movement.id("payment_id"), "payment_id")?, at, state))
}

struct Totals {
    /// What the reversals' own rows have booked.
    told: i64,
    /// What is gone, of all that was ever taken.
    lost: i64,
    /// What the cases that are not won are about.
    claimed: i64,
}

fn totals(state: &State) -> Totals {
    let sum = |prefix, until: i64| -> i64 {
        let facts = state.facts.under(prefix).filter(|(_, [at, _])| *at <= until);
        facts.map(|(_, [_, amount])| amount).sum()
    };
    // Events and the search are two views of the same money, and either may be incomplete.
    let taken_by = |until| sum(TOLD, until).max(sum(TAKEN, until));
    let won_at = state.facts.under(WON).map(|(_, [at, _])| at).max();
    let won_back = won_at.map_or(0, |at| sum(WON, at).min(taken_by(at)));
    let open = state.facts.under(CASE).filter(|(_, [_, is_won, _])| *is_won == 0);
    Totals {
        told: sum(TOLD, i64::MAX),
        lost: (taken_by(i64::MAX) - won_back.max(sum(RETURNED, i64::MAX))).max(0),
        claimed: open.map(|(_, [_, _, amount])| amount).sum(),
    }
}

/// The other disputes have no facts, and are left as they are.
pub fn fold(state: &mut State) {
    if state.facts.is_empty() {
        return;
    }
    let Totals { told, lost, claimed } = totals(state);
    state.amount = Some((lost.max(claimed) - told).max(0));
    let latest = state.facts.under("").map(|(_, [at, _])| at).max();
    let movement = state.currency.clone().filter(|_| told != lost).map(|currency| Movement {
        kind: EntryKind::Dispute,
        amount: told - lost,
        currency,
        at: latest.and_then(|at| Timestamp::from_timestamp(at, 0)),
    });
    state.money = Some(Money::Movements(Vec::from_iter(movement)));
    let entry = |entry| BalanceEntry { tax: Some(0), ..entry };
    state.balance = state.balance_from_money().into_iter().map(entry).collect();
}

pub fn standing(state: &State) -> Option<Standing> {
    let Totals { told, lost, claimed } = totals(state);
    match lost.max(claimed) {
        0 if told > 0 => Some(Standing::Reinstated),
        withheld => (withheld > told).then_some(Standing::Disputed),
    }
}
