//! One object, as one event reports it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::kind::Kind;
use super::state::{State, is_default};
use super::time::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub kind: Kind,
    pub id: String,
    pub as_of: Timestamp,
    /// It was dated in the future, so `as_of` is only when it arrived.
    pub is_misdated: bool,
    /// It was read from the API, so `as_of` is only when that answered.
    pub is_fetched: bool,
    /// The processor's own version number, where it has one. It outranks `as_of`.
    pub sequence: Option<i64>,
    pub created_at: Option<Timestamp>,
    /// When the object itself says that it last changed. A fetched one is dated by its reply, so
    /// this is what shows a reply to be out of date.
    pub updated_at: Option<Timestamp>,
    pub state: State,
    pub extent: Extent,
    /// Its status, or that of the object which it is derived from, is not one that the provider lists.
    pub has_unknown_status: bool,
    /// The processor may yet change it without anybody acting on it, so sweeps check it again.
    pub in_progress: bool,
    /// When a payment was captured or an order paid, where the snapshot or its event says so.
    pub captured_at: Option<Timestamp>,
    /// When a payment's `refunded` last grew, where it says so.
    pub refunded_at: Option<Timestamp>,
    /// When the payment of an invoice or a checkout failed, where the snapshot or its event says so.
    pub failed_at: Option<Timestamp>,
    /// The kind of the object from which we derived it. Only that object's changes are announced.
    pub derived_from: Option<Kind>,
    /// A subscription just before the event, where the event says so.
    pub previous_state: Option<Box<State>>,
    pub evidence: Evidence,
    /// Whatever the provider's reader wants to tell its own `Rules`. It is not stored.
    pub notes: Map<String, Value>,
    /// The processor's object as compact JSON with sorted keys, so equal objects are equal text.
    /// A batch of parsed ones would be ten times the size.
    pub data: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Extent {
    #[default]
    Whole,
    /// Its item list was cut short, or it has no time of its own.
    Truncated,
    /// It says nothing but that the object was deleted.
    Tombstone,
    /// It has some facts and some fields, and says nothing about the others.
    Partial,
}

impl Snapshot {
    /// The same object as another kind, as when an order is also an invoice and a payment.
    pub fn as_kind(&self, kind: Kind, id: String, state: State) -> Self {
        let derived_from = Some(self.kind.clone());
        Self { kind, id, state, derived_from, in_progress: false, ..self.clone() }
    }

    /// What it tells about another object. Having no time, that never outranks the object's own snapshots.
    pub fn about_other(&self, kind: Kind, id: String, state: State) -> Self {
        let (data, derived_from) = (json!({"id": id}).to_string(), Some(self.kind.clone()));
        Self { kind, id, state, data, derived_from, extent: Extent::Partial, ..Self::default() }
    }
}

/// What a provider can tell about a snapshot's place among others of the same timestamp.
///
/// This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// The event announces the object's creation.
    #[serde(skip_serializing_if = "is_default")]
    pub first: bool,
    /// Positions on one-way scales, such as a lifecycle or an attempt count. Null is off the scale.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Option<i64>>,
    /// A figure that nearly always grows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trend: Option<i64>,
    /// The event itself says that it went back on one of those scales.
    #[serde(skip_serializing_if = "is_default")]
    pub reversal: bool,
    /// The old values of the fields that this event changed.
    #[serde(skip)]
    pub previous: Option<Value>,
    /// Where the processor promises that ids sort by time, the event's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
}
