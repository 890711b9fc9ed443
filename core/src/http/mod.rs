//! HTTP with limits, inbound and outbound.

pub mod api_client;
pub mod body;
pub mod client;
pub mod id_pages;
pub mod listener;
pub mod sender;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// Every refusal has this shape: a stable code, and a sentence for people.
pub fn refusal(status: StatusCode, code: &str, message: &str) -> Response {
    let mut response = (status, Json(json!({"error": code, "message": message}))).into_response();
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, 5.into());
    }
    response
}

pub fn no_such_route() -> Response {
    refusal(StatusCode::NOT_FOUND, "not_found", "no such route")
}
