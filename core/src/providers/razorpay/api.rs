//! Razorpay's read API. It has no event list, and cannot be asked what has changed.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use serde_json::Value;

use crate::billing::{Key, Kind};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, Listing, Page};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{
    RECENT_PREFIX, basic_authorization, labelled, no_lines, with_recent_money,
};

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.razorpay.com",
    test_url: "https://api.razorpay.com",
    // Razorpay publishes no limit.
    requests_per_second: 2.0,
    needs_client_id: true,
    livemode_of_key: |id| {
        id.split('_')
            .nth(1)
            .and_then(|part| matches!(part, "live" | "test").then_some(part == "live"))
    },
    connect: |client, options, _| {
        Box::new(RazorpayApi { authorization: basic_authorization(&client, options), client })
    },
};

/// Payments come before refunds, because the refund of one that was never captured moves no money.
const KINDS: [&str; 5] = ["subscription", "invoice", "payment", "refund", "dispute"];
const RECENT_SECONDS: i64 = 30 * 86_400;
const PAGE_SIZE: usize = 100;

struct RazorpayApi {
    client: Arc<ApiClient>,
    authorization: String,
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    Diagnosis { detail: reply.body.text("error.description"), ..Diagnosis::default() }
}

impl RazorpayApi {
    fn get(&self, path: String) -> ApiRequest {
        let headers = vec![("authorization", self.authorization.clone())];
        ApiRequest { path, headers, ..ApiRequest::default() }
    }
}

#[async_trait]
impl Api for RazorpayApi {
    fn swept_listings(&self) -> Vec<Listing> {
        with_recent_money(&KINDS)
    }

    fn all_listings(&self) -> Vec<Listing> {
        KINDS.map(String::from).into()
    }

    /// An account without Subscriptions answers 400 or 401. If the key is bad, the next list says so.
    fn is_not_offered(&self, listing: &str, refusal: &ApiError) -> bool {
        match listing {
            "subscription" => refusal.is_hopeless() || matches!(refusal, ApiError::BadKey { .. }),
            "invoice" => refusal.is_hopeless(),
            _ => false,
        }
    }

    async fn list(
        &self,
        _: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let kind = listing.trim_start_matches(RECENT_PREFIX);
        // Offsets would shift with each new object, so the end of the period stays as it began.
        let place = page.and_then(|page| serde_json::from_str(page).ok());
        let (to, skip): (i64, usize) = place.unwrap_or((Utc::now().timestamp(), 0));
        let period = match kind {
            "invoice" | "dispute" => String::new(),
            _ if kind == listing => format!("&to={to}"),
            _ => format!("&from={}&to={to}", to - RECENT_SECONDS),
        };
        let request = self.get(format!("/v1/{kind}s?count={PAGE_SIZE}&skip={skip}{period}"));
        let reply = match self.client.read(&request, diagnose).await {
            // Its first page has shown that the account has this list.
            Err(error) if skip > 0 && self.is_not_offered(listing, &error) => {
                return Err(request.failed(error));
            }
            reply => reply?,
        };
        let label = |object: &Value| reply.with(labelled(kind, object.id("id"), object.clone()));
        let items = Vec::from_iter(reply.items(&request, "items")?.iter().map(label));
        let next = (items.len() >= PAGE_SIZE).then(|| format!("[{to},{}]", skip + items.len()));
        Ok(Page::new(items, next))
    }

    async fn retrieve(
        &self,
        account: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let kind = pointer.kind.as_ref().map_or("", Kind::as_str);
        // An order lists no lines, but it says whether it is paid in full.
        if let Some(order_id) = pointer
            .id
            .strip_suffix(Key::LINES_SUFFIX)
            .or((kind == "checkout").then_some(&pointer.id))
        {
            let order =
                Pointer { kind: Some("order".into()), id: order_id.into(), ..pointer.clone() };
            let found = match order_id.starts_with("order_") {
                true => self.retrieve(account, &order).await?,
                false => None,
            };
            let relabel = |found: Dated<Value>| {
                found.with(labelled(kind, Some(pointer.id.clone()), found.value["data"].clone()))
            };
            return Ok(found.map(relabel).or((kind != "checkout").then(|| no_lines(&pointer.id))));
        }
        let Some(id) = escaped(&pointer.id).filter(|_| KINDS.contains(&kind) || kind == "order")
        else {
            return Ok(None);
        };
        let request = self.get(format!("/v1/{kind}s/{id}"));
        let Some(reply) = self.client.retrieve(&request, diagnose).await? else { return Ok(None) };
        if reply.value["id"] != pointer.id {
            return Err(request.failed("the reply is not the object that was asked for"));
        }
        Ok(Some(reply.with(labelled(kind, Some(pointer.id.clone()), reply.value.clone()))))
    }
}
