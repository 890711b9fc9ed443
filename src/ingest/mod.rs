//! `POST /webhooks/{source}`: verify, commit, and only then acknowledge.

mod commit;
mod verified;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use chrono::Utc;
use sqlx::postgres::PgConnectOptions;
use tracing::debug;

use crate::config::Source;
use crate::http::body::{BodyError, Budget};
use crate::http::refusal;
use crate::server::context::Context;
use crate::server::metrics::UNKNOWN_SOURCE;
use crate::signature::Rejection;
use commit::Committer;
use verified::Verified;

const ROUTE: &str = "/webhooks/{source}";

struct Ingest {
    context: Arc<Context>,
    budget: Budget,
    committer: Committer,
}

enum Refusal {
    UnknownSource,
    Body(BodyError),
    Signature(Rejection),
    Overloaded,
    Unavailable,
    WrongRole,
}

pub fn router(context: Arc<Context>, database: &PgConnectOptions) -> Router {
    let committer = Committer::start(context.clone(), database);
    let ingest = Arc::new(Ingest { context, budget: Budget::default(), committer });
    routes(post(receive)).with_state(ingest)
}

/// For a replica that only works. A 503 has the processor try again, and perhaps elsewhere.
pub fn closed_router(context: Arc<Context>) -> Router {
    let refuse = async move |Path(name): Path<String>| {
        let known = context.config.sources.contains_key(&name);
        Refusal::WrongRole.answer(&context, if known { &name } else { UNKNOWN_SOURCE })
    };
    routes(post(refuse))
}

/// A processor treats a redirect as a failure, and URLs get typed with a slash at the end.
fn routes<S: Clone + Send + Sync + 'static>(handler: MethodRouter<S>) -> Router<S> {
    Router::new().route(ROUTE, handler.clone()).route(&format!("{ROUTE}/"), handler)
}

async fn receive(
    State(ingest): State<Arc<Ingest>>,
    Path(name): Path<String>,
    request: Request,
) -> Response {
    let (source, answer) = match ingest.context.config.sources.get(&name) {
        Some(source) => (name.as_str(), ingest.accept(source, request).await),
        None => (UNKNOWN_SOURCE, Err(Refusal::UnknownSource)),
    };
    answer.unwrap_or_else(|refused| refused.answer(&ingest.context, source))
}

impl Ingest {
    async fn accept(&self, source: &Source, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let bytes_max = self.context.config.server.max_body_bytes;
        let (body, share) = self.budget.read(body, bytes_max).await.map_err(Refusal::Body)?;
        let started = Instant::now();
        let verified = Verified::check(source, &head.headers, body, Utc::now().timestamp());
        let arrival = verified.map_err(Refusal::Signature)?.into_arrival();

        // The processor stops resending once it sees a 2xx, so the commit comes first.
        let events = arrival.events.len();
        let stored = self.committer.commit(arrival, share).await?;
        self.context.metrics.answered(&source.name, events - stored, started.elapsed());
        let json = [(CONTENT_TYPE, "application/json")];
        Ok(match source.provider.acknowledgement() {
            Some(text) => text.into_response(),
            None if stored == 0 && events > 0 => {
                (json, r#"{"status":"duplicate"}"#).into_response()
            }
            None => (json, r#"{"status":"stored"}"#).into_response(),
        })
    }
}

impl Refusal {
    fn answer(&self, context: &Context, source: &str) -> Response {
        let (status, reason, message) = self.explain(context);
        context.metrics.rejected(source, reason);
        debug!(source, reason, "Refused a request");
        refusal(status, reason, &message)
    }

    fn explain(&self, context: &Context) -> (StatusCode, &'static str, String) {
        let (status, reason, message) = match self {
            Self::Signature(rejection) => {
                return (StatusCode::BAD_REQUEST, rejection.code(), rejection.to_string());
            }
            Self::Body(BodyError::TooLarge) => {
                let limit = context.config.server.max_body_bytes;
                let message = format!("the body is over `server.max_body_bytes` ({limit})");
                return (StatusCode::PAYLOAD_TOO_LARGE, "too_large", message);
            }
            Self::UnknownSource => {
                (StatusCode::NOT_FOUND, "unknown_source", "no source has this name")
            }
            Self::Body(BodyError::TooSlow) => {
                (StatusCode::REQUEST_TIMEOUT, "too_slow", "the body did not arrive in time")
            }
            Self::Body(BodyError::Broken) => {
                (StatusCode::BAD_REQUEST, "incomplete_body", "the body was cut short")
            }
            Self::Body(BodyError::OverBudget) | Self::Overloaded => {
                (StatusCode::SERVICE_UNAVAILABLE, "overloaded", "too much is in flight; try again")
            }
            Self::WrongRole => {
                (StatusCode::SERVICE_UNAVAILABLE, "wrong_role", "this replica has --role worker")
            }
            Self::Unavailable => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot commit now; try again")
            }
        };
        (status, reason, message.into())
    }
}
