//! What there is to tell about one object after one event.

use super::event::Origin;
use super::guard::{self, Guarded};
use super::object::Object;
use super::past::{FirstSight, SAME_MOMENT};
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
    /// The object is new to us, but has had its status since before tallyhook took over.
    pub is_past: bool,
}

/// Decides what to announce, and records in the row that it was announced. `other_data` says that
/// the processor's object changed, perhaps outside all that we derive from it. `preexisting` is given
/// for an object from before its source's `since`.
pub fn announce(
    rules: &dyn Rules,
    before: Option<&Object>,
    guarded: &mut Guarded,
    snapshot: &Snapshot,
    other_data: bool,
    origin: Origin,
    preexisting: Option<FirstSight>,
) -> Change {
    let after = &mut guarded.object;
    let changed = before.is_none_or(|before| {
        !guard::agrees(before, &after.state) || before.ambiguous != after.ambiguous || other_data
    });
    after.version += i64::from(changed);

    // A backfill sends no messages, and an edit announces no old status. If the event that gave the
    // object its status arrives after either, its messages are sent then, as if the object were new.
    let imported_first = origin != Origin::Fetched
        && after.guard_state.silent_until >= Some(snapshot.as_of)
        && before.is_some_and(|before| before.state.status == after.state.status);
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
    let first_sight = preexisting.filter(|_| previous_status.is_none() && status.is_some());
    let is_past = first_sight.as_ref().is_some_and(|sight| !sight.reports_status());
    let first_time = !is_past && (announced.is_none() || status.is_some_and(is_new));
    for status in became.iter().map(String::as_str).chain(status) {
        if !seen.iter().any(|one| one == status) {
            seen.push(status.into());
        }
    }
    if is_past {
        became.clear();
        let silent_until = &mut after.guard_state.silent_until;
        *silent_until = silent_until.or(Some(snapshot.as_of + SAME_MOMENT));
    } else if !became.is_empty() || imported_first {
        after.guard_state.silent_until = None;
    }
    if first_sight.is_some_and(|sight| !sight.reports_implied_status()) {
        became.retain(|one| Some(one.as_str()) == status);
    }
    Change {
        changed: changed || imported_first,
        became,
        stale: guarded.stale && !(imported_first && snapshot.state.status == after.state.status),
        previous_status,
        first_time,
        is_past,
    }
}
