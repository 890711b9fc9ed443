//! The balance sweep: reads the processor's own entries and payouts, and then proves the ledger
//! against them.

use std::time::Duration;

use anyhow::Result;
use chrono::DateTime;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pages::Pages;
use super::pass::{Job, Pass, await_workers};
use super::sweeps::{self, Sweep, SweepKey};
use super::upstream::Found;
use crate::billing::{FetchReason, Timestamp};
use crate::books::balance::{self, BalanceKey};
use crate::books::breaks;
use crate::http::api_client::Dated;
use crate::providers::{Account, BalanceApi};

/// An entry can appear in the list an hour late, so each sweep reads this much again.
const ENTRIES_OVERLAP: Duration = Duration::from_hours(2);
/// A payout is itemised, arrives and may then fail, all within days.
const PAYOUTS_OVERLAP: Duration = Duration::from_hours(30 * 24);
/// Any more often, and a quiet account's event and balance sweeps would use up its allowance.
const PASSES_PER_SWEEP: u32 = 4;
const LEDGER_ENTRIES_PER_COMMIT: i64 = 10_000;

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    /// A key of the other mode reads another balance.
    livemode: Option<bool>,
    /// The period that has been listed in full.
    listed: Option<(Timestamp, Timestamp)>,
    newest_entry: Option<Timestamp>,
    unfinished: Option<Window>,
    /// The id after which ledger entries from before the first sweep have yet to be noted as unproved.
    unnoted_after: Option<i64>,
    finished_at: Option<Timestamp>,
    /// When the breaks that a fetch did not heal were last tried again.
    retried_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Window {
    entries_from: Timestamp,
    payouts_from: Timestamp,
    to: Timestamp,
    has_listed_entries: bool,
    after: Option<String>,
}

/// One account's balance sweep under way.
pub(super) struct BalanceSweep<'p, 'a> {
    pub pass: &'p mut Pass<'a>,
    pub api: &'a dyn BalanceApi,
    pub account: &'p Account,
    pub key: BalanceKey<'p>,
    pub job: Job,
    cursor: Cursor,
}

/// Whether a step came to its end. If not, the next pass goes on from where it stopped.
#[derive(PartialEq)]
pub(super) enum Step {
    Done,
    Paused,
}

impl Pass<'_> {
    pub(super) async fn sweep_balance(&mut self, account: &Account, job: Job) -> Result<()> {
        let (source, settings) = (self.source, self.settings);
        let Some(api) = self.upstream.api.balance().filter(|_| settings.balance) else {
            return Ok(());
        };
        let livemode = source.reader.default_livemode;
        let key = BalanceKey { source: &source.name, account: &account.id, livemode };
        let mut cursor: Cursor = sweeps::cursor(self.pool, sweep_key(key)).await?;
        let listed_through = cursor.listed.map(|(_, through)| through);
        let reached = listed_through.max(cursor.unfinished.as_ref().map(|window| window.to));
        if self.is_in_future(reached.max(cursor.finished_at).max(cursor.retried_at)) {
            cursor = Cursor {
                livemode: cursor.livemode,
                unnoted_after: cursor.unnoted_after,
                ..Cursor::default()
            };
        }
        cursor.newest_entry = cursor.newest_entry.map(|newest| newest.min(self.now()));
        let every = (settings.events_every * PASSES_PER_SWEEP).min(settings.objects_every);
        if job == Job::Scheduled && cursor.finished_at > Some(self.now() - every) {
            return Ok(());
        }
        BalanceSweep { pass: self, api, account, key, job, cursor }.run().await
    }
}

fn sweep_key(key: BalanceKey) -> SweepKey {
    SweepKey { source: key.source, account: key.account, sweep: Sweep::Balance }
}

impl BalanceSweep<'_, '_> {
    async fn run(&mut self) -> Result<()> {
        let (pool, key) = (self.pass.pool, self.key);
        if self.cursor.livemode != Some(key.livemode) {
            self.cursor = Cursor {
                livemode: Some(key.livemode),
                unnoted_after: Some(0),
                ..Cursor::default()
            };
            let mut tx = self.pass.fenced().await?;
            balance::open_period(&mut tx, key, self.pass.lease.since).await?;
            self.pass.commit(tx, sweep_key(key), &self.cursor, &[]).await?;
        }
        if self.list().await? == Step::Paused {
            return Ok(());
        }
        self.note_earlier_entries().await?;
        // Entries that still wait for a worker would all look like breaks.
        let proved = match (self.cursor.listed, await_workers(pool, key.source).await?) {
            (Some((from, through)), 0) => {
                balance::extend_period(pool, key, from, through).await?;
                self.prove().await
            }
            _ => Ok(Step::Paused),
        };
        let itemised = self.itemise_payouts().await;
        if (proved?, itemised?) == (Step::Done, Step::Done) {
            self.cursor.finished_at = Some(self.pass.now());
        }
        self.store(Vec::new()).await
    }

