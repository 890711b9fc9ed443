//! The version guard: what an object's row becomes when one more snapshot of it arrives.

use std::cmp::Ordering;

use chrono::TimeDelta;

use super::bill::BillStatus;
use super::dates;
use super::kind::Kind;
use super::object::{FORMAT, GuardState, Key, Object};
use super::rules::Rules;
use super::signal::Signal;
use super::snapshot::{Evidence, Extent, Snapshot};
use super::standing::Standing;
use super::state::{Money, State};
use super::tie::{TIE_CANDIDATES_MAX, Trust, possibly_last};
use super::time::Timestamp;
use super::unknown_status::keep_what_is_known;

/// A processor's lists can be this far behind its webhooks.
const LAG_MAX: TimeDelta = TimeDelta::hours(1);
/// A webhook usually comes within this time of its date.
const DELIVERY_TAKES: TimeDelta = TimeDelta::minutes(5);

/// A snapshot and the `events.id` that brought it, which is also its order of arrival.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub event_row: i64,
    pub snapshot: &'a Snapshot,
}

pub struct Guarded<'a> {
    /// The new row, with its version not yet raised.
    pub object: Object,
    /// The snapshot whose `data` the row now holds, if that is another than before.
    pub winner: Option<&'a Snapshot>,
    /// The row holds something newer than the incoming snapshot.
    pub stale: bool,
}

/// How a snapshot ranks against the stored row. A deletion outranks everything else about the
/// same object, but an id can be deleted and then given to a new one.
pub fn rank(snapshot: &Snapshot, stored: &Object) -> Ordering {
    let incoming = Sighting { created_at: snapshot.created_at, as_of: snapshot.as_of };
    let known = Sighting { created_at: stored.guard_state.created_at, as_of: stored.as_of };
    match (snapshot.state.deleted, stored.state.deleted) {
        (false, true) if incoming.is_made_after(known) => Ordering::Greater,
        (true, false) if known.is_made_after(incoming) => Ordering::Less,
        (false, true) => Ordering::Less,
        (true, false) => Ordering::Greater,
        _ => compare_known(snapshot.sequence, stored.guard_state.sequence)
            .then_with(|| rank_whatever_the_dates(snapshot, stored))
            .then(incoming.as_of.cmp(&known.as_of))
            .then(compare_known(incoming.created_at, known.created_at)),
    }
}

/// Where a date says only when a snapshot reached us, what it holds can show it to be the older.
fn rank_whatever_the_dates(snapshot: &Snapshot, stored: &Object) -> Ordering {
    let known = &stored.guard_state;
    if known.is_misdated && !snapshot.is_misdated && snapshot.as_of >= stored.as_of - DELIVERY_TAKES
    {
        return Ordering::Greater;
    } else if !snapshot.is_fetched && !known.is_fetched {
        return Ordering::Equal;
    }
    // Some APIs leave out the fraction of a second that their webhooks have.
    let seconds = |time: Option<Timestamp>| time.map(|time| time.timestamp());
    compare_known(seconds(snapshot.updated_at), seconds(known.updated_at)).then_with(|| {
        let has_ended =
            stored.key.kind == Kind::Subscription && known.standing == Some(Standing::Ended);
        let may_lag = !known.is_fetched && snapshot.as_of < stored.as_of + LAG_MAX;
        let is_revival =
            snapshot.is_fetched && snapshot.in_progress && stored.terminal && !stored.ambiguous;
        match is_revival && (has_ended || may_lag) && snapshot.state.status != stored.state.status {
            true => Ordering::Less,
            false => Ordering::Equal,
        }
    })
}

fn compare_known<T: Ord>(one: Option<T>, other: Option<T>) -> Ordering {
    one.zip(other).map_or(Ordering::Equal, |(one, other)| one.cmp(&other))
}

#[derive(Clone, Copy)]
struct Sighting {
    created_at: Option<Timestamp>,
    as_of: Timestamp,
}

impl Sighting {
    /// Whether this is a newer object than the one that was `deleted`.
    fn is_made_after(self, deleted: Self) -> bool {
        self.as_of >= deleted.as_of && self.created_at > deleted.created_at.or(Some(deleted.as_of))
    }
}

