//! Decides, for each row, between what is stored and what its events lead to.

use std::collections::HashSet;

use super::derive::{Derived, DerivedRow};
use super::queries;
use crate::billing::{Extent, FORMAT, Key, Object, Rules, Snapshot, guard};
use crate::db::{Result, Tx};
use crate::providers::Reader;
use crate::state::load::Loaded;

/// A row as it should be.
pub struct Target {
    pub object: Object,
    pub data: Option<String>,
    /// Dates any money that is found to have moved.
    pub snapshot: Snapshot,
}

pub struct Comparison<'a> {
    pub reader: &'a Reader,
    /// The objects being rebuilt. Their events may describe others too.
    pub ids: &'a [String],
    pub stored: &'a Loaded,
    pub derived: &'a Derived,
}

impl Comparison<'_> {
    pub async fn targets(&self, tx: &mut Tx<'_>) -> Result<Vec<Target>> {
        let (stored, rules) = (&self.stored.mirror.objects, self.reader.provider.rules());
        let mut targets = Vec::new();
        for (key, row) in stored {
            match self.derived.rows.get(key).filter(|derived| self.replaces(derived, row)) {
                Some(derived) => targets.push(from_events(rules, derived, Some(row))),
                None => {
                    let target = match self.ids.contains(&key.id) {
                        true => Some(self.reread(tx, row).await?),
                        false => None,
                    };
                    targets.extend(self.with_new_facts(row, target));
                }
            }
        }
        // An event that does not state its mode takes the source's, which may have changed since.
        // Its object must not come back a second time, with its money.
        let known: HashSet<_> = stored.keys().map(|key| (&key.kind, &key.id)).collect();
        let missing =
            self.derived.rows.iter().filter(|(key, _)| !known.contains(&(&key.kind, &key.id)));
        targets.extend(
            missing
                .filter(|(key, row)| !self.is_erased(key, row))
                .map(|(_, row)| from_events(rules, row, None)),
        );
        Ok(targets)
    }

    /// Events that lose to the row may still add to its facts.
    fn with_new_facts(&self, row: &Object, target: Option<Target>) -> Option<Target> {
        let has_facts = |one: &&DerivedRow| {
            !self.is_erased(&row.key, one) && !one.object.state.facts.is_empty()
        };
        let Some(derived) = self.derived.rows.get(&row.key).filter(has_facts) else {
            return target;
        };
        let snapshot = Snapshot { state: derived.object.state.clone(), ..derived.snapshot.clone() };
        let mut target = target.unwrap_or_else(|| Target {
            object: row.clone(),
            data: None,
            snapshot: snapshot.clone(),
        });
        guard::learn(self.reader.provider.rules(), &mut target.object, &snapshot);
        Some(target)
    }

    /// The events win if they are all that the row was made from, or if they are newer than it.
    fn replaces(&self, derived: &DerivedRow, stored: &Object) -> bool {
        let history = self.derived.complete.get(&stored.key.id);
        let has_all_events = history.is_some_and(|history| {
            stored.guard_state.tied_events.iter().all(|row| history.contains(row))
        });
        !self.is_erased(&stored.key, derived)
            && (has_all_events || guard::rank(&derived.snapshot, stored).is_gt())
    }

    fn is_erased(&self, key: &Key, derived: &DerivedRow) -> bool {
        let mut objects = derived.object.state.parents().chain([key.identity()]);
        objects.any(|object| self.stored.is_erased(&key.source, object))
    }

    /// From the row's own `data`. An erased row has none, and keeps its state.
    async fn reread(&self, tx: &mut Tx<'_>, stored: &Object) -> Result<Target> {
        let key = &stored.key;
        let data = match self.stored.data.get(key) {
            _ if self.stored.is_erased(&key.source, key.identity()) => None,
            Some(data) => Some(data.clone()),
            None => queries::data(tx, key).await?,
        };
        let snapshot = self.reader.reread(stored, data.as_deref()).into_iter().next();
        let mut object = guard::refreshed(self.reader.provider.rules(), stored, snapshot.as_ref());
        object.guard_state.format = FORMAT;
        object.guard_state.lacks_fields &= snapshot.is_none();
        let (state, created_at) = (object.state.clone(), object.guard_state.created_at);
        let dates =
            snapshot.unwrap_or(Snapshot { as_of: object.as_of, created_at, ..Snapshot::default() });
        Ok(Target {
            object,
            data: None,
            snapshot: Snapshot { state, data: String::new(), ..dates },
        })
    }
}

/// What the row has announced, and what other objects' events have shown, is not in its own events.
fn from_events(rules: &dyn Rules, derived: &DerivedRow, stored: Option<&Object>) -> Target {
    let (mut object, mut data) = (derived.object.clone(), derived.data.clone());
    object.version = stored.map_or(1, |stored| stored.version);
    if let Some(stored) = stored {
        let (new, old) = (&mut object.guard_state, &stored.guard_state);
        new.statuses.clone_from(&old.statuses);
        new.statuses
            .extend(object.state.status.clone().filter(|status| !old.statuses.contains(status)));
        new.silent_until = old.silent_until;
        new.created_at = new.created_at.or(old.created_at);
        new.returned_at = new.returned_at.into_iter().chain(old.returned_at).min();
        new.paid_at = new.paid_at.into_iter().chain(old.paid_at).min();
        new.note_failures(old.failures.into_iter().flatten());
        new.unknown.clone_from(&old.unknown);
        object.state.unknown.clone_from(&stored.state.unknown);
        data.take_if(|_| new.data_digest == old.data_digest);
        // A derived row has no events of its own, so only the newest that made it may have been read.
        if old.derived_from.is_some() {
            rules.carry_over(&derived.snapshot, &mut object.state, &stored.state);
        }
        let (state, extent) = (stored.state.clone(), derived.snapshot.extent);
        guard::learn(rules, &mut object, &Snapshot { state, extent, ..Snapshot::default() });
    }
    let mut snapshot = derived.snapshot.clone();
    if snapshot.extent == Extent::Partial {
        snapshot.state = object.state.clone();
    }
    Target { object, data, snapshot }
}
