//! An event as it is first stored: its envelope, and its payload still unread.

use super::Timestamp;

#[derive(Default)]
pub struct NewEvent {
    pub event_id: String,
    pub event_type: String,
    pub object_id: Option<String>,
    pub occurred_at: Option<Timestamp>,
    pub fingerprint: Option<String>,
    pub payload: Option<String>,
    /// Why there is no payload.
    pub unreadable: Option<String>,
}