/// Applies `incoming`. If it ties with the row, `tied` must hold those of the row's `tied_events`
/// whose payloads can still be read.
pub fn advance<'a>(
    rules: &dyn Rules,
    key: &Key,
    stored: Option<&Object>,
    incoming: Candidate<'a>,
    tied: &[Candidate<'a>],
) -> Guarded<'a> {
    let snapshot = incoming.snapshot;
    let before = stored;
    // This comes first, so that whichever snapshot wins has it to carry over.
    let mut stored = stored.cloned();
    let has_news = stored.as_mut().is_some_and(|row| rules.absorb(snapshot, &mut row.state));
    let has_learnt = stored.as_mut().is_some_and(|row| learn(rules, row, snapshot));
    let mut guarded = match (stored.as_ref().map(|row| rank(snapshot, row)), stored) {
        (Some(Ordering::Less), Some(object)) => Guarded { object, winner: None, stale: true },
        (Some(Ordering::Equal), Some(object)) if snapshot.extent == Extent::Partial => {
            Guarded { object, winner: None, stale: true }
        }
        (Some(Ordering::Equal), Some(stored)) => resolve_tie(rules, &stored, incoming, tied),
        (_, stored) => {
            let mut object = row_from(rules, key, stored.as_ref(), snapshot);
            object.guard_state.tied_events = vec![incoming.event_row];
            Guarded { object, winner: Some(snapshot), stale: false }
        }
    };
    // These hold whichever snapshot wins.
    guarded.stale &= !has_learnt;
    guarded.object.ambiguous |= guarded.object.state.unclear;
    keep_what_is_known(&mut guarded.object, before, snapshot);
    let Object { guard_state, terminal, state, .. } = &mut guarded.object;
    if has_news {
        (*terminal, guarded.stale) = (*terminal || !snapshot.in_progress, false);
    }
    guard_state.created_at = guard_state.created_at.max(snapshot.created_at);
    interpret(rules, &key.kind, state, guard_state);
    note_times(rules, guard_state, snapshot);
    guarded
}

/// Adds to a row the facts of a snapshot, and the fields that a partial one has and the row lacks.
/// Returns whether that changed it.
pub fn learn(rules: &dyn Rules, row: &mut Object, snapshot: &Snapshot) -> bool {
    let mut state = match snapshot.extent {
        Extent::Partial => row.state.completed_by(&snapshot.state),
        _ if snapshot.state.facts.is_empty() => return false,
        _ => row.state.clone(),
    };
    state.facts.merge(&snapshot.state.facts);
    rules.fold(&row.key.kind, &mut state);
    if state == row.state {
        return false;
    }
    let is_tied = row.ambiguous && !row.state.unclear;
    row.state = state;
    row.ambiguous = is_tied || row.is_unclear();
    interpret(rules, &row.key.kind, &row.state, &mut row.guard_state);
    true
}

/// Writes down, for SQL to read, what the provider makes of the state.
fn interpret(rules: &dyn Rules, kind: &Kind, state: &State, guard_state: &mut GuardState) {
    let as_last_known = (guard_state.last_known.as_ref())
        .map(|known| State { status: Some(known.status.clone()), ..state.clone() });
    let implied = rules.implied_statuses(kind, state.status.as_deref().unwrap_or_default());
    guard_state.implied_statuses = implied.iter().map(|status| String::from(*status)).collect();
    let known = as_last_known.as_ref().unwrap_or(state);
    (guard_state.standing, guard_state.signal) =
        (rules.standing(kind, known), rules.signal(kind, known));
}

/// Keeps the earliest sight of a refund as failed and of an order as paid, when payments failed, and any hold.
fn note_times(rules: &dyn Rules, guard_state: &mut GuardState, snapshot: &Snapshot) {
    if let Some(Money::Refund { returned: true, .. }) = snapshot.state.money {
        guard_state.returned_at = guard_state.returned_at.into_iter().chain([snapshot.as_of]).min();
    }
    guard_state.note_failures(snapshot.failed_at);
    guard_state.was_held |= rules.signal(&snapshot.kind, &snapshot.state) == Some(Signal::Held);
    let is_paid_bill =
        snapshot.state.bill.as_ref().is_some_and(|bill| bill.status == Some(BillStatus::Paid));
    if is_paid_bill || rules.standing(&snapshot.kind, &snapshot.state) == Some(Standing::Paid) {
        guard_state.paid_at = guard_state.paid_at.into_iter().chain(snapshot.captured_at).min();
    }
}

fn row_from(rules: &dyn Rules, key: &Key, stored: Option<&Object>, snapshot: &Snapshot) -> Object {
    let state = state_after(rules, stored, snapshot);
    let kept = stored.map(|stored| stored.guard_state.clone()).unwrap_or_default();
    Object {
        key: key.clone(),
        as_of: snapshot.as_of,
        version: stored.map_or(0, |stored| stored.version),
        ambiguous: snapshot.extent == Extent::Truncated || snapshot.is_misdated,
        terminal: !snapshot.in_progress || state.deleted || state.status != snapshot.state.status,
        state,
        guard_state: GuardState {
            sequence: snapshot.sequence,
            updated_at: snapshot.updated_at,
            is_misdated: snapshot.is_misdated,
            is_fetched: snapshot.is_fetched,
            evidence: Evidence { previous: None, ..snapshot.evidence.clone() },
            derived_from: snapshot.derived_from.clone(),
            lacks_fields: false,
            has_unknown_status: snapshot.has_unknown_status,
            ..kept
        },
    }
}

