//! `POST /webhooks/{source}`: verify, commit, and only then acknowledge.

mod commit;
pub mod inbox;
pub mod intake;
mod refusal;
mod secrets;
mod strays;
mod verified;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use chrono::Utc;

use crate::config::Source;
use crate::db::{Plans, Pool};
use crate::http::body::Budget;
use crate::ingest::intake::Intake;
use crate::replica::context::Context;
use crate::replica::metrics::UNKNOWN_SOURCE;
use crate::signature::Scheme;
use commit::Committer;
use refusal::Refusal;
use secrets::Secrets;
use verified::Verified;

const ROUTE: &str = "/webhooks/{source}";

struct Ingest {
    context: Arc<Context>,
    /// By source.
    schemes: HashMap<String, (Box<dyn Scheme>, Arc<Secrets>)>,
    budget: Budget,
    committer: Committer,
}

pub fn router(
    context: Arc<Context>,
    intake: Arc<Intake>,
    database: &Pool,
) -> anyhow::Result<Router> {
    let scheme = |source: &Source| {
        Ok((source.name.clone(), (source.scheme()?, Arc::new(Secrets::of(source)))))
    };
    let schemes: HashMap<_, _> =
        context.config.sources.values().map(scheme).collect::<anyhow::Result<_>>()?;
    let (pool, secrets) = (
        database.share(1, context.config.timeouts.statement, Plans::ByIndex),
        schemes.values().map(|(_, one)| one.clone()),
    );
    tokio::spawn(secrets::keep_record(context.clone(), pool, secrets.collect()));
    let budget = Budget::new(context.config.server.max_body_bytes, context.config.timeouts.request);
    let committer = Committer::start(context.clone(), intake);
    let ingest = Arc::new(Ingest { context: context.clone(), schemes, budget, committer });
    Ok(routes(context, post(receive)).with_state(ingest))
}

/// For a replica that only works. A 503 has the processor try again, and perhaps elsewhere.
pub fn closed_router(context: Arc<Context>) -> Router {
    let refuse = async |State(context): State<Arc<Context>>,
                        Path(name): Path<String>,
                        headers: HeaderMap| {
        let source =
            if context.config.sources.contains_key(&name) { &name } else { UNKNOWN_SOURCE };
        Refusal::WrongRole.answer(&context, source, strays::has_signature(&headers))
    };
    routes(context.clone(), post(refuse)).with_state(context)
}

/// A processor treats a redirect as a failure, and URLs get typed with a slash at the end.
fn routes<S: Clone + Send + Sync + 'static>(
    context: Arc<Context>,
    handler: MethodRouter<S>,
) -> Router<S> {
    let elsewhere =
        async move |request: Request| strays::turn_away(&context, &request, Refusal::UnknownPath);
    Router::new()
        .route(ROUTE, handler.clone())
        .route(&format!("{ROUTE}/"), handler)
        .fallback(elsewhere)
}

async fn receive(
    State(ingest): State<Arc<Ingest>>,
    Path(name): Path<String>,
    request: Request,
) -> Response {
    let Some(source) = ingest.context.config.sources.get(&name) else {
        return strays::turn_away(&ingest.context, &request, Refusal::UnknownSource);
    };
    let (head, body) = request.into_parts();
    let answer = ingest.accept(source, &head.headers, body).await;
    answer.unwrap_or_else(|refused| {
        let is_credible = matches!(refused, Refusal::Signature { is_event: true, .. })
            || strays::has_signature(&head.headers);
        refused.answer(&ingest.context, &name, is_credible)
    })
}

impl Ingest {
    async fn accept(
        &self,
        source: &Source,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Response, Refusal> {
        let (body, permit) = self.budget.read(body).await.map_err(Refusal::Body)?;
        let started = Instant::now();
        let ((scheme, secrets), now) = (&self.schemes[&source.name], Utc::now().timestamp());
        let verified = Verified::check(source, &**scheme, headers, body, now).await;
        let verified = verified.map_err(|(rejection, body)| Refusal::Signature {
            rejection,
            is_event: !strays::has_signature(headers)
                && strays::looks_like_event(source.provider(), headers, &body),
        })?;
        if let Some(id) = scheme.transmission_id(headers) {
            self.committer.bind(&source.name, id, verified.body()).await?;
        }
        secrets.note(&verified.matches);
        let arrival = verified.into_arrival();

        // The processor stops resending once it sees a 2xx, so the commit comes first.
        let events = arrival.events.len();
        let stored = self.committer.commit(arrival, permit).await?;
        self.context.metrics.answered(&source.name, events - stored, started.elapsed());
        let json = [(CONTENT_TYPE, "application/json")];
        Ok(match source.provider().acknowledgement() {
            Some(text) => text.into_response(),
            None if stored == 0 && events > 0 => {
                (json, r#"{"status":"duplicate"}"#).into_response()
            }
            None => (json, r#"{"status":"stored"}"#).into_response(),
        })
    }
}
