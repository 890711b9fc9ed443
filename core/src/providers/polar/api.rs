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
use crate::http::id_pages::{EMPTY_WITH_MORE, END_UNSTATED};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{asked_for, labelled};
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

pub(super) struct PolarApi {
    pub(super) client: Arc<ApiClient>,
    /// The webhook endpoint whose deliveries are this source's events.
    pub(super) endpoint_id: Option<String>,
}

pub(super) fn diagnose(reply: &ErrorReply) -> Diagnosis {
    // A request that fails validation gets a list.
    let first_fault = reply.body.list("detail").first().and_then(|fault| fault.text("msg"));
    Diagnosis {
        detail: first_fault.or(reply.body.text("detail")).or(reply.body.text("error")),
        ..Diagnosis::default()
    }
}

impl PolarApi {
    /// It names no version, since Polar removes each one after nine months.
    pub(super) fn get(&self, path: String) -> ApiRequest {
        let headers = vec![("authorization", format!("Bearer {}", self.client.key()))];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }

    /// `list` is a path that ends where a parameter can begin.
    async fn page(&self, list: &str, page: Option<&str>) -> Result<Page<Dated<Value>>, ApiError> {
        let number: i64 = page.and_then(|page| page.parse().ok()).unwrap_or(1);
        let request = self.get(format!("{list}limit=100&page={number}"));
        let reply = self.client.read(&request, diagnose).await?;
        let items = reply.items(&request, "items")?;
        let has_more = reply.value.at("pagination.max_page").as_i64().map(|last| last > number);
        let next = match (has_more, items.is_empty()) {
            (Some(true), true) => return Err(request.failed(EMPTY_WITH_MORE)),
            (None, false) => return Err(request.failed(END_UNSTATED)),
            (Some(true), false) => Some((number + 1).to_string()),
            (Some(false), _) | (None, true) => None,
        };
        Ok(Page::new(items.iter().map(|item| reply.with(item.clone())).collect(), next))
    }
}

fn label(kind: &str, object: &Dated<Value>) -> Dated<Value> {
    object.with(labelled(kind, object.value.id("id"), object.value.clone()))
}

#[async_trait]
impl Api for PolarApi {
    /// Reading the organization takes a scope of its own, but each customer names it.
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        // A person's token reads every organization that they belong to.
        if ["polar_pat_", "polar_at_u_"].iter().any(|start| self.client.key().starts_with(start)) {
            return Ok(None);
        }
        match self.page("/v1/customers/?", None).await {
            Err(error) if error.is_refusal() => Ok(None),
            page => Ok(page?.items.first().and_then(|one| one.value.id("organization_id"))),
        }
    }

    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let request = self.get("/v1/webhooks/endpoints?limit=100".into());
        let reply = self.client.read(&request, diagnose).await?;
        let list = reply.items(&request, "items")?;
        Ok(Some(WebhookEndpoint::all_in(list, "url", "events", |one| one["enabled"] != false)))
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
        let Page { items, next, .. } = self.page(&list, page).await?;
        // An event that Polar has archived has no payload.
        let event = |Dated { value: delivery, .. }: &Dated<Value>| {
            let mut headers = HeaderMap::new();
            headers.insert(STANDARD_HEADERS[0], delivery.text("webhook_event.id")?.parse().ok()?);
            // The signature's header says under which name the id is.
            headers.insert(STANDARD_HEADERS[2], HeaderValue::from_static(""));
            Some(ListedEvent { headers, body: delivery.text("webhook_event.payload")? })
        };
        Ok(Page::new(items.iter().filter_map(event).collect(), next))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        KINDS.map(String::from).into()
    }

    fn all_listings(&self) -> Vec<Listing> {
        self.swept_listings()
    }

    /// Archived events are left out after paging.
    fn has_empty_pages(&self, listing: Option<&str>) -> bool {
        listing.is_none()
    }

    async fn list(
        &self,
        _: &Account,
        kind: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let Page { items, next, .. } = self.page(&format!("/v1/{kind}s/?"), page).await?;
        Ok(Page::new(items.iter().map(|item| label(kind, item)).collect(), next))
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
        let request = self.get(format!("/v1/{kind}s/{id}"));
        let found = match kind {
            // A refund has no path of its own.
            "refund" => self.page(&format!("/v1/refunds/?id={id}&"), None).await?.items.pop(),
            _ => self.client.retrieve(&request, diagnose).await?,
        };
        let Some(object) = found else { return Ok(None) };
        asked_for(&request, &pointer.id, &object.value)?;
        Ok(Some(label(kind, &object)))
    }
}
