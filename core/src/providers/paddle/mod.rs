//! Paddle Billing.

mod access;
mod api;
mod balance;
mod checkout;
mod guide;
#[cfg(any(test, feature = "sample"))]
mod model;
mod objects;

use serde_json::Value;

use super::api::ApiSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, RelayRules, Request};
use crate::billing::{
    BalanceEntry, Books, Entries, Kind, Object, Rules, Signal, Snapshot, Standing, State, Timestamp,
};
use crate::payload::fields::{Fields, required};
use crate::payload::{Raw, Unreadable, extract_fields};
use crate::signature::{Algorithm, Credentials, Keys, Options, Scheme, TimedScheme};

pub struct Paddle;

impl Provider for Paddle {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["tolerance"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(TimedScheme {
            header: self.signature_header(),
            separator: ';',
            time_key: "ts",
            signature_key: "h1",
            joiner: b":",
            keys: Keys::text(Algorithm::Sha256Hex, credentials),
            tolerance: credentials.tolerance,
        }))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        "paddle-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let [id, event_type, occurred_at, object_id] =
            extract_fields(request.json, ["event_id", "event_type", "occurred_at", "data.id"])?
                .map(Raw::scalar);
        Ok(vec![Envelope {
            event_id: required(id.text(""), "event_id")?,
            event_type: event_type.text(""),
            object_id: object_id.id(""),
            occurred_at: occurred_at.time(""),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn needs(&self) -> &'static [Need] {
        &[Need {
            given: &["adjustment.", "subscription.activated"],
            types: &["transaction.paid", "transaction.completed", "transaction.updated"],
            harm: "Payments are booked from the `transaction.*` events, so the ledger lacks them",
        }]
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let parents = [
            (Kind::Customer, event.id("data.customer_id")),
            (Kind::Subscription, event.id("data.subscription_id")),
            // A new subscription names the transaction that made it, which is not its parent.
            (
                Kind::Payment,
                event.id("data.transaction_id").filter(|_| event.at("data.action").is_string()),
            ),
        ];
        Lineage::new(None, parents)
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        // The simulator signs its made-up events with a live destination's secret too.
        let is_simulated = event.text("event_id").is_some_and(|id| id.starts_with("ntfsimevt_"));
        let mut content =
            EventContent { livemode: is_simulated.then_some(false), ..EventContent::default() };
        if let Some((entity, action)) =
            event["event_type"].as_str().and_then(|name| name.rsplit_once('.'))
            && event.id("data.id").is_some()
        {
            let as_of = required(event.time("occurred_at"), "occurred_at")?;
            content.snapshots = objects::read(entity, &event["data"], as_of)?;
            for snapshot in &mut content.snapshots {
                snapshot.evidence.serial = event.text("event_id");
                snapshot.state.deleted = action == "deleted";
            }
        }
        Ok(content)
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        match object.id("id").as_deref().and_then(api::entity_of) {
            Some(entity) => objects::read(entity, &object, as_of),
            None => Ok(Vec::new()),
        }
    }

    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        let kind = &stored.key.kind;
        let entity = match kind {
            Kind::Invoice | Kind::Payment => "transaction",
            Kind::Refund | Kind::Dispute => "adjustment",
            other => other.as_str(),
        };
        let mut snapshots = objects::read(entity, &data, stored.as_of).ok()?;
        snapshots.retain(|one| one.kind == *kind);
        Some(snapshots)
    }

    fn rules(&self) -> &'static dyn Rules {
        &Paddle
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Objects, keeps_tax: true, has_payouts: true })
    }

    fn relay(&self) -> Option<RelayRules> {
        // The SDK for Node checks only the last `h1`, and the one for Go refuses a second.
        Some(RelayRules { takes_many_signatures: false, as_webhook: with_notification_id })
    }

    fn checkout(&self) -> Option<&'static super::checkout::CheckoutSpec> {
        Some(&checkout::SPEC)
    }

    fn payment_url(&self) -> Option<&'static str> {
        Some("checkout.url")
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}

impl Rules for Paddle {
    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, state.status.as_deref()?) {
            (Kind::Invoice, "canceled") => Some(Signal::Cancelled),
            _ => None,
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        access::standing(kind, state)
    }

    /// A row that was erased under format 1 has only its money left.
    fn balance_entries(&self, state: &State) -> Vec<BalanceEntry> {
        match state.balance.is_empty() {
            true => state.balance_from_money(),
            false => state.balance.clone(),
        }
    }

    /// A transaction is `paid` for only a moment, so `completed` often arrives first.
    fn implied_statuses(&self, kind: &Kind, status: &str) -> &'static [&'static str] {
        match (kind, status) {
            (Kind::Invoice | Kind::Payment, "completed") => &["paid"],
            _ => &[],
        }
    }
}

/// The SDK for Python requires the id. It is made from the event's, so that every retry has the same.
fn with_notification_id(mut body: Vec<u8>) -> Vec<u8> {
    if let Ok(json) = str::from_utf8(&body)
        && let Ok([event_id, Raw(None)]) = extract_fields(json, ["event_id", "notification_id"])
        && let Some(event_id) = event_id.scalar().text("")
        && let Some(brace) = body.iter().position(|byte| *byte == b'{')
    {
        let id = Value::from(format!("ntf_{}", event_id.trim_start_matches("evt_")));
        body.splice(brace..=brace, format!(r#"{{"notification_id":{id},"#).into_bytes());
    }
    body
}
