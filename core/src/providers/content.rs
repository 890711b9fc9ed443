//! What a provider finds in one event's payload.

use serde::{Deserialize, Serialize};

use crate::billing::{Kind, Snapshot, Timestamp};

#[derive(Debug, Default)]
pub struct EventContent {
    pub livemode: Option<bool>,
    pub account: Account,
    /// The object that the event is about comes first.
    pub snapshots: Vec<Snapshot>,
    /// Set for a thin event, which names an object without describing it.
    pub pointer: Option<Pointer>,
    pub twin: Option<Twin>,
    /// At an app store: when its user chose to buy. Somebody who does so after their erasure has come back.
    pub bought_at: Option<Timestamp>,
}

/// Whom and what an event is about. It is known even of an event that cannot be applied.
#[derive(Debug, Default)]
pub struct Lineage {
    /// Of the object that its envelope names.
    pub kind: Kind,
    /// What that object hangs from. Two customers are two ids of one customer.
    pub parents: Vec<(Kind, String)>,
    /// For an event that lists several people, each id of each. Erasing any of them drops its payload.
    pub listed_customers: Vec<String>,
}

/// The kind of a payment's second name, where its refunds know only that.
pub const PAYMENT_REFERENCE: &str = "payment_reference";

impl Lineage {
    pub fn new<const N: usize>(kind: Option<&str>, parents: [(Kind, Option<String>); N]) -> Self {
        let parents = parents.into_iter().filter_map(|(kind, id)| Some((kind, id?))).collect();
        Self { kind: kind.unwrap_or_default().into(), parents, listed_customers: Vec::new() }
    }
}

/// A connected account. The default is the source's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    #[serde(rename = "account")]
    pub id: String,
    /// What the API wants to be told when acting for it, if more than its id.
    pub context: Option<String>,
}

impl Account {
    pub fn is_connected(&self) -> bool {
        !self.id.is_empty()
    }
}

/// An object to fetch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pointer {
    pub id: String,
    pub kind: Option<Kind>,
    pub path: Option<String>,
}

/// The same change, as another event may report it.
#[derive(Debug)]
pub struct Twin {
    /// Only one of the pair knows the other's id.
    pub event_id: Option<String>,
    pub event_type: String,
    /// Its id is not known, but it is sure to be in the processor's list of events.
    pub is_listed: bool,
}
