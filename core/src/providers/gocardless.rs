//! GoCardless. A request holds many events, and each only points at its resource.

use serde_json::Value;

use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request};
use crate::billing::Kind;
use crate::payload::fields::{Fields, required};
use crate::payload::{Unreadable, extract_fields, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct GoCardless;

impl Provider for GoCardless {
    fn guide(&self) -> Guide {
        Guide {
            secret: "the webhook endpoint's secret",
            has_silent_sandbox: true,
            ..Guide::default()
        }
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(BodyScheme::new(self.signature_header(), Algorithm::Sha256Hex, credentials)))
    }

    fn signature_header(&self) -> &'static str {
        "webhook-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let envelope = |payload: &'a str| {
            let event: Value = serde_json::from_str(payload)?;
            let resource = event.text("resource_type").unwrap_or_default();
            Ok(Envelope {
                // One event without an id must not keep its neighbours from being applied.
                event_id: event.id("id").unwrap_or_else(|| hash_id(payload.as_bytes())),
                event_type: event.text("action").map(|action| format!("{resource}.{action}")),
                object_id: event["links"][resource.trim_end_matches('s')].id(""),
                occurred_at: event.time("created_at"),
                payload: payload.into(),
                ..Envelope::default()
            })
        };
        let [events] = extract_fields(request.json, ["events"])?;
        required(events.elements(), "events")?.into_iter().map(envelope).collect()
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let kind = event["resource_type"].as_str().map(|resource| resource.trim_end_matches('s'));
        Lineage::new(kind, [(Kind::Customer, event.id("links.customer"))])
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        required(event.id("id"), "id")?;
        Ok(EventContent::default())
    }
}
