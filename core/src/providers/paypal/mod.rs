//! PayPal: subscriptions and their sales, and orders and their captures.

mod amount;
mod api;
mod backfill;
mod certificates;
mod client;
mod contested;
mod guide;
#[cfg(any(test, feature = "sample"))]
mod model;
mod money;
mod objects;
mod orders;
mod pages;
mod scheme;
mod stand_in;
mod subscriptions;
mod transactions;

use axum::http::HeaderMap;
use serde_json::Value;

use super::api::ApiSpec;
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Need, Provider, Request};
use crate::billing::{
    Books, Entries, Extent, Kind, Object, Rules, Signal, Snapshot, Standing, State, Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::signature::{Credentials, Options, Scheme, header};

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
        &["client_id", "certificate_url"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(scheme::PayPalScheme::new(credentials)?))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        scheme::SIGNATURE_HEADER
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

    fn livemode_of_request(&self, headers: &HeaderMap) -> Option<bool> {
        let url = header(headers, "paypal-cert-url").ok()?;
        let (host, _) = url.strip_prefix("https://")?.split_once('/')?;
        certificates::HOSTS.contains(&host).then(|| !host.contains(".sandbox."))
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
                Ok(vec![super::fetched::lines_snapshot(id, as_of, orders::lines(&object["data"]))])
            }
            (contested::LISTED, _) => Ok(vec![contested::told_by_search(&object["data"])?]),
            (r#type, _) => objects::read(r#type, &object["data"], "", as_of),
        }
    }

    /// Only its event tells the type of any other row, or what that event meant.
    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        let r#type = match stored.key.kind {
            Kind::Dispute if stored.key.id.starts_with(objects::REVERSAL_PREFIX) => "reversal",
            Kind::Dispute => "dispute",
            Kind::Price => "plan",
            _ => return None,
        };
        objects::read(r#type, &data, "", stored.as_of).ok()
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
        match kind {
            Kind::Subscription => subscriptions::fold(state),
            Kind::Dispute => contested::fold(state),
            _ => {}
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

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, &*state.status.as_deref().unwrap_or_default().to_lowercase()) {
            (Kind::Checkout, _) => orders::signal(state),
            (Kind::Payment, "declined" | "denied" | "failed") => Some(Signal::Declined),
            (Kind::Payment, "refunded") => Some(Signal::Refunded),
            _ => None,
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        match kind {
            Kind::Subscription => subscriptions::standing(state),
            Kind::Checkout => orders::standing(state),
            Kind::Dispute if !state.facts.is_empty() => contested::standing(state),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_of_its_certificate_tells_a_requests_mode() {
        for (origin, livemode) in [
            ("https://api.paypal.com", Some(true)),
            ("https://api-m.paypal.com", Some(true)),
            ("https://api.sandbox.paypal.com", Some(false)),
            ("https://api-m.sandbox.paypal.com", Some(false)),
            ("https://api.paypal.com.example.com", None),
            ("http://api.paypal.com", None),
        ] {
            let mut headers = HeaderMap::new();
            let url = format!("{origin}{}CERT-1", certificates::PATH);
            headers.insert("paypal-cert-url", url.parse().unwrap());
            assert_eq!(PayPal.livemode_of_request(&headers), livemode, "{origin}");
        }
        assert_eq!(PayPal.livemode_of_request(&HeaderMap::new()), None);
    }
}
