//! RevenueCat, which reports the sales of several stores, and is the way to Google Play.

mod api;
mod events;
mod fetched;
mod guide;
#[cfg(any(test, feature = "sample"))]
mod model;
mod people;
mod scheme;
mod stores;

use anyhow::ensure;
use serde_json::Value;

use super::api::ApiSpec;
use super::app_store::{BOOKS, StoreRules, time_at};
use super::content::{EventContent, Lineage};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request, check_plain_key};
use crate::billing::{Books, Kind, Object, Rules, Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::signature::{Credentials, Options, Scheme};
use people::Person;

pub struct RevenueCat;

impl Provider for RevenueCat {
    fn guide(&self) -> Guide {
        guide::GUIDE
    }

    fn is_app_store(&self) -> bool {
        true
    }

    fn settings(&self) -> &'static [&'static str] {
        &["tolerance", "signing_secrets", "project_id", "stores"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        stores::check(&credentials.options)?;
        Ok(Box::new(scheme::RevenueCatScheme::new(credentials)))
    }

    fn check_key(&self, key: &str, options: &Options) -> anyhow::Result<()> {
        ensure!(
            options.contains_key("project_id"),
            "`project_id` is missing, and `api_key` needs it"
        );
        check_plain_key(key)
    }

    fn check_beside(&self, other_provider: &str, options: &Options) -> anyhow::Result<()> {
        stores::check_beside(other_provider, options)
    }

    #[cfg(any(test, feature = "sample"))]
    fn model(&self) -> Option<&'static crate::model::Model> {
        Some(&model::MODEL)
    }

    fn signature_header(&self) -> &'static str {
        scheme::SIGNATURE_HEADER
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let body: Value = serde_json::from_str(request.json)?;
        let event = &body["event"];
        Ok(vec![Envelope {
            event_id: required(event.id("id"), "event.id")?,
            event_type: event.text("type"),
            object_id: events::subject(event).map(|(_, id)| id),
            occurred_at: time_at(event, "event_timestamp_ms"),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, body: &Value) -> Lineage {
        let (event, kind) = (&body["event"], events::subject(&body["event"]).map(|(kind, _)| kind));
        let person = Person::of_event(event);
        let listed = ["transferred_from", "transferred_to", "redeemed_from", "redeemed_by"]
            .into_iter()
            .flat_map(|side| event.list(side));
        Lineage {
            listed_customers: listed.filter_map(Value::as_str).map(people::customer_id).collect(),
            parents: person
                .iter()
                .flat_map(Person::customer_ids)
                .map(|id| (Kind::Customer, id))
                .collect(),
            kind: kind.unwrap_or_default(),
        }
    }

    fn read(&self, body: Value, options: &Options) -> Result<EventContent, Unreadable> {
        let event = &body["event"];
        let snapshots = if stores::counts(options, &event["store"]) {
            events::read(event)?
        } else {
            Vec::new()
        };
        Ok(EventContent {
            livemode: stores::livemode_of(event),
            snapshots,
            bought_at: events::bought_at(event),
            ..EventContent::default()
        })
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        fetched::read(&object, as_of)
    }

    fn reread(&self, _: &Object, _: Value) -> Option<Vec<Snapshot>> {
        None
    }

    fn reading(&self, options: &Options) -> Option<String> {
        Some(stores::counted(options).join(" "))
    }

    fn rules(&self) -> &'static dyn Rules {
        &StoreRules { guide: guide::GUIDE, fold: events::fold }
    }

    fn books(&self, _: &Options) -> Option<Books> {
        Some(BOOKS)
    }

    fn api(&self) -> Option<&'static ApiSpec> {
        Some(&api::SPEC)
    }
}
