//! Stripe: snapshot events of every API version, and thin (v2) events.

mod access;
mod api;
mod balance;
mod balance_api;
mod bills;
mod checkout;
mod endings;
mod evidence;
mod failed_refunds;
mod guide;
mod lines;
#[cfg(any(test, feature = "sample"))]
mod model;
mod money;
mod objects;
mod occasion;
mod release;
mod rules;
mod simulation;

use serde_json::Value;

use super::api::ApiSpec;
use super::content::{Account, EventContent, Lineage, Pointer, Twin};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, RelayRules, Request, iso_decimals};
use super::simulation::Simulator;
use crate::billing::{Books, Entries, Extent, Kind, Object, Rules, Snapshot, Timestamp};
use crate::payload::fields::{Fields, required};
use crate::payload::{Raw, Unreadable, extract_fields};
use crate::signature::{Algorithm, Credentials, Keys, Options, Scheme, TimedScheme};
use occasion::Occasion;

pub struct Stripe;

impl Provider for Stripe {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["tolerance"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(TimedScheme {
            header: self.signature_header(),
            separator: ',',
            time_key: "t",
            signature_key: "v1",
            joiner: b".",
            keys: Keys::text(Algorithm::Sha256Hex, credentials),
            tolerance: credentials.tolerance,
        }))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        "stripe-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let [id, event_type, created, object_id, related_id, customer] = extract_fields(
            request.json,
            [
                "id",
                "type",
                "created",
                "data.object.id",
                "related_object.id",
                "data.object.customer",
            ],
        )?
        .map(Raw::scalar);
        let is_summary = event_type.as_str().is_some_and(|name| name.starts_with(access::SUMMARY));
        let summary_id = customer.id("").filter(|_| is_summary).map(|id| access::summary_id(&id));
        Ok(vec![Envelope {
            event_id: required(id.text(""), "id")?,
            event_type: event_type.text(""),
            object_id: summary_id.or(object_id.id("")).or(related_id.id("")),
            occurred_at: created.time(""),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn needs(&self) -> &'static [Need] {
        &[Need {
            given: &[
                "refund.",
                "charge.refund",
                "charge.dispute.",
                "payment_intent.succeeded",
                "invoice.paid",
                "invoice.payment_succeeded",
                "invoice_payment.paid",
            ],
            types: &["charge.succeeded"],
            harm: "Payments are booked from the `charge.*` events, so the ledger lacks them",
        }]
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let object = event.at("data.object");
        let customer = [object, event.at("data.previous_attributes")]
            .iter()
            .find_map(|fields| fields.id("customer").or(fields.id("customer_account")));
        let subscription =
            object.id("subscription").or(object.id("parent.subscription_details.subscription"));
        // An invoice names its charge and its intent too, but they hang from it.
        let paid = |key| object.id(key).filter(|_| object["object"] != "invoice");
        let parents = [
            (Kind::Customer, customer),
            (Kind::Subscription, subscription),
            (Kind::Payment, paid("charge")),
            (Kind::PaymentIntent, paid("payment_intent")),
        ];
        Lineage::new(None, parents)
    }

    fn read(&self, mut event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let event_type = event.text("type").unwrap_or_default();
        let mut content = EventContent {
            livemode: event.flag("livemode").or(event.flag("data.object.livemode")),
            account: account_of(&event),
            ..EventContent::default()
        };
        let mut take = |pointer| event.pointer_mut(pointer).map(Value::take).unwrap_or_default();
        let (object, previous) = (take("/data/object"), take("/data/previous_attributes"));

        if !object.is_object() {
            content.pointer = pointer(&event);
            content.twin = snapshot_twin(&event, &event_type);
            return Ok(content);
        }
        content.twin =
            Some(Twin { event_id: None, event_type: format!("v1.{event_type}"), is_listed: false });
        let occurred_at = event.time("created");
        let occasion = Occasion {
            event_type: &event_type,
            api_version: Some(event["api_version"].as_str().unwrap_or_default()),
            as_of: occurred_at.unwrap_or_default(),
        };
        content.snapshots = objects::read(object, previous, &occasion)?;
        if occurred_at.is_none() {
            // It cannot be placed, so it loses to any dated snapshot and leaves a doubt otherwise.
            content.snapshots.iter_mut().for_each(|snapshot| snapshot.extent = Extent::Truncated);
        }
        Ok(content)
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        objects::read(object, Value::Null, &Occasion { event_type: "", api_version: None, as_of })
    }

    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        let mut snapshot = self.read_object(data, stored.as_of).ok()?.into_iter().next()?;
        rules::keep_what_the_event_said(&mut snapshot.state, &stored.key.kind, &stored.state);
        Some(vec![snapshot])
    }

    fn rules(&self) -> &'static dyn Rules {
        &rules::StripeRules
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Api, keeps_tax: false, has_payouts: true })
    }

    fn decimals(&self, currency: &str) -> u16 {
        match currency {
            // These lost their decimals, and Stripe's amounts still end in 00.
            "isk" | "ugx" => 2,
            "mga" => 0,
            _ => iso_decimals(currency),
        }
    }

    fn relay(&self) -> Option<RelayRules> {
        Some(RelayRules { takes_many_signatures: true, as_webhook: |body| body })
    }

    fn simulator(&self) -> Option<&'static dyn Simulator> {
        Some(&simulation::StripeSimulator)
    }

    fn checkout(&self) -> Option<&'static super::checkout::CheckoutSpec> {
        Some(&checkout::SPEC)
    }

    fn payment_url(&self) -> Option<&'static str> {
        Some("hosted_invoice_url")
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}

/// A pushed thin event need not name its twin, and about half of their types have none.
fn snapshot_twin(thin_event: &Value, thin_type: &str) -> Option<Twin> {
    let (event_id, name) = (thin_event.id("snapshot_event"), thin_type.strip_prefix("v1.")?);
    // Before 2024-10-28, few refunds raised events of their own.
    let always_has_one =
        !name.starts_with("refund.") && guide::GUIDE.event_types().any(|known| known == name);
    let is_listed = event_id.is_none() && always_has_one;
    (event_id.is_some() || is_listed).then(|| Twin { event_id, event_type: name.into(), is_listed })
}

fn pointer(thin_event: &Value) -> Option<Pointer> {
    let kind = thin_event.text("related_object.type");
    if thin_event["type"] == "v2.core.event_destination.ping" {
        return None;
    }
    Some(Pointer {
        id: thin_event.id("related_object.id")?,
        kind: kind.map(|kind| objects::neutral_kind(&kind).into()),
        path: thin_event.text("related_object.url"),
    })
}

/// A connected account's event has `account`, and an organization's has `context`. With both,
/// `context` can be the platform's, and would lead the API to the platform's objects.
fn account_of(event: &Value) -> Account {
    let context = event.id("context");
    let id = event.id("account").or_else(|| Some(api::account_in(context.as_ref()?).into()));
    let id = id.unwrap_or_default();
    Account { context: context.filter(|context| api::account_in(context) == id), id }
}
