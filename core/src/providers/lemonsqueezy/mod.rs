//! Lemon Squeezy. Its events have no id and no time of their own. It is a merchant of record.

mod api;
mod checkout;
mod guide;
#[cfg(any(test, feature = "sample"))]
mod model;
mod objects;

use serde_json::Value;

use super::api::ApiSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, Request};
use crate::billing::{
    Books, Entries, Kind, Money, Object, Rules, Snapshot, Standing, State, Timestamp,
};
use crate::payload::fields::Fields;
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct LemonSqueezy;

impl Provider for LemonSqueezy {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["store_id"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(BodyScheme::new(self.signature_header(), Algorithm::Sha256Hex, credentials)))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        "x-signature"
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
        Lineage::new(objects::kind_of(&event["data"]).as_deref(), [(Kind::Customer, customer)])
    }

    fn needs(&self) -> &'static [Need] {
        &[Need {
            given: &["subscription_created"],
            types: &["order_created"],
            harm: "A subscription's first payment is booked from its order, so the ledger lacks those",
        }]
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let (resource, attributes) = (&event["data"], event.at("data.attributes"));
        let is_test = event.flag("meta.test_mode").or(attributes.flag("test_mode"));
        let mut content =
            EventContent { livemode: is_test.map(|test| !test), ..EventContent::default() };
        if let (Some(kind), Some(id), Some(as_of)) =
            (objects::kind_of(resource), resource.id("id"), attributes.time("updated_at"))
        {
            content.snapshots =
                objects::read(&kind, id, attributes, event.map("meta.custom_data"), as_of)?;
            let is_first = event["meta"]["event_name"] == format!("{kind}_created");
            content.snapshots.iter_mut().for_each(|snapshot| snapshot.evidence.first = is_first);
        }
        Ok(content)
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        let Some(id) = object.id("id") else { return Ok(Vec::new()) };
        let Some(kind) = objects::kind_of(&object) else {
            return Ok(vec![objects::lines(id, &object["data"], as_of)]);
        };
        let as_of = object.time("attributes.updated_at").map_or(as_of, |at| at.max(as_of));
        objects::read(&kind, id, &object["attributes"], Default::default(), as_of)
    }

    fn reread(
        &self,
        Object { key, state, as_of, .. }: &Object,
        data: Value,
    ) -> Option<Vec<Snapshot>> {
        (key.kind != Kind::lines()).then_some(())?;
        objects::read(key.kind.as_str(), key.id.clone(), &data, state.metadata.clone(), *as_of).ok()
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Ledger, keeps_tax: true, has_payouts: false })
    }

    /// Its amounts are hundredths, even in a currency that has none.
    fn decimals(&self, _: &str) -> u16 {
        2
    }

    fn checkout(&self) -> Option<&'static super::checkout::CheckoutSpec> {
        Some(&checkout::SPEC)
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}

impl Rules for LemonSqueezy {
    /// A subscription's first payment is its order's. A refund of it may show on the order, on the
    /// first invoice or on both, so the subscription, which links the two, brings the invoice's to
    /// the order. The ledger takes the larger.
    fn fold(&self, kind: &Kind, state: &mut State) {
        if *kind == Kind::Subscription {
            let [amount] = state.facts.get(objects::FIRST_REFUNDED).unwrap_or([0]);
            state.money =
                state.payment_id.as_ref().map(|_| Money::Refund { amount, returned: false });
            state.currency =
                state.facts.under::<1>(objects::CURRENCY).next().map(|(code, _)| code.into());
            state.unclear = state.status.is_none();
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        let status = state.status.as_deref()?;
        match (kind, status) {
            // It can be resumed until it ends.
            (Kind::Subscription, "cancelled") if state.cancel_at.is_some() => {
                Some(Standing::Active)
            }
            (Kind::Subscription, "paused" | "pause") if state.mode.as_deref() == Some("free") => {
                Some(Standing::Active)
            }
            (Kind::Invoice, _) if !state.lines.is_empty() => {
                guide::GUIDE.standing("order", status).or(Some(Standing::Failed))
            }
            (Kind::Subscription, _) => guide::GUIDE.standing(kind.as_str(), status),
            _ => None,
        }
    }

    fn carry_over(&self, _: &Snapshot, state: &mut State, stored: &State) {
        keep_custom_data(state, stored);
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_custom_data(state, &snapshot.state);
        // A customer that has a status was read itself, and knows better than its sales.
        let named_at = |state: &State| state.facts.get::<1>(objects::NAMED_AT);
        if state.status.is_none() && named_at(&snapshot.state) > named_at(state) {
            (state.email, state.name) = (snapshot.state.email.clone(), snapshot.state.name.clone());
        }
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
