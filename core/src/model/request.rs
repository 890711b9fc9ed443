//! A call to a fake API, and the objects that it answers from.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::billing::Timestamp;

pub type Period = RangeInclusive<Timestamp>;
pub type Reply = Result<Value, StatusCode>;
pub const ALWAYS: Period = Timestamp::MIN_UTC..=Timestamp::MAX_UTC;
/// Shorter than is asked for, where an API may do that, so that a small account has several pages.
pub const PAGE_SIZE: usize = 15;

/// An account's objects, by collection. Each of `events` has an `id` and a `body`.
pub trait Shelves {
    fn one(&self, collection: &str, id: &str) -> Option<Value>;

    /// Newest first, and how many there are in all.
    fn page(&self, collection: &str, made: Period, skip: usize, size: usize)
    -> (Vec<Value>, usize);

    fn found(&self, collection: &str, id: &str) -> Reply {
        self.one(collection, &id.replace("%3A", ":")).ok_or(StatusCode::NOT_FOUND)
    }
}

pub struct Request<'a> {
    pub path: &'a str,
    pub parameters: &'a HashMap<String, String>,
    pub body: &'a Value,
    pub authorization: &'a str,
    /// The one that is valid.
    pub key: &'a str,
    /// How many calls there have been.
    pub number: usize,
}

impl Request<'_> {
    pub fn number(&self, parameter: &str) -> Option<usize> {
        self.parameters.get(parameter)?.parse().ok()
    }

    /// From two parameters, in RFC 3339 or in Unix seconds.
    pub fn period(&self, from: &str, to: &str) -> Period {
        let time = |name: &str| {
            let text = self.parameters.get(name)?;
            text.parse().ok().or_else(|| Timestamp::from_timestamp(text.parse().ok()?, 0))
        };
        time(from).unwrap_or(*ALWAYS.start())..=time(to).unwrap_or(*ALWAYS.end())
    }

    pub fn require_bearer(&self, token: &str) -> Result<(), StatusCode> {
        (self.authorization == format!("Bearer {token}"))
            .then_some(())
            .ok_or(StatusCode::UNAUTHORIZED)
    }

    pub fn require_basic(&self) -> Result<(), StatusCode> {
        let pair = STANDARD.encode(format!("rzp_test_sample:{}", self.key));
        (self.authorization == format!("Basic {pair}"))
            .then_some(())
            .ok_or(StatusCode::UNAUTHORIZED)
    }
}
