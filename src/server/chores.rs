//! What is done again and again to keep the database in order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tracing::warn;

use crate::access::holdings;
use crate::apply::linking;
use crate::db::{Plans, Pool, Result};
use crate::erasure::{self, retention};
use crate::health::alerts;
use crate::health::counts::{self, Count};
use crate::messages::queues;
use crate::messages::recipients;
use crate::rebuild;
use crate::replica::context::Pending;
use crate::replica::context::{Context, POLL_EVERY};
use crate::sources::replicas;

const TIMEOUT: Duration = Duration::from_secs(5);
const COUNT_EVERY: Duration = Duration::from_millis(500);
const REQUEUE_EVERY: Duration = Duration::from_secs(5);
const PRUNE_EVERY: Duration = Duration::from_secs(10);
const DROP_DOUBTS_EVERY: Duration = Duration::from_mins(1);
const ERASURES_EVERY: Duration = Duration::from_millis(500);
/// `rename_source` leaves rows to rebuild.
const REBUILD_EVERY: Duration = Duration::from_secs(5);
const CLEAR_THE_WAY_EVERY: Duration = Duration::from_millis(500);
const ALERTS_EVERY: Duration = Duration::from_secs(2);
/// The alerts count whatever is waiting. They rest this many times as long as that took, within a limit.
const ALERTS_REST_FACTOR: u32 = 30;
const ALERTS_REST_MAX: Duration = Duration::from_secs(30);
/// Chores that all began with the replica would each open a connection.
const FIRST_REST: Duration = Duration::from_secs(1);
const STAGGER: Duration = Duration::from_millis(50);
const DOUBTS_BATCH: i64 = 2000;
const REQUEUE_BATCH: i32 = 1000;
const PRUNE_BATCH: i64 = 500;

pub struct Chores {
    context: Arc<Context>,
    pool: Pool,
    /// For the chores whose statements may be long.
    slow_pool: Pool,
    /// Alerts must not wait for those.
    alert_pool: Pool,
}

#[derive(Clone, Copy, Debug)]
enum Chore {
    Count,
    RequeueIgnored,
    Prune,
    DropDoubts,
    RepeatErasures,
    Rebuild,
    RefreshStale,
    NotifyQueues,
    ClearTheWay,
    Alerts,
}

impl Chore {
    fn may_have_work(self, pending: &Pending) -> bool {
        match self {
            Self::RepeatErasures => pending.erasures,
            Self::RefreshStale => pending.stale_holdings,
            Self::NotifyQueues | Self::ClearTheWay => pending.jobs,
            _ => true,
        }
    }
}

impl Chores {
    pub fn start(
        tasks: &mut JoinSet<()>,
        context: Arc<Context>,
        database: &Pool,
        is_worker: bool,
    ) -> Arc<Self> {
        let prune_every = context.config.retention.map_or(PRUNE_EVERY, |age| age.min(PRUNE_EVERY));
        let mut chores = vec![(Chore::Count, COUNT_EVERY)];
        if is_worker {
            chores.extend([
                (Chore::RequeueIgnored, REQUEUE_EVERY),
                (Chore::Prune, prune_every),
                (Chore::DropDoubts, DROP_DOUBTS_EVERY),
                (Chore::RepeatErasures, ERASURES_EVERY),
                (Chore::Rebuild, REBUILD_EVERY),
                (Chore::RefreshStale, POLL_EVERY),
                (Chore::NotifyQueues, POLL_EVERY),
                (Chore::ClearTheWay, CLEAR_THE_WAY_EVERY),
                (Chore::Alerts, ALERTS_EVERY),
            ]);
        }
        let shared = Arc::new(Self {
            context,
            pool: database.share(2, TIMEOUT, Plans::ByIndex),
            slow_pool: rebuild::pool(database),
            alert_pool: database.share(1, Duration::from_secs(30), Plans::Fresh),
        });
        for ((chore, period), turn) in chores.into_iter().zip(0..) {
            tasks.spawn(shared.clone().repeat(
                chore,
                period.min(FIRST_REST) + STAGGER * turn,
                period,
            ));
        }
        shared
    }

