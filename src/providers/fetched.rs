//! The payload of a `fetched` event: an object read from the API, and when it was read.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Account, Api, Reading, Unreadable};
use crate::billing::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Somebody asked for this one object.
    Fetch,
    Sweep,
    Backfill,
}

/// This is a stored format, and what a message's `payload` shows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fetched {
    pub reason: Reason,
    pub account: Option<String>,
    pub livemode: bool,
    /// The start of the request by the processor's clock, rounded down to the second.
    pub as_of: Timestamp,
    /// The object may show changes made up to this time.
    pub read_by: Timestamp,
    pub object: Value,
}

impl Fetched {
    pub fn read(self, api: &dyn Api) -> Result<Reading, Unreadable> {
        Ok(Reading {
            livemode: Some(self.livemode),
            account: Account { id: self.account.unwrap_or_default(), context: None },
            snapshots: api.read_object(self.object, self.as_of)?,
            ..Reading::default()
        })
    }
}
