//! The neutral description of an object, as a processor reported it and as we hold it.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use serde_with::skip_serializing_none;

use super::Evidence;

pub type Timestamp = DateTime<Utc>;

/// The kinds that have a relation of their own.
#[rustfmt::skip]
pub const TYPED_KINDS: [&str; 10] = [
    "customer", "product", "price", "subscription", "invoice", "payment", "payment_intent", "refund",
    "dispute", "checkout",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub source: String,
    /// Empty for the source's own account.
    pub account: String,
    pub livemode: bool,
    pub kind: String,
    pub id: String,
}

/// All that we derive from a snapshot. Two snapshots agree when their states are equal.
///
/// This is a stored format: the SQL views read its field names.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub status: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deleted: bool,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub metadata: Map<String, Value>,
    pub customer_id: Option<String>,
    pub subscription_id: Option<String>,
    pub payment_id: Option<String>,
    pub payment_intent_id: Option<String>,
    pub product_id: Option<String>,
    pub email: Option<String>,
    pub name: Option<String>,
    pub active: Option<bool>,
    pub currency: Option<String>,
    pub amount: Option<i64>,
    pub unit_amount: Option<i64>,
    pub amount_captured: Option<i64>,
    pub amount_due: Option<i64>,
    pub amount_paid: Option<i64>,
    pub attempt_count: Option<i64>,
    pub next_attempt_at: Option<Timestamp>,
    pub failure_code: Option<String>,
    pub current_period_start: Option<Timestamp>,
    pub current_period_end: Option<Timestamp>,
    pub cancel_at_period_end: Option<bool>,
    pub trial_end: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub mode: Option<String>,
    pub reference: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<Item>,
    pub money: Option<Money>,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl State {
    /// Drops what `tallyhook.scrub` drops.
    pub fn erase(&mut self) {
        (self.email, self.name, self.reference) = (None, None, None);
        self.metadata.clear();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Item {
    pub price_id: Option<String>,
    pub product_id: Option<String>,
    pub quantity: Option<i64>,
}

/// An object's part in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Money {
    Payment {
        captured: i64,
        /// What the payment itself says was given back, `released` excluded.
        refunded: i64,
        /// The uncaptured part of an authorisation, where it is reported as if it were a refund.
        released: i64,
    },
    Refund {
        amount: i64,
        /// Failed or canceled: the merchant has the money again.
        returned: bool,
    },
    Movements(Vec<Movement>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Movement {
    pub kind: EntryKind,
    /// Positive towards the merchant.
    pub amount: i64,
    pub currency: String,
    pub at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    Payment,
    Refund,
    Dispute,
    DisputeFee,
}

/// One object as one event reports it.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub kind: String,
    pub id: String,
    pub as_of: Timestamp,
    /// The processor's own version number, where it has one. It outranks `as_of`.
    pub sequence: Option<i64>,
    pub created_at: Option<Timestamp>,
    pub state: State,
    pub extent: Extent,
    /// Whether it may yet change without anybody acting on it.
    pub unsettled: bool,
    /// When a payment was captured, where the snapshot or its event says so.
    pub captured_at: Option<Timestamp>,
    /// An uncaptured amount that may or may not be part of the payment's `refunded`.
    pub unclear_release: i64,
    pub evidence: Evidence,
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
}

/// A row of `stored_objects`, without its `data`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    #[serde(flatten)]
    pub key: Key,
    pub as_of: Timestamp,
    pub version: i64,
    pub undecided: bool,
    pub settled: bool,
    pub state: State,
    pub memory: Memory,
}

/// What the guard keeps between events. This is a stored format.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub created_at: Option<Timestamp>,
    pub sequence: Option<i64>,
    /// The `events.id` of each candidate at `as_of`.
    pub tied_events: Vec<i64>,
    /// The winner's, for a tie that comes after its payload is gone.
    #[serde(skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    pub data_hash: Option<u32>,
    /// Every status that the row has had.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statuses: Vec<String>,
    /// Imported without messages: an event up to this time is still owed its own.
    pub silent_until: Option<Timestamp>,
    /// The earliest sight of a refund as failed.
    pub returned_at: Option<Timestamp>,
}

impl Object {
    /// The object as messages and the API show it: the columns of its view, less `data`.
    pub fn describe(&self, uncertain: bool) -> Value {
        let (key, state) = (&self.key, &self.state);
        let mut described = json!({
            "kind": key.kind, "id": key.id, "version": self.version, "as_of": self.as_of,
            "status": state.status, "uncertain": uncertain, "deleted": state.deleted,
            "metadata": state.metadata,
        });
        let mut columns = json!(state);
        for &column in typed_columns(&key.kind) {
            described[column] = columns[column].take();
        }
        if key.kind == "subscription" {
            described["items"] = json!(state.items);
        }
        described
    }
}

#[rustfmt::skip]
fn typed_columns(kind: &str) -> &'static [&'static str] {
    match kind {
        "customer" => &["email", "name"],
        "product" => &["name", "active"],
        "price" => &["product_id", "unit_amount", "currency", "active"],
        "subscription" => &[
            "customer_id", "current_period_start", "current_period_end", "cancel_at_period_end",
            "trial_end", "ended_at",
        ],
        "invoice" => &[
            "customer_id", "subscription_id", "currency", "amount_due", "amount_paid",
            "attempt_count", "next_attempt_at",
        ],
        "payment" => &[
            "customer_id", "currency", "amount", "amount_captured", "failure_code",
            "payment_intent_id",
        ],
        "payment_intent" => &["customer_id", "currency", "amount"],
        "refund" | "dispute" => &["payment_id", "currency", "amount"],
        "checkout" => &["customer_id", "subscription_id", "payment_intent_id", "mode", "reference"],
        _ => &["customer_id"],
    }
}
