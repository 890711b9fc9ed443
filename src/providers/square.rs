//! Square.

use anyhow::Context;
use serde_json::Value;

use super::content::{EventContent, Lineage};
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Extent, Kind, Rules};
use crate::http::client::check_url;
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, customer_of, plain_snapshot, required};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct Square;

impl Provider for Square {
    fn settings(&self) -> &'static [&'static str] {
        &["url"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let url = credentials.options.get("url").cloned().context(
            "`url` is missing: Square signs the notification URL, exactly as registered",
        )?;
        check_url("url", &url)?;
        let scheme =
            BodyScheme::new("x-square-hmacsha256-signature", Algorithm::Sha256Base64, credentials);
        Ok(Box::new(BodyScheme { prefix: url, ..scheme }))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: required(event.id("event_id"), "event_id")?,
            event_type: event.text("type"),
            object_id: event.id("data.id"),
            occurred_at: event.time("created_at"),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let object = object_in(event);
        let parents =
            [(Kind::Customer, customer_of(object)), ("order".into(), object.id("order_id"))];
        Lineage::new(event["data"]["type"].as_str(), parents)
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let kind = event.text("data.type").unwrap_or_default();
        let object = object_in(&event);
        let deleted = event.at("data.deleted") == true;
        // An order event holds a note about the order, which has no `id`.
        let id = object.id("id").or(object.id("dispute_id").filter(|_| kind == "dispute"));
        let id = id.or_else(|| event.id("data.id").filter(|_| deleted));
        let as_of = object.time("updated_at").or(event.time("created_at"));
        let snapshot = id.zip(as_of).map(|(id, as_of)| {
            let mut snapshot = plain_snapshot(&kind, id, as_of, object);
            (snapshot.sequence, snapshot.state.deleted) = (object["version"].as_i64(), deleted);
            snapshot.extent = if object.is_null() { Extent::Tombstone } else { Extent::Whole };
            snapshot
        });
        Ok(EventContent { snapshots: Vec::from_iter(snapshot), ..EventContent::default() })
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }
}

impl Rules for Square {
    fn implied_statuses(&self, kind: &Kind, status: &str) -> &'static [&'static str] {
        // `PARTIALLY_REFUNDED` can follow a partial payment.
        match (kind, status) {
            (Kind::Invoice, "REFUNDED") => &["PAID"],
            _ => &[],
        }
    }
}

/// The examples and the SDK disagree on the key that holds a dispute.
fn object_in(event: &Value) -> &Value {
    let (kind, holder) = (event.text("data.type").unwrap_or_default(), event.at("data.object"));
    holder.get(kind).unwrap_or(&holder["object"])
}
