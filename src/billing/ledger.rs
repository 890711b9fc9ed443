//! What a payment's ledger entries should total, and the entries that get them there.

use std::collections::BTreeMap;

use super::{EntryKind, Key, Money, Movement, Object, Snapshot, State, Timestamp};

/// Sums by kind and currency, with none that is zero.
pub type Totals = BTreeMap<(EntryKind, String), i64>;

/// The key of the payment under which an object's money is booked.
pub fn family(key: &Key, state: &State) -> Option<Key> {
    state.money.as_ref()?;
    let id = state.payment_id.as_ref().unwrap_or(&key.id).clone();
    Some(Key { kind: "payment".into(), id, ..key.clone() })
}

/// The right totals for a payment, given the current rows of it and its refunds and disputes.
pub fn totals(family: &[&Object]) -> Totals {
    let mut totals = Totals::new();
    let mut refunds: BTreeMap<&str, i64> = BTreeMap::new();
    let mut add = |kind, currency: &str, amount| {
        *totals.entry((kind, currency.into())).or_default() += amount
    };
    fn currency(object: &Object) -> &str {
        object.state.currency.as_deref().unwrap_or_default()
    }

    for object in family {
        match &object.state.money {
            Some(Money::Refund { amount, returned: false }) => {
                *refunds.entry(currency(object)).or_default() += amount;
            }
            Some(Money::Movements(movements)) => {
                for movement in movements {
                    add(movement.kind, &movement.currency, movement.amount);
                }
            }
            _ => {}
        }
    }
    for payment in family {
        let Some(Money::Payment { captured, refunded, released }) = payment.state.money else {
            continue;
        };
        add(EntryKind::Payment, currency(payment), captured);

        // Two views of the same money. Either may be incomplete, so the larger is nearer the truth.
        let as_objects = refunds.entry(currency(payment)).or_default();
        let release = Some(Money::Refund { amount: released, returned: false });
        if family.iter().any(|refund| refund.state.money == release) {
            *as_objects -= released;
        }
        let returned: i64 = family.iter().map(|refund| returned_since(refund, payment.as_of)).sum();
        *as_objects = (*as_objects).max(refunded - returned);
    }
    for (currency, amount) in refunds {
        add(EntryKind::Refund, currency, -amount);
    }
    totals.retain(|_, amount| *amount != 0);
    totals
}

/// The amount of a refund that a payment's snapshot at `as_of` still counted, but that failed.
fn returned_since(refund: &Object, as_of: Timestamp) -> i64 {
    match refund.state.money {
        Some(Money::Refund { amount, returned: true })
            if refund.memory.created_at <= Some(as_of)
                && refund.memory.returned_at >= Some(as_of) =>
        {
            amount
        }
        _ => 0,
    }
}

/// The snapshot that moved a payment's totals.
pub struct Cause<'a> {
    pub snapshot: &'a Snapshot,
    pub before: Option<&'a Object>,
    /// Its `as_of` is when we looked, not when anything happened.
    pub fetched: bool,
}

/// The entries that take `posted` to `wanted`.
pub fn entries(posted: &Totals, wanted: &Totals, cause: &Cause) -> Vec<Movement> {
    let mut differences = wanted.clone();
    for (line, amount) in posted {
        *differences.entry(line.clone()).or_default() -= amount;
    }
    (differences.into_iter())
        .filter(|(_, amount)| *amount != 0)
        .map(|((kind, currency), amount)| Movement {
            kind,
            amount,
            currency,
            at: Some(effective_at(kind, amount, cause)),
        })
        .collect()
}

fn effective_at(kind: EntryKind, amount: i64, cause: &Cause) -> Timestamp {
    let Cause { snapshot, before, fetched } = *cause;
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
            amount < 0 && before.is_none()
        }
        Some(Money::Payment { .. }) => {
            let capture = kind == EntryKind::Payment && amount > 0;
            if let Some(at) = snapshot.captured_at.filter(|_| capture) {
                return at;
            }
            before.is_none() && (capture || fetched)
        }
        _ => amount < 0,
    };
    snapshot.created_at.filter(|_| at_creation).unwrap_or(snapshot.as_of)
}
