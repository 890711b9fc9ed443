//! PayPal's search of transactions, which is the only list of its money.

use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{Client, named, unless_unknown};
use super::pages::{PAGE_SIZE, keep_or_skip};
use super::{contested, money};
use crate::billing::Timestamp;
use crate::http::api_client::{ApiError, Dated};
use crate::payload::fields::Fields;
use crate::providers::api::Page;
use crate::providers::fetched::labelled;

/// Transactions can be listed for three years, a month at a time.
const HISTORY: TimeDelta = TimeDelta::days(3 * 365 - 1);
const WINDOW_SECONDS_MAX: i64 = 30 * 86_400;
/// The name of the error for a window that has more rows than PayPal will page through.
const TOO_MANY: &str = "RESULTSET_TOO_LARGE";

/// The end of a window, a page's number within it, and its length in seconds. The windows go back from
/// the present. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Place(Timestamp, i64, #[serde(default = "longest_window")] i64);

fn longest_window() -> i64 {
    WINDOW_SECONDS_MAX
}

pub async fn list(client: &Client, page: Option<&str>) -> Result<Page<Dated<Value>>, ApiError> {
    let place = page.and_then(|page| serde_json::from_str(page).ok());
    let Place(end, mut number, mut seconds) =
        place.unwrap_or(Place(Utc::now(), 1, WINDOW_SECONDS_MAX));
    let earliest = Utc::now() - HISTORY;
    if end <= earliest {
        return Ok(Page::new(Vec::new(), None));
    }
    let (start, request, reply) = loop {
        let start = (end - TimeDelta::seconds(seconds)).max(earliest);
        let [from, to] = [start, end].map(|time| time.format("%FT%TZ").to_string());
        let path = format!(
            "/v1/reporting/transactions?start_date={from}&end_date={to}&page_size={PAGE_SIZE}&page={number}"
        );
        match client.get(&path).await {
            Err(ApiError::Status { detail, .. }) if detail.starts_with(TOO_MANY) && seconds > 1 => {
                (number, seconds) = (1, seconds / 2);
            }
            reply => break (start, named(&path), reply?),
        }
    };
    let rows = reply.items(&request, "transaction_details")?;
    let has_more = match reply.value["total_pages"].as_i64() {
        Some(pages) => pages > number,
        None => rows.len() >= PAGE_SIZE,
    };
    let next = match has_more {
        true => Some(Place(end, number + 1, seconds)),
        false => (start > earliest).then(|| Place(start, 1, WINDOW_SECONDS_MAX.min(seconds * 2))),
    };
    let mut page = Page::new(Vec::new(), next.map(|place| json!(place).to_string()));
    for row in rows {
        add(client, &row["transaction_info"], &mut page).await?;
    }
    Ok(page)
}

/// Adds the objects that one row stands for.
async fn add(client: &Client, row: &Value, page: &mut Page<Dated<Value>>) -> Result<(), ApiError> {
    let id = row.id("transaction_id").unwrap_or_default();
    // The codes are the same for what the merchant buys, with the other sign.
    let is_received = row.text("transaction_amount.value").is_some_and(|sum| !sum.starts_with('-'));
    let read = match (row["transaction_event_code"].as_str().unwrap_or_default(), is_received) {
        ("T0002", true) => client.payment(["sale", "capture"], &id).await,
        (code, true) if code.starts_with("T00") => client.payment(["capture", "sale"], &id).await,
        ("T1107", false) => client.resource("refund", &id).await,
        // Reversals and chargebacks, the undoing of those, and a cancellation, which can go either way.
        ("T1106" | "T1201" | "T1207", false) | ("T1202" | "T1205", true) | ("T1208", _) => {
            match reversal(client, row).await.transpose() {
                Some(read) => read,
                None => return Ok(()),
            }
        }
        _ => return Ok(()),
    };
    // A capture does not name its payer, and its order does. PayPal does not keep every order.
    let order_id = read.as_ref().ok().and_then(|object| money::order_of(&object.value["data"]));
    if let Some(id) = order_id
        && let Some(order) = unless_unknown(client.resource("order", &id).await).transpose()
    {
        keep_or_skip(page, order)?;
    }
    keep_or_skip(page, read)
}

/// A reversal cannot be retrieved, so its row stands for it. `None` if it moved none of a payment's money.
async fn reversal(client: &Client, row: &Value) -> Result<Option<Dated<Value>>, ApiError> {
    if matches!(row["transaction_status"].as_str(), Some("P" | "D")) {
        return Ok(None);
    }
    // Under any other id than its payment's, it would be booked beside its own event.
    let payment_id = row.id("paypal_reference_id").unwrap_or_default();
    let payment = client.payment(["capture", "sale"], &payment_id).await?;
    // These times have no colon in their offset.
    let at = row.text("transaction_initiation_date").and_then(|at| at.parse::<Timestamp>().ok());
    let movement = json!({
        "id": row["transaction_id"], "payment_id": payment_id, "amount": row["transaction_amount"], "time": at,
    });
    let object = labelled(contested::LISTED, Some(contested::id_for(&payment_id)), movement);
    Ok(money::has_come(&payment.value["data"]).then(|| payment.with(object)))
}
