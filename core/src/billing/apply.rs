//! All that one event does to billing state, as one pure function.

use std::cmp::Ordering;

use super::change::{Change, announce};
use super::event::{Fetch, FetchReason, Origin};
use super::guard::{self, Candidate};
use super::kind::Kind;
use super::ledger::{Cause, Entry};
use super::mirror::{Mirror, Writes};
use super::object::{Key, Object, digest, lacks_lines};
use super::past::FirstSight;
use super::rules::Rules;
use super::snapshot::{Extent, Snapshot};
use super::time::Timestamp;
use super::touch::Touch;
use super::{Sighting, Standing};

/// What one event says, and the little about it that the rules need.
pub struct Report<'a> {
    pub event_row: i64,
    pub event_type: &'a str,
    /// The object that the event is about comes first.
    pub snapshots: Vec<(Key, &'a Snapshot)>,
    pub origin: Origin,
    pub fetch: Option<Fetch>,
    /// It is about somebody who was erased, so the processor's object must not be kept.
    pub erased: bool,
    /// The source's `since`.
    pub since: Option<Timestamp>,
    pub rules: &'a dyn Rules,
}

/// Finds an earlier event's snapshot of an object, by `events.id`, if its payload is still there.
pub type Earlier<'a> = &'a dyn Fn(i64, &Key) -> Option<&'a Snapshot>;

#[derive(Default)]
pub struct Applied {
    pub writes: Writes,
    pub entries: Vec<Entry>,
    /// One for each snapshot, in their order.
    pub subjects: Vec<Subject>,
    pub drift: Vec<Drift>,
    pub refetches: Vec<Refetch>,
    /// Those that may lead to a message. The silent ones are in `writes`.
    pub touches: Vec<Touch>,
    /// The keys of lines that only the API can give.
    pub wanted_lines: Vec<Key>,
}

/// An object after an event, and what there is to tell about it.
pub struct Subject {
    pub object: Object,
    pub change: Change,
}

/// A difference that a sweep found, and that no webhook had reported.
pub struct Drift {
    pub before: Option<Object>,
    pub after: Object,
}

/// A read of the API that would answer what the event left open.
pub struct Refetch {
    pub key: Key,
    /// The read must be later than this to count.
    pub after: Timestamp,
    /// It is not needed if more events make the row certain first.
    pub if_uncertain: bool,
}

pub fn apply<'a>(mirror: &Mirror, report: &Report<'a>, earlier: Earlier<'a>) -> Applied {
    let mut applied = Applied::default();
    // Embedded refunds go first: they know better than their payment when their money moved.
    for (key, snapshot) in report.snapshots.iter().rev() {
        apply_snapshot(mirror, report, key, snapshot, earlier, &mut applied);
    }
    applied.subjects.reverse();
    applied
}

/// Whether the object was created before its source's `since`.
pub fn is_preexisting(object: &Object, since: Option<Timestamp>) -> bool {
    object.guard_state.created_at.zip(since).is_some_and(|(created_at, since)| created_at < since)
}

