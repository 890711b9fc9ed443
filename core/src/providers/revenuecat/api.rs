//! Version 2 of RevenueCat's API. It has no list of events, and lists purchases only by customer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::stores;
use crate::billing::Kind;
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, Listing, Page, WebhookEndpoint};
use crate::providers::app_store::time_at;
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{RECENT_PREFIX, asked_for};
use crate::signature::Options;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.revenuecat.com",
    test_url: "https://api.revenuecat.com",
    // Half of what it allows.
    requests_per_second: 4.0,
    needs_client_id: false,
    livemode_of_key: |_| None,
    connect: |client, options, _| {
        Box::new(RevenueCatApi { client, options: options.clone(), products: Mutex::default() })
    },
};

/// Each customer on a page takes two more requests or so.
const PAGE_SIZE: usize = 20;
/// Of one customer's subscriptions, purchases or aliases.
const PAGES_MAX: usize = 500;
const RECENT: TimeDelta = TimeDelta::days(30);
/// The stores whose subscriptions have a list of transactions, without which their first one's id is not known.
const WITH_TRANSACTIONS: [&str; 3] = ["app_store", "mac_app_store", "play_store"];

struct RevenueCatApi {
    client: Arc<ApiClient>,
    options: Options,
    /// The store's id for each of RevenueCat's.
    products: Mutex<HashMap<String, Value>>,
}

/// One of the API's subscriptions, with its transactions from the oldest. A lapse or a change of product begins another.
struct Run {
    subscription: Dated<Value>,
    transactions: Vec<Value>,
}

impl Run {
    fn first_id(&self) -> Option<String> {
        let id = self.transactions.first()?.id("id")?;
        // Google numbers the renewals of an order, as in `GPA.1234..5`.
        Some(id.split("..").next()?.into())
    }

    /// Whether webhooks give it the original transaction of `earlier`. Apple keeps that for a whole group of
    /// products, of which only one runs at a time. The API does not say which group a product is in.
    fn continues(&self, earlier: &Self) -> bool {
        let (own, other) = (&self.subscription.value, &earlier.subscription.value);
        let is_alike =
            ["store", "environment", "ownership"].iter().all(|name| own[name] == other[name]);
        match own["store"] == "play_store" {
            true => is_alike && self.first_id() == earlier.first_id(),
            false => {
                is_alike
                    && (other["gives_access"] != true
                        || time_at(own, "starts_at") >= time_at(other, "ends_at"))
            }
        }
    }
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    Diagnosis {
        detail: reply.body.text("message"),
        retry: reply.body.flag("retryable").filter(|retry| *retry),
        ..Diagnosis::default()
    }
}

fn segment(object: &Value, name: &str) -> String {
    object.id(name).as_deref().and_then(escaped).unwrap_or_default()
}

impl RevenueCatApi {
    fn get(&self, path: &str) -> ApiRequest {
        let project = self.options.get("project_id").and_then(|id| escaped(id)).unwrap_or_default();
        let headers = vec![("authorization", format!("Bearer {}", self.client.key()))];
        ApiRequest {
            path: format!("/v2/projects/{project}/{path}"),
            headers,
            ..ApiRequest::default()
        }
    }

    /// Only the query of `next_page` is used, so that a reply cannot send the key elsewhere.
    async fn page(&self, list: &str, query: &str) -> Result<Page<Dated<Value>>, ApiError> {
        let request = self.get(format!("{list}?{query}").trim_end_matches('?'));
        let reply = self.client.read(&request, diagnose).await?;
        let items =
            reply.items(&request, "items")?.iter().map(|item| reply.with(item.clone())).collect();
        Ok(Page::new(
            items,
            reply
                .value
                .text("next_page")
                .map(|url| url.split_once('?').unwrap_or_default().1.into()),
        ))
    }

