//! Applies events: each one's record, state, ledger, handlers and outbox commit together.
//!
//! New events are applied in batches. Whatever a batch cannot finish quickly is isolated: it gets
//! a transaction to itself, in the lane of the handlers that it reaches.

mod announcer;
mod attendance;
mod batch;
mod call;
mod claimed;
mod configured;
mod effects;
mod failure;
mod fault;
mod handler;
mod isolated;
mod lane;
mod lanes;
mod linking;
mod messages;
mod overtaken;
mod plan;
mod poll;
mod prepare;
mod recent;
mod scan_start;
mod shared;
mod supervisor;
mod trust;
mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tracing::warn;

use crate::config::DatabaseUrl;
use crate::server::context::{Context, OUTAGE_REST, POLL_EVERY};
use crate::store::pending::Pending;
use crate::store::{self, Plans, Pool, queue};
pub use handler::{Handler, HandlerError};
use lane::{Lane, Work};
use shared::{BATCH_WORKERS, Shared};

const STRANDED_EVERY: Duration = Duration::from_millis(500);

pub async fn start(
    tasks: &mut JoinSet<()>,
    context: Arc<Context>,
    database: &DatabaseUrl,
    handlers: Vec<Box<dyn Handler>>,
) -> store::Result<()> {
    let shared = Arc::new(Shared::new(context, database, handlers));
    attendance::begin(&shared, database).await?;
    tasks.spawn(attendance::keep_up(shared.clone()));
    for _ in 0..BATCH_WORKERS {
        tasks.spawn(apply_batches(shared.clone()));
    }
    for index in 0..lanes::SLOTS {
        tasks.spawn(serve_lanes(shared.clone(), index));
    }
    tasks.spawn(poll::run(shared.clone()));
    tasks.spawn(poll_lanes(shared.clone()));
    tasks.spawn(wake_stranded(shared.clone()));
    tasks.spawn(linking::link_earlier_events(shared.clone()));
    let announcer_pool = Pool::new(database, 1, announcer::TIMEOUT, Plans::ByIndex);
    tasks.spawn(announcer::run(shared.clone(), announcer_pool));
    Ok(())
}

async fn apply_batches(shared: Arc<Shared>) {
    let (context, mut failing) = (&shared.context, false);
    while context.is_running() {
        let passed = batch::pass(&shared).await;
        match &passed {
            Ok(Duration::ZERO) => {}
            Ok(rest) => context.rest_until(context.events_stored.notified(), *rest).await,
            Err(error) => {
                if !failing {
                    warn!(%error, "A worker cannot use the database; it will keep trying");
                }
                context.rest(OUTAGE_REST).await;
            }
        }
        failing = passed.is_err();
    }
}

async fn serve_lanes(shared: Arc<Shared>, index: usize) {
    let context = &shared.context;
    while context.is_running() {
        let Some(slot) = shared.lanes.take(index) else {
            context.stopping.run_until_cancelled(shared.lanes.changed.notified()).await;
            continue;
        };
        let passed = match &slot.lane.work {
            Work::Waiting(handler) => waiting::pass(&shared, &slot, handler).await,
            _ => isolated::pass(&shared, &slot).await,
        };
        if let Err(error) = passed {
            // The next poll finds the lane again. Batch workers report an outage.
            slot.found_nothing();
            drop(slot);
            if !error.is_outage() {
                warn!(%error, "Cannot claim isolated work");
            }
            context.rest(OUTAGE_REST).await;
        }
    }
}

/// Finds the work that other replicas have left, and the retries that have come due.
async fn poll_lanes(shared: Arc<Shared>) {
    let mut rest = Duration::ZERO;
    let has_work = |pending: &Pending| pending.isolated_events || pending.for_handlers;
    while shared.context.rest(rest).await && shared.context.until(has_work).await {
        rest = match mark_due_lanes(&shared).await {
            Ok(rest) => rest.max(POLL_EVERY),
            Err(error) if error.is_outage() => OUTAGE_REST,
            Err(error) => {
                warn!(%error, "Cannot look for isolated work");
                OUTAGE_REST
            }
        };
    }
}

async fn wake_stranded(shared: Arc<Shared>) {
    let mut rest = POLL_EVERY;
    let has_work = |pending: &Pending| pending.isolated_events || pending.parked_events;
    while shared.context.rest(rest).await && shared.context.until(has_work).await {
        let started = Instant::now();
        match store::lines::wake_stranded(&shared.pool).await {
            Ok(woken) => shared.wake(woken),
            Err(error) if error.is_transient() => {}
            Err(error) => warn!(%error, "Cannot look for stranded events"),
        }
        rest = scan_start::rest_after_full_scan(started).max(STRANDED_EVERY);
    }
}

/// Returns how long to rest before the next look.
async fn mark_due_lanes(shared: &Shared) -> store::Result<Duration> {
    let rust: Vec<&str> = shared.handlers.iter().map(|handler| handler.name()).collect();
    let (mut tx, started) = (shared.pool.begin().await?, Instant::now());
    for due in queue::due_lanes(&mut tx).await? {
        let lane = Lane { work: Work::from_stored(due.lane), retrying: due.retrying };
        shared.lanes.mark_due(lane, Some(due.due_at));
    }
    for handler in store::waiting::due_handlers(&mut tx, &rust).await? {
        shared.lanes.mark_due(Work::Waiting(handler).first_attempts(), None);
    }
    let rest = scan_start::rest_after_full_scan(started);
    tx.rollback().await.map(|()| rest)
}