fn apply_snapshot<'a>(
    mirror: &Mirror,
    report: &Report<'a>,
    key: &Key,
    snapshot: &'a Snapshot,
    earlier: Earlier<'a>,
    applied: &mut Applied,
) {
    let rules = report.rules;
    let before = applied.writes.objects.get(key).or(mirror.current(key)).cloned();
    let before = before.as_ref();
    let rank = before.map_or(Ordering::Greater, |before| guard::rank(snapshot, before));
    let tied_events =
        before.filter(|_| rank.is_eq()).map_or(&[][..], |row| &row.guard_state.tied_events);
    let tied: Vec<Candidate> = (tied_events.iter())
        .filter_map(|&event_row| Some(Candidate { event_row, snapshot: earlier(event_row, key)? }))
        .collect();
    let incoming = Candidate { event_row: report.event_row, snapshot };
    let mut guarded = guard::advance(rules, key, before, incoming, &tied);

    // A deletion's stub must not replace the last full object.
    let worth_keeping = |winner: &&Snapshot| {
        !report.erased
            && !winner.data.is_empty()
            && (winner.extent != Extent::Tombstone || before.is_none())
    };
    let data = guarded
        .winner
        .filter(worth_keeping)
        .and_then(|winner| new_data(&mut guarded.object, winner));
    // A fetch shows the object in another API version, and tied events can differ in a link that
    // was made for each. Neither means that the object changed.
    let other_data = data.is_some()
        && report.fetch.is_none()
        && (rank.is_gt() || snapshot.evidence.previous.is_some());
    let preexisting = first_sight(report, snapshot, &guarded.object);
    let mut change =
        announce(rules, before, &mut guarded, snapshot, other_data, report.origin, preexisting);

    let mut after = guarded.object;
    let standing = after.guard_state.standing;
    let is_new_standing = before.is_none_or(|row| row.guard_state.standing != standing);
    let mut became_paid = standing == Some(Standing::Paid)
        && (is_new_standing && !change.is_past || !change.became.is_empty());
    let has_new_status = !change.became.is_empty();
    let mut wants_lines = lacks_lines(&key.kind, &after.state, standing) && change.changed;
    let is_announced = key.kind.is_announced() && snapshot.derived_from.is_none();
    if !is_announced {
        change = Change::default();
    }
    let mut is_silent = false;
    if let Some(Fetch { reason: FetchReason::Sweep | FetchReason::Backfill, read_by }) =
        report.fetch
        && key.kind.is_announced()
    {
        // Another imported object may have come first, and only named this one.
        let is_first_sight = before
            .is_none_or(|row| row.guard_state.derived_from.is_some() && row.state.status.is_none());
        is_silent = match snapshot.derived_from {
            _ if imports_history(report) => true,
            Some(_) => imports_its_object(mirror, report),
            None => is_first_sight && is_preexisting(&after, report.since),
        };
        if is_silent {
            (change, became_paid, wants_lines) = (Change::default(), false, false);
            // A partial snapshot has no time that would tell a late event from a later one.
            if is_first_sight && snapshot.extent != Extent::Partial {
                after.guard_state.silent_until = Some(read_by);
            }
        } else if is_announced && before.is_none_or(|before| !guard::agrees(before, &after.state)) {
            applied.drift.push(Drift { before: before.cloned(), after: after.clone() });
        }
    }
    // Only a fetch of its order may show that an imported payment has paid for it.
    let is_fetched_order = report.fetch.is_some()
        && snapshot.derived_from.as_ref().is_some_and(|kind| kind.as_str() == "order");
    if is_fetched_order && key.kind == Kind::Checkout && is_preexisting(&after, report.since) {
        (is_silent, became_paid) = (true, false);
    }
    if report.fetch.is_some_and(|fetch| fetch.reason == FetchReason::InferredOfPast) {
        (is_silent, change, became_paid) = (true, Change::default(), false);
    }
    applied.wanted_lines.extend(wants_lines.then(|| key.of_lines()));
    debug_assert!(after.version > 0, "a row's first version is 1");
    applied.refetches.extend(refetch(report, snapshot, rank, &after));
    let cause = Cause { snapshot, first_sight: before.is_none(), fetched: report.fetch.is_some() };
    applied.entries.extend(applied.writes.put(rules, mirror, &after, &cause));
    applied.writes.data.extend(data.map(|data| (key.clone(), data)));
    // A reply that is behind its own date would put an old status at the end of the history.
    if !(snapshot.is_fetched && rank.is_lt() && snapshot.as_of > after.as_of) {
        applied.writes.sightings.extend(Sighting::of(rules, key, snapshot, report.event_row));
    }
    let touch = applied.writes.claim(before, &after).map(|touch| Touch {
        became_paid,
        has_new_status: has_new_status && !is_silent,
        ..touch
    });
    match is_silent {
        true => applied.writes.touches.extend(touch),
        false => applied.touches.extend(touch),
    }
    applied.subjects.push(Subject { object: after, change });
}

fn first_sight<'a>(
    report: &Report<'a>,
    snapshot: &'a Snapshot,
    row: &Object,
) -> Option<FirstSight<'a>> {
    let since = report.since.filter(|_| is_preexisting(row, report.since))?;
    let is_its_event = report.fetch.is_none()
        && (snapshot.derived_from.is_some() || report.snapshots[0].0.id == snapshot.id);
    let event_type = is_its_event.then_some(report.event_type);
    Some(FirstSight { snapshot, event_type, since, rules: report.rules })
}

/// Whether the object that the report is about is new to us, and from before its source's `since`.
fn imports_its_object(mirror: &Mirror, report: &Report) -> bool {
    report.snapshots.first().is_some_and(|(key, snapshot)| {
        mirror.current(key).is_none()
            && snapshot.created_at.zip(report.since).is_some_and(|(at, since)| at < since)
    })
}

/// An app store's backfill is its old notifications, of which one object can have many.
fn imports_history(report: &Report) -> bool {
    let is_old = |(_, snapshot): &(Key, &Snapshot)| {
        snapshot.state.store.is_some() && Some(snapshot.as_of) < report.since
    };
    report.fetch.is_some_and(|fetch| fetch.reason == FetchReason::Backfill)
        && report.snapshots.first().is_some_and(is_old)
}

/// The winner's `data`, unless the row already holds it.
fn new_data(row: &mut Object, winner: &Snapshot) -> Option<String> {
    let before = row.guard_state.data_digest.replace(digest(&winner.data));
    (before != row.guard_state.data_digest).then(|| winner.data.clone())
}

fn refetch(report: &Report, snapshot: &Snapshot, rank: Ordering, row: &Object) -> Option<Refetch> {
    let if_uncertain = match report.fetch {
        // The object that it comes from is fetched, or a sweep will find the one that it only names.
        _ if snapshot.derived_from.is_some() => return None,
        // The fetch lost to an event that was made while it was under way, and may be the newer.
        Some(fetch) if rank.is_lt() => {
            let differs = guard::state_after(report.rules, Some(row), snapshot) != row.state;
            ((snapshot.as_of..=fetch.read_by).contains(&row.as_of) && differs && !row.state.deleted)
                .then_some(false)?
        }
        // Fetching again would give the same truncated list, or leave the same thing unclear.
        Some(_) if snapshot.extent == Extent::Truncated || row.is_unclear() => return None,
        Some(_) => row.ambiguous.then_some(true)?,
        None => (row.ambiguous && rank.is_ge()).then_some(true)?,
    };
    Some(Refetch { key: row.key.clone(), after: row.as_of, if_uncertain })
}