    async fn repeat(self: Arc<Self>, chore: Chore, mut rest: Duration, period: Duration) {
        let (mut notified, mut is_linked) = (queues::Notified::default(), false);
        while self.context.rest(rest).await
            && self.context.until(|pending| chore.may_have_work(pending)).await
        {
            rest = period;
            let passed = match chore {
                Chore::Count => {
                    self.pool.close_unused();
                    self.count().await
                }
                Chore::RequeueIgnored => self.requeue_ignored().await,
                Chore::Prune => self.prune().await,
                Chore::DropDoubts => self.drop_superseded_doubts().await,
                Chore::RepeatErasures => self.repeat_erasures().await,
                Chore::Rebuild => self.rebuild_outdated(&mut is_linked).await,
                Chore::RefreshStale => self.refresh_stale().await,
                Chore::NotifyQueues => notified.notify(&self.pool).await,
                Chore::ClearTheWay => self.clear_the_way().await,
                Chore::Alerts => self.announce_alerts().await,
            };
            // The stages report an outage loudly enough, and a lock is free by the next pass.
            if let Some(error) = passed.err().filter(|error| !error.is_transient()) {
                warn!(?chore, %error, "A chore failed; the next pass will retry");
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
                is_credible: tally.is_credible,
                lag_seconds: tally.lag.as_secs_f64(),
                count,
                seconds_ago: last_at.elapsed().as_secs_f64(),
            })
            .collect();
        let added = counts::add(&self.pool, &counts).await;
        added.inspect_err(|_| self.context.metrics.add_tallies(tallies))
    }

    async fn refresh_stale(&self) -> Result<()> {
        while self.context.is_running() && holdings::refresh_stale(&self.pool).await? {}
        Ok(())
    }

    async fn clear_the_way(&self) -> Result<()> {
        while self.context.is_running() && recipients::clear_the_way(&self.pool).await? {}
        Ok(())
    }

    async fn announce_alerts(&self) -> Result<()> {
        let sources = Vec::from_iter(self.context.config.sources.keys().map(String::as_str));
        alerts::note_served(&self.alert_pool, &sources).await?;
        let started = Instant::now();
        // A long count must not keep the process from stopping.
        let announced =
            self.context.stopping.run_until_cancelled(alerts::announce(&self.alert_pool)).await;
        self.context.rest((started.elapsed() * ALERTS_REST_FACTOR).min(ALERTS_REST_MAX)).await;
        announced.unwrap_or(Ok(()))
    }

    /// A wrong `livemode` loses nothing: what it made a source ignore is applied once it is put right.
    async fn requeue_ignored(&self) -> Result<()> {
        for (name, source) in &self.context.config.sources {
            for livemode in [true, false].into_iter().filter(|mode| source.reader.takes(*mode)) {
                let requeue =
                    || replicas::requeue_ignored(&self.pool, name, livemode, REQUEUE_BATCH);
                while self.context.is_running() && requeue().await? == i64::from(REQUEUE_BATCH) {}
            }
        }
        Ok(())
    }

    async fn drop_superseded_doubts(&self) -> Result<()> {
        let (mut after, mut started) = (String::new(), Instant::now());
        while let Some(last) =
            retention::drop_superseded_doubts(&self.pool, &after, DOUBTS_BATCH).await?
        {
            if !self.context.rest(started.elapsed()).await {
                break;
            }
            (after, started) = (last, Instant::now());
        }
        Ok(())
    }

    async fn repeat_erasures(&self) -> Result<()> {
        erasure::set_horizons(&self.pool).await?;
        while self.context.is_running() && erasure::repeat_one(&self.slow_pool).await? {}
        erasure::scrub_spared(&self.pool).await?;
        retention::forget_departed_users(&self.slow_pool).await
    }

    /// Events that an earlier release finished are linked first, and once.
    async fn rebuild_outdated(&self, is_linked: &mut bool) -> Result<()> {
        for source in self.context.config.sources.keys().filter(|_| !*is_linked) {
            linking::link_earlier_events(&self.context, &self.slow_pool, source).await?;
        }
        *is_linked = true;
        for source in self.context.config.sources.values() {
            rebuild::rebuild_outdated(&self.context, &self.slow_pool, source).await?;
            rebuild::rebuild_if_read_otherwise(&self.context, &self.slow_pool, source).await?;
        }
        Ok(())
    }

    async fn prune(&self) -> Result<()> {
        counts::prune(&self.pool).await?;
        let Some(age) = self.context.config.retention else { return Ok(()) };
        let mut after = 0;
        while let Some(last) =
            retention::prune_announcements(&self.pool, age, after, PRUNE_BATCH).await?
        {
            after = last;
        }
        let mut after = None;
        loop {
            let started = Instant::now();
            let (count, last) =
                retention::prune_payloads(&self.pool, age, after, PRUNE_BATCH).await?;
            // Resting as long as it worked leaves the database to the live traffic.
            if count < PRUNE_BATCH || !self.context.rest(started.elapsed()).await {
                return Ok(());
            }
            after = last;
        }
    }
}
