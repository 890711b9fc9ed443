//! The messages that processing an event yields.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::guard::Step;
use super::{Object, Snapshot, Timestamp};

/// How an event reached us.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The processor sent it.
    Webhook,
    /// The event sweep found it in the processor's event list.
    Recovered,
    /// It holds an object that was read from the processor's API.
    Fetched,
}

impl Origin {
    /// The name that messages and SQL use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Webhook => "webhook",
            Self::Recovered => "recovered",
            Self::Fetched => "fetched",
        }
    }
}

/// What a handler or a destination is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Derived from the source, event id, object and type, so a retry repeats it.
    pub id: String,
    /// The processor's own event type, `changed.<kind>` or `became.<kind>.<status>`.
    pub r#type: String,
    /// The configured source.
    pub source: String,
    /// The connected account, if it is not the source's own.
    pub account: Option<String>,
    /// False for test data.
    pub livemode: bool,
    /// The processor's id for the event.
    pub event_id: String,
    /// How the event reached us.
    pub origin: Origin,
    /// When the processor says that it happened.
    pub occurred_at: Timestamp,
    /// Newer state than the event's was already stored.
    pub stale: bool,
    /// The stored status before the event.
    pub previous_status: Option<String>,
    /// The object was never seen in this status before.
    pub first_time: bool,
    /// The object was created before the source's `since`.
    pub preexisting: bool,
    /// The stored state after the event. Null if the event concerns no stored object.
    pub object: Value,
    /// The event as sent. `None` once erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<Box<RawValue>>,
}

pub fn message_id(source: &str, event_id: &str, object_id: &str, message_type: &str) -> String {
    let hash = Sha256::digest([source, event_id, object_id, message_type].join("\0"));
    format!("msg_{}", hex::encode(&hash[..16]))
}

/// What there is to tell about one object after one event.
#[derive(Debug, Default, PartialEq)]
pub struct News {
    pub changed: bool,
    pub became: bool,
    pub stale: bool,
    pub previous_status: Option<String>,
    pub first_time: bool,
}

/// Decides what is news, and records in the row that it was told. `other_data` says that the
/// processor's object changed, perhaps outside all that we derive from it.
pub fn announce(
    before: Option<&Object>,
    step: &mut Step,
    snapshot: &Snapshot,
    other_data: bool,
    origin: Origin,
) -> News {
    let after = &mut step.object;
    let changed = before.is_none_or(|before| {
        before.state != after.state || before.undecided != after.undecided || other_data
    });
    after.version += i64::from(changed);

    // A silent import told nobody, so an event that it overtook counts as the first sight.
    let overtaken = origin != Origin::Fetched && after.memory.silent_until >= Some(snapshot.as_of);
    let told = before.filter(|_| !overtaken);
    let previous_status = told.and_then(|told| told.state.status.clone());
    let status = after.state.status.as_ref();
    let became = status.is_some() && status != previous_status.as_ref() && !after.state.deleted;
    let unseen = status.filter(|status| !after.memory.statuses.contains(status)).cloned();
    let news = News {
        changed: changed || overtaken,
        became,
        stale: step.stale && !(overtaken && snapshot.state.status == after.state.status),
        previous_status,
        first_time: unseen.is_some() || told.is_none(),
    };
    after.memory.statuses.extend(unseen);
    if became || overtaken {
        after.memory.silent_until = None;
    }
    news
}

/// Whether a message type matches a pattern in which `*` stands for anything.
pub fn matches(pattern: &str, message_type: &str) -> bool {
    wildmatch::WildMatchPattern::<'*', '\0'>::new(pattern).matches(message_type)
}
