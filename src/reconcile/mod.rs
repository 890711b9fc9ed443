//! Heals what never arrived. Whatever it finds becomes a row in `events`, like any webhook.

mod backfill;
mod balance;
mod breaks;
mod differences;
mod events;
mod fetch;
mod key;
mod lines;
mod listings;
mod objects;
mod pages;
mod pass;
mod payouts;
mod run;
mod summary;
pub mod sweeps;
mod upstream;
mod verdict;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tracing::{error, info};

use crate::db::{Plans, Pool};
use crate::replica::context::Context;
pub use pass::{Job, Pass, await_workers};
pub use summary::Summary;
pub use upstream::Upstream;
pub use verdict::Verdict;

const LEASE_POLL: Duration = Duration::from_millis(500);
/// An alert outlasts its last complaint by ten seconds.
const COMPLAIN_EVERY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(7);

pub fn pool(database: &Pool) -> Pool {
    database.share(3, TIMEOUT, Plans::ByIndex)
}

pub fn spawn(
    tasks: &mut JoinSet<()>,
    context: &Arc<Context>,
    database: &Pool,
) -> anyhow::Result<()> {
    let pool = Arc::new(pool(database));
    for source in context.config.sources.values() {
        let Some(settings) = &source.reconciliation else { continue };
        let upstream = Arc::new(Upstream::connect(source, settings)?);
        tasks.spawn(on_schedule(
            context.clone(),
            pool.clone(),
            upstream.clone(),
            source.name.clone(),
        ));
        tasks.spawn(fetch::run(
            context.clone(),
            pool.clone(),
            upstream.clone(),
            source.name.clone(),
        ));
    }
    Ok(())
}

async fn on_schedule(
    context: Arc<Context>,
    pool: Arc<Pool>,
    upstream: Arc<Upstream>,
    name: String,
) {
    let source = &context.config.sources[&name];
    let Some(settings) = &source.reconciliation else { return };
    let started = Instant::now();
    let (mut judged_at, mut has_swept) = (started, false);
    loop {
        // A replica with the wrong key must not take the turns of one with the right key.
        if let Some(Verdict::Refused(refusal)) = upstream.last_verdict().await {
            if judged_at.elapsed() > settings.events_every {
                judged_at = Instant::now();
                context.stopping.run_until_cancelled(upstream.judge_key(&pool)).await;
            } else {
                upstream.complain(&pool, &refusal).await.ok();
            }
            match context.rest(COMPLAIN_EVERY).await {
                true => continue,
                false => return,
            }
        }
        // At start-up a pass is due, unless another replica's has ended since.
        let rest = if has_swept {
            settings.events_every
        } else {
            settings.events_every.min(started.elapsed())
        };
        if let Ok(Some(lease)) = sweeps::take_lease(&pool, &name, rest).await {
            let mut pass = Pass::new(&context, &pool, source, settings, &upstream, &lease, &|_| ());
            let result = pass.run(Job::Scheduled).await;
            has_swept |= result.is_ok();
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
