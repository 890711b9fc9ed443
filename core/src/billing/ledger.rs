//! What a payment's ledger entries should total, and the entries that get them there.

use super::kind::Kind;
use super::ledger_group::{LedgerGroup, Totals};
use super::object::Key;
use super::rules::Rules;
use super::snapshot::Snapshot;
use super::state::{EntryKind, Money, Movement};
use super::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub payment: Key,
    pub kind: EntryKind,
    pub amount: i64,
    pub currency: String,
    pub effective_at: Timestamp,
}

/// The snapshot that moved a payment's totals.
pub struct Cause<'a> {
    pub snapshot: &'a Snapshot,
    /// The object was not stored before.
    pub first_sight: bool,
    /// Its `as_of` is when we looked, not when anything happened.
    pub fetched: bool,
}

/// Returns the entries that the group's payment lacks, and counts them as posted.
pub fn book(
    rules: &dyn Rules,
    payment: &Key,
    group: &mut LedgerGroup,
    cause: &Cause,
) -> Vec<Entry> {
    let right = right_totals(rules, group);
    let mut differences = right.clone();
    for (kind, currency, amount) in group.posted.lines() {
        differences.add(kind, currency, -amount);
    }
    group.posted = right;
    let entry = |(kind, currency, amount): (EntryKind, &str, i64)| Entry {
        payment: payment.clone(),
        kind,
        amount,
        currency: currency.into(),
        effective_at: effective_at(kind, amount, cause),
    };
    differences.lines().map(entry).collect()
}

fn right_totals(rules: &dyn Rules, group: &LedgerGroup) -> Totals {
    let mut totals = group.movements.clone();
    for (kind, currency, amount) in group.refunds.totals.lines() {
        if group.payment.as_ref().is_none_or(|payment| payment.currency != currency) {
            totals.add(kind, currency, -amount);
        }
    }
    if let Some(payment) = &group.payment {
        totals.add(EntryKind::Payment, &payment.currency, payment.captured);
        totals.add(EntryKind::Refund, &payment.currency, -rules.refunded(payment, &group.refunds));
    }
    totals
}

/// When the money moved: at a time that the snapshot states, or at the object's creation if that
/// is what moved it, or else at the time of the snapshot.
fn effective_at(kind: EntryKind, amount: i64, cause: &Cause) -> Timestamp {
    let Cause { snapshot, first_sight, fetched } = *cause;
    let at_creation = match &snapshot.state.money {
        Some(Money::Movements(movements)) => {
            let alike = |movement: &&Movement| {
                movement.kind == kind && (movement.amount < 0) == (amount < 0)
            };
            if let Some(at) =
                movements.iter().filter(alike).filter_map(|movement| movement.at).max()
            {
                return at;
            }
            amount < 0 && first_sight
        }
        Some(Money::Payment { .. }) => {
            let capture = kind == EntryKind::Payment && amount > 0;
            if let Some(at) = snapshot.captured_at.filter(|_| capture) {
                return at;
            }
            if let Some(at) = snapshot.refunded_at.filter(|_| kind == EntryKind::Refund) {
                return at;
            }
            first_sight && (capture || fetched)
        }
        _ => match snapshot.refunded_at {
            Some(at) => return at,
            // A subscription that carries its order's refund was not made when that was.
            None => amount < 0 && snapshot.kind != Kind::Subscription,
        },
    };
    snapshot.created_at.filter(|_| at_creation).unwrap_or(snapshot.as_of)
}
