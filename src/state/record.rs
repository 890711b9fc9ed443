//! What an event did, as it is kept in `events.record`. The view `event_changes` reads it, for timelines
//! and for the messages that a later recipient is owed. This is a stored format.

use std::ops::Not;

use serde::Serialize;

use crate::billing::{Change, Kind, Object};

#[derive(Serialize)]
pub struct Record<'a> {
    pub livemode: bool,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub account: &'a str,
    /// Its own object comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<Changed<'a>>,
    /// Each handler that ran in its transaction, with the message's type.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<(&'a str, &'a str)>,
}

#[derive(Serialize)]
pub struct Changed<'a> {
    kind: &'a Kind,
    id: &'a str,
    version: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    previous_status: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    became: &'a [String],
    #[serde(skip_serializing_if = "Not::not")]
    changed: bool,
    #[serde(skip_serializing_if = "Not::not")]
    first_time: bool,
    #[serde(skip_serializing_if = "Not::not")]
    stale: bool,
}

impl<'a> Changed<'a> {
    pub fn new(Object { key, version, .. }: &'a Object, change: &'a Change) -> Self {
        let Change { changed, first_time, stale, ref became, ref previous_status, .. } = *change;
        let (kind, id, previous_status) = (&key.kind, &*key.id, previous_status.as_deref());
        Self { kind, id, version: *version, previous_status, became, changed, first_time, stale }
    }
}
