//! Paddle Billing.

mod api;
mod objects;

use serde_json::Value;

use super::*;
use crate::payload::extract_fields;
use crate::payload::fields::{Fields, required};
use crate::signature::{Algorithm, Keys, TimedScheme};

pub struct Paddle;

impl Provider for Paddle {
    fn settings(&self) -> &'static [&'static str] {
        // Its events do not say their mode, so `livemode` labels them all.
        &["tolerance", "livemode"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(TimedScheme {
            header: "paddle-signature",
            separator: ';',
            time_key: "ts",
            signature_key: "h1",
            joiner: b":",
            keys: Keys::text(Algorithm::Sha256Hex, credentials),
            tolerance: credentials.tolerance,
        }))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let [id, event_type, occurred_at, object_id] =
            extract_fields(request.json, ["event_id", "event_type", "occurred_at", "data.id"])?;
        Ok(vec![Envelope {
            event_id: required(id.text(""), "event_id")?,
            event_type: event_type.text(""),
            object_id: object_id.id(""),
            occurred_at: occurred_at.time(""),
            fingerprint: None,
            payload: request.json.into(),
        }])
    }

    fn read(&self, event: Value) -> Result<Reading, Unreadable> {
        let mut reading =
            Reading { customer_id: event.id("data.customer_id"), ..Reading::default() };
        if let Some((entity, action)) =
            event["event_type"].as_str().and_then(|name| name.rsplit_once('.'))
            && event.id("data.id").is_some()
        {
            let as_of = required(event.time("occurred_at"), "occurred_at")?;
            reading.snapshots = objects::read(entity, &event["data"], as_of)?;
            for snapshot in &mut reading.snapshots {
                snapshot.evidence.serial = event.text("event_id");
                snapshot.state.deleted = action == "deleted";
            }
        }
        Ok(reading)
    }

    fn relays(&self) -> bool {
        true
    }

    fn api(&self) -> Option<&'static dyn Api> {
        Some(&Paddle)
    }
}
