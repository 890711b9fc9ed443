//! `POST /webhooks/{source}`: verify, commit, and only then acknowledge.

mod commit;
mod refusal;
mod verified;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use chrono::Utc;

use crate::config::Source;
use crate::http::body::Budget;
use crate::server::context::Context;
use crate::server::metrics::UNKNOWN_SOURCE;
use crate::signature::Scheme;
use crate::store::intake::Intake;
use commit::Committer;
use refusal::Refusal;
use verified::Verified;

const ROUTE: &str = "/webhooks/{source}";

struct Ingest {
    context: Arc<Context>,
    /// By source.
    schemes: HashMap<String, Box<dyn Scheme>>,
    budget: Budget,
    committer: Committer,
}

pub fn router(context: Arc<Context>, intake: Arc<Intake>) -> anyhow::Result<Router> {
    let scheme = |source: &Source| Ok((source.name.clone(), source.scheme()?));
    let schemes = context.config.sources.values().map(scheme).collect::<anyhow::Result<_>>()?;
    let budget = Budget::new(context.config.timeouts.request);
    let committer = Committer::start(context.clone(), intake);
    let ingest = Arc::new(Ingest { context, schemes, budget, committer });
    Ok(routes(post(receive)).with_state(ingest))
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
        let (body, permit) = self.budget.read(body, bytes_max).await.map_err(Refusal::Body)?;
        let started = Instant::now();
        let (scheme, now) = (&*self.schemes[&source.name], Utc::now().timestamp());
        let verified = Verified::check(source, scheme, &head.headers, body, now).await;
        let verified = verified.map_err(Refusal::Signature)?;
        if let Some(id) = scheme.transmission_id(&head.headers) {
            self.committer.bind(&source.name, id, verified.body()).await?;
        }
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
