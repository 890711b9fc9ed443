//! Heals what never arrived. Whatever it finds becomes a row in `events`, like any webhook.

mod backfill;
mod events;
mod fetch;
mod objects;
mod pass;

use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::postgres::PgConnectOptions;
use tokio::task::JoinSet;
use tracing::{error, info};

use crate::server::context::Context;
use crate::store::{Plans, Pool, sweeps};
pub use pass::{Job, Pass, Summary, await_workers};

const LEASE_POLL: Duration = Duration::from_millis(500);
/// Listing every unsettled object is the longest statement.
const PATIENCE: Duration = Duration::from_secs(7);

pub fn pool(database: &PgConnectOptions) -> Pool {
    Pool::new(database, 3, PATIENCE, Plans::ByIndex)
}

pub fn spawn(tasks: &mut JoinSet<()>, context: &Arc<Context>, database: &PgConnectOptions) {
    let pool = Arc::new(pool(database));
    for source in context.config.sources.values().filter(|source| source.reconciliation.is_some()) {
        tasks.spawn(on_schedule(context.clone(), pool.clone(), source.name.clone()));
        tasks.spawn(fetch::run(context.clone(), pool.clone(), source.name.clone()));
    }
}

async fn on_schedule(context: Arc<Context>, pool: Arc<Pool>, name: String) {
    let source = &context.config.sources[&name];
    let Some(settings) = &source.reconciliation else { return };
    let started = Instant::now();
    loop {
        // At start-up a pass is due, unless another replica's has ended since.
        let rest = settings.events_every.min(started.elapsed());
        if let Ok(Some(lease)) = sweeps::take_lease(&pool, &name, rest).await {
            let mut pass = Pass::new(&context, &pool, source, settings, &lease, &|_| ());
            let result = pass.run(Job::Scheduled).await;
            let Summary { recovered, differences, .. } = pass.summary;
            match result {
                Ok(()) => info!(source = name, recovered, differences, "Reconciled"),
                Err(_) if !context.is_running() => {}
                Err(error) => {
                    error!(source = name, error = format!("{error:#}"), "Cannot reconcile")
                }
            }
        }
        if !context.rest(LEASE_POLL).await {
            return;
        }
    }
}
