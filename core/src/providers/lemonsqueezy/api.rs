//! Lemon Squeezy's read API. It has no event list and no filter by time, so a sweep reads everything.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde_json::{Value, json};

use super::objects::INVOICE_PREFIX;
use crate::billing::{Key, Kind};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::http::id_pages::EMPTY_WITH_MORE;
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{asked_for, labelled, no_lines};
use crate::signature::Options;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.lemonsqueezy.com",
    test_url: "https://api.lemonsqueezy.com",
    // It allows 300 a minute.
    requests_per_second: 2.0,
    needs_client_id: false,
    livemode_of_key: |_| None,
    connect: |client, options, _| Box::new(LemonApi::new(client, options)),
};

/// Subscriptions come before orders, so that the orders which started them are never taken for purchases.
const LISTS: [&str; 4] = ["customers", "subscriptions", "orders", "subscription-invoices"];
pub(super) const MEDIA_TYPE: &str = "application/vnd.api+json";
const CATEGORIES_MAX: usize = 10_000;

pub(super) struct LemonApi {
    pub(super) client: Arc<ApiClient>,
    store_id: Option<String>,
    /// By price. A price never changes, and a store has few.
    categories: Mutex<HashMap<String, Value>>,
}

pub(super) fn diagnose(reply: &ErrorReply) -> Diagnosis {
    let detail = reply.body.list("errors").first().and_then(|error| error.text("detail"));
    Diagnosis { detail, ..Diagnosis::default() }
}

/// Its `urls` are signed links into the customer's portal.
fn without_secrets(resource: &Value) -> Value {
    let mut attributes = resource.map("attributes");
    attributes.remove("urls");
    json!({"type": resource["type"], "id": resource["id"], "attributes": attributes})
}

impl LemonApi {
    pub(super) fn new(client: Arc<ApiClient>, options: &Options) -> Self {
        let store_id = options.get("store_id").and_then(|id| escaped(id));
        Self { client, store_id, categories: Mutex::default() }
    }

    pub(super) fn get(&self, path: String) -> ApiRequest {
        let headers = vec![
            ("authorization", format!("Bearer {}", self.client.key())),
            ("accept", MEDIA_TYPE.into()),
            ("content-type", MEDIA_TYPE.into()),
        ];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }

    pub(super) async fn resource(
        &self,
        list: &str,
        id: &str,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let Some(escaped) = escaped(id) else { return Ok(None) };
        let request = self.get(format!("/v1/{list}/{escaped}"));
        let Some(reply) = self.client.retrieve(&request, diagnose).await? else { return Ok(None) };
        let resource = asked_for(&request, id, &reply.value["data"])?;
        // Each kind counts its ids by itself.
        if resource["type"] != list || !resource["attributes"].is_object() {
            return Err(request.failed(format!("the reply is not one of the {list}")));
        }
        Ok(Some(reply.with(without_secrets(resource))))
    }

    fn store_filter(&self) -> String {
        self.store_id.as_ref().map(|id| format!("&filter[store_id]={id}")).unwrap_or_default()
    }

    /// The source's store, or else the oldest that the key reads, which opening another does not change.
    async fn first_store(&self) -> Result<Option<String>, ApiError> {
        if let Some(id) = &self.store_id {
            return Ok(self.resource("stores", id).await?.map(|_| id.clone()));
        }
        let request = self.get("/v1/stores?page[size]=100".into());
        let reply = self.client.read(&request, diagnose).await?;
        let ids = reply.items(&request, "data")?.iter().filter_map(|store| store.id("id"));
        Ok(ids.min_by_key(|id| id.parse::<u64>().unwrap_or(u64::MAX)))
    }

    /// Only the price of an order's item says whether it recurs.
    async fn lines(&self, lines_id: &str) -> Result<Dated<Value>, ApiError> {
        let order = self.resource("orders", lines_id.trim_end_matches(Key::LINES_SUFFIX)).await?;
        let price_id =
            order.as_ref().and_then(|order| order.value.id("attributes.first_order_item.price_id"));
        let Some((order, price_id)) = order.zip(price_id) else { return Ok(no_lines(lines_id)) };
        let mut category = self.categories.lock().unwrap().get(&price_id).cloned();
        if category.is_none() {
            let price = self.resource("prices", &price_id).await?;
            category = price.map(|price| price.value.at("attributes.category").clone());
            let mut categories = self.categories.lock().unwrap();
            let has_room = categories.len() < CATEGORIES_MAX;
            categories.extend(category.clone().filter(|_| has_room).map(|known| (price_id, known)));
        }
        let attributes = &order.value["attributes"];
        let found = json!({"category": category, "total": attributes["total"], "first_order_item": attributes["first_order_item"]});
        Ok(order.with(labelled(Kind::lines().as_str(), Some(lines_id.into()), found)))
    }
}

#[async_trait]
impl Api for LemonApi {
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        match self.first_store().await {
            Err(error) if error.is_refusal() => Ok(None),
            store => store,
        }
    }

    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let request = self.get(format!("/v1/webhooks?page[size]=100{}", self.store_filter()));
        let reply = self.client.read(&request, diagnose).await?;
        let list = reply.items(&request, "data")?;
        Ok(Some(WebhookEndpoint::all_in(list, "attributes.url", "attributes.events", |_| true)))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        LISTS.map(String::from).into()
    }

    fn all_listings(&self) -> Vec<Listing> {
        self.swept_listings()
    }

    async fn list(
        &self,
        _: &Account,
        list: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let number: u64 = page.and_then(|page| page.parse().ok()).unwrap_or(1);
        let store = self.store_filter();
        let request = self.get(format!("/v1/{list}?page[size]=100&page[number]={number}{store}"));
        let reply = self.client.read(&request, diagnose).await?;
        let items = reply.items(&request, "data")?;
        let has_more = reply.value.at("links.next").is_string()
            || reply.value.at("meta.page.lastPage").as_u64() > Some(number);
        if has_more && items.is_empty() {
            return Err(request.failed(EMPTY_WITH_MORE));
        }
        let items = items.iter().map(|one| reply.with(without_secrets(one))).collect();
        Ok(Page::new(items, has_more.then(|| (number + 1).to_string())))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let id = pointer.id.as_str();
        match (pointer.kind.as_ref().map_or("", Kind::as_str), id.strip_prefix(INVOICE_PREFIX)) {
            (_, Some(id)) => self.resource("subscription-invoices", id).await,
            ("subscription_invoice", _) => self.resource("subscription-invoices", id).await,
            ("order" | "invoice" | "payment", _) => self.resource("orders", id).await,
            ("subscription", _) => self.resource("subscriptions", id).await,
            ("customer", _) => self.resource("customers", id).await,
            ("line_items", _) => self.lines(id).await.map(Some),
            _ => Ok(None),
        }
    }

    fn livemode_of(&self, object: &Value) -> Option<bool> {
        object.flag("attributes.test_mode").map(|test| !test)
    }
}