    async fn all(&self, list: &str, query: &str) -> Result<Vec<Dated<Value>>, ApiError> {
        let (mut all, mut queries) = (Vec::new(), vec![query.to_owned()]);
        while let Some(query) = queries.last().filter(|_| queries.len() <= PAGES_MAX) {
            let Page { items, next, .. } = self.page(list, query).await?;
            all.extend(items);
            match next {
                None => return Ok(all),
                Some(next) if queries.contains(&next) => break,
                Some(next) => queries.push(next),
            }
        }
        Err(self.get(list).failed("the list would never end"))
    }

    async fn of_customer(&self, customer: &str, list: &str) -> Result<Vec<Dated<Value>>, ApiError> {
        let mut all = match self.all(&format!("customers/{customer}/{list}"), "").await {
            // They were deleted a moment ago.
            Err(ApiError::Status { status, .. }) if status == 404 => Vec::new(),
            all => all?,
        };
        all.retain(|one| stores::counts(&self.options, &one.value["store"]));
        Ok(all)
    }

    /// A customer's subscriptions as webhooks know them, each as its runs from the oldest.
    async fn subscriptions(&self, customer: &str) -> Result<Vec<Vec<Run>>, ApiError> {
        let (mut listed, mut all) =
            (self.of_customer(customer, "subscriptions").await?, Vec::<Vec<Run>>::new());
        listed.sort_by_key(|one| time_at(&one.value, "starts_at"));
        for subscription in listed
            .into_iter()
            .filter(|one| WITH_TRANSACTIONS.iter().any(|store| one.value["store"] == *store))
        {
            let transactions = self
                .all(
                    &format!("subscriptions/{}/transactions", segment(&subscription.value, "id")),
                    "",
                )
                .await?;
            let mut run = Run {
                subscription,
                transactions: transactions.into_iter().map(|one| one.value).collect(),
            };
            run.transactions.sort_by_key(|one| time_at(one, "purchased_at"));
            match all.iter_mut().find(|runs| runs.last().is_some_and(|last| run.continues(last))) {
                Some(runs) => runs.push(run),
                None => all.push(vec![run]),
            }
        }
        Ok(all)
    }

    async fn product_of(&self, object: &Value) -> Result<Value, ApiError> {
        let Some(id) = object.id("product_id") else { return Ok(object["store"].clone()) };
        if let Some(known) = self.products.lock().unwrap().get(&id) {
            return Ok(known.clone());
        }
        let request = self.get(&format!("products/{}", segment(object, "product_id")));
        let product = self.client.read(&request, diagnose).await?.value;
        let found = asked_for(&request, &id, &product)?["store_identifier"].clone();
        Ok(self.products.lock().unwrap().entry(id).or_insert(found).clone())
    }

    /// All that `fetched.rs` reads of a subscription or a purchase. `runs` are those of a subscription.
    async fn gather(
        &self,
        id: &str,
        object: &Dated<Value>,
        runs: &[Run],
        aliases: &[Value],
    ) -> Result<Dated<Value>, ApiError> {
        let (data, last) = (&object.value, runs.last().and_then(|run| run.transactions.last()));
        let (kind, list) = if data["object"] == "purchase" {
            ("payment", "purchases")
        } else {
            ("subscription", "subscriptions")
        };
        let entitlements = match data.at("entitlements.next_page").is_string() {
            true => self
                .all(&format!("{list}/{}/entitlements", segment(data, "id")), "")
                .await?
                .into_iter()
                .map(|one| one.value)
                .collect(),
            false => data.list("entitlements.items").to_vec(),
        };
        let product_id = match last {
            Some(last) => last["product_store_identifier"].clone(),
            None => self.product_of(data).await?,
        };
        Ok(object.with(json!({
            "kind": kind, "id": id, "data": data, "product_id": product_id, "entitlements": entitlements, "aliases": aliases,
            "last_transaction": last, "started_at": runs.first().map_or(data, |run| &run.subscription.value)["starts_at"],
        })))
    }

    async fn aliases(&self, customer: &str) -> Result<Vec<Value>, ApiError> {
        Ok(self
            .of_customer(customer, "aliases")
            .await?
            .into_iter()
            .map(|mut alias| alias.value["id"].take())
            .collect())
    }

