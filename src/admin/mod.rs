//! The private listener: probes, metrics, the application's two routes and the console.

mod access;
mod console;
pub mod durations;
mod follower;
mod metrics;
mod objects;
mod probes;
mod users;
mod waiting;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::task::JoinSet;

use crate::billing::Timestamp;
use crate::config::DatabaseUrl;
use crate::server::context::Context;
use crate::store::{Plans, Pool};
pub use probes::probes;

/// Prometheus gives a scrape ten seconds.
const TIMEOUT: Duration = Duration::from_secs(8);

struct Admin {
    context: Arc<Context>,
    pool: Pool,
    watcher: watcher::Watcher,
    started_at: Timestamp,
}

pub fn router(tasks: &mut JoinSet<()>, context: Arc<Context>, database: &DatabaseUrl) -> Router {
    let admin = Arc::new(Admin {
        context,
        pool: Pool::new(database, 3, TIMEOUT, Plans::Fresh),
        watcher: watcher::Watcher::new(database),
        started_at: chrono::Utc::now(),
    });
    tasks.spawn(watcher::watch(admin.clone()));
    Router::new()
        .route("/metrics", get(metrics::scrape))
        .route("/v1/objects/{source}/{id}", get(objects::wait))
        .route("/v1/users/{user_id}/access", get(users::access))
        .merge(console::router(admin.clone()))
        .fallback(console::not_found)
        .with_state(admin)
}
