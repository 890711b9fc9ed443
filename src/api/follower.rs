//! Follows one object for a waiting request, and fetches what its webhooks have not brought.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::watcher::{Seen, Watched, Watcher};
use crate::billing::Kind;
use crate::config::Source;
use crate::state::fetches::Request;

/// The webhook nearly always comes sooner.
const FETCH_AFTER: Duration = Duration::from_secs(2);

/// Which object is meant.
pub struct Wanted<'a> {
    pub source: &'a Source,
    pub id: &'a str,
    pub kind: Option<&'a str>,
    pub account: Option<&'a str>,
}

pub struct Follower<'a> {
    watcher: &'a Watcher,
    wanted: Wanted<'a>,
    watched: Watched<Vec<Seen>>,
    fetch_at: Option<Instant>,
    fetched_parts: HashSet<String>,
    /// The rows that fit. `None` until the first look.
    pub seen: Option<Vec<Seen>>,
}

impl<'a> Follower<'a> {
    pub fn new(watcher: &'a Watcher, wanted: Wanted<'a>) -> Self {
        Self {
            watcher,
            watched: watcher.watch_objects(wanted.id),
            fetch_at: wanted.source.reconciliation.as_ref().map(|_| Instant::now() + FETCH_AFTER),
            fetched_parts: HashSet::new(),
            seen: None,
            wanted,
        }
    }

    /// Waits for the next look, or for the time to fetch. It can be cancelled without loss.
    pub async fn advance(&mut self) {
        tokio::select! {
            Ok(()) = self.watched.changed() => self.take_in(),
            () = sleep_until(self.fetch_at.unwrap_or_else(Instant::now)), if self.fetch_at.is_some() => self.fetch(),
        }
    }

    fn take_in(&mut self) {
        let Wanted { source, kind, account, .. } = self.wanted;
        self.seen = self.watched.borrow().clone();
        let Some(rows) = &mut self.seen else { return };
        rows.retain(|Seen { object, .. }| {
            object.key.source == source.name
                && kind.is_none_or(|kind| kind == object.key.kind.as_str())
                && account.is_none_or(|account| account == object.key.account)
        });
        for part in
            rows.iter().flat_map(|row| &row.missing).filter(|_| source.reconciliation.is_some())
        {
            if self.fetched_parts.insert(part.id.clone()) {
                let mut key = part.key.0.clone();
                (key.kind, key.id) = (part.kind.as_str().into(), part.id.clone());
                self.watcher.fetch(Request::now(&key));
            }
        }
    }

    fn fetch(&mut self) {
        self.fetch_at = None;
        let Wanted { source, id, kind, account } = self.wanted;
        let key = self.seen.iter().flatten().next().map(|seen| &seen.object.key);
        self.watcher.fetch(Request {
            source: source.name.clone(),
            account: key.map(|key| key.account.as_str()).or(account).unwrap_or_default().into(),
            id: id.into(),
            kind: key.map(|key| key.kind.clone()).or(kind.map(Kind::from)),
            livemode: key.map(|key| key.livemode),
            ..Request::default()
        });
    }
}
