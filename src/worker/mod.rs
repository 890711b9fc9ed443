//! Applies events: each one's record, state, ledger, handlers and outbox commit together.

mod alone;
mod batch;
mod effects;
mod fault;
mod floor;
mod handlers;
mod input;
mod messages;
mod plan;
mod prepare;
mod settle;

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgConnectOptions;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tracing::warn;

use crate::server::context::{Context, OUTAGE_REST, POLL_EVERY};
use crate::store::attempts::Work;
use crate::store::queue::Event;
use crate::store::state::Known;
use crate::store::{Plans, Pool};
use fault::Fault;
pub use handlers::{Handler, HandlerError};
use input::Input;
use messages::Audience;

const BATCH_WORKERS: usize = 2;
const ALONE_WORKERS: usize = 4;
/// For our own statements. It also bounds how long a silent database holds a worker.
const PATIENCE: Duration = Duration::from_secs(7);

pub struct Workers {
    context: Arc<Context>,
    handlers: Vec<Box<dyn Handler>>,
    pool: Pool,
    /// For looking in on the transactions of `pool`.
    spare: Pool,
    batches: batch::Lane,
    events: alone::Lane,
    held: alone::Lane,
    events_apart: Notify,
    held_due: Notify,
}

#[derive(Clone, Copy)]
enum Job {
    Batch,
    Alone,
    Held,
}

pub fn spawn(
    tasks: &mut JoinSet<()>,
    context: Arc<Context>,
    database: &PgConnectOptions,
    handlers: Vec<Box<dyn Handler>>,
) {
    let jobs =
        [&[Job::Batch; BATCH_WORKERS][..], &[Job::Alone; ALONE_WORKERS], &[Job::Held]].concat();
    let workers = Arc::new(Workers {
        context,
        handlers,
        pool: Pool::new(database, jobs.len(), PATIENCE, Plans::ByIndex),
        spare: Pool::new(database, 1, PATIENCE / 2, Plans::Fresh),
        batches: batch::Lane::default(),
        events: alone::Lane::new(Work::Event),
        held: alone::Lane::new(Work::Held),
        events_apart: Notify::new(),
        held_due: Notify::new(),
    });
    for job in jobs {
        tasks.spawn(workers.clone().work(job));
    }
    // One idle worker of each kind polls, however many there are.
    tasks.spawn(async move {
        while workers.context.rest(POLL_EVERY).await {
            for job in [Job::Batch, Job::Alone, Job::Held] {
                workers.wake_up(job).notify_one();
            }
        }
    });
}

impl Workers {
    fn wake_up(&self, job: Job) -> &Notify {
        match job {
            Job::Batch => &self.context.events_stored,
            Job::Alone => &self.events_apart,
            Job::Held => &self.held_due,
        }
    }

    async fn work(self: Arc<Self>, job: Job) {
        let mut failing = false;
        while self.context.is_running() {
            let passed: Result<bool, Fault> = match job {
                Job::Batch => batch::pass(&self).await,
                Job::Alone => alone::pass(&self, &self.events).await,
                Job::Held => alone::pass(&self, &self.held).await,
            };
            match &passed {
                Ok(true) => {}
                Ok(false) => {
                    self.context.stopping.run_until_cancelled(self.wake_up(job).notified()).await;
                }
                Err(error) => {
                    if !failing {
                        warn!(%error, "A worker cannot use the database; it will keep trying");
                    }
                    self.context.rest(OUTAGE_REST).await;
                }
            }
            failing = passed.is_err();
        }
    }

    fn audience<'a>(&'a self, known: &'a Known) -> Audience<'a> {
        let destinations = &self.context.config.destinations;
        Audience { sql: &known.handlers, rust: &self.handlers, destinations }
    }

    /// One that can no longer be read counts as forgotten.
    fn read_rivals<'a>(&'a self, events: &'a [Event], known: &Known) -> Vec<Input<'a>> {
        let read = |event| Input::read(&self.context.config, event).ok();
        let mut rivals: Vec<Input> = events.iter().filter_map(read).collect();
        rivals.iter_mut().for_each(|rival| rival.note_erasures(&known.erased));
        rivals
    }
}
