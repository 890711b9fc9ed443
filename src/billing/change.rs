//! What there is to tell about one object after one event.

use super::event::Origin;
use super::guard::{self, Guarded};
use super::object::Object;
use super::rules::Rules;
use super::snapshot::Snapshot;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    /// Whether to send `changed.<kind>`.
    pub changed: bool,
    /// The statuses for which to send `became.<kind>.<status>`. The object's own comes last, after
    /// any that it implies.
    pub became: Vec<String>,
    pub stale: bool,
    pub previous_status: Option<String>,
    pub first_time: bool,
}

/// Decides what to announce, and records in the row that it was announced. `other_data` says that
/// the processor's object changed, perhaps outside all that we derive from it.
pub fn announce(
    rules: &dyn Rules,
    before: Option<&Object>,
    guarded: &mut Guarded,
    snapshot: &Snapshot,
    other_data: bool,
    origin: Origin,
) -> Change {
    let after = &mut guarded.object;
    let changed = before.is_none_or(|before| {
        !guard::agrees(before, &after.state) || before.ambiguous != after.ambiguous || other_data
    });
    after.version += i64::from(changed);

    // A backfill sends no messages. If an object's own event arrives after the backfill that
    // imported it, its messages are sent then, as if the object were new.
    let imported_first =
        origin != Origin::Fetched && after.guard_state.silent_until >= Some(snapshot.as_of);
    let announced = before.filter(|_| !imported_first);
    let previous_status = announced.and_then(|announced| announced.state.status.clone());
    let seen = &mut after.guard_state.statuses;
    let is_new = |status: &str| announced.is_none() || !seen.iter().any(|one| one == status);

    let status = after.state.status.as_deref();
    let mut became = Vec::new();
    if let Some(status) =
        status.filter(|_| status != previous_status.as_deref() && !after.state.deleted)
    {
        let implied = rules.implied_statuses(&after.key.kind, status).iter().copied();
        became.extend(implied.filter(|implied| is_new(implied)).chain([status]).map(String::from));
    }
    let first_time = announced.is_none() || status.is_some_and(is_new);
    for status in became.iter().map(String::as_str).chain(status) {
        if !seen.iter().any(|one| one == status) {
            seen.push(status.into());
        }
    }
    if !became.is_empty() || imported_first {
        after.guard_state.silent_until = None;
    }
    Change {
        changed: changed || imported_first,
        became,
        stale: guarded.stale && !(imported_first && snapshot.state.status == after.state.status),
        previous_status,
        first_time,
    }
}
