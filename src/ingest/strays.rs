//! Tells a processor's request that went astray from a scanner's. The first is a mistake in setting
//! up, which loses every webhook. The second is only noise.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use tracing::warn;

use super::refusal::Refusal;
use crate::http::no_such_route;
use crate::providers::{self, PROVIDERS, Provider};
use crate::replica::context::Context;
use crate::replica::metrics::UNKNOWN_SOURCE;

const LOG_EVERY: Duration = Duration::from_secs(10);
const PATH_CHARS_MAX: usize = 200;
/// Anybody can send these bodies, so only small ones are read.
const UNSIGNED_BYTES_MAX: usize = 64 << 10;

static LOGGED_AT: Mutex<Option<Instant>> = Mutex::new(None);

pub fn has_signature(headers: &HeaderMap) -> bool {
    PROVIDERS.iter().any(|(_, provider)| headers.contains_key(provider.signature_header()))
}

/// Whether a body is one of the provider's events, as when a proxy has dropped its signature.
pub fn looks_like_event(provider: &dyn Provider, headers: &HeaderMap, body: &[u8]) -> bool {
    body.len() <= UNSIGNED_BYTES_MAX
        && providers::unpack(provider, headers, body).first().is_some_and(|event| {
            provider.guide().event_types().any(|known| known == event.event_type)
        })
}

/// Answers a request to a path that no source has.
pub fn turn_away(context: &Context, request: &Request, refusal: Refusal) -> Response {
    let is_credible = request.method() == Method::POST && has_signature(request.headers());
    if !is_credible && matches!(refusal, Refusal::UnknownPath) {
        return no_such_route();
    }
    let mut logged_at = LOGGED_AT.lock().unwrap();
    if is_credible && logged_at.is_none_or(|at| at.elapsed() > LOG_EVERY) {
        *logged_at = Some(Instant::now());
        let path = String::from_iter(request.uri().path().chars().take(PATH_CHARS_MAX));
        warn!(?path, "A signed request came to a path that no source has");
    }
    refusal.answer(context, UNKNOWN_SOURCE, is_credible)
}
