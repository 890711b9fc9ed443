//! One object as we hold it: a row of `stored_objects`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::kind::Kind;
use super::signal::Signal;
use super::snapshot::Evidence;
use super::standing::Standing;
use super::state::{State, is_default};
use super::time::Timestamp;

/// Rises when a release derives anything new from the same events. Rows of an older format are
/// rebuilt, and rows of a newer one are left alone.
pub const FORMAT: i16 = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub source: String,
    /// Empty for the source's own account.
    pub account: String,
    pub livemode: bool,
    pub kind: Kind,
    pub id: String,
}

/// The row without its `data`. The serialized names are those of the columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    #[serde(flatten)]
    pub key: Key,
    pub as_of: Timestamp,
    pub version: i64,
    /// A tie that the evidence does not decide, or a truncated snapshot.
    #[serde(rename = "undecided")]
    pub ambiguous: bool,
    /// It will not change unless somebody acts on it, so sweeps pass over it.
    #[serde(rename = "settled")]
    pub terminal: bool,
    pub state: State,
    #[serde(rename = "memory")]
    pub guard_state: GuardState,
}

/// What the version guard keeps between events. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GuardState {
    /// Format 1 drops the fields that it does not know, so a row that it wrote has no number.
    #[serde(default = "first_format")]
    pub format: i16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<i64>,
    /// These three are the winning snapshot's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub is_misdated: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_fetched: bool,
    /// The `events.id` of each event that reported the object at `as_of`.
    pub tied_events: Vec<i64>,
    /// The winner's, for a tie that comes after its payload is gone.
    #[serde(skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    /// Of the row's `data`, which is too large to load for each comparison.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_digest: Option<String>,
    /// Every status that has been announced for the row.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statuses: Vec<String>,
    /// The row was imported without messages. An event from up to this time still sends its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub silent_until: Option<Timestamp>,
    /// The earliest sight of a refund as failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returned_at: Option<Timestamp>,
    /// The first and the last time at which its payment is said to have failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failures: Option<[Timestamp; 2]>,
    /// The earliest time at which an order or an invoice is said to have been paid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paid_at: Option<Timestamp>,
    /// What the provider makes of the row's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<Standing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<Signal>,
    /// Some snapshot has shown its money as held.
    #[serde(skip_serializing_if = "is_default")]
    pub was_held: bool,
    /// The row's status is not one that its provider lists.
    #[serde(skip_serializing_if = "is_default")]
    pub has_unknown_status: bool,
    /// While that is so, the newest status that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_known: Option<KnownStatus>,
    /// The statuses that its own proves it to have been through, for `catch_up`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub implied_statuses: Vec<String>,
    /// The kind of the object from which it was derived, if it has no snapshot of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub derived_from: Option<Kind>,
    /// The row is from an older format and had been erased, so newer fields could not be derived.
    /// The next snapshot fills them in, and that is not a change.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_fields: bool,
    /// Fields that a later release wrote. They are kept as they are.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// Whether it is an order whose lines, or some of them, only the API can tell.
pub fn lacks_lines(kind: &Kind, state: &State, standing: Option<Standing>) -> bool {
    standing.is_some() && (*kind == Kind::Checkout || *kind == Kind::Invoice && state.more_lines)
}

/// Half of a SHA-256, which no two texts share by chance or by design.
pub fn digest(data: &str) -> String {
    hex::encode(&Sha256::digest(data)[..16])
}

fn first_format() -> i16 {
    1
}

impl Default for GuardState {
    fn default() -> Self {
        Self {
            format: FORMAT,
            created_at: None,
            sequence: None,
            updated_at: None,
            is_misdated: false,
            is_fetched: false,
            tied_events: Vec::new(),
            evidence: Evidence::default(),
            data_digest: None,
            statuses: Vec::new(),
            silent_until: None,
            returned_at: None,
            failures: None,
            paid_at: None,
            standing: None,
            signal: None,
            was_held: false,
            has_unknown_status: false,
            last_known: None,
            implied_statuses: Vec::new(),
            derived_from: None,
            lacks_fields: false,
            unknown: Map::new(),
        }
    }
}

impl GuardState {
    pub fn note_failures(&mut self, times: impl IntoIterator<Item = Timestamp>) {
        for at in times {
            let [first, last] = self.failures.unwrap_or([at; 2]);
            self.failures = Some([first.min(at), last.max(at)]);
        }
    }
}

/// A status that its provider lists, and when it held. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownStatus {
    pub status: String,
    pub as_of: Timestamp,
}

impl Object {
    /// Whether it is uncertain for a reason that reading it again would not remove.
    pub fn is_unclear(&self) -> bool {
        self.state.unclear || self.guard_state.has_unknown_status
    }

    /// The object as messages and the API show it: the columns of its view, less `data`.
    /// `tallyhook.joined_columns` has those that depend on other rows.
    pub fn describe(&self) -> Value {
        let (key, state) = (&self.key, &self.state);
        let mut described = json!({
            "kind": key.kind, "id": key.id, "version": self.version, "as_of": self.as_of,
            "status": state.status, "uncertain": self.ambiguous, "deleted": state.deleted,
            "metadata": state.metadata, "created_at": self.guard_state.created_at,
        });
        let mut columns = json!(state);
        for &column in key.kind.columns() {
            described[column] = columns[column].take();
        }
        if key.kind == Kind::Subscription {
            described["items"] = json!(state.items);
        }
        described
    }
}

impl Key {
    pub const LINES_SUFFIX: &str = "/line_items";

    /// Where this order's fetched lines are stored.
    pub fn of_lines(&self) -> Self {
        Self { kind: Kind::lines(), id: self.id.clone() + Self::LINES_SUFFIX, ..self.clone() }
    }

    pub fn identity(&self) -> super::Identity<'_> {
        super::Identity::new(&self.kind, &self.id)
    }
}
