//! All that differs between processors: signatures, envelopes, object shapes and APIs.

mod adyen;
mod api;
mod client;
mod fetched;
mod gocardless;
mod lemonsqueezy;
mod paddle;
mod paystack;
mod razorpay;
mod square;
mod standard;
mod stripe;
mod unpack;

use std::borrow::Cow;

use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::billing::{Snapshot, Timestamp};
use crate::payload::{ID_BYTES_MAX, Unreadable, hash_id};
use crate::signature::{Credentials, Rejection, Scheme, Signed};
pub use api::{Api, Listing, Page};
pub use client::{ApiError, Client, Dated};
pub use fetched::{Fetched, Reason};
pub use unpack::unpack;

pub const PROVIDERS: &[(&str, &dyn Provider)] = &[
    ("stripe", &stripe::Stripe),
    ("paddle", &paddle::Paddle),
    ("adyen", &adyen::Adyen),
    ("square", &square::Square),
    ("razorpay", &razorpay::Razorpay),
    ("gocardless", &gocardless::GoCardless),
    ("lemonsqueezy", &lemonsqueezy::LemonSqueezy),
    ("paystack", &paystack::Paystack),
    ("polar", &standard::Vendor::Polar),
    ("standard_webhooks", &standard::Vendor::Any),
    ("svix", &standard::Vendor::Svix),
    ("dodo", &standard::Vendor::Dodo),
];

pub fn named(name: &str) -> Option<&'static dyn Provider> {
    PROVIDERS
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name))
        .map(|(_, provider)| *provider)
}

/// The scheme in which we sign our own messages.
pub fn standard_scheme(credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
    standard::Vendor::Any.scheme(credentials)
}

pub trait Provider: Send + Sync {
    /// The optional source settings that it can honour, besides those of its [`Api`].
    fn settings(&self) -> &'static [&'static str] {
        &[]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>>;

    /// Finds the events in a verified request. This runs before the acknowledgement.
    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable>;

    /// Reads one event's payload in full.
    fn read(&self, event: Value) -> Result<Reading, Unreadable>;

    /// The body that it wants with a 200, if ours will not do.
    fn acknowledgement(&self) -> Option<&'static str> {
        None
    }

    /// Whether its events can be sent on, freshly signed, to a handler written for it.
    fn relays(&self) -> bool {
        false
    }

    fn api(&self) -> Option<&'static dyn Api> {
        None
    }
}

pub struct Request<'a> {
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
    /// The body, storable if it is JSON. A provider must parse all of it, which is the only check.
    pub json: &'a str,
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
    pub payload: Cow<'a, str>,
}

#[derive(Debug, Default)]
pub struct Reading {
    pub livemode: Option<bool>,
    pub account: Account,
    /// The object that the event is about comes first.
    pub snapshots: Vec<Snapshot>,
    /// Set for a thin event, which names an object without describing it.
    pub pointer: Option<Pointer>,
    pub twin: Option<Twin>,
    /// The customer concerned, even if no snapshot is.
    pub customer_id: Option<String>,
}

/// A connected account. The default is the source's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    #[serde(rename = "account")]
    pub id: String,
    /// What the API wants to be told when acting for it, if more than its id.
    pub context: Option<String>,
}

/// An object to fetch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pointer {
    pub id: String,
    pub kind: Option<String>,
    pub path: Option<String>,
}

/// The same change, as another event may report it.
#[derive(Debug)]
pub struct Twin {
    /// Only one of the pair knows the other's id.
    pub event_id: Option<String>,
    pub event_type: String,
}
