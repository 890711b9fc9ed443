//! Paddle's read API.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

use crate::billing::Timestamp;
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::http::id_pages::IdPages;
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::asked_for;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.paddle.com",
    test_url: "https://sandbox-api.paddle.com",
    // Half of the 240 a minute that Paddle allows an IP address.
    requests_per_second: 2.0,
    livemode_of_key: |key| {
        key.split('_').find_map(|part| matches!(part, "live" | "sdbx").then_some(part == "live"))
    },
    needs_client_id: false,
    connect: |client, _, _| Box::new(PaddleApi(client)),
};

const OBJECT_PAGES: IdPages =
    IdPages { after_parameter: "after", id_path: "id", has_more: "meta.pagination.has_more" };
const EVENT_PAGES: IdPages = IdPages { id_path: "event_id", ..OBJECT_PAGES };

/// Each entity, the prefix of its ids, and the query that lists all of it.
const RESOURCES: &[(&str, &str, &str)] = &[
    ("subscription", "sub_", "per_page=200"),
    ("customer", "ctm_", "per_page=200&status=active,archived"),
    ("product", "pro_", "per_page=200&status=active,archived"),
    ("price", "pri_", "per_page=200&status=active,archived"),
    ("adjustment", "adj_", "per_page=50"),
    ("transaction", "txn_", "per_page=30"),
];

pub fn entity_of(id: &str) -> Option<&'static str> {
    RESOURCES.iter().find(|(_, prefix, _)| id.starts_with(prefix)).map(|(entity, ..)| *entity)
}

pub(super) struct PaddleApi(pub(super) Arc<ApiClient>);

impl PaddleApi {
    pub(super) fn get(&self, path: String) -> ApiRequest {
        let headers = vec![
            ("authorization", format!("Bearer {}", self.0.key())),
            ("paddle-version", "1".into()),
        ];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }
}

pub(super) fn diagnose(reply: &ErrorReply) -> Diagnosis {
    Diagnosis { detail: reply.body.text("error.detail"), ..Diagnosis::default() }
}

#[async_trait]
impl Api for PaddleApi {
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let request = self.get("/notification-settings?per_page=200".into());
        let reply = self.0.read(&request, diagnose).await?;
        let is_enabled =
            |one: &Value| one["active"] == true && one["traffic_source"] != "simulation";
        let list = reply.items(&request, "data")?;
        Ok(Some(WebhookEndpoint::all_in(list, "destination", "subscribed_events", is_enabled)))
    }

    fn event_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(90 * 24))
    }

    async fn list_events(
        &self,
        _: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let [from, to] =
            [period.start(), period.end()].map(|time| time.format("%FT%T%.6fZ").to_string());
        let request =
            self.get(format!("/events?per_page=200&order_by=id[DESC]&from={from}&to={to}"));
        Ok(Page::after_id(&self.0, request, diagnose, &EVENT_PAGES, page).await?.into_events())
    }

    fn swept_listings(&self) -> Vec<Listing> {
        self.all_listings().into_iter().filter(|path| path.starts_with("/subscriptions")).collect()
    }

    fn all_listings(&self) -> Vec<Listing> {
        RESOURCES.iter().map(|(entity, _, query)| format!("/{entity}s?{query}")).collect()
    }

    async fn list(
        &self,
        _: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let request = self.get(listing.into());
        let Page { items, next, .. } =
            Page::after_id(&self.0, request.clone(), diagnose, &OBJECT_PAGES, page).await?;
        Ok(Page::new(
            items.iter().map(|item| item.parse(&request)).collect::<Result<_, _>>()?,
            next,
        ))
    }

    fn has_catalogue(&self) -> bool {
        true
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let path = match entity_of(&pointer.id).zip(escaped(&pointer.id)) {
            // An adjustment has no path of its own.
            Some(("adjustment", id)) => format!("/adjustments?id={id}"),
            Some((entity, id)) => format!("/{entity}s/{id}"),
            None => return Ok(None),
        };
        let request = self.get(path);
        let Some(reply) = self.0.retrieve(&request, diagnose).await? else { return Ok(None) };
        let object = match &reply.value["data"] {
            Value::Array(matches) if entity_of(&pointer.id) == Some("adjustment") => {
                matches.first()
            }
            object => Some(object),
        };
        let Some(object) = object else { return Ok(None) };
        Ok(Some(reply.with(asked_for(&request, &pointer.id, object)?.clone())))
    }
}
