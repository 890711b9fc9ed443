//! Paystack. Its events have no id, and only some of its objects have a clock.

use serde_json::Value;

use super::content::{EventContent, Lineage, PAYMENT_REFERENCE};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Kind, Timestamp};
use crate::payload::fields::{Fields, plain_snapshot};
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct Paystack;

impl Provider for Paystack {
    fn guide(&self) -> Guide {
        Guide {
            secret: "the account's live secret key",
            events_state_mode: true,
            ..Guide::default()
        }
    }

    fn settings(&self) -> &'static [&'static str] {
        &["livemode"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(BodyScheme::new("x-paystack-signature", Algorithm::Sha512Hex, credentials)))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: hash_id(request.body),
            event_type: event.text("event"),
            object_id: subject(&event).map(|(_, id)| id),
            occurred_at: updated_at(&event),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        // A customer has a code and a number, and an event may give either or both.
        let code = event.id("data.customer.customer_code").or(event.id("data.customer_code"));
        let number = ["data.customer.id", "data.customer", "data.customer_id"];
        let number = number.iter().find_map(|path| event.id(path));
        let payment = event.id("data.transaction.id");
        let is_charge = matches!(subject(event), Some(("payment", _)));
        let reference =
            event.id(if is_charge { "data.reference" } else { "data.transaction_reference" });
        let parents = [
            (Kind::Customer, code),
            (Kind::Customer, number),
            (Kind::Payment, payment),
            (PAYMENT_REFERENCE.into(), reference),
        ];
        Lineage::new(subject(event).map(|(kind, _)| kind), parents)
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let dated = subject(&event).zip(updated_at(&event));
        let snapshot =
            dated.map(|((kind, id), as_of)| plain_snapshot(kind, id, as_of, &event["data"]));
        Ok(EventContent {
            livemode: event.text("data.domain").map(|domain| domain == "live"),
            snapshots: Vec::from_iter(snapshot),
            ..EventContent::default()
        })
    }
}

/// The kind and id of the object that an event is about.
fn subject(event: &Value) -> Option<(&str, String)> {
    let (kind, id_key) = match event["event"].as_str()?.rsplit('.').nth(1)? {
        "charge" => ("payment", "id"),
        "subscription" => ("subscription", "subscription_code"),
        "invoice" => ("invoice", "invoice_code"),
        other => (other, "id"),
    };
    Some((kind, event["data"].id(id_key)?))
}

fn updated_at(event: &Value) -> Option<Timestamp> {
    event.time("data.updated_at").or(event.time("data.updatedAt"))
}
