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
    let size = request.page_size("per_page", 200)?;
    let (asked, made) = (|key| request.parameters.get(key), request.period("from", "to"));
    let has_status = |marks: &Value| match asked("status") {
        Some(statuses) => statuses.split(',').any(|status| marks["status"] == status),
        None => marks["status"] != "archived",
    };
    let (data, has_more) =
        shelves.of("", path).page_after(asked("after"), size, |created, id, marks| {
            made.contains(&created)
                && asked("id").is_none_or(|wanted| wanted == id)
                && has_status(marks)
        })?;
    Ok(json!({"data": data, "meta": {"pagination": {"has_more": has_more}}}))
}
