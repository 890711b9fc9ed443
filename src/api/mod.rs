//! The private listener: probes, metrics and the application's routes.

mod follower;
mod metrics;
mod objects;
mod probes;
pub mod tokens;
mod users;
mod waiting;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::task::JoinSet;

use crate::billing::Timestamp;
use crate::db::{Plans, Pool};
use crate::replica::context::Context;
pub use probes::probes;

/// Prometheus gives a scrape ten seconds.
const TIMEOUT: Duration = Duration::from_secs(8);

/// What the private listener's routes share.
pub struct Admin {
    pub context: Arc<Context>,
    pub pool: Pool,
    watcher: watcher::Watcher,
    pub started_at: Timestamp,
}

impl Admin {
    pub fn start(tasks: &mut JoinSet<()>, context: Arc<Context>, database: &Pool) -> Arc<Self> {
        let admin = Arc::new(Self {
            context,
            pool: database.share(3, TIMEOUT, Plans::Fresh),
            watcher: watcher::Watcher::new(database),
            started_at: chrono::Utc::now(),
        });
        tasks.spawn(watcher::watch(admin.clone()));
        admin
    }
}

pub fn router() -> Router<Arc<Admin>> {
    Router::new()
        .route("/metrics", get(metrics::scrape))
        .route("/v1/objects/{source}/{id}", get(objects::wait))
        .route("/v1/users/{user_id}/access", get(users::access))
}
