//! The object sweep: reads again each object that may have changed without a webhook.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::listings::{HasProgress, Progress};
use super::pass::{FAILURES_MAX, Job, Pass, await_workers};
use super::sweeps::{self, Concern, Sweep, SweepKey};
use crate::billing::{FetchReason, Timestamp};
use crate::http::api_client::ApiError;
use crate::providers::{Account, Listing, Pointer, RECENT_PREFIX};

const LISTED_PER_COMMIT: i64 = 2000;
const RETRIEVALS_PER_COMMIT: i64 = 10;
/// A sweep asks for every object once. The passes after it ask again for only this many that are refused.
const REFUSALS_REPEATED_MAX: usize = 3;
const RECENT: Duration = Duration::from_hours(30 * 24);
/// `reconcile` starts afresh rather than trust the first half of a sweep older than this.
const RESUMABLE_FOR: Duration = Duration::from_hours(1);

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    started_at: Option<Timestamp>,
    phase: Phase,
    #[serde(flatten)]
    progress: Progress,
}

impl HasProgress for Cursor {
    fn progress(&mut self) -> &mut Progress {
        &mut self.progress
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    #[serde(rename = "listing", alias = "retrieving")]
    UnderWay,
    /// Lists and objects that could not be read are still tried at each pass.
    #[default]
    Done,
}

impl Pass<'_> {
    pub(super) async fn sweep_objects(&mut self, account: &Account, job: Job) -> Result<()> {
        let source = self.source;
        let sweep_key =
            SweepKey { source: &source.name, account: &account.id, sweep: Sweep::Objects };
        let mut cursor: Cursor = sweeps::cursor(self.pool, sweep_key).await?;
        let older_than = |age| {
            cursor.started_at < Some(self.now() - age) || self.is_in_future(cursor.started_at)
        };
        let starts = match job {
            Job::Scheduled => {
                cursor.phase == Phase::Done && older_than(self.settings.objects_every)
            }
            _ => cursor.phase == Phase::Done || older_than(RESUMABLE_FOR),
        };
        if starts || cursor.phase != Phase::Done {
            // What waiting events are about to put right is not drift.
            await_workers(self.pool, sweep_key.source).await?;
        }
        let listings = self.upstream.api.swept_listings();
        if starts {
            self.note_gap_in_lists(sweep_key, &listings, cursor.started_at).await?;
            cursor = Cursor {
                started_at: Some(self.now()),
                phase: Phase::UnderWay,
                ..Cursor::default()
            };
            self.make_sweep_list(sweep_key).await?;
            self.commit(self.fenced().await?, sweep_key, &cursor, &[]).await?;
        }
        let unread = self.read_listings(account, sweep_key, &mut cursor, &listings, job).await?;
        if unread.has_stopped {
            return self.commit(self.fenced().await?, sweep_key, &cursor, &[]).await.map(drop);
        }
        self.retrieve_rest(account, sweep_key, cursor, &unread.failed, job).await
    }

    /// Where there is no list of events, money is found through lists of the last 30 days.
    async fn note_gap_in_lists(
        &self,
        sweep_key: SweepKey<'_>,
        listings: &[Listing],
        swept_at: Option<Timestamp>,
    ) -> Result<()> {
        let listed_from = self.now() - RECENT;
        if let Some(from) = swept_at.filter(|swept_at| *swept_at < listed_from)
            && self.upstream.api.event_retention().is_none()
            && listings.iter().any(|listing| listing.starts_with(RECENT_PREFIX))
        {
            sweeps::note_gap(self.pool, sweep_key, from, listed_from).await?;
        }
        Ok(())
    }

    /// Lists the objects that this sweep must see, a page to each transaction.
    async fn make_sweep_list(&self, sweep_key: SweepKey<'_>) -> Result<()> {
        for concern in [Concern::Open, Concern::Doubted] {
            let mut after = Some(String::new());
            while let Some(id) = after {
                let mut tx = self.fenced().await?;
                after = sweeps::extend_list(&mut tx, sweep_key, concern, &id, LISTED_PER_COMMIT)
                    .await?;
                tx.commit().await?;
            }
        }
        Ok(())
    }

    /// Reads one by one the objects on the list that no listing has shown. Those of a listing that
    /// has `failed` are left for its next try, since they may be very many.
    async fn retrieve_rest(
        &mut self,
        account: &Account,
        sweep_key: SweepKey<'_>,
        mut cursor: Cursor,
        failed: &[Listing],
        job: Job,
    ) -> Result<()> {
        let (mut after, mut failures, mut refusals) = (String::new(), 0, 0);
        let refusals_max =
            if cursor.phase == Phase::Done { REFUSALS_REPEATED_MAX } else { usize::MAX };
        while failures < FAILURES_MAX && refusals < refusals_max {
            let keys =
                sweeps::next_listed(self.pool, sweep_key, &after, RETRIEVALS_PER_COMMIT).await?;
            let Some(last) = keys.last() else { break };
            if self.must_pause(account, job).await? {
                return Ok(());
            }
            after.clone_from(&last.id);
            let (mut found, mut seen) = (Vec::new(), Vec::new());
            for key in keys {
                if failures == FAILURES_MAX
                    || refusals == refusals_max
                    || failed.iter().any(|listing| listing.contains(key.kind.as_str()))
                    || seen.contains(&key.id)
                {
                    continue;
                }
                let pointer = Pointer { id: key.id, kind: Some(key.kind.clone()), path: None };
                match self.upstream.api.retrieve(account, &pointer).await {
                    Ok(Some(object)) => {
                        found.push(self.upstream.found(account, object, Some(key.livemode)))
                    }
                    // The wrong account or mode gives a 404 too, so it proves no deletion.
                    Ok(None) => self.summary.not_found += 1,
                    Err(error) if error.is_hopeless() => self.summary.not_found += 1,
                    // A key need not read every kind. The row stays `uncertain`.
                    Err(ApiError::Forbidden { .. }) if !key.kind.is_typed() => {}
                    Err(error @ ApiError::BadKey { .. }) => return Err(error.into()),
                    Err(error) => {
                        *if error.is_refusal() { &mut refusals } else { &mut failures } += 1;
                        self.summary.skip_objects(1, &error);
                        continue;
                    }
                }
                failures = 0;
                seen.push(pointer.id);
            }
            self.store_differences(sweep_key, &cursor, found, &seen, FetchReason::Sweep).await?;
        }
        if cursor.phase != Phase::Done || !failed.is_empty() {
            cursor.phase = Phase::Done;
            self.commit(self.fenced().await?, sweep_key, &cursor, &[]).await?;
        }
        Ok(())
    }
}
