//! A call to a fake API, and its reply.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::billing::Timestamp;

pub type Period = RangeInclusive<Timestamp>;
pub type Reply = Result<Value, Refusal>;
pub const ALWAYS: Period = Timestamp::MIN_UTC..=Timestamp::MAX_UTC;
/// Shorter than is asked for, where an API may do that, so that a small account has several pages.
pub const PAGE_SIZE: usize = 15;
/// The one key that is for several accounts, where a processor has such keys.
pub const ORGANIZATION_KEY: &str = "sk_org_test_fake";

/// With the processor's code for it.
#[derive(Clone, Copy)]
pub struct Refusal(pub StatusCode, pub &'static str);

impl From<StatusCode> for Refusal {
    fn from(status: StatusCode) -> Self {
        Self(status, "refused")
    }
}

pub struct Request<'a> {
    pub path: &'a str,
    pub parameters: &'a HashMap<String, String>,
    pub body: &'a Value,
    pub headers: &'a HeaderMap,
    /// The one that is valid.
    pub key: &'a str,
    /// How many calls there have been.
    pub number: usize,
}

impl Request<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn authorization(&self) -> &str {
        self.header("authorization").unwrap_or_default()
    }

    pub fn number(&self, parameter: &str) -> Option<usize> {
        self.parameters.get(parameter)?.parse().ok()
    }

    /// Ten unless it is asked for. Anything but a number from 1 to `most` is refused.
    pub fn page_size(&self, parameter: &str, most: usize) -> Result<usize, Refusal> {
        let size = self.parameters.get(parameter).map_or(Some(10), |_| self.number(parameter));
        size.filter(|size| (1..=most).contains(size))
            .ok_or(Refusal(StatusCode::BAD_REQUEST, "parameter_invalid_integer"))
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
        (self.authorization() == format!("Bearer {token}"))
            .then_some(())
            .ok_or(StatusCode::UNAUTHORIZED)
    }

    pub fn require_basic(&self) -> Result<(), StatusCode> {
        let pair = STANDARD.encode(format!("rzp_test_sample:{}", self.key));
        (self.authorization() == format!("Basic {pair}"))
            .then_some(())
            .ok_or(StatusCode::UNAUTHORIZED)
    }
}
