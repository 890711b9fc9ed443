//! PayPal's lists. Most have less than their events do, so each object that they name is retrieved.

use serde_json::Value;

use super::client::{Client, named, next_query};
use super::pages::{PAGE_SIZE, keep_or_skip};
use super::transactions;
use crate::http::api_client::{ApiError, Dated};
use crate::payload::fields::Fields;
use crate::providers::api::Page;
use crate::providers::fetched::labelled;

pub const PLANS: &str = "plans";
pub const MONEY: &str = "transactions";
pub const LISTINGS: [&str; 4] = [PLANS, "subscriptions", MONEY, "disputes"];
const PLANS_PATH: &str = "/v1/billing/plans";

pub async fn list(
    client: &Client,
    listing: &str,
    page: Option<&str>,
) -> Result<Page<Dated<Value>>, ApiError> {
    match listing {
        "transactions" => transactions::list(client, page).await,
        "disputes" => {
            let path = format!("/v1/customer/disputes?{}", page.unwrap_or("page_size=20"));
            let reply = client.get(&path).await?;
            let mut page = Page::new(Vec::new(), next_query(&reply.value, &path)?);
            for dispute in items_if_any(&reply, &path, "items")? {
                let id = dispute.id("dispute_id").unwrap_or_default();
                keep_or_skip(&mut page, client.resource("dispute", &id).await)?;
            }
            Ok(page)
        }
        _ => billing(client, listing, page.and_then(|page| page.parse().ok()).unwrap_or(1)).await,
    }
}

/// Plans or subscriptions.
async fn billing(
    client: &Client,
    listing: &str,
    number: u64,
) -> Result<Page<Dated<Value>>, ApiError> {
    let path = format!("/v1/billing/{listing}?page_size={PAGE_SIZE}&page={number}");
    let reply = match client.get(&path).await {
        // Only a refusal of plans too shows that there is nothing to list.
        Err(error) if error.is_refusal() && listing != PLANS => {
            return Err(client.get(PLANS_PATH).await.err().unwrap_or(error));
        }
        reply => reply?,
    };
    let listed = items_if_any(&reply, &path, listing)?;
    let has_more = listed.len() >= PAGE_SIZE || next_query(&reply.value, &path)?.is_some();
    let mut page = Page::new(Vec::new(), has_more.then(|| (number + 1).to_string()));
    for one in listed {
        let read = match listing {
            PLANS => Ok(reply.with(labelled("plan", one.id("id"), one.clone()))),
            _ => client.resource("subscription", &one.id("id").unwrap_or_default()).await,
        };
        keep_or_skip(&mut page, read)?;
    }
    Ok(page)
}

/// An app that is refused plans does not have Subscriptions, and so has sold none. Any other list
/// has objects whether or not the app may read them.
pub fn lacks_subscriptions(refusal: &ApiError) -> bool {
    refusal.is_refusal()
        && matches!(refusal, ApiError::Forbidden { request, .. } | ApiError::Status { request, .. }
            if request.ends_with(PLANS_PATH))
}

/// These lists may be left out when they are empty. An error has other keys.
fn items_if_any<'a>(
    reply: &'a Dated<Value>,
    path: &str,
    list: &str,
) -> Result<&'a [Value], ApiError> {
    let is_usual = |key: &String| matches!(key.as_str(), "links" | "total_items" | "total_pages");
    match reply.value.as_object() {
        Some(fields) if fields.keys().all(is_usual) => Ok(&[]),
        _ => reply.items(&named(path), list),
    }
}
