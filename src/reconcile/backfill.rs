//! The backfill: lists every kind of object, and reads what each order sold.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::listings::{HasProgress, Progress};
use super::pass::{Job, Pass};
use super::sweeps::{self, Sweep, SweepKey};
use super::upstream::Found;
use crate::billing::{Key, Kind, Timestamp, lacks_lines};
use crate::providers::{Account, Pointer};
use crate::state::fetches;

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    #[serde(flatten)]
    progress: Progress,
    started_at: Option<Timestamp>,
    /// Each list was read or refused, so the next backfill starts afresh.
    finished: bool,
}

impl HasProgress for Cursor {
    fn progress(&mut self) -> &mut Progress {
        &mut self.progress
    }
}

impl Pass<'_> {
    pub(super) async fn backfill(&mut self, account: &Account) -> Result<()> {
        let source = self.source;
        let sweep_key =
            SweepKey { source: &source.name, account: &account.id, sweep: Sweep::Backfill };
        let mut cursor: Cursor = sweeps::cursor(self.pool, sweep_key).await?;
        let started_at = *cursor.started_at.get_or_insert(self.now());
        let listings = self.upstream.api.all_listings();
        let unread =
            self.read_listings(account, sweep_key, &mut cursor, &listings, Job::Backfill).await?;
        cursor.finished = unread.failed.is_empty();
        let mut tx = self.fenced().await?;
        if listings.iter().all(|listing| cursor.progress.listed.contains(listing)) {
            sweeps::close_gaps(&mut tx, sweep_key, started_at.min(self.now())).await?;
        }
        self.commit(tx, sweep_key, &cursor, &[]).await.map(drop)
    }

    /// Fetches the lines of those orders that do not say what they sold, unless they are stored.
    pub(super) async fn lines_of(
        &self,
        account: &Account,
        found: &[Found],
        progress: &mut Progress,
    ) -> Result<Vec<Found>> {
        let rules = self.source.provider().rules();
        let mut orders = Vec::new();
        for one in found {
            let lacking = (one.snapshots.iter().flatten()).filter(|order| {
                lacks_lines(&order.kind, &order.state, rules.standing(&order.kind, &order.state))
            });
            orders
                .extend(lacking.map(|order| (order.id.clone() + Key::LINES_SUFFIX, one.livemode)));
        }
        let ids = Vec::from_iter(orders.iter().map(|(id, _)| id.as_str()));
        let stored = fetches::stored_lines(self.pool, &self.source.name, &ids).await?;
        let mut lines = Vec::new();
        for (id, livemode) in orders.into_iter().filter(|(id, _)| !stored.contains(id)) {
            let pointer = Pointer { id, kind: Some(Kind::lines()), path: None };
            match self.upstream.api.retrieve(account, &pointer).await {
                Ok(read) => lines
                    .extend(read.map(|read| self.upstream.found(account, read, Some(livemode)))),
                Err(error) if error.is_refusal() || error.is_hopeless() => progress.skip(&error),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(lines)
    }
}
