//! PayPal: subscriptions and their sales, and orders and their captures.

mod api;
mod backfill;
mod certificates;
mod client;
mod guide;
mod money;
mod objects;
mod scheme;
mod stand_in;
mod subscriptions;

use serde_json::Value;

use super::api::ApiSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, Request};
use crate::billing::{
    Books, Entries, Extent, Kind, Object, Rules, Snapshot, Standing, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::signature::{Credentials, Options, Scheme};

pub struct PayPal;

/// An object's `update_time` can be stale, and the simulator's `create_time` impossible.
fn occurred_at(event: &Value) -> Option<Timestamp> {
    event.time("create_time").or(event.time("resource.update_time"))
}

impl Provider for PayPal {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["livemode", "client_id", "certificate_url"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(scheme::PayPalScheme::new(credentials)?))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: required(event.id("id"), "id")?,
            event_type: event.text("event_type"),
            object_id: objects::id_of(objects::type_in(&event), &event["resource"]),
            occurred_at: occurred_at(&event),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn needs(&self) -> &'static [Need] {
        &[
            Need {
                given: &["BILLING.SUBSCRIPTION.ACTIVATED"],
                types: &["PAYMENT.SALE.COMPLETED"],
                harm: "A renewal is told only by its sale, so the ledger lacks those, and a failing subscription never recovers",
            },
            Need {
                given: &["CHECKOUT.ORDER.COMPLETED", "PAYMENT.CAPTURE.REFUNDED"],
                types: &["PAYMENT.CAPTURE.COMPLETED"],
                harm: "An order is paid by its capture, so the ledger and the purchases lack those",
            },
        ]
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let (r#type, resource) = (objects::type_in(event), &event["resource"]);
        let parents = [
            (Kind::Customer, objects::payer(resource).id("payer_id")),
            (Kind::Subscription, resource.id("billing_agreement_id")),
            (Kind::Payment, money::payment_of(r#type, resource)),
            (Kind::PaymentIntent, money::order_of(resource)),
        ];
        Lineage::new(Some(objects::kind_of(r#type).as_str()), parents)
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let (as_of, name) = (occurred_at(&event), event["event_type"].as_str().unwrap_or_default());
        let mut snapshots = objects::read(
            objects::type_in(&event),
            &event["resource"],
            name,
            as_of.unwrap_or_default(),
        )?;
        if let Some(own) =
            snapshots.first_mut().filter(|own| as_of.is_none() && own.extent == Extent::Whole)
        {
            // It cannot be placed, so it loses to any dated snapshot and leaves a doubt otherwise.
            own.extent = Extent::Truncated;
        }
        Ok(EventContent { snapshots, ..EventContent::default() })
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        match (object["kind"].as_str().unwrap_or_default(), object.id("id")) {
            ("line_items", Some(id)) => {
                Ok(vec![super::fetched::lines_snapshot(id, as_of, objects::lines(&object["data"]))])
            }
            (r#type, _) => objects::read(r#type, &object["data"], "", as_of),
        }
    }

    /// Every row was made by a release that reads it in full, and only its event tells its type.
    fn reread(&self, _: &Object, _: Value) -> Option<Vec<Snapshot>> {
        None
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Objects, keeps_tax: false, has_payouts: false })
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}

impl Rules for PayPal {
    fn fold(&self, kind: &Kind, state: &mut State) {
        if *kind == Kind::Subscription {
            subscriptions::fold(state);
        }
    }

    /// Only some of a capture's snapshots name its order.
    fn carry_over(&self, _: &Snapshot, state: &mut State, stored: &State) {
        keep_links(state, stored);
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_links(state, &snapshot.state);
        false
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        match kind {
            Kind::Subscription => subscriptions::standing(state),
            Kind::Checkout if state.facts.get::<1>(money::CAPTURED).is_some() => {
                Some(Standing::Paid)
            }
            Kind::Checkout if state.status.as_deref() == Some("VOIDED") => Some(Standing::Failed),
            Kind::Checkout => state
                .status
                .as_deref()
                .filter(|status| *status != "CREATED")
                .map(|_| Standing::Pending),
            Kind::Dispute => state.money.as_ref().map(|_| Standing::Disputed),
            _ => None,
        }
    }
}

fn keep_links(state: &mut State, other: &State) {
    state.payment_intent_id =
        state.payment_intent_id.take().or_else(|| other.payment_intent_id.clone());
    state.subscription_id = state.subscription_id.take().or_else(|| other.subscription_id.clone());
}