fn resolve_tie<'a>(
    rules: &dyn Rules,
    stored: &Object,
    incoming: Candidate<'a>,
    tied: &[Candidate<'a>],
) -> Guarded<'a> {
    let row_from = |snapshot| row_from(rules, &stored.key, Some(stored), snapshot);
    let tied_events = &stored.guard_state.tied_events;
    if tied_events.len() >= TIE_CANDIDATES_MAX {
        let object = Object { ambiguous: true, ..row_from(incoming.snapshot) };
        return Guarded { object, winner: Some(incoming.snapshot), stale: false };
    }

    let mut readable: Vec<Candidate<'a>> = tied.iter().copied().chain([incoming]).collect();
    readable.sort_by_key(|candidate| candidate.event_row);
    // Where retention or erasure has dropped payloads, the row stands in for those events.
    let has_gaps = tied.len() < tied_events.len();
    let stand_in = has_gaps.then(|| Snapshot {
        kind: stored.key.kind.clone(),
        state: stored.state.clone(),
        evidence: stored.guard_state.evidence.clone(),
        ..Snapshot::default()
    });
    let snapshots: Vec<&Snapshot> =
        readable.iter().map(|candidate| candidate.snapshot).chain(&stand_in).collect();

    // With gaps, hints still choose the likeliest winner, but cannot make the row certain.
    let last = possibly_last(&snapshots, if has_gaps { Trust::Certainties } else { Trust::Chains });
    let likeliest = if has_gaps { possibly_last(&snapshots, Trust::Hints) } else { last.clone() };
    let states: Vec<State> =
        last.iter().map(|&at| state_after(rules, Some(stored), snapshots[at])).collect();
    let winner =
        likeliest.iter().rev().find_map(|&at| readable.get(at)).map(|winner| winner.snapshot);
    let mut object = winner.map_or_else(|| stored.clone(), row_from);
    object.ambiguous = states.iter().any(|state| *state != states[0])
        || last.iter().all(|&at| snapshots[at].extent == Extent::Truncated)
        // The row stands in for its winner only, not for the events that were level with it.
        || has_gaps && stored.ambiguous
        || object.guard_state.is_misdated;
    object.guard_state.tied_events.push(incoming.event_row);
    object.guard_state.evidence.reversal = snapshots.iter().any(|one| one.evidence.reversal);
    let stale = object.state != state_after(rules, Some(stored), incoming.snapshot);
    Guarded { object, winner, stale }
}

/// The state that `snapshot` stands for, once its gaps are filled from the stored row.
pub fn state_after(rules: &dyn Rules, stored: Option<&Object>, snapshot: &Snapshot) -> State {
    let mut state = snapshot.state.clone();
    if let Some(row @ Object { state: known, .. }) = stored {
        match snapshot.extent {
            Extent::Whole => {}
            Extent::Partial if rank(snapshot, row).is_gt() => state = state.completed_by(known),
            Extent::Partial => state = known.completed_by(&state),
            Extent::Tombstone => state = State { deleted: true, ..known.clone() },
            // Absence from a truncated list proves nothing, so nobody loses access over it.
            Extent::Truncated => {
                let listed = |price: &Option<String>| {
                    snapshot.state.items.iter().any(|item| item.price_id == *price)
                };
                state
                    .items
                    .extend(known.items.iter().filter(|item| !listed(&item.price_id)).cloned());
                state.features.extend(known.features.iter().cloned());
            }
        }
        state.unknown.clone_from(&known.unknown);
        state.facts.merge(&snapshot.state.facts);
        state.facts.merge(&known.facts);
        rules.carry_over(snapshot, &mut state, known);
    }
    rules.fold(&snapshot.kind, &mut state);
    state.items.sort();
    state.features.sort();
    state.features.dedup();
    state
}

/// Whether the row would hold `state` already, if it had every field of today's format.
pub fn agrees(stored: &Object, state: &State) -> bool {
    match stored.guard_state.lacks_fields {
        true => only_adds_fields(&stored.state, state),
        false => stored.state == *state,
    }
}

/// Whether `state` is `stored`, apart from fields that `stored` lacks.
pub fn only_adds_fields(stored: &State, state: &State) -> bool {
    State { deleted: stored.deleted, ..stored.filled_from(state) } == *state
}

/// The row as today's release reads its `data`, given as `reread`. What only its event said, such
/// as a deletion, stays.
pub fn refreshed(rules: &dyn Rules, stored: &Object, reread: Option<&Snapshot>) -> Object {
    let mut object = stored.clone();
    match reread {
        Some(snapshot) => {
            object.state = state_after(rules, Some(stored), snapshot).filled_from(&stored.state);
            object.guard_state.created_at = stored.guard_state.created_at.max(snapshot.created_at);
            let is_believable = |at: &Timestamp| !dates::is_too_late(*at, stored.as_of);
            object.guard_state.updated_at = snapshot.updated_at.filter(is_believable);
            note_times(rules, &mut object.guard_state, snapshot);
            // Today's release may know the status, or may be the first to see that it does not.
            let mut before = stored.clone();
            before.guard_state.has_unknown_status = snapshot.has_unknown_status;
            object.guard_state.has_unknown_status = snapshot.has_unknown_status;
            object.ambiguous &= !stored.guard_state.has_unknown_status || object.state.unclear;
            keep_what_is_known(&mut object, Some(&before), snapshot);
        }
        None => object.guard_state.lacks_fields |= stored.guard_state.format < FORMAT,
    }
    interpret(rules, &object.key.kind, &object.state, &mut object.guard_state);
    object
}
