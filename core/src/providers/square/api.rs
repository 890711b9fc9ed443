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
use crate::providers::fetched::{RECENT_PREFIX, labelled, no_lines, with_recent_money};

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
/// The code of the error for a key that lacks a permission at every location.
const LACKS_PERMISSION: &str = "INSUFFICIENT_SCOPES";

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
    let error = reply.body.list("errors").first().unwrap_or(&Value::Null);
    let parts = ["code", "detail"].into_iter().filter_map(|field| error.text(field));
    Diagnosis { detail: Some(Vec::from_iter(parts).join(": ")), ..Diagnosis::default() }
}

/// Square leaves an empty list out, and any reply may have errors beside its list.
fn items<'a>(
    reply: &'a Dated<Value>,
    request: &ApiRequest,
    list: &str,
) -> Result<&'a [Value], ApiError> {
    let is_usual = |(key, value): (&String, &Value)| match key.as_str() {
        "errors" => value.as_array().is_some_and(Vec::is_empty),
        key => matches!(key, "cursor" | "count" | "metadata"),
    };
    match reply.value.as_object() {
        _ if !reply.value.list("errors").is_empty() => Err(request.failed("the reply has errors")),
        Some(fields) if fields.iter().all(is_usual) => Ok(&[]),
        _ => reply.items(request, list),
    }
}

/// Whether another location may still be read.
fn is_about_location(error: &ApiError) -> bool {
    error.is_refusal()
        && !matches!(error, ApiError::Forbidden { detail, .. } if detail.starts_with(LACKS_PERMISSION))
}

impl SquareApi {
    fn get(&self, path: String) -> ApiRequest {
        let headers = vec![
            ("authorization", format!("Bearer {}", self.0.key())),
            // Square retires endpoints, and not versions. Without one, the application's own would apply.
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
        if matches!(kind, "payment" | "invoice") {
            let request = self.get("/v2/locations".into());
            let reply = self.0.read(&request, diagnose).await?;
            locations.extend(items(&reply, &request, "locations")?.iter().map(|one| one.id("id")));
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
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        let request = self.get("/v2/merchants/me".into());
        let reply = match self.0.read(&request, diagnose).await {
            Err(error) if error.is_refusal() => return Ok(None),
            reply => reply?,
        };
        let id = reply.value.id("merchant.id");
        id.map(Some).ok_or_else(|| request.failed("the reply names no merchant"))
    }

    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let request = self.get("/v2/webhooks/subscriptions?include_disabled=true&limit=100".into());
        let reply = self.0.read(&request, diagnose).await?;
        Ok(Some(WebhookEndpoint::all_in(
            items(&reply, &request, "subscriptions")?,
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
            Err(error) if page.is_none() && (error.is_refusal() || error.is_hopeless()) => {
                return Ok(Page::new(Vec::new(), None));
            }
            // The cursor has expired.
            Err(error) if error.is_hopeless() => {
                return self.list_events(&Account::default(), period, None).await;
            }
            reply => reply?,
        };
        let event =
            |event: &Value| ListedEvent { headers: HeaderMap::new(), body: event.to_string() };
        let events = items(&reply, &request, "events")?.iter().map(event).collect();
        Ok(Page::new(events, reply.value.id("cursor")))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        with_recent_money(&KINDS)
    }

    fn all_listings(&self) -> Vec<Listing> {
        KINDS.map(String::from).into()
    }

    /// These are listed by location, of which some have none.
    fn has_empty_pages(&self, listing: Option<&str>) -> bool {
        listing.is_some_and(|listing| listing.ends_with("payment") || listing == "invoice")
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
        let request = self.page_request(kind, kind != listing, &place);
        let has_location = matches!(place.locations.last(), Some(Some(_)));
        let mut page = Page::new(Vec::new(), None);
        place.cursor = match self.0.read(&request, diagnose).await {
            Err(error) if has_location && is_about_location(&error) => {
                page.skipped.push(error);
                None
            }
            reply => {
                let reply = reply?;
                let label = |one: &Value| reply.with(labelled(kind, one.id("id"), one.clone()));
                page.items.extend(items(&reply, &request, &format!("{kind}s"))?.iter().map(label));
                reply.value.id("cursor")
            }
        };
        place.made_at = Utc::now();
        if place.cursor.is_none() {
            place.locations.pop();
        }
        page.next = (!place.locations.is_empty()).then(|| json!(place).to_string());
        Ok(page)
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
        let Some(escaped) = escaped(id) else { return Ok(None) };
        let request = self.get(format!("/v2/{name}s/{escaped}"));
        let Some(reply) = self.0.retrieve(&request, diagnose).await? else {
            return Ok((name == "order").then(|| no_lines(&pointer.id)));
        };
        let object = &reply.value[name];
        match object.id("id").or(object.id("dispute_id")) {
            Some(given) if given == id => {}
            // The id of a customer who has been merged gives the one that they became.
            Some(_) if name == "customer" => return Ok(None),
            _ => return Err(request.failed("the reply is not the object that was asked for")),
        }
        let data = match name {
            "order" => json!({"line_items": object["line_items"]}),
            _ => object.clone(),
        };
        Ok(Some(reply.with(labelled(kind, Some(pointer.id.clone()), data))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::{FakeApi, Processor, Twist};

    #[tokio::test]
    async fn a_key_names_its_merchant_if_it_may() {
        let fake = FakeApi::start(Processor::named("square")).unwrap();
        let api = SquareApi(ApiClient::new(&fake.url, FakeApi::KEY, 1000.0).unwrap().into());
        assert_eq!(api.key_owner().await.unwrap().as_deref(), Some("M1"));
        fake.twist(|_| Some(Twist::Refuse(403, &[])));
        assert_eq!(api.key_owner().await.unwrap(), None);
    }
}
