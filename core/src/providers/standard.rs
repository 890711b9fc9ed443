//! Standard Webhooks, and the vendors built on it.

use std::time::Duration;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use axum::http::HeaderMap;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use serde_json::Value;

use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Kind, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, customer_of, plain_snapshot, required};
use crate::signature::{
    Algorithm, Credentials, Keys, Matches, Options, Rejection, Scheme, Signed, check_age, header,
};

pub const STANDARD_HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];
const SVIX_HEADERS: [&str; 3] = ["svix-id", "svix-timestamp", "svix-signature"];
const SECRET_ENCODING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

#[derive(Clone, Copy, PartialEq)]
pub enum Vendor {
    Any,
    Svix,
    Dodo,
}

impl Vendor {
    /// The kind, id and time of the object in an event, where the vendor's shapes are known.
    fn object(self, event: &Value) -> (Option<String>, Option<String>, Option<Timestamp>) {
        match self {
            // Its payload is the state at delivery, so it is at least as new as either time. The
            // last event therefore has the last state, whatever an earlier one has.
            Self::Dodo => {
                let kind = event.text("data.payload_type").map(|kind| kind.to_lowercase());
                let id = kind.as_ref().and_then(|kind| event["data"][format!("{kind}_id")].id(""));
                (kind, id, event.time("data.updated_at").max(event.time("timestamp")))
            }
            Self::Any | Self::Svix => (None, event.id("data.id"), None),
        }
    }
}

impl Provider for Vendor {
    fn guide(&self) -> Guide {
        Guide {
            secret: "the endpoint's signing secret, which begins with whsec_",
            // Two sources of an unknown sender are as likely to be two senders.
            has_silent_sandbox: *self == Self::Dodo,
            ..Guide::default()
        }
    }

    fn settings(&self) -> &'static [&'static str] {
        &["tolerance"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let keys = credentials
            .secrets
            .iter()
            .map(|secret| decode_secret(secret))
            .collect::<Option<Vec<_>>>();
        let keys = keys.context("a secret is not base64, with or without `whsec_` before it")?;
        Ok(scheme(
            if *self == Self::Svix { SVIX_HEADERS } else { STANDARD_HEADERS },
            keys.into_iter().enumerate(),
            credentials,
        ))
    }

    fn signature_header(&self) -> &'static str {
        if *self == Self::Svix { SVIX_HEADERS[2] } else { STANDARD_HEADERS[2] }
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        let [id_header, ..] = names_in(request.headers);
        Ok(vec![Envelope {
            event_id: required(header(request.headers, id_header).ok(), id_header)?.into(),
            event_type: event.text("type").or(event.text("event_type")),
            object_id: self.object(&event).1,
            occurred_at: event.time("timestamp"),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn reading(&self, _: &Options) -> Option<String> {
        (*self == Self::Dodo).then(|| "every kind".into())
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let (kind, id, _) = self.object(event);
        // An unknown sender's type need not name a kind, but it is all that tells its numbers apart.
        let is_number = id.is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_digit()));
        let kind = kind.as_deref().or(event["type"]
            .as_str()
            .and_then(|name| name.rsplit('.').nth(1))
            .filter(|_| is_number));
        let payment = event
            .id("data.payment_id")
            .filter(|_| kind.is_some_and(|kind| matches!(kind, "refund" | "dispute")));
        Lineage::new(
            kind,
            [(Kind::Customer, customer_of(&event["data"])), (Kind::Payment, payment)],
        )
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let mut content = EventContent::default();
        if let (Some(kind), Some(id), Some(as_of)) = self.object(&event) {
            let mut snapshot = plain_snapshot(&kind, id, as_of, &event["data"]);
            let state = &mut snapshot.state;
            state.deleted = event["type"] == format!("{kind}.deleted");
            state.status = state.status.take().or(event.text("data.dispute_status"));
            snapshot.updated_at = event.time("data.updated_at");
            content.snapshots.push(snapshot);
        }
        Ok(content)
    }
}

pub fn decode_secret(secret: &str) -> Option<Vec<u8>> {
    let key = SECRET_ENCODING.decode(secret.strip_prefix("whsec_").unwrap_or(secret));
    key.ok().filter(|key| !key.is_empty())
}

/// `names` are those of the headers that it signs with.
pub fn scheme(
    names: [&'static str; 3],
    keys: impl Iterator<Item = (usize, Vec<u8>)>,
    credentials: &Credentials,
) -> Box<dyn Scheme> {
    let keys = Keys::new(Algorithm::Sha256Base64, keys);
    Box::new(StandardScheme { names, keys, tolerance: credentials.tolerance })
}

/// One choice serves both the verifier and the envelope, so the stored id is the signed one.
fn names_in(headers: &HeaderMap) -> [&'static str; 3] {
    if headers.contains_key(STANDARD_HEADERS[2]) { STANDARD_HEADERS } else { SVIX_HEADERS }
}

struct StandardScheme {
    names: [&'static str; 3],
    keys: Keys,
    tolerance: Duration,
}

#[async_trait]
impl Scheme for StandardScheme {
    async fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection> {
        let [id, signed_at, line] = names_in(headers).map(|name| header(headers, name));
        let (line, id, signed_at) = (line?, id?, signed_at?);
        let signatures: Vec<&str> =
            line.split(' ').filter_map(|item| item.strip_prefix("v1,")).collect();
        let matches =
            self.keys.verify(&[format!("{id}.{signed_at}.").as_bytes(), body], &signatures)?;
        check_age(signed_at, now_unix, self.tolerance).map(|()| matches)
    }

    fn sign(&self, id: &str, body: Vec<u8>, now_unix: i64) -> anyhow::Result<Signed> {
        ensure!(!id.contains('.'), "a message id cannot contain a dot");
        let signatures = self.keys.sign(&[format!("{id}.{now_unix}.").as_bytes(), &body]);
        let values = [id.into(), now_unix.to_string(), format!("v1,{}", signatures.join(" v1,"))];
        Ok(Signed { headers: self.names.into_iter().zip(values).collect(), body })
    }
}
