//! A subscription as one event showed it. [`history`](super::history) puts these in order.

use serde::Serialize;

use super::{Item, Key, Kind, Object, Rules, Snapshot, Standing, State, Timestamp};

/// A row of `sightings`.
#[derive(Clone, Debug, Serialize)]
pub struct Sighting {
    #[serde(flatten)]
    pub key: Key,
    pub at: Timestamp,
    event_row: i64,
    terms: Terms,
    standing: Option<Standing>,
    period_end: Option<Timestamp>,
    is_first: bool,
    serial: Option<String>,
    /// `None` unless the event says that it changed them.
    previous_terms: Option<Terms>,
    previous_standing: Option<Standing>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Terms {
    status: Option<String>,
    items: Vec<Item>,
    cancel_at: Option<Timestamp>,
    paused: Option<bool>,
}

impl From<&State> for Terms {
    fn from(state: &State) -> Self {
        let mut items = state.items.clone();
        items.sort();
        Self {
            status: state.status.clone(),
            items,
            cancel_at: state.cancel_at,
            paused: state.paused,
        }
    }
}

impl Sighting {
    pub fn of(rules: &dyn Rules, key: &Key, snapshot: &Snapshot, event_row: i64) -> Option<Self> {
        if key.kind != Kind::Subscription || snapshot.state.status.is_none() {
            return None;
        }
        let (terms, previous) = (Terms::from(&snapshot.state), snapshot.previous_state.as_deref());
        Some(Self {
            key: key.clone(),
            at: snapshot.as_of,
            event_row,
            // A status that we do not know neither begins nor ends a run of failure.
            standing: rules
                .standing(&key.kind, &snapshot.state)
                .filter(|_| !snapshot.has_unknown_status),
            period_end: snapshot.state.current_period_end,
            is_first: snapshot.evidence.first,
            serial: snapshot.evidence.serial.clone(),
            previous_terms: previous.map(Terms::from).filter(|previous| *previous != terms),
            previous_standing: previous.and_then(|state| rules.standing(&key.kind, state)),
            terms,
        })
    }

    /// For a row whose events can no longer be read. It is kept only if its time has no sighting.
    pub fn of_row(rules: &dyn Rules, row: &Object) -> Option<Self> {
        let snapshot = Snapshot {
            as_of: row.as_of,
            state: row.state.clone(),
            has_unknown_status: row.guard_state.has_unknown_status,
            ..Snapshot::default()
        };
        Self::of(rules, &row.key, &snapshot, 0)
    }
}