    async fn sales_of(&self, customer: &str) -> Result<Vec<Dated<Value>>, ApiError> {
        let (subscriptions, purchases) =
            (self.subscriptions(customer).await?, self.of_customer(customer, "purchases").await?);
        if subscriptions.is_empty() && purchases.is_empty() {
            return Ok(Vec::new());
        }
        let (aliases, mut sales) = (self.aliases(customer).await?, Vec::new());
        for runs in &subscriptions {
            let Some((id, last)) = runs[0].first_id().zip(runs.last()) else { continue };
            sales.push(self.gather(&id, &last.subscription, runs, &aliases).await?);
        }
        for purchase in &purchases {
            let Some(id) = purchase.value.id("store_purchase_identifier") else { continue };
            sales.push(self.gather(&id, purchase, &[], &aliases).await?);
        }
        Ok(sales)
    }
}

#[async_trait]
impl Api for RevenueCatApi {
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let endpoint = |Dated { value, .. }: Dated<Value>| {
            let types = value["event_types"].as_array().map(|types| {
                types.iter().filter_map(Value::as_str).map(str::to_uppercase).collect()
            });
            WebhookEndpoint {
                url: value.text("url").unwrap_or_default(),
                is_enabled: true,
                events: types.unwrap_or(vec!["*".into()]),
            }
        };
        Ok(Some(self.all("integrations/webhooks", "").await?.into_iter().map(endpoint).collect()))
    }

    /// Whoever buys has the app open. Subscriptions that renew without that are retrieved one by one.
    fn swept_listings(&self) -> Vec<Listing> {
        vec![format!("{RECENT_PREFIX}customer")]
    }

    fn all_listings(&self) -> Vec<Listing> {
        vec!["customer".into()]
    }

    /// Most customers have bought nothing.
    fn has_empty_pages(&self, _: Option<&str>) -> bool {
        true
    }

    async fn list(
        &self,
        _: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let Page { items, next, .. } =
            self.page("customers", page.unwrap_or(&format!("limit={PAGE_SIZE}"))).await?;
        let seen_from = listing.starts_with(RECENT_PREFIX).then(|| Utc::now() - RECENT);
        let mut sales = Vec::new();
        for customer in items
            .iter()
            .filter(|one| time_at(&one.value, "last_seen_at").is_none_or(|at| Some(at) > seen_from))
        {
            sales.extend(self.sales_of(&segment(&customer.value, "id")).await?);
        }
        Ok(Page::new(sales, next))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let noun = match pointer.kind {
            Some(Kind::Subscription) => "subscription",
            Some(Kind::Payment | Kind::Invoice) | None => "purchase",
            _ => return Ok(None),
        };
        let Some(id) = escaped(&pointer.id) else { return Ok(None) };
        let mut found =
            self.all(&format!("{noun}s"), &format!("store_{noun}_identifier={id}")).await?;
        // A family's members can have the buyer's ids.
        found.sort_by_key(|one| {
            (one.value["ownership"] != "family_shared", time_at(&one.value, "starts_at"))
        });
        let Some(object) =
            found.pop().filter(|one| stores::counts(&self.options, &one.value["store"]))
        else {
            return Ok(None);
        };
        let customer = segment(&object.value, "customer_id");
        let subscriptions =
            if noun == "subscription" { self.subscriptions(&customer).await? } else { Vec::new() };
        let runs = subscriptions
            .iter()
            .find(|runs| runs.iter().any(|run| run.subscription.value["id"] == object.value["id"]));
        let (runs, aliases) = (runs.map_or(&[][..], Vec::as_slice), self.aliases(&customer).await?);
        self.gather(
            &pointer.id,
            runs.last().map_or(&object, |run| &run.subscription),
            runs,
            &aliases,
        )
        .await
        .map(Some)
    }

    fn livemode_of(&self, object: &Value) -> Option<bool> {
        stores::livemode_of(&object["data"])
    }
}
