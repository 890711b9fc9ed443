//! The messages that processing an event yields.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{Key, Origin, Timestamp};

/// The types of tallyhook's own messages.
pub const ANNOUNCEMENTS: [&str; 16] = [
    "tallyhook.access.granted",
    "tallyhook.access.changed",
    "tallyhook.access.revoked",
    "tallyhook.payment.failed",
    "tallyhook.payment.recovered",
    "tallyhook.purchase.paid",
    "tallyhook.purchase.changed",
    "tallyhook.shop_order.pending",
    "tallyhook.shop_order.authorized",
    "tallyhook.shop_order.paid",
    "tallyhook.shop_order.failed",
    "tallyhook.shop_order.refunded",
    "tallyhook.shop_order.disputed",
    "tallyhook.shop_order.changed",
    "tallyhook.alert.raised",
    "tallyhook.alert.cleared",
];

/// What a handler or a destination is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Derived from the source, event id, object and type, so a retry repeats it.
    pub id: String,
    /// The processor's own event type, `changed.<kind>`, `became.<kind>.<status>`, or one that
    /// begins with `tallyhook.`.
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
    /// The application's id for the user whose object it is, if that is known.
    #[serde(default)]
    pub user_id: Option<String>,
    /// The id of the message that `rerun` repeats with this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<String>,
    /// The stored state after the event. Null if the event concerns no stored object.
    pub object: Value,
    /// The event as sent. `None` once erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<Box<RawValue>>,
}

impl Message {
    /// What every message is made from, in SQL too.
    #[doc(hidden)]
    pub fn blank() -> Self {
        Self {
            id: String::new(),
            r#type: String::new(),
            source: String::new(),
            account: None,
            livemode: true,
            event_id: String::new(),
            origin: Origin::Clock,
            occurred_at: Timestamp::UNIX_EPOCH,
            stale: false,
            previous_status: None,
            first_time: false,
            preexisting: false,
            user_id: None,
            rerun_of: None,
            object: Value::Null,
            payload: None,
        }
    }

    #[doc(hidden)]
    pub fn object_key(&self) -> Option<Key> {
        Some(Key {
            source: self.source.clone(),
            account: self.account.clone().unwrap_or_default(),
            livemode: self.livemode,
            kind: self.object["kind"].as_str()?.into(),
            id: self.object["id"].as_str()?.into(),
        })
    }
}

pub fn message_id(source: &str, event_id: &str, object_id: &str, message_type: &str) -> String {
    let hash = Sha256::digest([source, event_id, object_id, message_type].join("\0"));
    format!("msg_{}", hex::encode(&hash[..16]))
}
