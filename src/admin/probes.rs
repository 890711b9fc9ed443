//! `/healthz` and `/readyz`, for both listeners.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use sqlx::postgres::PgConnectOptions;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::http::refusal;
use crate::server::context::Context;
use crate::store::{Plans, Pool, schema};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Anybody can ask, so askers share one question to the database.
const ANSWER_LIFE: Duration = Duration::from_millis(250);

struct Probes {
    context: Arc<Context>,
    pool: Pool,
    answer: Mutex<Option<(Instant, bool)>>,
}

pub fn probes(context: Arc<Context>, database: &PgConnectOptions) -> Router {
    let pool = Pool::new(database, 1, TIMEOUT, Plans::Fresh);
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(Arc::new(Probes { context, pool, answer: Mutex::default() }))
}

async fn ready(State(probes): State<Arc<Probes>>) -> Response {
    if probes.context.draining.is_cancelled() {
        return refusal(StatusCode::SERVICE_UNAVAILABLE, "draining", "this replica is stopping");
    }
    let mut answer = probes.answer.lock().await;
    let can_commit = match *answer {
        Some((at, can_commit)) if at.elapsed() < ANSWER_LIFE => can_commit,
        _ => {
            let probed = timeout(TIMEOUT, schema::probe(&probes.pool)).await;
            answer.insert((Instant::now(), matches!(probed, Ok(Ok(()))))).1
        }
    };
    match can_commit {
        true => "ready\n".into_response(),
        false => refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot commit now"),
    }
}
