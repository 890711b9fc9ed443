//! What stays true of an object whichever of its snapshots wins, such as each capture of a payment.
//!
//! Facts are merged by name, and of two values the greater stays. So the result is the same in any
//! order, and however often an event comes. `Rules::fold` then works out what they come to.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// Values compare number by number, so a leading time or version makes the latest win. Facts outlive
/// an erasure, so a name holds nothing personal. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts(BTreeMap<String, Vec<i64>>);

impl Facts {
    /// An app store's subscription has got past any trial.
    pub const WAS_PAID: &str = "was_paid";

    pub fn note(&mut self, name: impl Into<String>, value: impl Into<Vec<i64>>) {
        let known = self.0.entry(name.into()).or_default();
        *known = std::mem::take(known).max(value.into());
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, value)| self.note(name, value.clone()));
    }

    pub fn get<const N: usize>(&self, name: &str) -> Option<[i64; N]> {
        self.0.get(name)?.as_slice().try_into().ok()
    }

    pub fn time(&self, name: &str) -> Option<DateTime<Utc>> {
        self.get(name).and_then(|[seconds]| DateTime::from_timestamp(seconds, 0))
    }

    /// Those whose names begin with `prefix`, each with the rest of its name.
    pub fn under<const N: usize>(&self, prefix: &str) -> impl Iterator<Item = (&str, [i64; N])> {
        self.0.iter().filter_map(move |(name, value)| {
            Some((name.strip_prefix(prefix)?, value.as_slice().try_into().ok()?))
        })
    }

    /// Drops facts that no longer matter. One that comes again must be dropped again, whatever else came.
    pub fn forget<const N: usize>(&mut self, prefix: &str, is_past: impl Fn([i64; N]) -> bool) {
        self.0.retain(|name, value| {
            !(name.starts_with(prefix) && value.as_slice().try_into().is_ok_and(&is_past))
        });
    }

    /// Corrects a time wherever it was noted.
    pub fn redate(&mut self, wrong: DateTime<Utc>, right: DateTime<Utc>) {
        let noted = self.0.values_mut().flatten().filter(|number| **number == wrong.timestamp());
        noted.for_each(|number| *number = right.timestamp());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
