//! Answers as Paddle's API would.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::model::request::{Refusal, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::{Answers, Event};

pub const ANSWERS: Answers = Answers {
    answer,
    listed,
    error: |Refusal(_, code)| json!({"error": {"type": "request_error", "code": code, "detail": code}}),
};

/// Only a delivery has a notification's id.
fn listed(event: &Event) -> Value {
    let mut body = event.body.clone();
    body.as_object_mut().map(|body| body.remove("notification_id"));
    body
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_bearer(request.key).map_err(|status| Refusal(status, "invalid_api_key"))?;
    let path = request.path.trim_start_matches('/');
    if let Some((collection, id)) = path.rsplit_once('/') {
        let found = shelves.one(collection, id);
        return Ok(
            json!({"data": found.ok_or(Refusal(StatusCode::NOT_FOUND, "resource_missing"))?}),
        );
    }
    let size =
        Some(request.number("per_page").unwrap_or(10)).filter(|size| (1..=200).contains(size));
    let (asked, made) = (|key| request.parameters.get(key), request.period("from", "to"));
    let has_status = |marks: &Value| match asked("status") {
        Some(statuses) => statuses.split(',').any(|status| marks["status"] == status),
        None => marks["status"] != "archived",
    };
    let shelf = shelves.of("", path);
    let page = shelf.page_after(
        asked("after"),
        size.ok_or(StatusCode::BAD_REQUEST)?,
        |created, id, marks| {
            made.contains(&created)
                && asked("id").is_none_or(|wanted| wanted == id)
                && has_status(marks)
        },
    );
    let (data, has_more) = page.ok_or(StatusCode::BAD_REQUEST)?;
    Ok(json!({"data": data, "meta": {"pagination": {"has_more": has_more}}}))
}
