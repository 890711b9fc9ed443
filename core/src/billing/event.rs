//! An event: how it came, how it is first stored, and what came of it.

use serde::{Deserialize, Serialize};

use super::time::Timestamp;

/// Its envelope, and its payload still unread.
#[derive(Default)]
pub struct NewEvent {
    pub event_id: String,
    pub event_type: String,
    pub object_id: Option<String>,
    pub occurred_at: Option<Timestamp>,
    pub fingerprint: Option<String>,
    pub former_id: Option<FormerId>,
    pub payload: Option<String>,
    /// Why there is no payload.
    pub unreadable: Option<String>,
}

/// What is stored with an event's payload.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub event_type: &'a str,
    pub origin: Origin,
    pub received_at: Timestamp,
    /// The account whose event list held the event, should the event not name it.
    pub account: Option<&'a str>,
    /// The mode that its request told, should the event not say.
    pub livemode: Option<bool>,
}

/// The id under which an earlier release stored an event. Other events shared it.
#[derive(Debug)]
pub struct FormerId {
    pub event_id: String,
    /// Text in the payload that tells this event from those others.
    pub mark: String,
}

/// How an event reached us, or what else led to a message.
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
    /// A call such as `link_user` or `give_plan`.
    Sql,
    /// Time ran out, or a periodic check found something.
    Clock,
    /// `catch_up` sent the present state.
    CatchUp,
}

impl Origin {
    /// The name that messages and SQL use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Webhook => "webhook",
            Self::Recovered => "recovered",
            Self::Fetched => "fetched",
            Self::Sql => "sql",
            Self::Clock => "clock",
            Self::CatchUp => "catch_up",
        }
    }
}

/// What is known about an event whose origin is `Fetched`.
#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    pub reason: FetchReason,
    /// The object may show changes made up to this time.
    pub read_by: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FetchReason {
    /// Somebody asked for this one object.
    Fetch,
    Sweep,
    Backfill,
    /// Nothing was read. The object's status follows from its payment's.
    Inferred,
    /// The same, found by an import or a rebuild, and so no news.
    InferredOfPast,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Applied,
    /// Newer state was already stored.
    Stale,
    /// It holds no state and nobody wanted it, or it is of the other mode.
    Ignored,
}

impl Outcome {
    pub const ALL: [Self; 3] = [Self::Applied, Self::Stale, Self::Ignored];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Stale => "stale",
            Self::Ignored => "ignored",
        }
    }
}
