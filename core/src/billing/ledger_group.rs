//! A payment with its refunds and disputes, reduced to what the ledger needs.
//!
//! Members are added and removed one at a time, so that the 10,000th refund of a payment costs no
//! more than the first. These types are a stored format, in `ledger_groups`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::kind::Kind;
use super::object::{Key, Object};
use super::state::{EntryKind, Money, State};
use super::time::Timestamp;

/// The key of the payment under which an object's money is booked.
pub fn group_key(key: &Key, state: &State) -> Option<Key> {
    state.money.as_ref()?;
    let id = state.payment_id.as_ref().unwrap_or(&key.id).clone();
    Some(Key { kind: Kind::Payment, id, ..key.clone() })
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerGroup {
    pub members: usize,
    pub payment: Option<Payment>,
    pub refunds: Refunds,
    /// The members that state their own movements, such as disputes.
    pub movements: Totals,
    /// The entries that the ledger already has.
    pub posted: Totals,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Payment {
    pub as_of: Timestamp,
    pub currency: String,
    pub captured: i64,
    pub refunded: i64,
    pub released: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Refunds {
    /// Of the refunds that stand: their sum, and their amounts in rising order.
    pub(super) totals: Totals,
    amounts: Vec<i64>,
    returned: Vec<ReturnedRefund>,
}

/// A refund that failed or was canceled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReturnedRefund {
    pub amount: i64,
    pub created_at: Option<Timestamp>,
    pub returned_at: Option<Timestamp>,
}

impl Refunds {
    pub fn total(&self, currency: &str) -> i64 {
        self.totals.get(EntryKind::Refund, currency)
    }

    /// The refunds that a payment which was seen at this time may count, though they have failed since.
    pub fn failed_since(&self, seen_at: Timestamp) -> i64 {
        let was_standing = |refund: &&ReturnedRefund| {
            refund.created_at <= Some(seen_at) && refund.returned_at >= Some(seen_at)
        };
        self.returned.iter().filter(was_standing).map(|refund| refund.amount).sum()
    }

    pub fn has_amount(&self, amount: i64) -> bool {
        self.amounts.binary_search(&amount).is_ok()
    }
}

impl LedgerGroup {
    pub fn add(&mut self, member: &Object) {
        self.count(member, 1);
    }

    pub fn remove(&mut self, member: &Object) {
        self.count(member, -1);
    }

    fn count(&mut self, member: &Object, sign: i64) {
        let currency = member.state.currency.as_deref().unwrap_or_default();
        self.members = self.members.saturating_add_signed(sign as isize);
        match member.state.money {
            Some(Money::Payment { captured, refunded, released, failed, .. }) => {
                let (as_of, currency) = (member.as_of, currency.into());
                let refunded = (refunded - failed).max(0);
                self.payment =
                    (sign > 0).then_some(Payment { as_of, currency, captured, refunded, released });
            }
            Some(Money::Refund { amount, returned: false }) => {
                self.refunds.totals.add(EntryKind::Refund, currency, sign * amount);
                count_in(&mut self.refunds.amounts, amount, sign);
            }
            Some(Money::Refund { amount, returned: true }) => {
                let (created_at, returned_at) =
                    (member.guard_state.created_at, member.guard_state.returned_at);
                count_in(
                    &mut self.refunds.returned,
                    ReturnedRefund { amount, created_at, returned_at },
                    sign,
                );
            }
            Some(Money::Movements(ref movements)) => {
                for movement in movements {
                    self.movements.add(movement.kind, &movement.currency, sign * movement.amount);
                }
            }
            Some(Money::Unknown(_)) | None => {}
        }
    }
}

/// Adds an item to a sorted list, or takes it out.
fn count_in<T: Ord>(sorted: &mut Vec<T>, item: T, sign: i64) {
    match sorted.binary_search(&item) {
        Ok(at) | Err(at) if sign > 0 => sorted.insert(at, item),
        Ok(at) => drop(sorted.remove(at)),
        Err(_) => {}
    }
}

/// Sums by kind and currency, with none that is zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals(BTreeMap<EntryKind, BTreeMap<String, i64>>);

impl Totals {
    pub fn add(&mut self, kind: EntryKind, currency: &str, amount: i64) {
        let sums = self.0.entry(kind).or_default();
        *sums.entry(currency.into()).or_default() += amount;
        sums.retain(|_, sum| *sum != 0);
        self.0.retain(|_, sums| !sums.is_empty());
    }

    pub fn get(&self, kind: EntryKind, currency: &str) -> i64 {
        self.0.get(&kind).and_then(|sums| sums.get(currency)).map_or(0, |sum| *sum)
    }

    pub fn lines(&self) -> impl Iterator<Item = (EntryKind, &str, i64)> {
        self.0
            .iter()
            .flat_map(|(kind, sums)| sums.iter().map(|(currency, sum)| (*kind, &**currency, *sum)))
    }
}
