//! Polar, which signs as Standard Webhooks do. It is a merchant of record.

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
use super::standard::{self, STANDARD_HEADERS, Vendor};
use crate::billing::{
    Books, Entries, Kind, Object, Payment, Refunds, Rules, Signal, Snapshot, Standing, State,
    Timestamp,
};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, customer_of};
use crate::signature::{Credentials, Options, Scheme};

pub struct Polar;

fn kind_of(event: &Value) -> Option<&str> {
    Some(event["type"].as_str()?.split_once('.')?.0)
}

impl Provider for Polar {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["tolerance", "endpoint_id"]
    }

    /// Polar signs with the secret's text, and its SDKs accept the standard key too.
    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let keys = credentials.secrets.iter().enumerate().flat_map(|(place, secret)| {
            [Some(secret.clone().into()), standard::decode_secret(secret)]
                .into_iter()
                .flatten()
                .map(move |key| (place, key))
        });
        Ok(standard::scheme(STANDARD_HEADERS, keys, credentials))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        standard::STANDARD_HEADERS[2]
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        Vendor::Any.envelopes(request)
    }

    fn needs(&self) -> &'static [Need] {
        &[Need {
            given: &["refund.", "subscription.active"],
            types: &["order.paid", "order.updated", "order.created"],
            harm: "Payments are booked from the `order.*` events, so the ledger lacks them",
        }]
    }

    fn lineage(&self, event: &Value) -> Lineage {
        Lineage::new(kind_of(event), [(Kind::Customer, customer_of(&event["data"]))])
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let mut content = EventContent::default();
        if let Some((kind, as_of)) = kind_of(&event).zip(objects::changed_at(&event["data"])) {
            content.snapshots = objects::read(kind, &event["data"], as_of)?;
            let sent_at = event.time("timestamp").map(|at| at.format("%FT%T%.6f").to_string());
            for snapshot in &mut content.snapshots {
                snapshot.state.deleted |= event["type"] == format!("{kind}.deleted");
                snapshot.evidence.serial.clone_from(&sent_at);
            }
        }
        Ok(content)
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        let as_of = objects::changed_at(&object["data"]).map_or(as_of, |at| at.max(as_of));
        objects::read(object["kind"].as_str().unwrap_or_default(), &object["data"], as_of)
    }

    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        objects::read(stored.key.kind.as_str(), &data, stored.as_of).ok()
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Ledger, keeps_tax: true, has_payouts: false })
    }

    /// Every other currency has two, even one that ISO 4217 gives none.
    fn decimals(&self, currency: &str) -> u16 {
        const WHOLE: &str = "bif clp djf gnf jpy kmf krw mga pyg rwf vnd vuv xaf xof xpf";
        if WHOLE.split(' ').any(|one| one == currency) { 0 } else { 2 }
    }

    fn checkout(&self) -> Option<&'static super::checkout::CheckoutSpec> {
        Some(&checkout::SPEC)
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}

impl Rules for Polar {
    fn implied_statuses(&self, kind: &Kind, status: &str) -> &'static [&'static str] {
        match (kind.as_str(), status) {
            ("order", "refunded" | "partially_refunded") => &["paid"],
            _ => &[],
        }
    }

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, state.status.as_deref()?) {
            (Kind::Checkout, "expired" | "failed") => Some(Signal::Cancelled),
            (Kind::Dispute, "early_warning") => Some(Signal::FraudWarning),
            _ => None,
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        let status = state.status.as_deref()?;
        match kind {
            Kind::Invoice if !state.lines.is_empty() => guide::GUIDE.standing("order", status),
            Kind::Subscription | Kind::Dispute => guide::GUIDE.standing(kind.as_str(), status),
            _ => None,
        }
    }

    /// An order's totals fall again when a refund fails, but that event may be late or lost.
    fn refunded(&self, payment: &Payment, refunds: &Refunds) -> i64 {
        refunds.total(&payment.currency).max(payment.refunded - refunds.failed_since(payment.as_of))
    }
}
