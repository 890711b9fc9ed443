//! Square's read API.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::{HeaderMap, Method};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::billing::{Key, Kind, Timestamp};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{
    RECENT_PREFIX, labelled, labelled_list, no_lines, with_recent_money,
};

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://connect.squareup.com",
    test_url: "https://connect.squareupsandbox.com",
    // Square publishes no limit.
    requests_per_second: 5.0,
    needs_client_id: false,
    livemode_of_key: |_| None,
    connect: |client, _, _| Box::new(SquareApi(client)),
};

const KINDS: [&str; 6] = ["customer", "subscription", "invoice", "refund", "payment", "dispute"];
const RECENT: Duration = Duration::from_hours(30 * 24);
/// Without a time, these lists go back only a year.
const BEGINNING: &str = "2009-01-01T00:00:00Z";

struct SquareApi(Arc<ApiClient>);

/// Where a listing goes on. A cursor is valid only with the query that gave it.
#[derive(Serialize, Deserialize)]
struct Place {
    /// Those still to list, the last one first. `None` lists with no location.
    locations: Vec<Option<String>>,
    changed_since: Timestamp,
    cursor: Option<String>,
    /// Square forgets a cursor after five minutes.
    made_at: Timestamp,
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    let detail = reply.body.list("errors").first().and_then(|error| error.text("detail"));
    Diagnosis { detail, ..Diagnosis::default() }
}

impl SquareApi {
    fn get(&self, path: String) -> ApiRequest {
        let headers = vec![
            ("authorization", format!("Bearer {}", self.0.key())),
            ("square-version", "2026-09-16".into()),
            ("content-type", "application/json".into()),
        ];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }

    /// A search changes nothing, though it is a POST.
    fn search(&self, path: &str, mut body: Value, cursor: Option<&str>) -> ApiRequest {
        body["limit"] = json!(100);
        cursor.into_iter().for_each(|cursor| body["cursor"] = json!(cursor));
        ApiRequest { method: Method::POST, body: Some(body.to_string()), ..self.get(path.into()) }
    }

    async fn first_place(&self, kind: &str) -> Result<Place, ApiError> {
        let mut locations = Vec::new();
        // These lists cover one location at a time.
        if matches!(kind, "payment" | "invoice")
            && let Some(reply) =
                self.0.retrieve(&self.get("/v2/locations".into()), diagnose).await?
        {
            locations.extend(reply.value.list("locations").iter().map(|one| one.id("id")));
        }
        if locations.is_empty() {
            locations.push(None);
        }
        Ok(Place {
            locations,
            changed_since: Utc::now() - RECENT,
            cursor: None,
            made_at: Utc::now(),
        })
    }

    fn page_request(&self, kind: &str, is_recent: bool, place: &Place) -> ApiRequest {
        let is_fresh = Utc::now() - Duration::from_mins(4) < place.made_at;
        let cursor = place.cursor.as_deref().filter(|_| is_fresh);
        if kind == "subscription" {
            return self.search("/v2/subscriptions/search", json!({}), cursor);
        }
        let (has_times, since) = (
            matches!(kind, "payment" | "refund"),
            place.changed_since.format("%FT%TZ").to_string(),
        );
        let parameters = [
            ("limit", Some("100").filter(|_| kind != "dispute")),
            ("location_id", place.locations.last().and_then(Option::as_deref)),
            ("begin_time", has_times.then_some(BEGINNING)),
            ("updated_at_begin_time", is_recent.then_some(&since)),
            ("sort_field", is_recent.then_some("UPDATED_AT")),
            ("cursor", cursor),
        ];
        let query = parameters
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", escaped((*value)?)?)));
        self.get(format!("/v2/{kind}s?{}", Vec::from_iter(query).join("&")))
    }
}

#[async_trait]
impl Api for SquareApi {
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let reply = self
            .0
            .read(
                &self.get("/v2/webhooks/subscriptions?include_disabled=true&limit=100".into()),
                diagnose,
            )
            .await?;
        Ok(Some(WebhookEndpoint::all_in(
            reply.value.list("subscriptions"),
            "notification_url",
            "event_types",
            |one| one["enabled"] == true,
        )))
    }

    fn event_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(28 * 24))
    }

    async fn list_events(
        &self,
        _: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let filter = json!({"created_at": {"start_at": period.start(), "end_at": period.end()}});
        let request = self.search(
            "/v2/events",
            json!({"query": {"filter": filter, "sort": {"order": "DESC"}}}),
            page,
        );
        let reply = match self.0.read(&request, diagnose).await {
            // The list has to be turned on, and the object sweep heals without it.
            Err(error) if error.is_refusal() || error.is_hopeless() && page.is_none() => {
                Value::Null
            }
            // The cursor has expired.
            Err(error) if error.is_hopeless() => {
                return self.list_events(&Account::default(), period, None).await;
            }
            reply => reply?.value,
        };
        let event =
            |event: &Value| ListedEvent { headers: HeaderMap::new(), body: event.to_string() };
        Ok(Page::new(reply.list("events").iter().map(event).collect(), reply.id("cursor")))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        with_recent_money(&KINDS)
    }

    fn all_listings(&self) -> Vec<Listing> {
        KINDS.map(String::from).into()
    }

    async fn list(
        &self,
        _: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let kind = listing.trim_start_matches(RECENT_PREFIX);
        let mut place = match page.and_then(|page| serde_json::from_str(page).ok()) {
            Some(place) => place,
            None => self.first_place(kind).await?,
        };
        let reply =
            self.0.read(&self.page_request(kind, kind != listing, &place), diagnose).await?;
        (place.cursor, place.made_at) = (reply.value.id("cursor"), Utc::now());
        if place.cursor.is_none() {
            place.locations.pop();
        }
        let next = (!place.locations.is_empty()).then(|| json!(place).to_string());
        Ok(Page::new(labelled_list(&reply, &format!("{kind}s"), kind), next))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let kind = pointer.kind.as_ref().map_or("", Kind::as_str);
        let (name, id) = match pointer.id.strip_suffix(Key::LINES_SUFFIX) {
            Some(order_id) => ("order", order_id),
            None if KINDS.contains(&kind) => (kind, pointer.id.as_str()),
            None => return Ok(None),
        };
        let Some(id) = escaped(id) else { return Ok(None) };
        let reply = self.0.retrieve(&self.get(format!("/v2/{name}s/{id}")), diagnose).await?;
        let label = |object| labelled(kind, Some(pointer.id.clone()), object);
        Ok(match reply {
            None if name == "order" => Some(no_lines(&pointer.id)),
            Some(reply) if name == "order" => {
                Some(reply.with(label(json!({"line_items": reply.value["order"]["line_items"]}))))
            }
            reply => reply
                .filter(|reply| reply.value[name].is_object())
                .map(|reply| reply.with(label(reply.value[name].clone()))),
        })
    }
}
