//! PayPal's lists. Most have less than their events do, so each object that they name is retrieved.

use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::client::{Client, next_query};
use crate::billing::Timestamp;
use crate::http::api_client::{ApiError, Dated};
use crate::payload::fields::Fields;
use crate::providers::api::Page;
use crate::providers::fetched::labelled_list;

pub const PLANS: &str = "plans";
pub const LISTINGS: [&str; 4] = [PLANS, "subscriptions", "transactions", "disputes"];
/// Transactions can be listed for three years, a month at a time.
const HISTORY: TimeDelta = TimeDelta::days(3 * 365 - 1);
const WINDOW: TimeDelta = TimeDelta::days(30);
/// The most that the lists of plans and subscriptions allow.
const PAGE_SIZE: usize = 20;

pub async fn list(
    client: &Client,
    listing: &str,
    page: Option<&str>,
) -> Result<Page<Dated<Value>>, ApiError> {
    match listing {
        "transactions" => transactions(client, page).await,
        "disputes" => {
            let reply = client
                .get(&format!("/v1/customer/disputes?{}", page.unwrap_or("page_size=20")))
                .await?
                .value;
            let ids = reply
                .list("items")
                .iter()
                .filter_map(|one| Some(("dispute", one.id("dispute_id")?)));
            Ok(Page::new(retrieve_each(client, ids.collect()).await?, next_query(&reply)))
        }
        _ => {
            let number: u64 = page.and_then(|page| page.parse().ok()).unwrap_or(1);
            let reply = match client
                .get(&format!("/v1/billing/{listing}?page_size={PAGE_SIZE}&page={number}"))
                .await
            {
                // An app that sells no subscriptions need not be allowed to read plans.
                Err(error) if error.is_refusal() && listing == PLANS => {
                    return Ok(Page::new(Vec::new(), None));
                }
                reply => reply?,
            };
            let listed = reply.value.list(listing);
            let items = match listing {
                PLANS => labelled_list(&reply, listing, "plan"),
                _ => {
                    retrieve_each(
                        client,
                        listed
                            .iter()
                            .filter_map(|one| Some(("subscription", one.id("id")?)))
                            .collect(),
                    )
                    .await?
                }
            };
            Ok(Page::new(items, (listed.len() == PAGE_SIZE).then(|| (number + 1).to_string())))
        }
    }
}

async fn retrieve_each(
    client: &Client,
    wanted: Vec<(&str, String)>,
) -> Result<Vec<Dated<Value>>, ApiError> {
    let mut found = Vec::new();
    for (r#type, id) in wanted {
        let Some(object) = client.resource(r#type, &id).await? else { continue };
        // A capture does not name its payer, and its order does.
        if let Some(order_id) =
            super::money::order_of(&object.value["data"]).filter(|_| r#type == "capture")
        {
            found.extend(client.resource("order", &order_id).await?);
        }
        found.push(object);
    }
    Ok(found)
}

/// A page is the end of a window, and a number within it. It goes back from the present.
async fn transactions(client: &Client, page: Option<&str>) -> Result<Page<Dated<Value>>, ApiError> {
    let place = page.and_then(|page| serde_json::from_str(page).ok());
    let (end, number): (Timestamp, i64) = place.unwrap_or((Utc::now(), 1));
    let earliest = Utc::now() - HISTORY;
    let start = (end - WINDOW).max(earliest);
    let [from, to] = [start, end].map(|time| time.format("%FT%TZ").to_string());
    let path = format!(
        "/v1/reporting/transactions?start_date={from}&end_date={to}&page_size={PAGE_SIZE}&page={number}"
    );
    let reply = client.get(&path).await?.value;
    let wanted = |detail: &Value| {
        let info = &detail["transaction_info"];
        // A negative payment is one that the merchant made.
        let is_received = !info.text("transaction_amount.value")?.starts_with('-');
        let r#type = match info["transaction_event_code"].as_str()? {
            "T0002" if is_received => "sale",
            code if code.starts_with("T00") && is_received => "capture",
            "T1107" if !is_received => "refund",
            _ => return None,
        };
        Some((r#type, info.id("transaction_id")?))
    };
    let items = retrieve_each(
        client,
        reply.list("transaction_details").iter().filter_map(wanted).collect(),
    )
    .await?;
    let next = match reply["total_pages"].as_i64() > Some(number) {
        true => Some((end, number + 1)),
        false => (start > earliest).then_some((start, 1)),
    };
    Ok(Page::new(items, next.map(|place| json!(place).to_string())))
}
