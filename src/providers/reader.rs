//! Reads a stored event in full, in the way that its source is set up.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::content::{Account, EventContent};
use super::provider::Provider;
use crate::billing::{
    FORMAT, Fetch, FetchReason, Key, Kind, Mirror, Object, Origin, Report, Snapshot, Timestamp,
    guard,
};
use crate::payload::{ID_BYTES_MAX, Unreadable};
use crate::signature::Options;

/// The payload of a `fetched` event. This is a stored format, and what a message's `payload` shows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fetched {
    pub reason: FetchReason,
    pub account: Option<String>,
    pub livemode: bool,
    /// The start of the request by the processor's clock, rounded down to the second.
    pub as_of: Timestamp,
    /// The object may show changes made up to this time.
    pub read_by: Timestamp,
    pub object: Value,
}

pub struct Reader {
    pub source: String,
    pub provider: &'static dyn Provider,
    pub options: Options,
    /// Events that say they are of the other mode are ignored.
    pub only_livemode: Option<bool>,
    /// The mode of events that do not say theirs.
    pub default_livemode: bool,
}

pub struct ParsedEvent<'a> {
    reader: &'a Reader,
    /// Empty for an event that is to have no effect.
    pub content: EventContent,
    pub livemode: bool,
    pub other_mode: bool,
    pub fetch: Option<Fetch>,
    /// It is about somebody who was erased, and its snapshots have lost their personal fields.
    pub erased: bool,
}

impl Reader {
    /// Stands for an event that has no effect but its own record.
    pub fn empty(&self) -> ParsedEvent<'_> {
        let (content, livemode) = (EventContent::default(), self.default_livemode);
        ParsedEvent {
            reader: self,
            content,
            livemode,
            other_mode: false,
            fetch: None,
            erased: false,
        }
    }

    /// `account` is the one whose event list held the event, should the event not name it.
    pub fn read(
        &self,
        origin: Origin,
        account: Option<&str>,
        payload: &str,
    ) -> Result<ParsedEvent<'_>, Unreadable> {
        let mut parsed = self.empty();
        let mut content = match origin {
            Origin::Fetched => {
                let Fetched { reason, account, livemode, as_of, read_by, object } =
                    serde_json::from_str(payload)?;
                parsed.fetch = Some(Fetch { reason, read_by });
                EventContent {
                    livemode: Some(livemode),
                    account: Account { id: account.unwrap_or_default(), context: None },
                    snapshots: self.provider.read_object(object, as_of)?,
                    ..EventContent::default()
                }
            }
            _ => self.provider.read(serde_json::from_str(payload)?, &self.options)?,
        };
        parsed.livemode = content.livemode.unwrap_or(self.default_livemode);
        parsed.other_mode = self.only_livemode.is_some_and(|only| only != parsed.livemode);
        if parsed.other_mode {
            // It has no effect, but erasure must still find it.
            parsed.content.customer_id = content.customer_id.filter(|id| id.len() <= ID_BYTES_MAX);
            return Ok(parsed);
        }
        if content.account.id.is_empty() {
            content.account.id = account.unwrap_or_default().into();
        }
        let mut seen = HashSet::new();
        content.snapshots.retain(|one| seen.insert((one.kind.clone(), one.id.clone())));
        parsed.content = content;
        match parsed.has_long_name() {
            true => Err(Unreadable(format!("an id or a kind is over {ID_BYTES_MAX} bytes"))),
            false => Ok(parsed),
        }
    }

    /// A stored row's `data`, as today's release reads it.
    pub fn reread(&self, stored: &Object, data: Option<&str>) -> Option<Snapshot> {
        self.provider.reread(stored, serde_json::from_str(data?).ok()?)
    }

    /// Reads again each of this source's rows in `mirror` that is of an older format.
    pub fn refresh(&self, mirror: &mut Mirror, data: &HashMap<Key, String>) {
        for (key, stored) in &mirror.objects {
            if stored.guard_state.format < FORMAT && key.source == self.source {
                let reread = self.reread(stored, data.get(key).map(String::as_str));
                mirror.refreshed.insert(
                    key.clone(),
                    guard::refreshed(self.provider.rules(), stored, reread.as_ref()),
                );
            }
        }
    }
}

impl ParsedEvent<'_> {
    pub fn key(&self, kind: &Kind, id: &str) -> Key {
        Key {
            source: self.reader.source.clone(),
            account: self.content.account.id.clone(),
            livemode: self.livemode,
            kind: kind.clone(),
            id: id.into(),
        }
    }

    pub fn report(&self, event_row: i64, origin: Origin, since: Option<Timestamp>) -> Report<'_> {
        let snapshots =
            self.content.snapshots.iter().map(|one| (self.key(&one.kind, &one.id), one)).collect();
        let (fetch, erased, rules) = (self.fetch, self.erased, self.reader.provider.rules());
        Report { event_row, snapshots, origin, fetch, erased, since, rules }
    }

    /// Its own snapshot of an object.
    pub fn snapshot_of(&self, key: &Key) -> Option<&Snapshot> {
        self.content.snapshots.iter().find(|one| one.id == key.id && one.kind == key.kind)
    }

    /// The objects that it describes or points at.
    pub fn object_ids(&self) -> impl Iterator<Item = &str> {
        let described = self.content.snapshots.iter().map(|snapshot| snapshot.id.as_str());
        described.chain(self.content.pointer.iter().map(|pointer| pointer.id.as_str()))
    }

    /// Every id through which it may belong to somebody who was erased.
    pub fn mentioned_ids(&self) -> impl Iterator<Item = &str> {
        let parents =
            self.content.snapshots.iter().flat_map(|snapshot| snapshot.state.parent_ids());
        self.object_ids().chain(parents).chain(self.content.customer_id.as_deref())
    }

    pub fn erase(&mut self) {
        self.erased = true;
        self.content.snapshots.iter_mut().for_each(|snapshot| snapshot.state.erase());
    }

    fn has_long_name(&self) -> bool {
        let kinds = self.content.snapshots.iter().map(|snapshot| snapshot.kind.as_str());
        let mut names = self.mentioned_ids().chain(kinds).chain([&*self.content.account.id]);
        names.any(|name| name.len() > ID_BYTES_MAX)
    }
}
