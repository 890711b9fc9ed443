//! A processor's read API. Each provider builds its own requests, and reads its own pages and errors.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::HeaderMap;
use serde_json::Value;

use super::content::{Account, Pointer};
use crate::billing::Timestamp;
use crate::http::api_client::{ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply};
use crate::http::id_pages::IdPages;
use crate::payload::fields::Fields;
use crate::signature::Options;

/// What can be said about an API before it is called.
pub struct ApiSpec {
    pub live_url: &'static str,
    pub test_url: &'static str,
    /// The default pace, which leaves the user's application most of the processor's limit.
    pub requests_per_second: f64,
    /// Whether `api_key` is the secret that goes with the setting `client_id`.
    pub needs_client_id: bool,
    /// The mode that the prefix of a key, or of its client id, gives away.
    pub livemode_of_key: fn(&str) -> Option<bool>,
    pub connect: Connect,
}

/// The last argument is the setting `account`.
type Connect = fn(Arc<ApiClient>, &Options, Option<&str>) -> Box<dyn Api>;

/// A provider's name for one list of objects. Stored cursors hold it, so it must not change.
pub type Listing = String;

pub struct Page<T> {
    pub items: Vec<T>,
    /// Where the next page begins, in any form that the provider can read back after a restart.
    pub next: Option<String>,
    /// Why each object that the list names, and that is not in `items`, could not be read.
    pub skipped: Vec<ApiError>,
}

impl<T> Page<T> {
    pub fn new(items: Vec<T>, next: Option<String>) -> Self {
        Self { items, next, skipped: Vec::new() }
    }
}

/// An event from the processor's list, as its webhook would have come.
pub struct ListedEvent {
    pub headers: HeaderMap,
    pub body: String,
}

/// Where the processor sends webhooks, and which.
pub struct WebhookEndpoint {
    pub url: String,
    pub is_enabled: bool,
    /// `*` stands for all.
    pub events: Vec<String>,
}

impl WebhookEndpoint {
    /// Reads a list of them, given the paths of their URLs and their events.
    pub fn all_in(
        list: &[Value],
        url: &str,
        events: &str,
        is_enabled: fn(&Value) -> bool,
    ) -> Vec<Self> {
        let name = |event: &Value| event.text("").or(event.text("name"));
        let read = |one: &Value| Self {
            url: one.text(url).unwrap_or_default(),
            is_enabled: is_enabled(one),
            events: one.list(events).iter().filter_map(name).collect(),
        };
        list.iter().map(read).collect()
    }
}

#[async_trait]
pub trait Api: Send + Sync {
    /// False for a key that reads only the accounts that events name.
    fn has_own_account(&self) -> bool {
        true
    }

    /// The id of the source's own account, if events can name it and the key can tell.
    async fn own_account(&self) -> Result<Option<String>, ApiError> {
        Ok(None)
    }

    /// A lasting id of whatever the key reads, which every key for the same data would give.
    /// `None` if the API cannot tell, or the key may not ask.
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        self.own_account().await
    }

    /// `None` if its API does not list them.
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        Ok(None)
    }

    /// The reads that it allows in 30 days, given the payments made in them.
    fn allowance(&self, _payments: i64) -> Option<i64> {
        None
    }

    /// How long it lists an event. `None` if it has no event list, and so no event sweep.
    fn event_retention(&self) -> Option<Duration> {
        None
    }

    /// The events of a period, newest first.
    async fn list_events(
        &self,
        _account: &Account,
        _period: RangeInclusive<Timestamp>,
        _page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        Ok(Page::new(Vec::new(), None))
    }

    /// What each object sweep lists. It retrieves the other objects that it must see one by one.
    fn swept_listings(&self) -> Vec<Listing>;

    /// What a backfill lists. Refunds come before payments, since they know better when their
    /// money moved.
    fn all_listings(&self) -> Vec<Listing>;

    /// Whether `retrieve` finds every product and price.
    fn has_catalogue(&self) -> bool {
        false
    }

    /// Whether this refusal of a listing means that the account has no such objects, as when a
    /// product is turned off. A sweep or a backfill is then whole without it.
    fn is_not_offered(&self, _listing: &str, _refusal: &ApiError) -> bool {
        false
    }

    /// Whether a listing, or with `None` the list of events, can have an empty page before its last.
    fn has_empty_pages(&self, _listing: Option<&str>) -> bool {
        false
    }

    async fn list(
        &self,
        account: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError>;

    /// `None` if the processor does not know the object, or we cannot tell where it lives.
    async fn retrieve(
        &self,
        account: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError>;

    fn balance(&self) -> Option<&dyn BalanceApi> {
        None
    }

    fn id_of(&self, object: &Value) -> Option<String> {
        object.text("id")
    }

    /// `None` if the object does not say.
    fn livemode_of(&self, _object: &Value) -> Option<bool> {
        None
    }
}

/// The processor's own balance, where its events do not tell it. [`Api::list`] reads these listings.
#[async_trait]
pub trait BalanceApi: Send + Sync {
    /// The entries that were made in a period.
    fn entries_in(&self, period: RangeInclusive<Timestamp>) -> Listing;

    fn payouts_in(&self, period: RangeInclusive<Timestamp>) -> Listing;

    /// Whether the API can now say which entries this payout paid out.
    fn can_itemise(&self, payout: &Value) -> bool;

    /// Those entries, each of which says that it is this payout's.
    async fn list_paid_out(
        &self,
        account: &Account,
        payout_id: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError>;

    /// Adds its refunds and disputes to a payment that was just retrieved.
    async fn complete_money(
        &self,
        account: &Account,
        payment: Dated<Value>,
    ) -> Result<Vec<Dated<Value>>, ApiError>;

    /// The ids of the entries that one of those objects names.
    fn entries_named_by(&self, object: &Value) -> Vec<String>;
}

impl Page<Dated<String>> {
    /// One page of a list that continues after an id. `request` names the list.
    pub async fn after_id(
        client: &ApiClient,
        mut request: ApiRequest,
        diagnose: fn(&ErrorReply) -> Diagnosis,
        pages: &IdPages,
        after: Option<&str>,
    ) -> Result<Self, ApiError> {
        request.path = pages.path(&request.path, after);
        let reply = client.call(&request, diagnose).await?;
        let (items, next) = pages.read(&reply.value).map_err(|cause| request.failed(cause))?;
        Ok(Self::new(items.into_iter().map(|item| reply.with(item.into())).collect(), next))
    }

    pub fn into_events(self) -> Page<ListedEvent> {
        let event =
            |item: Dated<String>| ListedEvent { headers: HeaderMap::new(), body: item.value };
        Page::new(self.items.into_iter().map(event).collect(), self.next)
    }
}
