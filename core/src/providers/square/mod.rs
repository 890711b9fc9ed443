//! Square.

mod api;
mod guide;
mod merges;
#[cfg(any(test, feature = "sample"))]
mod model;
mod objects;
mod subscriptions;

use anyhow::Context;
use axum::http::HeaderMap;
use serde_json::Value;

use super::api::ApiSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, Request};
use crate::billing::{
    Books, Entries, Extent, Kind, Object, Rules, Signal, Snapshot, Standing, State, Timestamp,
};
use crate::http::client::check_url;
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, customer_of, required};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme, header};

pub struct Square;

impl Provider for Square {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["url"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let url = credentials.options.get("url").cloned().context(
            "`url` is missing: Square signs the notification URL, exactly as registered",
        )?;
        check_url("url", &url)?;
        let scheme = BodyScheme::new(self.signature_header(), Algorithm::Sha256Base64, credentials);
        Ok(Box::new(BodyScheme { prefix: url, ..scheme }))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        "x-square-hmacsha256-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: required(event.id("event_id"), "event_id")?,
            event_type: event.text("type"),
            object_id: object_in(&event).id("id").or(event.id("data.id")),
            occurred_at: event.time("created_at"),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn livemode_of_request(&self, headers: &HeaderMap) -> Option<bool> {
        match &*header(headers, "square-environment").ok()?.to_lowercase() {
            "production" => Some(true),
            "sandbox" => Some(false),
            _ => None,
        }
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
        let mut content = EventContent::default();
        if let Some((id, as_of)) = id.zip(as_of) {
            content.snapshots = objects::read(&kind, id, object, as_of)?;
            let own = &mut content.snapshots[0];
            own.state.deleted = deleted;
            own.extent = if object.is_null() { Extent::Tombstone } else { Extent::Whole };
            // A subscription's version need not rise, and its events can share a second.
            own.evidence.first = event["type"] == "subscription.created";
            match merges::told_by(&event).filter(|_| kind == "customer") {
                Some((id, state)) if id == own.id => own.state.facts = state.facts,
                Some((id, state)) => {
                    let merged = own.about_other(Kind::Customer, id, state);
                    content.snapshots.push(merged);
                }
                None => {}
            }
        }
        Ok(content)
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        let (kind, data) = (object["kind"].as_str().unwrap_or_default(), &object["data"]);
        let as_of = data.time("updated_at").map_or(as_of, |at| at.max(as_of));
        object.id("id").map_or(Ok(Vec::new()), |id| objects::read(kind, id, data, as_of))
    }

    fn reread(&self, Object { key, as_of, .. }: &Object, data: Value) -> Option<Vec<Snapshot>> {
        (key.kind != Kind::lines()).then_some(())?;
        objects::read(key.kind.as_str(), key.id.clone(), &data, *as_of).ok()
    }

    fn needs(&self) -> &'static [Need] {
        &[
            Need {
                given: &["refund.", "invoice.payment_made"],
                types: &["payment.updated", "payment.created"],
                harm: "Payments are booked from the `payment.*` events, so the ledger lacks them",
            },
            Need {
                given: &["subscription."],
                types: &["invoice.published", "invoice.updated", "invoice.payment_made"],
                harm: "Only its invoices say that a subscription is unpaid, so it would go on giving access",
            },
        ]
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Objects, keeps_tax: false, has_payouts: false })
    }

    fn payment_url(&self) -> Option<&'static str> {
        Some("public_url")
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }
}

impl Rules for Square {
    fn fold(&self, kind: &Kind, state: &mut State) {
        match kind {
            Kind::Subscription => subscriptions::fold(state),
            Kind::Checkout => objects::fold_checkout(state),
            Kind::Customer => merges::fold(state),
            _ => {}
        }
    }

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, state.status.as_deref()?) {
            (Kind::Payment, "APPROVED") => Some(Signal::Held),
            (Kind::Payment, "FAILED") => Some(Signal::Declined),
            (Kind::Payment | Kind::Invoice, "CANCELED") | (Kind::Invoice, "FAILED") => {
                Some(Signal::Cancelled)
            }
            _ => None,
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        let status = state.status.as_deref()?;
        match (kind, guide::GUIDE.standing(kind.as_str(), status)) {
            (Kind::Checkout, _) if status == "paid" => Some(Standing::Paid),
            (Kind::Dispute, _) if status.starts_with("INQUIRY_") => None,
            (_, Some(Standing::Active)) if state.failing_since.is_some() => Some(Standing::Failing),
            (_, listed) => listed,
        }
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_environment_header_tells_a_requests_mode() {
        for (value, livemode) in
            [("Production", Some(true)), ("Sandbox", Some(false)), ("Other", None)]
        {
            let mut headers = HeaderMap::new();
            headers.insert("square-environment", value.parse().unwrap());
            assert_eq!(Square.livemode_of_request(&headers), livemode);
        }
        assert_eq!(Square.livemode_of_request(&HeaderMap::new()), None);
    }
}
