//! Lemon Squeezy. Its events have no id and no time of their own.

use serde_json::Value;

use super::content::{EventContent, Lineage};
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Kind, Rules, Snapshot, State};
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
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let customer = event.id("data.attributes.customer_id");
        Lineage::new(kind_of(event).as_deref(), [(Kind::Customer, customer)])
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let attributes = event.at("data.attributes");
        let snapshot = || {
            let kind = kind_of(&event)?;
            let (id, as_of) = (event.id("data.id")?, attributes.time("updated_at")?);
            let mut snapshot = plain_snapshot(&kind, id, as_of, attributes);
            snapshot.state.metadata.extend(event.map("meta.custom_data"));
            Some(snapshot)
        };
        Ok(EventContent {
            livemode: event
                .flag("meta.test_mode")
                .or(attributes.flag("test_mode"))
                .map(|test| !test),
            snapshots: Vec::from_iter(snapshot()),
            ..EventContent::default()
        })
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }
}

fn kind_of(event: &Value) -> Option<String> {
    Some(event.text("data.type")?.trim_end_matches('s').replace('-', "_"))
}

impl Rules for LemonSqueezy {
    fn carry_over(&self, _: &Snapshot, state: &mut State, stored: &State) {
        keep_custom_data(state, stored);
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_custom_data(state, &snapshot.state);
        false
    }

    fn implied_statuses(&self, _: &Kind, status: &str) -> &'static [&'static str] {
        match status {
            "refunded" | "partial_refund" | "partial_refunded" => &["paid"],
            _ => &[],
        }
    }
}

/// It is set at checkout and never changes, but only some events carry it.
fn keep_custom_data(state: &mut State, other: &State) {
    if state.metadata.is_empty() {
        state.metadata.clone_from(&other.metadata);
    }
}
