//! Adyen. Its notifications report operations, not states. They are added up into payments, refunds
//! and disputes once the source says how its payments are captured.

mod disputes;
mod guide;
#[cfg(any(test, feature = "sample"))]
mod model;
mod operations;
mod payments;
mod scheme;

use anyhow::ensure;
use serde_json::Value;

use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request, iso_decimals};
use crate::billing::{Books, Entries, FormerId, Kind, Object, Rules, Signal, Snapshot, State};
use crate::payload::fields::{Fields, required};
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Credentials, Options, Scheme};
use operations::DISPUTE_STAGES;
use scheme::{ITEM, ITEMS, signed_text};

pub struct Adyen;

impl Provider for Adyen {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn settings(&self) -> &'static [&'static str] {
        &["basic_auth", "capture", "captured_at_once"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let capture = capture(&credentials.options);
        ensure!(
            matches!(capture.as_deref(), None | Some("automatic" | "manual")),
            "`capture` must be automatic or manual, as it is set for the merchant account"
        );
        ensure!(
            capture.as_deref() == Some("manual")
                || !credentials.options.contains_key("captured_at_once"),
            "`captured_at_once` goes with `capture = \"manual\"`"
        );
        scheme::build(credentials)
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        scheme::BODY_SIGNATURE
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let body: Value = serde_json::from_str(request.json)?;
        if body.get(ITEMS).is_none() {
            // `eventId` is the reference of whatever caused the event, and one cause can have several.
            let former_id = body
                .id("eventId")
                .map(|event_id| FormerId { event_id, mark: body["type"].to_string() });
            let [kind, token] =
                ["type", "data.storedPaymentMethodId"].map(|path| signed_text(body.at(path)));
            return Ok(vec![Envelope {
                event_id: match &former_id {
                    Some(former) => format!("{}:{kind}:{token}", former.event_id),
                    None => hash_id(request.body),
                },
                former_id,
                event_type: body.text("type"),
                object_id: body.id("data.id"),
                occurred_at: body.time("timestamp").or(body.time("createdAt")),
                payload: request.json.into(),
                ..Envelope::default()
            }]);
        }
        let envelope = |wrapper: &Value| {
            let mut item = wrapper.map(ITEM);
            item.insert("live".into(), body["live"].clone());
            let item = Value::Object(item);
            let code = required(item.text("eventCode"), "eventCode")?;
            // With `success` in the id, a changed outcome is not dropped as a duplicate.
            let [reference, success] =
                ["pspReference", "success"].map(|key| signed_text(&item[key]));
            let (mut event_id, mut former_id) = (format!("{code}:{reference}:{success}"), None);
            // A report's reference is its file's name, which two merchant accounts can share.
            if code == "REPORT_AVAILABLE"
                || !reference.bytes().all(|byte| byte.is_ascii_alphanumeric())
            {
                let merchant = &item["merchantAccountCode"];
                let mark = format!(r#""merchantAccountCode":{merchant}"#);
                former_id = Some(FormerId { event_id: event_id.clone(), mark });
                event_id = format!("{event_id}:{}", signed_text(merchant));
            }
            Ok(Envelope {
                event_id,
                event_type: Some(code),
                object_id: item.id("originalReference").or(item.id("pspReference")),
                occurred_at: item.time("eventDate"),
                fingerprint: None,
                former_id,
                payload: item.to_string().into(),
            })
        };
        body.list(ITEMS).iter().map(envelope).collect()
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let shopper = operations::shopper(event);
        let kind = if event["eventCode"] == operations::VOID { "refund" } else { "payment" };
        let kind = event.get("pspReference").map(|_| kind);
        // A dispute that names no payment may have the payment's own reference.
        let is_dispute = DISPUTE_STAGES.iter().any(|(code, _)| event["eventCode"] == *code);
        let payment = event
            .id("pspReference")
            .filter(|_| is_dispute && event.id("originalReference").is_none());
        Lineage::new(
            kind,
            [
                (Kind::Customer, shopper.or(event.id("data.shopperReference"))),
                (Kind::Payment, payment),
            ],
        )
    }

    fn read(&self, event: Value, options: &Options) -> Result<EventContent, Unreadable> {
        let live = signed_text(&event["live"]).parse().ok();
        let mut content = EventContent {
            livemode: live.or(event.text("environment").map(|name| name != "test")),
            ..EventContent::default()
        };
        if let Some(capture) = capture(options) {
            let method = event["paymentMethod"].as_str().unwrap_or_default();
            let mut listed =
                options.get("captured_at_once").into_iter().flat_map(|list| list.split(','));
            let is_automatic =
                capture == "automatic" || listed.any(|one| one.trim().eq_ignore_ascii_case(method));
            content.snapshots.extend(operations::read(&event, is_automatic)?);
        }
        Ok(content)
    }

    /// A row's `data` is only its latest operation, and its facts have them all.
    fn reread(&self, _: &Object, _: Value) -> Option<Vec<Snapshot>> {
        None
    }

    fn reading(&self, options: &Options) -> Option<String> {
        Some(format!(
            "{} {}",
            capture(options)?,
            options.get("captured_at_once").map_or("", String::as_str)
        ))
    }

    fn advice(&self, options: &Options) -> Option<&'static str> {
        capture(options).is_none().then_some(
            "`capture` is not set, so it has no payments and no ledger; set it to automatic or manual, as it is at Adyen",
        )
    }

    fn rules(&self) -> &'static dyn Rules {
        &Self
    }

    fn books(&self, options: &Options) -> Option<Books> {
        capture(options).map(|_| Books {
            entries: Entries::Ledger,
            keeps_tax: false,
            has_payouts: false,
        })
    }

    fn decimals(&self, currency: &str) -> u16 {
        match currency {
            "clp" | "isk" => 2,
            "cve" | "idr" => 0,
            _ => iso_decimals(currency),
        }
    }

    fn acknowledgement(&self) -> Option<&'static str> {
        Some("[accepted]")
    }
}

/// An authorisation looks the same whether or not it took the money.
fn capture(options: &Options) -> Option<String> {
    options.get("capture").map(|mode| mode.to_lowercase())
}

impl Rules for Adyen {
    fn fold(&self, kind: &Kind, state: &mut State) {
        match kind {
            Kind::Payment => payments::fold_payment(state),
            Kind::Refund => payments::fold_refund(state),
            Kind::Dispute => disputes::fold(state),
            _ => {}
        }
    }

    fn signal(&self, kind: &Kind, state: &State) -> Option<Signal> {
        match (kind, state.status.as_deref().unwrap_or_default()) {
            (Kind::Payment, "authorised") => Some(Signal::Held),
            (Kind::Payment, "refused" | "capture_failed") => Some(Signal::Declined),
            (Kind::Payment, "cancelled" | "expired") => Some(Signal::Cancelled),
            (Kind::Dispute, _) => Some(Signal::MovesMoney),
            (Kind::Other(_), _) => Some(Signal::FraudWarning),
            _ => None,
        }
    }

    fn implied_statuses(&self, kind: &Kind, status: &str) -> &'static [&'static str] {
        if *kind == Kind::Payment && status == "captured" { &["authorised"] } else { &[] }
    }
}