    async fn list(&mut self) -> Result<Step> {
        let wanted_from = match self.job {
            Job::Backfill => DateTime::UNIX_EPOCH,
            _ => self.pass.lease.since,
        };
        let mut reads_all = self.job == Job::Backfill;
        if let Some(window) = self.cursor.unfinished.clone() {
            reads_all &= window.entries_from > wanted_from;
            if self.read_window(window).await? == Step::Paused {
                return Ok(Step::Paused);
            }
        }
        let (entries_from, payouts_from) = match self.cursor.listed {
            Some((from, through)) if from <= wanted_from && !reads_all => {
                // Somebody who asks for a sweep may be looking for an entry that came very late.
                let newest = match self.job {
                    Job::Scheduled => through,
                    _ => self.cursor.newest_entry.unwrap_or(from),
                };
                (from.max(newest - ENTRIES_OVERLAP), from.max(through - PAYOUTS_OVERLAP))
            }
            _ => (wanted_from, wanted_from),
        };
        let (to, after) = (self.pass.now() - self.pass.settings.grace, None);
        if to < entries_from {
            return Ok(Step::Done);
        }
        self.read_window(Window {
            entries_from,
            payouts_from,
            to,
            has_listed_entries: false,
            after,
        })
        .await
    }

    async fn read_window(&mut self, mut window: Window) -> Result<Step> {
        let mut pages = Pages::of("of the balance", false);
        loop {
            if self.must_pause().await? {
                return Ok(Step::Paused);
            }
            let listing = match window.has_listed_entries {
                false => self.api.entries_in(window.entries_from..=window.to),
                true => self.api.payouts_in(window.payouts_from..=window.to),
            };
            let page = self
                .pass
                .upstream
                .api
                .list(self.account, &listing, window.after.as_deref())
                .await?;
            let page = pages.check(page, |object| self.pass.upstream.api.id_of(&object.value))?;
            if window.has_listed_entries {
                self.plan_itemisations(&page.items).await?;
            }
            let found = self.found(page.items);
            let times = found.iter().flat_map(Found::balance_entries).filter_map(|entry| entry.at);
            self.cursor.newest_entry = self.cursor.newest_entry.max(times.max());

            let is_last = window.has_listed_entries && page.next.is_none();
            window.has_listed_entries |= page.next.is_none();
            window.after = page.next;
            self.cursor.unfinished = Some(window.clone()).filter(|_| !is_last);
            if is_last {
                let (from, through) = self.cursor.listed.unwrap_or((window.to, window.to));
                self.cursor.listed = Some((from.min(window.entries_from), through.max(window.to)));
            }
            self.store(found).await?;
            if is_last {
                return Ok(Step::Done);
            }
        }
    }

    /// A trigger notes the later ones.
    async fn note_earlier_entries(&mut self) -> Result<()> {
        while let Some(after) = self.cursor.unnoted_after {
            let mut tx = self.pass.fenced().await?;
            self.cursor.unnoted_after =
                breaks::note_earlier_entries(&mut tx, self.key, after, LEDGER_ENTRIES_PER_COMMIT)
                    .await?;
            self.pass.commit(tx, sweep_key(self.key), &self.cursor, &[]).await?;
        }
        Ok(())
    }

    async fn prove(&mut self) -> Result<Step> {
        let retried_before = self.pass.now() - self.pass.settings.objects_every;
        let retry = self.job != Job::Scheduled || self.cursor.retried_at < Some(retried_before);
        let step = self.heal_breaks(retry).await?;
        if retry && step == Step::Done {
            self.cursor.retried_at = Some(self.pass.now());
        }
        Ok(step)
    }

    pub(super) async fn must_pause(&mut self) -> Result<bool> {
        self.pass.must_pause(self.account, self.job).await
    }

    /// An entry does not say its mode.
    pub(super) fn found(&self, objects: Vec<Dated<Value>>) -> Vec<Found> {
        let found =
            |object| self.pass.upstream.found(self.account, object, Some(self.key.livemode));
        objects.into_iter().map(found).collect()
    }

    /// Stores what is new or different, together with the cursor.
    pub(super) async fn store(&mut self, found: Vec<Found>) -> Result<()> {
        let reason = match self.job {
            Job::Backfill => FetchReason::Backfill,
            _ => FetchReason::Sweep,
        };
        self.pass.store_differences(sweep_key(self.key), &self.cursor, found, &[], reason).await
    }
}
