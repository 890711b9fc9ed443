//! The version guard: what an object's row becomes when one more snapshot of it arrives.

use std::cmp::Ordering;

use super::tie::possibly_last;
use super::{Extent, Key, Memory, Money, Object, Snapshot, State, TIE_CANDIDATES_MAX};

/// A snapshot and the `events.id` that brought it, which is also its order of arrival.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub event_row: i64,
    pub snapshot: &'a Snapshot,
}

pub struct Step<'a> {
    /// The new row, with its version not yet raised.
    pub object: Object,
    /// The snapshot whose `data` the row now holds, if that is another than before.
    pub winner: Option<&'a Snapshot>,
    /// The row holds something newer than the incoming snapshot.
    pub stale: bool,
}

/// How a snapshot ranks against the stored row. A deletion outranks everything else.
pub fn rank(snapshot: &Snapshot, stored: &Object) -> Ordering {
    let sequences = snapshot.sequence.zip(stored.memory.sequence);
    (snapshot.state.deleted.cmp(&stored.state.deleted))
        .then(sequences.map_or(Ordering::Equal, |(incoming, stored)| incoming.cmp(&stored)))
        .then(snapshot.as_of.cmp(&stored.as_of))
}

/// Applies `incoming`. If it ties with the row, `rivals` must hold those of the row's
/// `tied_events` whose payloads can still be read.
pub fn advance<'a>(
    key: &Key,
    stored: Option<&Object>,
    incoming: Candidate<'a>,
    rivals: &[Candidate<'a>],
) -> Step<'a> {
    let snapshot = incoming.snapshot;
    let mut step = match stored.map(|stored| (rank(snapshot, stored), stored)) {
        Some((Ordering::Less, stored)) => {
            Step { object: stored.clone(), winner: None, stale: true }
        }
        Some((Ordering::Equal, stored)) => break_tie(stored, incoming, rivals),
        Some((Ordering::Greater, _)) | None => {
            let mut object = row_from(key, stored, snapshot);
            object.memory.tied_events = vec![incoming.event_row];
            Step { object, winner: Some(snapshot), stale: false }
        }
    };
    // These facts hold whichever snapshot wins.
    let object = &mut step.object;
    if keep_checkout_failure(&key.kind, &mut object.state, &snapshot.state) {
        (object.settled, step.stale) = (true, false);
    }
    if let Some(Money::Refund { returned: true, .. }) = snapshot.state.money {
        let earliest =
            object.memory.returned_at.map_or(snapshot.as_of, |at| at.min(snapshot.as_of));
        object.memory.returned_at = Some(earliest);
    }
    object.memory.created_at = object.memory.created_at.or(snapshot.created_at);
    step
}

fn row_from(key: &Key, stored: Option<&Object>, snapshot: &Snapshot) -> Object {
    let state = state_after(stored, snapshot);
    Object {
        key: key.clone(),
        as_of: snapshot.as_of,
        version: stored.map_or(0, |stored| stored.version),
        undecided: snapshot.extent == Extent::Truncated,
        settled: !snapshot.unsettled || state.deleted || state.status != snapshot.state.status,
        state,
        memory: Memory {
            sequence: snapshot.sequence,
            evidence: super::Evidence {
                previous: None,
                reversal: false,
                ..snapshot.evidence.clone()
            },
            ..stored.map(|stored| stored.memory.clone()).unwrap_or_default()
        },
    }
}

fn break_tie<'a>(stored: &Object, incoming: Candidate<'a>, rivals: &[Candidate<'a>]) -> Step<'a> {
    let tied_events = &stored.memory.tied_events;
    if tied_events.len() >= TIE_CANDIDATES_MAX {
        let object =
            Object { undecided: true, ..row_from(&stored.key, Some(stored), incoming.snapshot) };
        return Step { object, winner: Some(incoming.snapshot), stale: false };
    }

    let mut readable: Vec<Candidate<'a>> = rivals.iter().copied().chain([incoming]).collect();
    readable.sort_by_key(|candidate| candidate.event_row);
    let forgotten = rivals.len() < tied_events.len();
    let stand_in = forgotten.then(|| Snapshot {
        state: stored.state.clone(),
        evidence: stored.memory.evidence.clone(),
        ..Snapshot::default()
    });
    let snapshots: Vec<&Snapshot> =
        readable.iter().map(|candidate| candidate.snapshot).chain(&stand_in).collect();

    let last = possibly_last(&snapshots);
    let states: Vec<State> =
        last.iter().map(|&at| state_after(Some(stored), snapshots[at])).collect();
    let winner = last.iter().rev().find_map(|&at| readable.get(at)).map(|winner| winner.snapshot);
    let mut object = match winner {
        Some(winner) => row_from(&stored.key, Some(stored), winner),
        None => stored.clone(),
    };
    object.undecided = states.iter().any(|state| *state != states[0])
        || last.iter().all(|&at| snapshots[at].extent == Extent::Truncated)
        // The stand-in speaks for one forgotten candidate, not for those it was tied with.
        || forgotten && stored.undecided;
    object.memory.tied_events.push(incoming.event_row);
    let stale = object.state != state_after(Some(stored), incoming.snapshot);
    Step { object, winner, stale }
}

/// The state that `snapshot` stands for, once its gaps are filled from the stored row.
pub fn state_after(stored: Option<&Object>, snapshot: &Snapshot) -> State {
    let mut state = snapshot.state.clone();
    if let Some(Object { state: known, .. }) = stored {
        match snapshot.extent {
            Extent::Whole => {}
            Extent::Tombstone => state = State { deleted: true, ..known.clone() },
            // Absence from a truncated list proves nothing, so nobody loses access over it.
            Extent::Truncated => {
                let listed = |price: &Option<String>| {
                    snapshot.state.items.iter().any(|item| item.price_id == *price)
                };
                state
                    .items
                    .extend(known.items.iter().filter(|item| !listed(&item.price_id)).cloned());
            }
        }
        keep_checkout_failure(&snapshot.kind, &mut state, known);
        keep_known_release(&mut state, known, snapshot.unclear_release);
    }
    state.items.sort();
    state
}

/// Only an event's type says that a checkout failed; the object goes on saying `processing`.
fn keep_checkout_failure(kind: &str, state: &mut State, other: &State) -> bool {
    let applies = kind == "checkout"
        && state.status.as_deref() == Some("processing")
        && other.status.as_deref() == Some("failed");
    if applies {
        state.status.clone_from(&other.status);
    }
    applies
}

/// A fetch is rendered in our API version, which need not be the one that released the money.
fn keep_known_release(state: &mut State, known: &State, unclear: i64) {
    if let Some(Money::Payment { refunded, released, .. }) = &mut state.money
        && let Some(Money::Payment { refunded: known_refunded, released: known_released, .. }) =
            known.money
        && unclear > 0
        && unclear == known_released
    {
        *released = unclear;
        if *refunded >= known_refunded + unclear {
            *refunded -= unclear;
        }
    }
}
