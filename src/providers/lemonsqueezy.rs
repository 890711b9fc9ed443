//! Lemon Squeezy. Its events have no id and no time of their own.

use serde_json::Value;

use super::content::EventContent;
use super::provider::{Envelope, Provider, Request};
use crate::payload::fields::{Fields, plain_snapshot};
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct LemonSqueezy;

impl Provider for LemonSqueezy {
    fn settings(&self) -> &'static [&'static str] {
        &["livemode"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(BodyScheme::new("x-signature", Algorithm::Sha256Hex, credentials)))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: hash_id(request.body),
            // The `X-Event-Name` header says the same, but is not signed.
            event_type: event.text("meta.event_name"),
            object_id: event.id("data.id"),
            occurred_at: event.time("data.attributes.updated_at"),
            fingerprint: None,
            payload: request.json.into(),
        }])
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let attributes = event.at("data.attributes");
        let snapshot = || {
            let kind = event.text("data.type")?.trim_end_matches('s').replace('-', "_");
            Some(plain_snapshot(
                &kind,
                event.id("data.id")?,
                attributes.time("updated_at")?,
                attributes,
            ))
        };
        Ok(EventContent {
            livemode: event
                .flag("meta.test_mode")
                .or(attributes.flag("test_mode"))
                .map(|test| !test),
            snapshots: Vec::from_iter(snapshot()),
            customer_id: attributes.id("customer_id"),
            ..EventContent::default()
        })
    }
}
