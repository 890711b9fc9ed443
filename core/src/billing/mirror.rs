//! The part of the stored state that some events need, held in memory.

use std::collections::HashMap;

use super::ledger::{self, Cause, Entry};
use super::ledger_group::{LedgerGroup, group_key};
use super::object::{FORMAT, Key, Object};
use super::rules::Rules;
use super::touch::Touch;
use super::{BalanceRow, Claims, Sighting};

#[derive(Clone, Default)]
pub struct Mirror {
    pub objects: HashMap<Key, Object>,
    /// Rows of an older format as today's release reads them. Events are compared with these, so
    /// that a new field is not taken for news.
    pub refreshed: HashMap<Key, Object>,
    /// By the key of the payment. One that is absent has no members and no entries.
    pub groups: HashMap<Key, LedgerGroup>,
}

/// What is to be written over a mirror.
#[derive(Default)]
pub struct Writes {
    pub objects: HashMap<Key, Object>,
    /// For each of `objects` whose `data` changes.
    pub data: HashMap<Key, String>,
    pub groups: HashMap<Key, LedgerGroup>,
    /// For each of `objects` whose claims are to be replaced.
    pub claims: HashMap<Key, Claims>,
    /// For each of `objects` whose balance entries are to be replaced.
    pub balance: HashMap<Key, Vec<BalanceRow>>,
    pub sightings: Vec<Sighting>,
    pub touches: Vec<Touch>,
}

impl Mirror {
    pub fn current(&self, key: &Key) -> Option<&Object> {
        self.refreshed.get(key).or_else(|| self.objects.get(key))
    }

    pub fn update(&mut self, writes: &Writes) {
        self.refreshed.retain(|key, _| !writes.objects.contains_key(key));
        self.objects.extend(writes.objects.clone());
        self.groups.extend(writes.groups.clone());
    }
}

impl Writes {
    pub fn append(&mut self, later: Self) {
        self.objects.extend(later.objects);
        self.data.extend(later.data);
        self.groups.extend(later.groups);
        self.claims.extend(later.claims);
        self.balance.extend(later.balance);
        self.sightings.extend(later.sightings);
        self.touches.extend(later.touches);
    }

    /// Keeps the claims of a row that was just `put` in step, and says whose access it may bear on.
    /// `before` is the row that it replaced.
    pub fn claim(&mut self, before: Option<&Object>, after: &Object) -> Option<Touch> {
        let (former, claims) = (before.map(Claims::of).unwrap_or_default(), Claims::of(after));
        // An older format wrote no claims, or changed the row and left them behind.
        let is_outdated = before.is_some_and(|row| row.guard_state.format < FORMAT);
        let mut changed = Vec::new();
        if former != claims || is_outdated && Claims::kind_for(&after.key.kind).is_some() {
            changed = [former.targets, claims.targets.clone()].concat();
            self.claims.insert(after.key.clone(), claims);
        }
        let group = group_key(&after.key, &after.state).and_then(|key| self.groups.get(&key));
        Touch::of(before, after, changed, group)
    }

    /// Makes `after` the object's row, and returns the ledger entries that this calls for.
    pub fn put(
        &mut self,
        rules: &dyn Rules,
        mirror: &Mirror,
        after: &Object,
        cause: &Cause,
    ) -> Vec<Entry> {
        let before = self.objects.get(&after.key).or(mirror.objects.get(&after.key)).cloned();
        let left = before.as_ref().and_then(|before| group_key(&before.key, &before.state));
        let joined = group_key(&after.key, &after.state);
        if let Some((key, before)) = left.as_ref().zip(before.as_ref()) {
            self.group(mirror, key).remove(before);
        }
        if let Some(key) = &joined {
            self.group(mirror, key).add(after);
        }
        let balance = BalanceRow::all_of(rules, after);
        let is_current = match &before {
            // An older format wrote no entries, or changed the row and left them behind.
            Some(row) if row.guard_state.format < FORMAT => {
                balance.is_empty() && row.state.money.is_none()
            }
            Some(row) => BalanceRow::all_of(rules, row) == balance,
            None => balance.is_empty(),
        };
        if !is_current {
            self.balance.insert(after.key.clone(), balance);
        }
        if before.as_ref() != Some(after) {
            self.objects.insert(after.key.clone(), after.clone());
        }
        let moved_from = left.filter(|left| Some(left) != joined.as_ref());
        (moved_from.iter().chain(&joined))
            .flat_map(|key| ledger::book(rules, key, self.group(mirror, key), cause))
            .collect()
    }

    fn group(&mut self, mirror: &Mirror, key: &Key) -> &mut LedgerGroup {
        let stored = || mirror.groups.get(key).cloned().unwrap_or_default();
        self.groups.entry(key.clone()).or_insert_with(stored)
    }
}
