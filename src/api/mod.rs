//! Probes, metrics and the application's routes.

mod access;
mod account_tokens;
mod asker;
mod checkout;
mod credits;
mod follower;
mod links;
mod members;
mod metrics;
mod objects;
mod probes;
mod refusal;
mod request;
pub mod tokens;
mod v1;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::task::JoinSet;

use crate::billing::Timestamp;
use crate::checkout::Checkouts;
use crate::db::{Plans, Pool};
use crate::http::body::Budget;
use crate::replica::context::Context;
pub use probes::probes;
pub use v1::application_routes;

/// Prometheus gives a scrape ten seconds.
const TIMEOUT: Duration = Duration::from_secs(8);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(3);

/// What the private listener's routes share.
pub struct Admin {
    pub context: Arc<Context>,
    pub pool: Pool,
    /// For spends, links and members, which may wait for the application's own transactions.
    changes: Pool,
    checkouts: Checkouts,
    bodies: Budget,
    asker: asker::Asker,
    watcher: watcher::Watcher,
    pub started_at: Timestamp,
}

impl Admin {
    pub fn start(
        tasks: &mut JoinSet<()>,
        context: Arc<Context>,
        database: &Pool,
        checkouts: Checkouts,
    ) -> Arc<Self> {
        let admin = Arc::new(Self {
            pool: database.share(3, TIMEOUT, Plans::Fresh),
            changes: database.share(4, CHANGE_TIMEOUT, Plans::Fresh),
            checkouts,
            bodies: Budget::new(request::BODY_BYTES_MAX, context.config.timeouts.request),
            asker: asker::Asker::start(database),
            watcher: watcher::Watcher::new(database),
            started_at: chrono::Utc::now(),
            context,
        });
        tasks.spawn(watcher::watch(admin.clone()));
        admin
    }
}

pub fn router(admin: &Arc<Admin>) -> Router<Arc<Admin>> {
    application_routes(admin).route("/metrics", get(metrics::scrape))
}
