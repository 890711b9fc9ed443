//! Apple's App Store, with version 2 of its server notifications.

mod api;
mod chain;
mod guide;
mod jws;
#[cfg(any(test, feature = "sample"))]
mod model;
mod objects;
mod scheme;
mod stand_in;

use serde_json::Value;

use super::api::ApiSpec;
use super::app_store::{BOOKS, StoreRules, time_at};
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Books, Kind, Object, Rules, Snapshot, Timestamp};
use crate::payload::fields::{Fields, compact, required};
use crate::payload::{Unreadable, json};
use crate::signature::{Credentials, Options, Scheme};

pub struct Apple;

impl Provider for Apple {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn is_app_store(&self) -> bool {
        true
    }

    fn settings(&self) -> &'static [&'static str] {
        &["bundle_id", "app_id", "key_id", "issuer_id", "root_certificate"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(scheme::AppleScheme::new(credentials)?))
    }

    fn check_key(&self, key: &str, options: &Options) -> anyhow::Result<()> {
        api::Tokens::new(key, options).map(drop)
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    /// The payload is the notification with its parts decoded, so that SQL can read it.
    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let body: Value = serde_json::from_slice(request.body)?;
        let notification = match body["signedPayload"].as_str() {
            Some(signed) => {
                required(jws::open_notification(signed, jws::peek).ok(), "signedPayload")?
            }
            None => body,
        };
        Ok(vec![Envelope {
            event_id: required(notification.text("notificationUUID"), "notificationUUID")?,
            event_type: notification.text("notificationType"),
            object_id: objects::subject(&notification).map(|(_, id)| id),
            occurred_at: time_at(&notification, "signedDate"),
            payload: json::clean(compact(&notification).as_bytes())?.text.into_owned().into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let kind = objects::subject(event).map(|(kind, _)| kind);
        Lineage::new(
            kind.as_ref().map(Kind::as_str),
            [(Kind::Customer, event.id("data.transactionInfo.originalTransactionId"))],
        )
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let livemode = scheme::addressee(&event).and_then(|addressee| addressee.livemode);
        let info = event.at("data.transactionInfo");
        let bought_at =
            time_at(info, "purchaseDate").filter(|_| info["transactionReason"] == "PURCHASE");
        Ok(EventContent {
            livemode,
            bought_at,
            snapshots: objects::read(&event)?,
            ..EventContent::default()
        })
    }

    /// The API's answers are stored in the shape of a notification.
    fn read_object(&self, object: Value, _: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        objects::read(&object)
    }

    fn reread(&self, _: &Object, _: Value) -> Option<Vec<Snapshot>> {
        None
    }

    fn rules(&self) -> &'static dyn Rules {
        &StoreRules { guide: guide::GUIDE, fold: |_, _| {} }
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(BOOKS)
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}
