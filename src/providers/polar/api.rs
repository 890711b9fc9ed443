//! Polar's read API.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::{HeaderMap, HeaderValue};
use serde_json::Value;

use crate::billing::{Kind, Timestamp};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{labelled, labelled_list};
use crate::providers::standard::STANDARD_HEADERS;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.polar.sh",
    test_url: "https://sandbox-api.polar.sh",
    // The sandbox allows 100 a minute, and production 500.
    requests_per_second: 1.5,
    needs_client_id: false,
    livemode_of_key: |_| None,
    connect: |client, options, _| {
        Box::new(PolarApi { client, endpoint_id: options.get("endpoint_id").cloned() })
    },
};

/// No list can be asked what has changed, so each sweep reads them whole.
const KINDS: [&str; 5] = ["customer", "subscription", "refund", "order", "dispute"];

struct PolarApi {
    client: Arc<ApiClient>,
    /// The webhook endpoint whose deliveries are this source's events.
    endpoint_id: Option<String>,
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    Diagnosis {
        detail: reply.body.text("detail").or(reply.body.text("error")),
        ..Diagnosis::default()
    }
}

impl PolarApi {
    fn get(&self, path: String) -> ApiRequest {
        let headers = vec![
            ("authorization", format!("Bearer {}", self.client.key())),
            ("polar-version", "2026-10".into()),
        ];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }

    /// Returns the reply, and the number of the next page.
    async fn page(
        &self,
        list: &str,
        page: Option<&str>,
    ) -> Result<(Dated<Value>, Option<String>), ApiError> {
        let number: i64 = page.and_then(|page| page.parse().ok()).unwrap_or(1);
        let reply =
            self.client.read(&self.get(format!("{list}limit=100&page={number}")), diagnose).await?;
        let has_more = reply.value.at("pagination.max_page").as_i64() > Some(number);
        Ok((reply, has_more.then(|| (number + 1).to_string())))
    }
}

#[async_trait]
impl Api for PolarApi {
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let reply = self
            .client
            .read(&self.get("/v1/webhooks/endpoints?limit=100".into()), diagnose)
            .await?;
        Ok(Some(WebhookEndpoint::all_in(reply.value.list("items"), "url", "events", |one| {
            one["enabled"] != false
        })))
    }

    fn event_retention(&self) -> Option<Duration> {
        self.endpoint_id.as_ref().map(|_| Duration::from_hours(90 * 24))
    }

    async fn list_events(
        &self,
        _: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let Some(endpoint) = self.endpoint_id.as_deref().and_then(escaped) else {
            return Ok(Page::new(Vec::new(), None));
        };
        let [from, to] = [period.start(), period.end()].map(|time| time.format("%FT%T%.6fZ"));
        let list = format!(
            "/v1/webhooks/deliveries?endpoint_id={endpoint}&start_timestamp={from}&end_timestamp={to}&"
        );
        let (reply, next) = self.page(&list, page).await?;
        let event = |delivery: &Value| {
            let mut headers = HeaderMap::new();
            headers.insert(STANDARD_HEADERS[0], delivery.text("webhook_event.id")?.parse().ok()?);
            // The signature's header says under which name the id is.
            headers.insert(STANDARD_HEADERS[2], HeaderValue::from_static(""));
            Some(ListedEvent { headers, body: delivery.text("webhook_event.payload")? })
        };
        Ok(Page::new(reply.value.list("items").iter().filter_map(event).collect(), next))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        KINDS.map(String::from).into()
    }

    fn all_listings(&self) -> Vec<Listing> {
        self.swept_listings()
    }

    async fn list(
        &self,
        _: &Account,
        kind: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let (reply, next) = self.page(&format!("/v1/{kind}s/?"), page).await?;
        Ok(Page::new(labelled_list(&reply, "items", kind), next))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let kind = match &pointer.kind {
            Some(Kind::Invoice | Kind::Payment) => "order",
            kind => kind.as_ref().map_or("", Kind::as_str),
        };
        let Some(id) = escaped(&pointer.id).filter(|_| KINDS.contains(&kind)) else {
            return Ok(None);
        };
        if kind == "refund" {
            // A refund has no path of its own.
            let (reply, _) = self.page(&format!("/v1/refunds/?id={id}&"), None).await?;
            return Ok(labelled_list(&reply, "items", kind).pop());
        }
        let reply = self.client.retrieve(&self.get(format!("/v1/{kind}s/{id}")), diagnose).await?;
        Ok(reply.map(|reply| reply.with(labelled(kind, reply.value.id("id"), reply.value.clone()))))
    }
}
