//! The event sweep: stores the events in the processor's list that never came as webhooks.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::pages::Pages;
use super::pass::Pass;
use super::sweeps::{self, Sweep, SweepKey};
use crate::billing::{Origin, Timestamp};
use crate::ingest::inbox::{self, Arrival};
use crate::providers::{self, Account, ListedEvent};

/// Events can appear in the list late, so each sweep reads this much again.
const OVERLAP: Duration = Duration::from_mins(30);
/// Missing events are gathered up to this size, so that they can be stored oldest first.
const GATHERED_BYTES_MAX: usize = 4 << 20;
const PAGES_PER_COMMIT: usize = 20;

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    /// Events from `since` to `through` have been seen.
    since: Option<Timestamp>,
    through: Option<Timestamp>,
    unfinished: Option<Window>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Window {
    from: Timestamp,
    to: Timestamp,
    after: Option<String>,
}

impl Pass<'_> {
    pub(super) async fn sweep_events(&mut self, account: &Account) -> Result<()> {
        let Some(retention) = self.upstream.api.event_retention() else { return Ok(()) };
        let (source, since) = (self.source, self.lease.since);
        let sweep_key =
            SweepKey { source: &source.name, account: &account.id, sweep: Sweep::Events };
        let mut cursor: Cursor = sweeps::cursor(self.pool, sweep_key).await?;
        // Nothing says when a cursor that is in the future was last right, so all is read again.
        let reached = cursor.through.max(cursor.unfinished.as_ref().map(|window| window.to));
        if cursor.since.is_none_or(|seen_from| since < seen_from) || self.is_in_future(reached) {
            cursor = Cursor { since: Some(since), ..Cursor::default() };
        }
        // An old place in the list may have expired with its event.
        let fresh = |window: &Window| window.to > self.now() - Duration::from_hours(24);
        if let Some(window) = cursor.unfinished.take().filter(fresh) {
            self.read_window(account, sweep_key, &mut cursor, window).await?;
        }
        let kept_from = self.now() - retention;
        let from = cursor.through.map_or(since, |through| since.max(through - OVERLAP));
        if from < kept_from {
            warn!(source = source.name, %from, "Some events are too old to list; run `backfill`");
            if cursor.through.is_some() {
                sweeps::note_gap(self.pool, sweep_key, from, kept_from).await?;
            }
        }
        let to = self.now() - self.settings.grace;
        let window = Window { from: from.max(kept_from).min(to), to, after: None };
        self.read_window(account, sweep_key, &mut cursor, window).await
    }

    async fn read_window(
        &mut self,
        account: &Account,
        sweep_key: SweepKey<'_>,
        cursor: &mut Cursor,
        mut window: Window,
    ) -> Result<()> {
        let (mut gathered, mut pages, mut has_more) = (Vec::new(), 0, true);
        let mut checked = Pages::of("of events", self.upstream.api.has_empty_pages(None));
        while has_more {
            let page = self
                .upstream
                .api
                .list_events(account, window.from..=window.to, window.after.as_deref())
                .await?;
            let page = checked.check(page, |event| event.body.clone())?;
            let listed: Vec<Arrival> = page
                .items
                .into_iter()
                .map(|item| self.recovered(account, item))
                .filter(|one| !one.events.is_empty())
                .collect();
            let ids: Vec<&str> = listed.iter().map(|one| one.events[0].event_id.as_str()).collect();
            let mut tx = self.pool.begin().await?;
            let known = inbox::known(&mut tx, sweep_key.source, &ids).await?;
            tx.rollback().await?;
            (has_more, window.after) = (page.next.is_some(), page.next);
            self.summary.events_listed += ids.len() as u64;
            self.show_progress();
            gathered.extend(listed.into_iter().filter(|arrival| {
                let event = &arrival.events[0];
                // Earlier events belonged to whatever ran before.
                let ours = event.occurred_at.is_none_or(|at| at >= self.lease.since);
                ours && !known.contains(&event.event_id)
            }));

            pages += 1;
            let full = gathered.iter().map(Arrival::bytes).sum::<usize>() > GATHERED_BYTES_MAX;
            if full || pages % PAGES_PER_COMMIT == 0 || !has_more {
                cursor.unfinished = has_more.then(|| window.clone());
                cursor.through = cursor.through.max((!has_more).then_some(window.to));
                gathered.reverse();
                let tx = self.fenced().await?;
                self.summary.recovered += self.commit(tx, sweep_key, cursor, &gathered).await?;
                gathered.clear();
            }
        }
        Ok(())
    }

    /// A provider with an API has one event to a body.
    fn recovered(&self, account: &Account, ListedEvent { headers, body }: ListedEvent) -> Arrival {
        let events = providers::unpack(self.source.provider(), &headers, body.as_bytes());
        Arrival {
            account: Some(account.id.clone()).filter(|id| !id.is_empty()),
            ..Arrival::new(&self.source.name, Origin::Recovered, events, body.into())
        }
    }
}
