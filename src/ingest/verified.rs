//! From a verified request to the rows that store it. Nothing is refused for its content.

use axum::http::HeaderMap;

use super::inbox::Arrival;
use crate::billing::Origin;
use crate::config::Source;
use crate::providers;
use crate::signature::{Matches, Rejection, Scheme};

/// A request whose signature holds. Only such a one can become rows.
pub struct Verified<'a> {
    source: &'a Source,
    headers: &'a HeaderMap,
    body: Vec<u8>,
    /// Where its headers tell it.
    livemode: Option<bool>,
    pub matches: Matches,
}

impl<'a> Verified<'a> {
    pub async fn check(
        source: &'a Source,
        scheme: &dyn Scheme,
        headers: &'a HeaderMap,
        body: Vec<u8>,
        now_unix: i64,
    ) -> Result<Self, (Rejection, Vec<u8>)> {
        let livemode =
            source.provider().livemode_of_request(headers).filter(|_| !scheme.accepts_simulator());
        match scheme.verify(headers, &body, now_unix).await {
            Ok(matches) => Ok(Self { source, headers, body, livemode, matches }),
            Err(rejection) => Err((rejection, body)),
        }
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    pub fn into_arrival(self) -> Arrival {
        let events = providers::unpack(self.source.provider(), self.headers, &self.body);
        Arrival {
            livemode: self.livemode,
            ..Arrival::new(&self.source.name, Origin::Webhook, events, self.body)
        }
    }
}
