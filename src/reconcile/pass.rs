//! What the sweeps of one pass share: its lease, its summary, and the way in which they commit.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use chrono::SubsecRound;
use serde::Serialize;
use serde_json::json;
use tokio::time::sleep;

use super::summary::Summary;
use super::sweeps::{self, Lease, SweepKey};
use super::upstream::Upstream;
use crate::billing::Timestamp;
use crate::config::{Reconciliation, Source};
use crate::db::{self, Pool, Tx};
use crate::ingest::inbox::{self, Arrival};
use crate::providers::Account;
use crate::replica::context::{Context, POLL_EVERY};
use crate::state::events;

pub(super) const LEASE_LOST: &str = "another replica has taken over the lease";
/// After this many failed requests in a row, the API is taken to be down.
pub(super) const FAILURES_MAX: usize = 3;
/// A standby that takes over may have a slightly other time.
const CLOCK_SLACK: Duration = Duration::from_mins(1);
/// With no event applied for this long, no worker is running. A busy database or a lost lease stops one for less.
const STALLED_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    /// The event sweep, and each other sweep if it is due and within the allowance.
    Scheduled,
    Reconcile,
    Backfill,
}

pub struct Pass<'a> {
    pub(super) context: &'a Context,
    pub(super) pool: &'a Pool,
    pub(super) source: &'a Source,
    pub(super) settings: &'a Reconciliation,
    pub(super) upstream: &'a Upstream,
    pub(super) lease: &'a Lease,
    progress: &'a (dyn Fn(&Summary) + Sync),
    began: Instant,
    pub(super) paused: bool,
    pub summary: Summary,
}

impl<'a> Pass<'a> {
    pub fn new(
        context: &'a Context,
        pool: &'a Pool,
        source: &'a Source,
        settings: &'a Reconciliation,
        upstream: &'a Upstream,
        lease: &'a Lease,
        progress: &'a (dyn Fn(&Summary) + Sync),
    ) -> Self {
        let summary = Summary::default();
        Self {
            context,
            pool,
            source,
            settings,
            upstream,
            lease,
            progress,
            began: Instant::now(),
            paused: false,
            summary,
        }
    }

    /// By the database's clock, which all replicas share. One sweep under a fast clock of its own would
    /// move the cursors past events that are yet to happen.
    pub(super) fn now(&self) -> Timestamp {
        (self.lease.taken_at + self.began.elapsed()).trunc_subsecs(6)
    }

    /// Whether a cursor's time was written under a wrong clock.
    pub(super) fn is_in_future(&self, time: Option<Timestamp>) -> bool {
        time > Some(self.now() + CLOCK_SLACK)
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
        sweep_key: SweepKey<'_>,
        cursor: &(impl Serialize + Sync),
        arrivals: &[Arrival],
    ) -> Result<u64> {
        let mut stored = 0;
        if !arrivals.is_empty() {
            stored = inbox::insert(&mut tx, &Vec::from_iter(arrivals)).await?.iter().sum();
        }
        let reads = self.upstream.client.take_reads();
        sweeps::save_cursor(&mut tx, sweep_key, &json!(cursor)).await?;
        sweeps::count_reads(&mut tx, sweep_key.source, reads).await?;
        tx.commit().await?;
        self.summary.requests += reads.own + reads.connected;
        self.context.metrics.stored(sweep_key.source, stored);
        self.context.events_stored.notify_one();
        self.show_progress();
        Ok(stored as u64)
    }

    /// The allowance is shared with the user's application, which gets the other half.
    pub(super) async fn must_pause(&mut self, account: &Account, job: Job) -> Result<bool> {
        if job != Job::Scheduled {
            return Ok(false);
        }
        let (reads, payments) =
            sweeps::usage(self.pool, &self.source.name, !account.id.is_empty()).await?;
        let allowance = self.upstream.api.allowance(payments);
        let spent = allowance.is_some_and(|allowance| reads >= allowance / 2);
        self.paused |= spent;
        Ok(spent)
    }

    pub(super) fn show_progress(&self) {
        (self.progress)(&self.summary);
    }
}

/// Waits while workers get through the events stored so far. Returns how many they left untried.
pub async fn await_workers(pool: &Pool, source: &str) -> db::Result<i64> {
    let (mut left, newest) = events::untried(pool, source, i64::MAX).await?;
    let mut progressed = Instant::now();
    while left > 0 && progressed.elapsed() < STALLED_AFTER {
        sleep(POLL_EVERY).await;
        let (still_left, _) = events::untried(pool, source, newest).await?;
        if still_left < left {
            (left, progressed) = (still_left, Instant::now());
        }
    }
    Ok(left)
}
