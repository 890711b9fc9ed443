//! PayPal's read API.

use std::ops::RangeInclusive;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::HeaderMap;
use serde_json::Value;

use super::backfill;
use super::client::{Client, named, next_query, unless_unknown};
use crate::billing::{Kind, Timestamp};
use crate::http::api_client::{ApiError, Dated};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page, WebhookEndpoint};
use crate::providers::content::{Account, Pointer};

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api-m.paypal.com",
    test_url: "https://api-m.sandbox.paypal.com",
    // PayPal publishes no limit.
    requests_per_second: 2.0,
    needs_client_id: true,
    livemode_of_key: |_| None,
    connect: |client, options, _| Box::new(Client::new(client, options)),
};

const EVENTS: &str = "/v1/notifications/webhooks-events";
const WEBHOOKS: &str = "/v1/notifications/webhooks";
const BALANCES: &str = "/v1/reporting/balances";

#[async_trait]
impl Api for Client {
    /// Only an app with Transaction search is told.
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        let reply = match self.get(BALANCES).await {
            Err(error) if error.is_refusal() || error.is_hopeless() => return Ok(None),
            reply => reply?,
        };
        let id = reply.value.id("account_id");
        id.map(Some).ok_or_else(|| named(BALANCES).failed("the reply names no account"))
    }

    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let reply = self.get(WEBHOOKS).await?;
        Ok(Some(WebhookEndpoint::all_in(
            reply.items(&named(WEBHOOKS), "webhooks")?,
            "url",
            "event_types",
            |_| true,
        )))
    }

    fn event_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(30 * 24))
    }

    async fn list_events(
        &self,
        _: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let [from, to] =
            [period.start(), period.end()].map(|time| time.format("%FT%TZ").to_string());
        let first = format!("page_size=100&start_time={from}&end_time={to}");
        let reply = self.get(&format!("{EVENTS}?{}", page.unwrap_or(&first))).await?;
        let event =
            |event: &Value| ListedEvent { headers: HeaderMap::new(), body: event.to_string() };
        let events = reply.items(&named(EVENTS), "events")?.iter().map(event).collect();
        Ok(Page::new(events, next_query(&reply.value, EVENTS)?))
    }

    /// Subscriptions are retrieved one by one, since their list has less than their events.
    fn swept_listings(&self) -> Vec<Listing> {
        vec![backfill::PLANS.into()]
    }

    fn all_listings(&self) -> Vec<Listing> {
        backfill::LISTINGS.map(String::from).into()
    }

    fn is_not_offered(&self, _: &str, refusal: &ApiError) -> bool {
        backfill::lacks_subscriptions(refusal)
    }

    /// Money is listed by periods, of which some have none.
    fn has_empty_pages(&self, listing: Option<&str>) -> bool {
        listing == Some(backfill::MONEY)
    }

    async fn list(
        &self,
        _: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        backfill::list(self, listing, page).await
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let id = &pointer.id;
        unless_unknown(match pointer.kind.as_ref().map_or("", Kind::as_str) {
            "line_items" => self.lines(id).await,
            // An id does not say which of the two it is. Only a sale names its subscription, and only a
            // capture its order.
            "payment" => match self.payment(["sale", "capture"], id).await {
                Ok(sale)
                    if sale.value["kind"] == "sale"
                        && sale.value.id("data.billing_agreement_id").is_none() =>
                {
                    match self.resource("capture", id).await {
                        Err(error) if error.is_refusal() => Ok(sale),
                        capture => capture,
                    }
                }
                payment => payment,
            },
            "checkout" => self.resource("order", id).await,
            "price" => self.resource("plan", id).await,
            same => self.resource(same, id).await,
        })
    }
}

#[cfg(test)]
mod tests {
    use chrono::Utc;
    use serde_json::json;

    use super::*;
    use crate::http::api_client::ApiClient;
    use crate::sample::{FakeApi, Processor, Resource, Twist};

    fn connect() -> (FakeApi, Client) {
        let fake = FakeApi::start(Processor::named("paypal")).unwrap();
        let client = ApiClient::new(&fake.url, FakeApi::KEY, 1000.0).unwrap();
        (fake, Client::new(client.into(), &Processor::named("paypal").options()))
    }

    #[tokio::test]
    async fn a_key_names_its_account_if_it_may() {
        let (fake, api) = connect();
        assert_eq!(api.key_owner().await.unwrap().as_deref(), Some("SAMPLEACCOUNT"));
        fake.twist(|_| Some(Twist::Refuse(403, &[])));
        assert_eq!(api.key_owner().await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_stored_place_with_no_window_goes_on_and_an_unknown_payment_is_reported() {
        let ((fake, api), end) = (connect(), Utc::now() - Duration::from_hours(50 * 24));
        let info = json!({"transaction_id": "C1", "transaction_event_code": "T0006", "transaction_amount": {"value": "1"}});
        let (created, value) = (end - Duration::from_hours(1), json!({"transaction_info": info}));
        fake.put("", &Resource { collection: "transactions", created, value });
        let place = json!([end, 1]).to_string();
        let page = api.list(&Account::default(), "transactions", Some(&place)).await.unwrap();
        assert_eq!((page.items.len(), page.skipped.len(), page.next.is_some()), (0, 1, true));
    }
}
