//! The object sweep: compares what the API holds with what we do, and stores the differences.

use std::time::Duration;

use anyhow::Result;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fetch::Found;
use super::{Job, Pass, await_workers};
use crate::billing::{Snapshot, TYPED_KINDS, Timestamp, guard};
use crate::providers::{Account, ApiError, Dated, Listing, Pointer, Reason};
use crate::store::state::{self, Known, Wanted};
use crate::store::sweeps::{self, Track};

const RETRIEVALS_PER_COMMIT: i64 = 10;
/// After this many failed retrievals in a row, the API is taken to be down.
const FAILURES_MAX: usize = 3;
/// `reconcile` starts afresh rather than trust the first half of a sweep older than this.
const RESUMABLE_FOR: Duration = Duration::from_hours(1);

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    started_at: Option<Timestamp>,
    phase: Phase,
    /// The last subscription listed.
    after: Option<String>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    Listing,
    Retrieving,
    /// Objects that could not be retrieved are still tried at each pass.
    #[default]
    Done,
}

impl Pass<'_> {
    pub(super) async fn sweep_objects(&mut self, account: &Account, job: Job) -> Result<()> {
        let source = self.source;
        let track = Track { source: &source.name, account: &account.id, sweep: "objects" };
        let mut cursor: Cursor = sweeps::cursor(self.pool, track).await?;
        let older_than = |age| cursor.started_at < Some(Utc::now() - age);
        let starts = match job {
            Job::Scheduled => {
                cursor.phase == Phase::Done && older_than(self.settings.objects_every)
            }
            _ => cursor.phase == Phase::Done || older_than(RESUMABLE_FOR),
        };
        if starts || cursor.phase != Phase::Done {
            // What waiting events are about to put right is not drift.
            await_workers(self.pool, track.source).await?;
        }
        if starts {
            cursor = Cursor { started_at: Some(Utc::now()), phase: Phase::Listing, after: None };
            let mut tx = self.fenced().await?;
            sweeps::list_unchecked(&mut tx, track).await?;
            self.commit(tx, track, &cursor, &[]).await?;
        }
        let listing = self.settings.client.api.subscriptions();
        while cursor.phase == Phase::Listing {
            if self.must_pause(account, job).await? {
                return Ok(());
            }
            let (found, after) = self.list(account, &listing, cursor.after.as_deref()).await?;
            if after.is_none() {
                cursor.phase = Phase::Retrieving;
            }
            cursor.after = after;
            let seen: Vec<String> = found.iter().filter_map(Found::id).collect();
            self.store_differences(track, &cursor, found, &seen, Reason::Sweep).await?;
        }
        self.retrieve_unchecked(account, track, cursor, job).await
    }

    async fn retrieve_unchecked(
        &mut self,
        account: &Account,
        track: Track<'_>,
        mut cursor: Cursor,
        job: Job,
    ) -> Result<()> {
        let (mut after, mut forbidden) = (String::new(), Vec::new());
        let (mut first_error, mut failures) = (None, 0);
        while failures < FAILURES_MAX {
            let keys =
                sweeps::next_unchecked(self.pool, track, &after, RETRIEVALS_PER_COMMIT).await?;
            let Some(last) = keys.last() else { break };
            if self.must_pause(account, job).await? {
                return Ok(());
            }
            after.clone_from(&last.id);
            let (mut found, mut seen) = (Vec::new(), Vec::new());
            for key in keys {
                if failures == FAILURES_MAX
                    || forbidden.contains(&key.kind)
                    || seen.contains(&key.id)
                {
                    continue;
                }
                let pointer = Pointer { id: key.id, kind: Some(key.kind.clone()), path: None };
                match self.settings.client.retrieve(account, &pointer).await {
                    Ok(Some(object)) => {
                        found.push(Found::new(self.source, account, object, Some(key.livemode)))
                    }
                    // The wrong account or mode gives a 404 too, so it proves no deletion.
                    Ok(None) => self.summary.not_found += 1,
                    Err(error) if error.is_hopeless() => self.summary.not_found += 1,
                    // A key need not read every kind. The row stays `uncertain`.
                    Err(ApiError::Forbidden { .. }) if !TYPED_KINDS.contains(&&*key.kind) => {}
                    Err(error) => {
                        match error {
                            ApiError::Forbidden { .. } => forbidden.push(key.kind),
                            _ => failures += 1,
                        }
                        first_error.get_or_insert(error);
                        continue;
                    }
                }
                failures = 0;
                seen.push(pointer.id);
            }
            self.store_differences(track, &cursor, found, &seen, Reason::Sweep).await?;
        }
        if cursor.phase != Phase::Done {
            cursor.phase = Phase::Done;
            self.commit(self.fenced().await?, track, &cursor, &[]).await?;
        }
        first_error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// The allowance is shared with the user's application, which gets the other half.
    async fn must_pause(&mut self, account: &Account, job: Job) -> Result<bool> {
        if job != Job::Scheduled {
            return Ok(false);
        }
        let (reads, payments) =
            sweeps::usage(self.pool, &self.source.name, !account.id.is_empty()).await?;
        let allowance = self.settings.client.api.allowance(payments);
        let spent = allowance.is_some_and(|allowance| reads >= allowance / 2);
        self.paused |= spent;
        Ok(spent)
    }

    /// One page of objects, and where the next begins.
    pub(super) async fn list(
        &self,
        account: &Account,
        listing: &Listing,
        after: Option<&str>,
    ) -> Result<(Vec<Found>, Option<String>)> {
        let client = &self.settings.client;
        let page = client.list(account, listing, after).await?;
        let mut found = Vec::new();
        for item in &page.value.items {
            let mut object: Dated<Value> = page.with(serde_json::from_str(item.get())?);
            client.complete(account, &mut object).await?;
            found.push(Found::new(self.source, account, object, None));
        }
        let next = found.last().filter(|_| page.value.has_more).map(Found::id);
        anyhow::ensure!(next != Some(None), "the API listed an object with no id");
        Ok((found, next.flatten()))
    }

    /// Agreement writes nothing but the cursor.
    pub(super) async fn store_differences(
        &mut self,
        track: Track<'_>,
        cursor: &(impl Serialize + Sync),
        found: Vec<Found>,
        checked_ids: &[String],
        reason: Reason,
    ) -> Result<()> {
        let snapshots = found.iter().flat_map(|one| one.snapshots.iter().flatten());
        let ids: Vec<&str> = snapshots.map(|snapshot| snapshot.id.as_str()).collect();
        let wanted = Wanted { maybe_erased: ids.clone(), objects: ids, ..Wanted::default() };
        let mut tx = self.fenced().await?;
        let known = state::load(&mut tx, &wanted).await?;
        // Another read of those would only add another dead letter.
        let ids: Vec<String> = found.iter().filter_map(Found::id).collect();
        let stuck = sweeps::fetched_in_vain(&mut tx, track.source, &ids).await?;
        self.summary.objects_read += found.len() as u64;

        let of_our_mode =
            |one: &Found| self.source.only_livemode.is_none_or(|only| only == one.livemode);
        // One that cannot be read is stored too, to become a dead letter.
        let differs = |one: &Found| {
            let differs = |snapshot| differs(track, one.livemode, snapshot, &known);
            one.snapshots.as_ref().is_none_or(|snapshots| snapshots.iter().any(differs))
        };
        let arrivals: Vec<_> = (found.into_iter())
            .filter(|one| {
                of_our_mode(one) && differs(one) && one.id().is_none_or(|id| !stuck.contains(&id))
            })
            .map(|one| one.into_arrival(track.source, reason))
            .collect();
        sweeps::check_off(&mut tx, track, checked_ids).await?;
        self.summary.differences += self.commit(tx, track, cursor, &arrivals).await?;
        Ok(())
    }
}

/// Compares what we derive, so another API version's shape is no difference.
fn differs(track: Track<'_>, livemode: bool, snapshot: &Snapshot, known: &Known) -> bool {
    let is_it = |source: &String, id: &String| *id == snapshot.id && source == track.source;
    let Some(stored) = known.objects.iter().find(|crate::billing::Object { key, .. }| {
        is_it(&key.source, &key.id)
            && (key.kind == snapshot.kind
                && key.account == track.account
                && key.livemode == livemode)
    }) else {
        return true;
    };
    let mut state = guard::state_after(Some(stored), snapshot);
    if known.erased.iter().any(|(source, id)| is_it(source, id)) {
        state.erase();
    }
    let outdated =
        known.unapplied.iter().any(|(source, id, at)| is_it(source, id) && *at >= stored.as_of);
    guard::rank(snapshot, stored).is_ge() && (state != stored.state || stored.undecided || outdated)
}
