//! Small recurring jobs: counts, the destinations' attendance, and retention.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::postgres::PgConnectOptions;
use tokio::task::JoinSet;
use tracing::warn;

use crate::server::context::Context;
use crate::store::upkeep::{self, Count};
use crate::store::{Plans, Pool, Result, outbox};

const PATIENCE: Duration = Duration::from_secs(5);
const COUNT_EVERY: Duration = Duration::from_millis(500);
/// The view `attended_destinations` allows three of these.
const ATTEND_EVERY: Duration = Duration::from_secs(2);
const PRUNE_EVERY: Duration = Duration::from_secs(10);
const MARK_EVERY: Duration = Duration::from_mins(1);
const PRUNE_BATCH: i64 = 500;

pub struct Upkeep {
    context: Arc<Context>,
    pool: Pool,
}

#[derive(Clone, Copy, Debug)]
enum Job {
    Count,
    Attend,
    Prune,
    MarkOvertaken,
}

impl Upkeep {
    pub fn start(
        tasks: &mut JoinSet<()>,
        context: Arc<Context>,
        database: &PgConnectOptions,
        is_worker: bool,
    ) -> Arc<Self> {
        let prune_every = context.config.retention.map_or(PRUNE_EVERY, |age| age.min(PRUNE_EVERY));
        let mut jobs = vec![(Job::Count, COUNT_EVERY)];
        if is_worker {
            jobs.extend([(Job::Prune, prune_every), (Job::MarkOvertaken, MARK_EVERY)]);
        }
        if is_worker && !context.config.destinations.is_empty() {
            jobs.push((Job::Attend, ATTEND_EVERY));
        }
        let upkeep =
            Arc::new(Self { context, pool: Pool::new(database, 2, PATIENCE, Plans::ByIndex) });
        for (job, period) in jobs {
            tasks.spawn(upkeep.clone().repeat(job, period));
        }
        upkeep
    }

    async fn repeat(self: Arc<Self>, job: Job, period: Duration) {
        loop {
            let passed = match job {
                Job::Count => self.count().await,
                Job::Attend => self.attend().await,
                Job::Prune => self.prune().await,
                Job::MarkOvertaken => upkeep::mark_overtaken(&self.pool).await,
            };
            // The stages report an outage loudly enough.
            if let Some(error) = passed.err().filter(|error| !error.is_outage()) {
                warn!(?job, %error, "Upkeep failed; the next pass will retry");
            }
            if !self.context.rest(period).await {
                return;
            }
        }
    }

    /// Moves this process's tallies into `activity` and `rejections`.
    pub async fn count(&self) -> Result<()> {
        let tallies = self.context.metrics.take_tallies();
        if tallies.is_empty() {
            return Ok(());
        }
        let counts: Vec<Count> = (tallies.iter())
            .map(|(tally, &(count, last_at))| Count {
                source: &tally.source,
                what: tally.what,
                rejected: tally.rejected,
                lag_seconds: tally.lag.as_secs_f64(),
                count,
                last_at,
            })
            .collect();
        let added = upkeep::add_counts(&self.pool, &counts).await;
        added.inspect_err(|_| self.context.metrics.add_tallies(tallies))
    }

    async fn attend(&self) -> Result<()> {
        let destinations = &self.context.config.destinations;
        let names: Vec<&str> = destinations.iter().map(|one| one.name.as_str()).collect();
        outbox::attend(&self.pool, &names).await
    }

    async fn prune(&self) -> Result<()> {
        upkeep::prune_counts(&self.pool).await?;
        let Some(age) = self.context.config.retention else { return Ok(()) };
        let mut after = None;
        loop {
            let started = Instant::now();
            let (count, last) = upkeep::prune_payloads(&self.pool, age, after, PRUNE_BATCH).await?;
            // Resting as long as it worked leaves the database to the live traffic.
            if count < PRUNE_BATCH || !self.context.rest(started.elapsed()).await {
                return Ok(());
            }
            after = last;
        }
    }
}
