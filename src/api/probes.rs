//! `/healthz` and `/readyz`, for both listeners.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::http::refusal;
use crate::ingest::intake::Intake;
use crate::replica::context::Context;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Anybody can ask, so askers share one question to the database.
const ANSWER_LIFE: Duration = Duration::from_millis(250);

struct Probes {
    context: Arc<Context>,
    intake: Arc<Intake>,
    answer: Mutex<Option<(Instant, bool)>>,
}

pub fn probes(context: Arc<Context>, intake: Arc<Intake>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(Arc::new(Probes { context, intake, answer: Mutex::default() }))
}

impl Probes {
    async fn can_commit(self: Arc<Self>) -> bool {
        let mut answer = self.answer.lock().await;
        match *answer {
            Some((at, can_commit)) if at.elapsed() < ANSWER_LIFE => can_commit,
            _ => {
                // To cut a slow commit short would cost ingest its connection.
                let intake = self.intake.clone();
                let probed =
                    timeout(TIMEOUT, tokio::spawn(async move { intake.probe().await })).await;
                answer.insert((Instant::now(), matches!(probed, Ok(Ok(Ok(())))))).1
            }
        }
    }
}

async fn ready(State(probes): State<Arc<Probes>>) -> Response {
    if probes.context.draining.is_cancelled() {
        return refusal(StatusCode::SERVICE_UNAVAILABLE, "draining", "this replica is stopping");
    }
    // The answer is kept even if the asker hangs up, so hanging up starts no more probes.
    let can_commit = tokio::spawn(probes.can_commit()).await.unwrap_or(false);
    match can_commit {
        true => "ready\n".into_response(),
        false => refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot commit now"),
    }
}
