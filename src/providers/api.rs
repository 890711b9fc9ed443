//! A processor's read API, described as data. [`super::Client`] does the calling.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Account, Pointer, Unreadable};
use crate::billing::{Snapshot, Timestamp};

/// A path and query that list things newest first, as `{"data": […]}`.
pub type Listing = String;

pub struct Page {
    pub items: Vec<Box<RawValue>>,
    pub has_more: bool,
}

pub trait Api: Send + Sync {
    /// The mode that a key's prefix gives away.
    fn livemode(&self, key: &str) -> Option<bool>;

    fn default_url(&self, livemode: bool) -> &'static str;

    /// The default pace, which leaves the user's application most of the processor's limit.
    fn requests_per_second(&self) -> f64;

    /// The pinned version, and the account to act for.
    fn headers(&self, account: &Account) -> Vec<(&'static str, String)>;

    /// Overrides the usual rule, which retries on 409, 429 and 5xx.
    fn should_retry(
        &self,
        _status: StatusCode,
        _headers: &HeaderMap,
        _error: &Value,
    ) -> Option<bool> {
        None
    }

    /// Whether an error says that a connected account has been disconnected.
    fn is_account_gone(&self, _error: &Value) -> bool {
        false
    }

    /// The reads that it allows in 30 days, given the payments made in them.
    fn allowance(&self, _payments: i64) -> Option<i64> {
        None
    }

    /// The query parameter that continues a listing after an id.
    fn cursor_parameter(&self) -> &'static str;

    /// The path of the flag, in a page, that says that there is another.
    fn has_more_path(&self) -> &'static str;

    fn event_retention(&self) -> Duration;

    fn events(&self, from: Timestamp, to: Timestamp) -> Listing;

    /// Subscriptions of every status.
    fn subscriptions(&self) -> Listing;

    /// Every kind. Refunds come before payments, since they know better when their money moved.
    fn everything(&self) -> Vec<Listing>;

    /// The path at which to read one object, if there is one.
    fn locate(&self, pointer: &Pointer) -> Option<String>;

    /// Takes the object out of the reply to [`Api::locate`]. Null if it holds none.
    fn unwrap(&self, reply: Value) -> Value {
        reply
    }

    /// If the object embeds a list that was cut short: the list's key, and where to read it whole.
    fn truncated_list(&self, _object: &Value) -> Option<(&'static str, Listing)> {
        None
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable>;
}

/// An id as one path segment or query value. It can never change which path is called.
pub fn escaped(id: &str) -> Option<String> {
    let encoded: String = url::form_urlencoded::byte_serialize(id.as_bytes()).collect();
    (!matches!(id, "" | "." | "..")).then(|| encoded.replace('+', "%20"))
}
