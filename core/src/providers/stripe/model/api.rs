//! Answers as Stripe's API would.

use axum::http::StatusCode;
use chrono::SubsecRound;
use serde_json::{Value, json};

use crate::model::Answers;
use crate::model::request::{ORGANIZATION_KEY, Refusal, Reply, Request};
use crate::model::shelves::{Shelf, Shelves};

pub const ANSWERS: Answers = Answers { listed: |event| event.body.clone(), ..Answers::new(answer) };
const MISSING: Refusal = Refusal(StatusCode::NOT_FOUND, "resource_missing");

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    let context = request.header("stripe-context");
    if request.require_bearer(ORGANIZATION_KEY).is_ok() {
        context.ok_or(Refusal(StatusCode::BAD_REQUEST, "missing_context"))?;
    } else {
        request.require_bearer(request.key).map_err(|status| Refusal(status, "invalid_api_key"))?;
    }
    let path = request.path.trim_start_matches("/v1/");
    if path == "account" {
        return Ok(json!({"object": "account", "id": shelves.own_account}));
    }
    let context = context.or(request.header("stripe-account")).unwrap_or_default();
    let account = context.rsplit('/').next().filter(|id| *id != shelves.own_account);
    let account = account.unwrap_or_default();
    if !shelves.has_account(account) {
        return Err(Refusal(StatusCode::FORBIDDEN, "account_invalid"));
    }
    match path.rsplit_once('/') {
        Some((order, "line_items" | "lines")) => {
            let order = order.rsplit('/').next().unwrap_or_default();
            let lines = shelves.of(account, "line_items").orders.get(order);
            list(lines.ok_or(MISSING)?, "line_items", request)
        }
        None | Some((_, "sessions" | "active_entitlements")) => {
            list(shelves.of(account, path), path, request)
        }
        Some((collection, id)) => shelves.of(account, collection).one(id).ok_or(MISSING),
    }
}

fn list(shelf: &Shelf, collection: &str, request: &Request) -> Reply {
    let size = request.page_size("limit", 100)?;
    let made = request.period("created[gte]", "created[lte]");
    let (data, has_more) =
        shelf.page_after(request.parameters.get("starting_after"), size, |created, _, marks| {
            made.contains(&created.trunc_subsecs(0)) && is_shown(collection, marks, request)
        })?;
    let mut list =
        json!({"object": "list", "url": format!("/v1/{collection}"), "has_more": has_more});
    list["data"] = data.into();
    Ok(list)
}

/// What each list leaves out unless asked.
fn is_shown(collection: &str, marks: &Value, request: &Request) -> bool {
    let asked = |key: &str| request.parameters.get(key).map(String::as_str);
    let by_status = match asked("status") {
        Some(status) => status == "all" || marks["status"] == status,
        None => collection != "subscriptions" || marks["status"] != "canceled",
    };
    by_status
        && marks["deleted"] != true
        && (collection != "prices"
            || (marks["active"] == false) == (asked("active") == Some("false")))
        && ["subscription", "customer", "charge", "payout"]
            .iter()
            .all(|key| asked(key).is_none_or(|id| marks[key] == id))
}
