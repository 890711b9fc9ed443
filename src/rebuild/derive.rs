//! Derives objects afresh from their stored events, in memory, with the rules that workers use.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::queries;
use crate::billing::guard::{self, Candidate};
use crate::billing::{self, Extent, Key, Mirror, Object, Sighting, Snapshot};
use crate::db::{Result, Tx};
use crate::providers::Reader;
use crate::sources::accounts;
use crate::state::events::{self, Event};
use crate::state::load::{self, LoadKeys};

const EVENTS_PER_READ: usize = 128;
const LARGE_BYTES_PER_READ: i64 = 1 << 20;
/// Once it holds this much of the processor's objects, a chunk takes no more ids.
const BYTES_MAX: usize = 4 << 20;

/// What the events of some objects lead to.
#[derive(Default)]
pub struct Derived {
    /// How many of the ids that were asked for it got through.
    pub ids: usize,
    pub events: usize,
    pub rows: HashMap<Key, DerivedRow>,
    /// By id, the history of each object whose events could all be read.
    pub complete: HashMap<String, Vec<i64>>,
    /// The ids that gained an event while they were being read.
    pub overtaken: Vec<String>,
    pub sightings: HashMap<Key, Vec<Sighting>>,
    /// By id, the events about other objects that describe it too.
    mentions: BTreeMap<String, Vec<i64>>,
    own_account: Option<String>,
    bytes: usize,
}

pub struct DerivedRow {
    pub object: Object,
    pub data: Option<String>,
    /// Its newest snapshot, which dates any money that is found to have moved.
    pub snapshot: Snapshot,
}

/// One id's history under way.
#[derive(Default)]
struct Fold {
    mirror: Mirror,
    data: HashMap<Key, String>,
    /// For each row, the snapshots of its `tied_events`.
    tied: HashMap<Key, Vec<(i64, Snapshot)>>,
    /// The other ids that its own events describe, each with the event.
    mentions: Vec<(String, i64)>,
    sightings: HashMap<Key, Vec<Sighting>>,
}

impl Derived {
    /// Also derives each object that these objects' events describe, since it may have no event of
    /// its own.
    pub async fn from_events(tx: &mut Tx<'_>, reader: &Reader, ids: &[String]) -> Result<Self> {
        let own_account = accounts::own(tx, &reader.source).await?;
        let mut derived = Self { own_account, ..Self::default() };
        let mut mentions = BTreeMap::<_, Vec<_>>::new();
        derived.ids = derived
            .add(tx, reader, ids, BYTES_MAX, |id, row| mentions.entry(id).or_default().push(row))
            .await?;
        let (events, mentioned) = (derived.events, Vec::from_iter(mentions.keys().cloned()));
        derived.mentions = mentions;
        derived.add(tx, reader, &mentioned, usize::MAX, |_, _| ()).await?;
        derived.add_from_data(tx, reader, &ids[..derived.ids]).await?;
        Ok(Self { events, ..derived })
    }

    /// Where an object's events are gone, whatever is derived from it comes from its row's `data`.
    async fn add_from_data(
        &mut self,
        tx: &mut Tx<'_>,
        reader: &Reader,
        ids: &[String],
    ) -> Result<()> {
        let lacking = ids.iter().filter(|id| !self.complete.contains_key(*id));
        let objects = Vec::from_iter(lacking.map(|id| (reader.source.as_str(), id.as_str())));
        if objects.is_empty() {
            return Ok(());
        }
        let stored =
            load::load(tx, &LoadKeys { objects, all_data: true, ..LoadKeys::default() }).await?;
        for (from, row) in &stored.mirror.objects {
            // Its own event stands behind what is derived, so that a tie with that event is seen.
            let event_row = row.guard_state.tied_events.last().copied().unwrap_or_default();
            let snapshots = reader.reread(row, stored.data.get(from).map(String::as_str));
            for snapshot in snapshots.into_iter().skip(1) {
                let key =
                    Key { kind: snapshot.kind.clone(), id: snapshot.id.clone(), ..from.clone() };
                let (rules, known) = (reader.provider.rules(), self.rows.get_mut(&key));
                let incoming = Candidate { event_row, snapshot: &snapshot };
                match known {
                    Some(known) if guard::rank(&snapshot, &known.object).is_le() => {
                        guard::learn(rules, &mut known.object, &snapshot);
                    }
                    known => {
                        let before = known.map(|known| &known.object);
                        let mut object = guard::advance(rules, &key, before, incoming, &[]).object;
                        object.ambiguous |= row.ambiguous && snapshot.extent != Extent::Partial;
                        let data = Some(snapshot.data.clone());
                        self.rows.insert(key, DerivedRow { object, data, snapshot });
                    }
                }
            }
        }
        Ok(())
    }

