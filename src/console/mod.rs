//! The console: pages rendered on the server, with no scripts and no outside requests.

mod books;
mod changes;
mod corrections;
mod events;
mod filters;
mod health;
mod letters;
mod lists;
mod people;
mod plot;
pub mod queries;
mod render;
mod session;
mod visit;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderName, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};

use crate::api::Admin;
use crate::http::no_such_route;
use render::Problem;

/// Bounds a slow form, too.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const POLICY: &str = "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; \
                      base-uri 'none'; frame-ancestors 'none'";
const PROTECTION: [(HeaderName, &str); 4] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "same-origin"),
    (CACHE_CONTROL, "no-store"),
];

pub fn router(admin: Arc<Admin>) -> Router<Arc<Admin>> {
    let style = async || ([(CONTENT_TYPE, "text/css")], include_str!("console.css"));
    Router::new()
        .route("/", get(health::overview))
        .route("/events", get(events::search))
        .route("/events/{id}", get(events::event))
        .route("/objects", get(people::search))
        .route("/object", get(people::object))
        .route("/uncertain", get(lists::uncertain))
        .route("/plans", get(lists::plans))
        .route("/recipients", get(lists::recipients))
        .route("/books", get(books::page))
        .route("/audit", get(lists::audit))
        .route("/dead-letters", get(letters::list))
        .route("/dead-letters/review", get(letters::review))
        .route("/dead-letters/close", post(letters::close))
        .route("/correct", get(corrections::form))
        .route("/correct/confirm", post(corrections::confirm))
        .route("/sign-out", post(session::sign_out))
        .route_layer(middleware::from_fn(session::require))
        .route("/sign-in", get(session::sign_in_page).post(session::sign_in))
        .route_layer(middleware::from_fn_with_state(admin, frame))
        .route("/console.css", get(style))
}

/// What every page gets: its visitor, a deadline, a page for any error, and the protective headers.
async fn frame(State(admin): State<Arc<Admin>>, mut request: Request, next: Next) -> Response {
    let visitor = match session::identify(&admin, request.headers()).await {
        Ok(visitor) => visitor,
        Err(refused) => return (PROTECTION, render::as_page(refused, None)).into_response(),
    };
    request.extensions_mut().insert(visitor.clone());
    let response = tokio::time::timeout(PAGE_TIMEOUT, next.run(request)).await;
    let late = |_| Problem(StatusCode::REQUEST_TIMEOUT, "This page took over a minute.".into());
    (PROTECTION, render::as_page(response.map_err(late).into_response(), visitor.as_ref()))
        .into_response()
}

/// A program gets JSON, and a browser a page. Either gets past a slash at the end of a page's address.
pub async fn not_found(State(admin): State<Arc<Admin>>, request: Request) -> Response {
    let (head, _) = request.into_parts();
    let page = head
        .uri
        .path()
        .strip_suffix('/')
        .filter(|page| session::is_own_address(page) && !page.starts_with("/v1/"));
    if let Some(page) = page.filter(|_| head.method == Method::GET) {
        let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        return Redirect::temporary(&format!("{page}{query}")).into_response();
    }
    let wants_page =
        head.headers.get(ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/html"));
    match session::identify(&admin, &head.headers).await {
        Ok(visitor) if wants_page => {
            let problem = Problem(StatusCode::NOT_FOUND, "The console has no such page.".into());
            (PROTECTION, render::as_page(problem.into_response(), visitor.as_ref())).into_response()
        }
        _ => no_such_route(),
    }
}
