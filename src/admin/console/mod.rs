//! The console: pages rendered on the server, with no scripts and no outside requests.

mod letters;
mod pages;
mod plot;
mod render;
mod session;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use super::Admin;

/// Bounds a slow form, too.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const POLICY: &str = "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; \
                      base-uri 'none'; frame-ancestors 'none'";

pub fn router(admin: Arc<Admin>) -> Router<Arc<Admin>> {
    let style = async || ([(CONTENT_TYPE, "text/css")], include_str!("console.css"));
    Router::new()
        .route("/", get(pages::overview))
        .route("/events", get(pages::events))
        .route("/events/{id}", get(pages::event))
        .route("/objects", get(pages::objects))
        .route("/object", get(pages::object))
        .route("/dead-letters", get(letters::list))
        .route("/dead-letters/review", get(letters::review))
        .route("/dead-letters/close", post(letters::close))
        .route("/sign-out", post(session::sign_out))
        .route_layer(middleware::from_fn_with_state(admin, session::require))
        .route("/sign-in", post(session::sign_in))
        .route("/console.css", get(style))
        .route_layer(middleware::from_fn(protect))
}

async fn protect(request: Request, next: Next) -> Response {
    let response = tokio::time::timeout(PAGE_TIMEOUT, next.run(request)).await;
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, response.map_err(|_| StatusCode::REQUEST_TIMEOUT)).into_response()
}