    /// Under the objects' locks, forgets that a history was complete if a worker has added to it.
    pub async fn recheck(&mut self, tx: &mut Tx<'_>, source: &str) -> Result<()> {
        let ids = Vec::from_iter(self.complete.keys().cloned());
        for (id, history) in
            ids.iter().zip(queries::histories(tx, source, &ids, &self.mentions).await?)
        {
            if self.complete[id] != history {
                self.complete.remove(id);
                self.overtaken.push(id.clone());
            }
        }
        Ok(())
    }

    /// Returns how many of the ids it got through.
    async fn add(
        &mut self,
        tx: &mut Tx<'_>,
        reader: &Reader,
        ids: &[String],
        bytes_max: usize,
        mut mentioned: impl FnMut(String, i64),
    ) -> Result<usize> {
        let histories = queries::histories(tx, &reader.source, ids, &self.mentions).await?;
        let all = histories.concat();
        let mut pages = Pages { unread: &all, page: Vec::new().into_iter() };
        for (done, (id, history)) in ids.iter().zip(histories).enumerate() {
            if self.bytes > bytes_max {
                return Ok(done);
            }
            let (mut fold, mut read) = (Fold::default(), 0);
            for _ in &history {
                // A payload that trips a bug must not stop the rebuild of all that follow it.
                let apply = |event| {
                    catch_unwind(AssertUnwindSafe(|| {
                        fold.apply(reader, self.own_account.as_deref(), id, event)
                    }))
                    .ok()?
                };
                read += usize::from(pages.next(tx).await?.and_then(apply).is_some());
            }
            self.events += read;
            match read == history.len() {
                true => self.complete.insert(id.clone(), history),
                false => self.complete.remove(id),
            };
            fold.mentions.drain(..).for_each(|(other, event_row)| mentioned(other, event_row));
            self.keep(fold);
        }
        Ok(ids.len())
    }

    fn keep(&mut self, mut fold: Fold) {
        self.sightings.extend(fold.sightings);
        for (key, object) in fold.mirror.objects {
            let Some((_, snapshot)) = fold.tied.remove(&key).and_then(|mut tied| tied.pop()) else {
                continue;
            };
            let data = fold.data.remove(&key);
            self.bytes += snapshot.data.len();
            self.rows.insert(
                key,
                DerivedRow { object, data, snapshot: Snapshot { data: String::new(), ..snapshot } },
            );
        }
    }
}

/// Reads a long list of events a few at a time.
struct Pages<'a> {
    unread: &'a [i64],
    page: std::vec::IntoIter<Option<Event>>,
}

impl Pages<'_> {
    /// `None` for an event that somebody has deleted since it was listed.
    async fn next(&mut self, tx: &mut Tx<'_>) -> Result<Option<Event>> {
        if self.page.len() == 0 {
            let ids = &self.unread[..self.unread.len().min(EVENTS_PER_READ)];
            let ids = events::fitting(tx, ids, LARGE_BYTES_PER_READ).await?;
            let mut read = events::read(tx, ids).await?.into_iter().peekable();
            self.page = Vec::from_iter(ids.iter().map(|id| read.next_if(|event| event.id == *id)))
                .into_iter();
            self.unread = &self.unread[ids.len()..];
        }
        Ok(self.page.next().flatten())
    }
}

impl Fold {
    /// Applies what the event says about `id`. `None` if its payload is gone or cannot be read.
    fn apply(
        &mut self,
        reader: &Reader,
        own_account: Option<&str>,
        id: &str,
        event: Event,
    ) -> Option<()> {
        let mut parsed = reader.read(event.label(), event.payload.as_ref()?).ok()?;
        own_account.into_iter().for_each(|own| parsed.note_own_account(own));
        let mut report = parsed.report(event.id, *event.origin, None);
        let others = report.snapshots.extract_if(.., |(key, _)| key.id != id);
        let is_own = event.object_id.as_deref() == Some(id);
        self.mentions.extend(others.filter(|_| is_own).map(|(key, _)| (key.id, event.id)));

        let earlier = |event_row, key: &Key| {
            self.tied
                .get(key)?
                .iter()
                .find(|(row, _)| *row == event_row)
                .map(|(_, snapshot)| snapshot)
        };
        let mut writes = billing::apply(&self.mirror, &report, &earlier).writes;
        // The ledger is compared later, with the whole of each payment's group.
        writes.groups.clear();
        self.mirror.update(&writes);
        self.data.extend(writes.data);
        for sighting in writes.sightings {
            self.sightings.entry(sighting.key.clone()).or_default().push(sighting);
        }
        for (key, object) in writes.objects {
            let snapshot = parsed.snapshot_of(&key).cloned();
            let tied = self.tied.entry(key).or_default();
            tied.extend(snapshot.map(|snapshot| (event.id, snapshot)));
            tied.retain(|(row, _)| object.guard_state.tied_events.contains(row));
        }
        Some(())
    }
}
