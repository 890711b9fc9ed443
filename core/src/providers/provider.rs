//! What a vendor must tell the rest of tallyhook.

use std::borrow::Cow;

use axum::http::HeaderMap;
use serde_json::Value;

use super::api::ApiSpec;
use super::checkout::CheckoutSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::simulation::Simulator;
use crate::billing::{Books, FormerId, NoQuirks, Object, Rules, Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::plain_snapshot;
use crate::signature::{Credentials, Options, Scheme};

pub trait Provider: Send + Sync {
    fn guide(&self) -> Guide;

    /// A store sends its sandbox's events beside the real ones, and a sale there can pass from one user to another.
    fn is_app_store(&self) -> bool {
        false
    }

    /// The optional source settings that it can honour, besides those of its API. Any but
    /// `tolerance` are its own, and reach it as [`Options`].
    fn settings(&self) -> &'static [&'static str] {
        &[]
    }

    /// It is called once to check the settings, so it must not use the network yet.
    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>>;

    /// Refuses an API key that cannot be used, or that lacks a setting which goes with it.
    fn check_key(&self, key: &str, _options: &Options) -> anyhow::Result<()> {
        check_plain_key(key)
    }

    /// Refuses settings that would do harm beside a source of this other provider.
    fn check_beside(&self, _other_provider: &str, _options: &Options) -> anyhow::Result<()> {
        Ok(())
    }

    /// The header that marks its requests, in lower case. Empty if they have none.
    fn signature_header(&self) -> &'static str {
        ""
    }

    /// Finds the events in a verified request. This runs before the acknowledgement.
    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable>;

    /// The mode of a verified request's events, where its headers tell what its body does not.
    fn livemode_of_request(&self, _headers: &HeaderMap) -> Option<bool> {
        None
    }

    /// Reads one event's payload in full.
    fn read(&self, event: Value, options: &Options) -> Result<EventContent, Unreadable>;

    /// It never fails, so that timelines and erasure find an event that `read` refuses.
    fn lineage(&self, event: &Value) -> Lineage;

    /// Reads an object that came from its API.
    fn read_object(&self, _object: Value, _as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        Ok(Vec::new())
    }

    /// Reads a stored row's `data` again, when the event that brought it is gone. The row's own
    /// snapshot comes first, and then any that are derived from it.
    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        let (kind, id) = (stored.key.kind.as_str(), stored.key.id.clone());
        Some(vec![plain_snapshot(kind, id, stored.as_of, &data)])
    }

    /// Names what it derives from its events, under these settings. When that changes, the source is
    /// rebuilt from its events, even those that have no row.
    fn reading(&self, _options: &Options) -> Option<String> {
        None
    }

    /// What `check` is to say about the settings.
    fn advice(&self, _options: &Options) -> Option<&'static str> {
        None
    }

    /// The events that an endpoint must send if it sends certain others.
    fn needs(&self) -> &'static [Need] {
        &[]
    }

    fn rules(&self) -> &'static dyn Rules {
        &NoQuirks
    }

    /// `None` if its money is not booked.
    fn books(&self, _options: &Options) -> Option<Books> {
        None
    }

    /// How many digits of its amounts in this currency come after the point.
    fn decimals(&self, currency: &str) -> u16 {
        iso_decimals(currency)
    }

    /// The body that it wants with a 200, if ours will not do.
    fn acknowledgement(&self) -> Option<&'static str> {
        None
    }

    /// `None` if its events cannot be sent on, freshly signed, to a handler written for it.
    fn relay(&self) -> Option<RelayRules> {
        None
    }

    /// `None` if `tallyhook simulate` cannot make its events.
    fn simulator(&self) -> Option<&'static dyn Simulator> {
        None
    }

    /// For `dev`, `drill` and the conformance suite.
    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        None
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        None
    }

    /// `None` if tallyhook cannot make its checkouts. It is called at the URLs of `api`.
    fn checkout(&self) -> Option<&'static CheckoutSpec> {
        None
    }

    /// The path, in an unpaid invoice, of the page at which to pay it.
    fn payment_url(&self) -> Option<&'static str> {
        None
    }
}

/// For a key that is sent in a header.
pub fn check_plain_key(key: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        key.bytes().all(|byte| byte.is_ascii_graphic()),
        "it holds a space or an odd character"
    );
    Ok(())
}

/// By ISO 4217. Nearly every currency that it does not list has two.
pub fn iso_decimals(currency: &str) -> u16 {
    let listed = iso_currency::Currency::from_code(&currency.to_uppercase());
    listed.and_then(|currency| currency.exponent()).unwrap_or(2)
}

/// An endpoint that sends a type beginning with one of `given` also needs `types`.
pub struct Need {
    pub given: &'static [&'static str],
    pub types: &'static [&'static str],
    /// What goes wrong without them.
    pub harm: &'static str,
}

impl Need {
    /// One of `types` is enough, since not all of them happen to everybody.
    pub fn is_unmet(&self, seen: &[String]) -> bool {
        seen.iter().any(|one| self.given.iter().any(|start| one.starts_with(start)))
            && !seen.iter().any(|one| self.types.contains(&one.as_str()))
    }
}

pub struct Request<'a> {
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
    /// The body, storable if it is JSON. A provider must parse all of it, which is the only check.
    pub json: &'a str,
}

/// What the processor's own SDKs expect of a webhook.
#[derive(Clone, Copy)]
pub struct RelayRules {
    /// Whether they all accept a request that is signed with several secrets.
    pub takes_many_signatures: bool,
    /// Adds what a webhook has, and an event from the processor's list lacks.
    pub as_webhook: fn(Vec<u8>) -> Vec<u8>,
}

/// The little that must be known to store an event.
#[derive(Debug, Default)]
pub struct Envelope<'a> {
    pub event_id: String,
    pub event_type: Option<String>,
    pub object_id: Option<String>,
    pub occurred_at: Option<Timestamp>,
    /// A second identity, for an event whose id anybody could change.
    pub fingerprint: Option<String>,
    pub former_id: Option<FormerId>,
    pub payload: Cow<'a, str>,
}
