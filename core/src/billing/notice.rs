//! What the announcer has to look at. `access/announcements.sql` says what it does with them.

use serde::Serialize;

use super::{Origin, Timestamp};

/// A row of `notices`.
#[derive(Clone, Debug, Serialize)]
pub struct Notice {
    pub source: String,
    /// That of a claim, `line_items` for an order whose lines have come, or `shop_order` with its number.
    pub kind: &'static str,
    pub id: String,
    pub became_paid: bool,
    /// `None` if the change is only to be remembered.
    #[serde(flatten)]
    pub event: Option<NoticedEvent>,
}

#[derive(Clone, Debug, Serialize)]
pub struct NoticedEvent {
    pub origin: Origin,
    pub event_id: String,
    pub occurred_at: Timestamp,
}
