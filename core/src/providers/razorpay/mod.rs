//! Razorpay. Its only clock is the envelope's, in whole seconds.

mod api;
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
    Books, Entries, Kind, Object, Payment, Refunds, Rules, Signal, Snapshot, Standing, State,
    Timestamp,
};
use crate::payload::fields::{Fields, customer_of, step};
use crate::payload::{ID_BYTES_MAX, Unreadable, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme, header};
use objects::PAYMENT_STATUSES;

const ID_HEADER: &str = "x-razorpay-event-id";

pub struct Razorpay;

impl Provider for Razorpay {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["client_id"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let scheme = BodyScheme::new(self.signature_header(), Algorithm::Sha256Hex, credentials);
        Ok(Box::new(BodyScheme { id_header: Some(ID_HEADER), ..scheme }))
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        "x-razorpay-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        let hash = hash_id(request.body);
        let id = header(request.headers, ID_HEADER)
            .ok()
            .filter(|id| (1..=ID_BYTES_MAX).contains(&id.len()));
        Ok(vec![Envelope {
            event_id: id.unwrap_or(&hash).into(),
            event_type: event.text("event"),
            object_id: entities(&event).first().and_then(|(_, entity)| entity.id("id")),
            occurred_at: event.time("created_at"),
            // The id is not signed, so a captured body could come again under any other.
            fingerprint: Some(hash),
            former_id: None,
            payload: request.json.into(),
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let entities = entities(event);
        let Some(((kind, subject), others)) = entities.split_first() else {
            return Lineage::default();
        };
        let mut lineage = Lineage::new(Some(kind), [(Kind::Customer, customer_of(subject))]);
        // Many people pay one QR code or virtual account, so it is none of theirs.
        if matches!(
            *kind,
            "order" | "invoice" | "payment_link" | "subscription" | "refund" | "dispute"
        ) {
            let customer = entities.iter().find_map(|(_, entity)| customer_of(entity));
            lineage = Lineage::new(Some(kind), [(Kind::Customer, customer)]);
            let named =
                others.iter().filter_map(|(kind, entity)| Some(((*kind).into(), entity.id("id")?)));
            lineage.parents.extend(named);
        }
        lineage
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let read = |as_of| objects::read(&entities(&event), as_of);
        let snapshots = event.time("created_at").map(read).transpose()?.unwrap_or_default();
        Ok(EventContent { snapshots, ..EventContent::default() })
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        let kind = object["kind"].as_str().unwrap_or_default();
        match object.id("id").filter(|_| Kind::from(kind) == Kind::lines()) {
            Some(id) => {
                let lines = super::fetched::lines_snapshot(id, as_of, None);
                Ok([lines]
                    .into_iter()
                    .chain(objects::told_by_order(&object["data"], as_of))
                    .collect())
            }
            None if kind == "checkout" => {
                Ok(Vec::from_iter(objects::told_by_order(&object["data"], as_of)))
            }
            None => objects::read(&[(kind, &object["data"])], as_of),
        }
    }

    fn reread(&self, stored: &Object, data: Value) -> Option<Vec<Snapshot>> {
        (stored.key.kind != Kind::lines()).then_some(())?;
        objects::read(&[(stored.key.kind.as_str(), &data)], stored.as_of).ok()
    }

    fn needs(&self) -> &'static [Need] {
        &[Need {
            given: &["payment.captured"],
            types: &["order.paid"],
            harm: "Only that says that an order is paid in full, so its buyer would get nothing",
        }]
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(Books { entries: Entries::Ledger, keeps_tax: false, has_payouts: false })
    }

    fn payment_url(&self) -> Option<&'static str> {
        Some("short_url")
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }
}

impl Rules for Razorpay {
    fn fold(&self, kind: &Kind, state: &mut State) {
        match kind {
            Kind::Payment => objects::fold_payment(state),
            Kind::Checkout => objects::fold_checkout(state),
            _ => {}
        }
    }

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, state.status.as_deref()?) {
            (Kind::Payment, "authorized") => Some(Signal::Held),
            (Kind::Payment, "failed") => Some(Signal::Declined),
            (Kind::Payment, "refunded") if state.amount_captured == Some(0) => {
                Some(Signal::Cancelled)
            }
            (Kind::Invoice, "cancelled" | "expired" | "deleted") => Some(Signal::Cancelled),
            (Kind::Dispute, _) if state.mode.as_deref() == Some("fraud") => {
                Some(Signal::FraudWarning)
            }
            _ => None,
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        let is_inquiry = matches!(state.mode.as_deref(), Some("fraud" | "retrieval"));
        let status = state.status.as_deref()?;
        match (kind, status) {
            (Kind::Checkout, "paid") => Some(Standing::Paid),
            (Kind::Checkout, "open") => Some(Standing::Pending),
            (Kind::Invoice, _) if state.lines.is_empty() => None,
            (Kind::Dispute, "open" | "under_review") if is_inquiry => None,
            _ => guide::GUIDE.standing(kind.as_str(), status),
        }
    }

    /// An authorisation that is never captured is refunded by itself, and no money has moved.
    fn refunded(&self, payment: &Payment, refunds: &Refunds) -> i64 {
        if payment.captured == 0 { 0 } else { refunds.total(&payment.currency) }
    }

    fn carry_over(&self, snapshot: &Snapshot, state: &mut State, stored: &State) {
        keep_progress(&snapshot.kind, state, stored);
    }

    fn absorb(&self, snapshot: &Snapshot, state: &mut State) -> bool {
        keep_progress(&snapshot.kind, state, &snapshot.state)
    }
}

/// The copy of a payment in a later event, such as a dispute's, can show an earlier status.
fn keep_progress(kind: &Kind, state: &mut State, other: &State) -> bool {
    let [own, others] = [&*state, other].map(|one| step(one.status.as_deref(), PAYMENT_STATUSES));
    let is_behind = *kind == Kind::Payment && own.is_some() && own < others;
    if is_behind {
        state.status.clone_from(&other.status);
    }
    is_behind
}

/// The event's entities by kind, the one that its name is about first.
fn entities(event: &Value) -> Vec<(&str, &Value)> {
    let subject = event["event"].as_str().and_then(|name| name.rsplit('.').nth(1));
    let all = event["payload"].as_object().into_iter().flatten();
    let mut entities: Vec<_> =
        all.map(|(kind, holder)| (kind.as_str(), &holder["entity"])).collect();
    entities.sort_by_key(|(kind, _)| Some(*kind) != subject);
    entities
}
