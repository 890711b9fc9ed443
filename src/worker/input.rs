//! A claimed event, read in full.

use std::collections::HashSet;

use crate::billing::message::Origin;
use crate::billing::{Key, Snapshot, Timestamp};
use crate::config::{Config, Source};
use crate::payload::{ID_BYTES_MAX, Unreadable};
use crate::providers::{Fetched, Reading, Reason};
use crate::store::queue::Event;

pub struct Input<'a> {
    pub event: &'a Event,
    pub source: &'a Source,
    /// Empty for an event that is to have no effect.
    pub reading: Reading,
    pub livemode: bool,
    pub other_mode: bool,
    /// For a fetched event: why the API was read, and the latest time that it may reflect.
    pub fetched: Option<(Reason, Timestamp)>,
    /// The erased ids that it concerns.
    pub erased: Vec<String>,
}

impl<'a> Input<'a> {
    /// An event with no effect but its own record.
    pub fn unread(config: &'a Config, event: &'a Event) -> Self {
        let source = &config.sources[&event.source];
        Self {
            event,
            source,
            reading: Reading::default(),
            livemode: source.default_livemode,
            other_mode: false,
            fetched: None,
            erased: Vec::new(),
        }
    }

    pub fn read(config: &'a Config, event: &'a Event) -> Result<Self, Unreadable> {
        let mut input = Self::unread(config, event);
        let source = input.source;
        if event.done {
            return Ok(input);
        }
        let gone = || Unreadable(event.last_error.clone().unwrap_or("the payload is gone".into()));
        let payload = event.payload.as_deref().ok_or_else(gone)?;
        let mut reading = match source.provider.api().filter(|_| event.origin == Origin::Fetched) {
            Some(api) => {
                let fetched: Fetched = serde_json::from_str(payload)?;
                input.fetched = Some((fetched.reason, fetched.read_by));
                fetched.read(api)?
            }
            None => source.provider.read(serde_json::from_str(payload)?)?,
        };
        input.livemode = reading.livemode.unwrap_or(source.default_livemode);
        input.other_mode = source.only_livemode.is_some_and(|only| only != input.livemode);
        if input.other_mode {
            // It has no effect, but erasure must still find it.
            input.reading.customer_id = reading.customer_id.filter(|id| id.len() <= ID_BYTES_MAX);
            return Ok(input);
        }
        if reading.account.id.is_empty() {
            reading.account.id = event.account.clone().unwrap_or_default();
        }
        let mut seen = HashSet::new();
        reading.snapshots.retain(|one| seen.insert((one.kind.clone(), one.id.clone())));
        input.reading = reading;
        let kinds = input.reading.snapshots.iter().map(|snapshot| snapshot.kind.as_str());
        let mut names = input.mentioned_ids().chain(kinds).chain([&*input.reading.account.id]);
        if names.any(|name| name.len() > ID_BYTES_MAX) {
            return Err(Unreadable(format!("an id or a kind is over {ID_BYTES_MAX} bytes")));
        }
        drop(names);
        Ok(input)
    }

    pub fn key(&self, kind: &str, id: &str) -> Key {
        Key {
            source: self.source.name.clone(),
            account: self.reading.account.id.clone(),
            livemode: self.livemode,
            kind: kind.into(),
            id: id.into(),
        }
    }

    /// Its own snapshot of an object.
    pub fn snapshot_of(&self, key: &Key) -> Option<&Snapshot> {
        self.reading.snapshots.iter().find(|one| one.id == key.id && one.kind == key.kind)
    }

    /// The objects that it describes or points at.
    pub fn object_ids(&self) -> impl Iterator<Item = &str> {
        let described = self.reading.snapshots.iter().map(|snapshot| snapshot.id.as_str());
        described.chain(self.reading.pointer.iter().map(|pointer| pointer.id.as_str()))
    }

    /// The ids under which its money may be booked.
    pub fn payment_ids(&self) -> impl Iterator<Item = &str> {
        let moving = self.reading.snapshots.iter().filter(|one| one.state.money.is_some());
        moving.flat_map(|one| [Some(one.id.as_str()), one.state.payment_id.as_deref()]).flatten()
    }

    /// Every id through which it may belong to somebody who was erased.
    pub fn mentioned_ids(&self) -> impl Iterator<Item = &str> {
        let parents = self.reading.snapshots.iter().flat_map(|Snapshot { state, .. }| {
            [
                &state.customer_id,
                &state.subscription_id,
                &state.payment_id,
                &state.payment_intent_id,
            ]
        });
        let named = parents.chain([&self.reading.customer_id, &self.event.object_id]);
        self.object_ids().chain(named.filter_map(Option::as_deref))
    }

    /// The id that it shares with its twin, should it have one.
    pub fn twin_id(&self) -> Option<&str> {
        let twin = self.reading.twin.as_ref()?;
        Some(twin.event_id.as_deref().unwrap_or(&self.event.event_id))
    }

    pub fn lock_keys(&self) -> Vec<i32> {
        let mut ids: Vec<&str> = self.object_ids().chain(self.payment_ids()).collect();
        // Twins that are about an object already share its lock.
        ids.extend(self.twin_id().filter(|_| ids.is_empty()));
        ids.into_iter().map(|id| lock_key(&self.source.name, id)).collect()
    }

    pub fn note_erasures(&mut self, erased: &[(String, String)]) {
        let concerns = |(source, id): &&(String, String)| {
            *source == self.source.name && self.mentioned_ids().any(|mentioned| mentioned == id)
        };
        self.erased = erased.iter().filter(concerns).map(|(_, id)| id.clone()).collect();
        if !self.erased.is_empty() {
            self.reading.snapshots.iter_mut().for_each(|snapshot| snapshot.state.erase());
        }
    }
}

/// Replicas of every release must agree on this. A collision only makes two objects take turns.
pub fn lock_key(source: &str, id: &str) -> i32 {
    crc32fast::hash(format!("{source}\0{id}").as_bytes()) as i32
}
