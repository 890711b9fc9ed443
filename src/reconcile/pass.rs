//! One pass over a source's accounts, under its lease.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use serde_json::json;
use tokio::time::sleep;
use tracing::warn;

use crate::config::{Reconciliation, Source};
use crate::payload::one_line;
use crate::providers::{Account, ApiError};
use crate::server::context::{Context, POLL_EVERY};
use crate::store::inbox::{self, Arrival};
use crate::store::sweeps::{self, LEASE, Lease, Track, Verdict};
use crate::store::{self, Pool, Tx, queue};

const LEASE_LOST: &str = "another replica has taken over the lease";
/// With no event applied for this long, no worker is running.
const STALLED_AFTER: Duration = Duration::from_secs(3);
const PAUSED: &str =
    "the object sweep is paused: half of the API's read allowance for 30 days is used";

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    /// The event sweep, and the object sweep if it is due and within the allowance.
    Scheduled,
    Reconcile,
    Backfill,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Summary {
    pub events_listed: u64,
    pub recovered: u64,
    pub objects_read: u64,
    pub differences: u64,
    /// Stored objects that the API does not know. They are left as they are.
    pub not_found: u64,
    pub requests: i64,
}

pub struct Pass<'a> {
    pub(super) context: &'a Context,
    pub(super) pool: &'a Pool,
    pub(super) source: &'a Source,
    pub(super) settings: &'a Reconciliation,
    pub(super) lease: &'a Lease,
    progress: &'a (dyn Fn(&Summary) + Sync),
    pub(super) paused: bool,
    pub summary: Summary,
}

impl<'a> Pass<'a> {
    pub fn new(
        context: &'a Context,
        pool: &'a Pool,
        source: &'a Source,
        settings: &'a Reconciliation,
        lease: &'a Lease,
        progress: &'a (dyn Fn(&Summary) + Sync),
    ) -> Self {
        let summary = Summary::default();
        Self { context, pool, source, settings, lease, progress, paused: false, summary }
    }

    /// Does the job, records how it went, and gives up the lease.
    pub async fn run(&mut self, job: Job) -> Result<()> {
        let (context, pool, lease) = (self.context, self.pool, self.lease);
        let ended = tokio::select! {
            result = self.cover_accounts(job) => Some(result),
            () = hold(pool, lease) => Some(Err(anyhow!(LEASE_LOST))),
            () = context.stopping.cancelled() => None,
        };
        let failure = ended.as_ref().and_then(|result| result.as_ref().err());
        // Our own database's trouble passes quickly, so it does not wait for the next turn.
        let ours =
            failure.and_then(|error| error.downcast_ref()).is_some_and(store::Error::is_outage);
        let error = failure.map(|error| one_line(&format!("{error:#}")));
        let verdict = Verdict {
            succeeded: error.is_none(),
            remark: error.as_deref().or(self.paused.then_some(PAUSED)),
        };
        if self.paused {
            warn!(source = self.source.name, "{PAUSED}");
        }
        let counts = ended.is_some() && job != Job::Backfill && !ours;
        let reads = self.settings.client.take_reads();
        self.summary.requests += reads.iter().sum::<i64>();
        let released = sweeps::release(pool, lease, reads, counts.then_some(verdict)).await;
        ended.unwrap_or_else(|| Err(anyhow!("interrupted; the next run resumes here")))?;
        Ok(released?)
    }

    async fn cover_accounts(&mut self, job: Job) -> Result<()> {
        if job != Job::Scheduled {
            sweeps::skip_back_off(self.pool, &self.source.name).await?;
        }
        let connected = sweeps::accounts(self.pool, &self.source.name).await?;
        let connected =
            connected.into_iter().map(|one| Account { id: one.account, context: one.context });
        let mut first_error = None;
        for account in [Account::default()].into_iter().chain(connected) {
            let Err(error) = self.cover(&account, job).await else { continue };
            // One account's trouble is no reason to neglect the others.
            match error.downcast_ref() {
                Some(ApiError::BadKey(_)) if account.id.is_empty() => return Err(error),
                None => return Err(error),
                Some(ApiError::AccountGone) => {
                    let source = &self.source.name;
                    warn!(
                        source,
                        account = account.id,
                        "An account has disconnected; sweeps leave it out for a day"
                    );
                    sweeps::mark_gone(self.pool, source, &account.id).await?;
                    continue;
                }
                Some(_) if account.id.is_empty() => first_error.get_or_insert(error),
                Some(_) => {
                    first_error.get_or_insert(error.context(format!("account {}", account.id)))
                }
            };
        }
        first_error.map_or(Ok(()), Err)?;
        if job == Job::Backfill {
            sweeps::forget_finished_backfills(self.pool, &self.source.name).await?;
        }
        Ok(())
    }

    async fn cover(&mut self, account: &Account, job: Job) -> Result<()> {
        if job == Job::Backfill {
            return self.backfill(account).await;
        }
        match self.sweep_events(account).await {
            // A key may read objects though it may not read events.
            Err(error) if matches!(error.downcast_ref(), Some(ApiError::Forbidden { .. })) => {
                self.sweep_objects(account, job).await.and(Err(error))
            }
            Err(error) => Err(error),
            Ok(()) => self.sweep_objects(account, job).await,
        }
    }

    /// Begins a transaction that only the holder of the lease can commit.
    pub(super) async fn fenced(&self) -> Result<Tx<'a>> {
        let mut tx = self.pool.begin().await?;
        ensure!(sweeps::renew(&mut tx, self.lease).await?, LEASE_LOST);
        Ok(tx)
    }

    /// Commits findings together with the cursor that has moved over them. Returns how many
    /// were new.
    pub(super) async fn commit(
        &mut self,
        mut tx: Tx<'_>,
        track: Track<'_>,
        cursor: &(impl Serialize + Sync),
        arrivals: &[Arrival],
    ) -> Result<u64> {
        let mut stored = 0;
        if !arrivals.is_empty() {
            stored = inbox::insert(&mut tx, &Vec::from_iter(arrivals)).await?.iter().sum();
        }
        let reads = self.settings.client.take_reads();
        sweeps::save_cursor(&mut tx, track, &json!(cursor)).await?;
        sweeps::count_reads(&mut tx, track.source, reads).await?;
        tx.commit().await?;
        self.summary.requests += reads.iter().sum::<i64>();
        self.context.metrics.stored(track.source, stored);
        self.context.events_stored.notify_one();
        self.show_progress();
        Ok(stored as u64)
    }

    pub(super) fn show_progress(&self) {
        (self.progress)(&self.summary);
    }
}

/// Keeps the lease, and returns once it is lost.
async fn hold(pool: &Pool, lease: &Lease) {
    loop {
        sleep(LEASE / 4).await;
        let renewed = async {
            let mut tx = pool.begin().await?;
            let held = sweeps::renew(&mut tx, lease).await?;
            tx.commit().await.map(|()| held)
        };
        if let Ok(false) = renewed.await {
            return;
        }
    }
}

/// Waits while workers get through the events stored so far. Returns how many they left untried.
pub async fn await_workers(pool: &Pool, source: &str) -> store::Result<i64> {
    let (mut left, newest) = queue::untried(pool, source, i64::MAX).await?;
    let mut progressed = Instant::now();
    while left > 0 && progressed.elapsed() < STALLED_AFTER {
        sleep(POLL_EVERY).await;
        let (still_left, _) = queue::untried(pool, source, newest).await?;
        if still_left < left {
            (left, progressed) = (still_left, Instant::now());
        }
    }
    Ok(left)
}
