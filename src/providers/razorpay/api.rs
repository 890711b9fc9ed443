//! Razorpay's read API. It has no event list, and cannot be asked what has changed.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use serde_json::Value;

use crate::billing::Kind;
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, Listing, Page};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::{
    RECENT_PREFIX, basic_authorization, labelled, labelled_list, no_lines, with_recent_money,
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
        let items = match self.client.read(&request, diagnose).await {
            // An account that has not been given subscriptions or invoices is refused their lists.
            Err(error) if error.is_hopeless() && matches!(kind, "subscription" | "invoice") => {
                Vec::new()
            }
            reply => labelled_list(&reply?, "items", kind),
        };
        let next = (items.len() == PAGE_SIZE).then(|| format!("[{to},{}]", skip + PAGE_SIZE));
        Ok(Page::new(items, next))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        if pointer.kind == Some(Kind::lines()) {
            return Ok(Some(no_lines(&pointer.id)));
        }
        let kind = pointer.kind.as_ref().map_or("", Kind::as_str);
        let Some(id) = escaped(&pointer.id).filter(|_| KINDS.contains(&kind) || kind == "order")
        else {
            return Ok(None);
        };
        let reply = self.client.retrieve(&self.get(format!("/v1/{kind}s/{id}")), diagnose).await?;
        Ok(reply.map(|reply| reply.with(labelled(kind, reply.value.id("id"), reply.value.clone()))))
    }
}
