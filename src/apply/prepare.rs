//! Locks the objects of some events, and loads all that their effects depend on.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tracing::instrument;

use super::Applier;
use super::claimed::Claimed;
use crate::billing::{Key, TIE_CANDIDATES_MAX, group_key, guard};
use crate::config::Config;
use crate::db::locks::{self, OBJECT_WAIT, lock_key};
use crate::db::{Result, Tx};
use crate::providers::ParsedEvent;
use crate::sources::accounts;
use crate::state::events;
use crate::state::load::{self, LoadKeys, Loaded};

/// For this long after waiting in vain for an object, nobody waits for it again.
const BUSY_LIFE: Duration = Duration::from_secs(1);
/// Large payloads beyond this count as gone, which can only make a tie `uncertain`.
const TIED_BYTES_MAX: i64 = 2 << 20;

pub enum Obstacle {
    /// Another transaction holds its object.
    Busy,
    /// A later release has written its object, and only such a release may change it.
    NewerFormat,
}

pub struct Prepared<'a> {
    pub loaded: Loaded,
    /// By `events.id`, the earlier events that these tie with.
    pub tied: HashMap<i64, ParsedEvent<'a>>,
    /// The lock keys that others hold.
    busy: HashSet<i32>,
}

impl Prepared<'_> {
    /// Why the event cannot be applied now, if it cannot.
    pub fn obstacle(&self, claimed: &Claimed) -> Option<Obstacle> {
        if self.busy.is_empty() && self.loaded.newer.is_empty() {
            return None;
        }
        let (source, groups) = (&claimed.source.name, self.groups_of(claimed));
        let mut ids =
            claimed.parsed.object_ids().chain(groups.iter().map(|group| group.id.as_str()));
        if ids.any(|id| self.loaded.is_newer(source, id)) {
            return Some(Obstacle::NewerFormat);
        }
        let group_locks = groups.iter().map(|group| lock_key(source, &group.id));
        claimed
            .lock_keys()
            .into_iter()
            .chain(group_locks)
            .any(|key| self.busy.contains(&key))
            .then_some(Obstacle::Busy)
    }

    /// Every ledger group that the event could touch. A stored refund, or one that it ties with,
    /// may be booked under a payment that its own snapshot does not name.
    fn groups_of(&self, claimed: &Claimed) -> Vec<Key> {
        let mirror = &self.loaded.mirror;
        let mut groups: Vec<Key> = claimed.group_keys().collect();
        for key in claimed.keys() {
            let Some(stored) = mirror.objects.get(&key) else { continue };
            let tied = (stored.guard_state.tied_events.iter())
                .filter_map(|event_row| Some(&self.tied.get(event_row)?.snapshot_of(&key)?.state));
            let refreshed = mirror.refreshed.get(&key).map(|row| &row.state);
            groups.extend(
                tied.chain(refreshed)
                    .chain([&stored.state])
                    .filter_map(|state| group_key(&key, state)),
            );
        }
        groups
    }
}

#[instrument(level = "debug", skip_all)]
pub async fn prepare<'a>(
    applier: &'a Applier,
    tx: &mut Tx<'_>,
    events: &mut [Claimed<'_>],
) -> Result<Prepared<'a>> {
    let config = &applier.context.config;
    let busy = lock(applier, tx, events.iter().flat_map(Claimed::lock_keys).collect()).await?;
    let mut loaded = load(config, tx, &load_keys(applier, events)).await?;
    if file_under_own_accounts(tx, events, &loaded, &busy).await? {
        loaded = load(config, tx, &load_keys(applier, events)).await?;
    }
    let tied = read_tied(config, tx, events, &loaded).await?;
    let mut prepared = Prepared { loaded, tied, busy: busy.into_iter().collect() };

    let groups = events.iter().flat_map(|claimed| prepared.groups_of(claimed));
    let missing: Vec<Key> =
        groups.filter(|key| !prepared.loaded.mirror.groups.contains_key(key)).collect();
    if !missing.is_empty() {
        let more = missing.iter().map(|payment| lock_key(&payment.source, &payment.id));
        prepared.busy.extend(lock(applier, tx, more.collect()).await?);
        let mut keys = load_keys(applier, events);
        keys.groups.extend(missing);
        prepared.loaded = load(config, tx, &keys).await?;
    }
    events.iter_mut().for_each(|claimed| claimed.note_erasure(&prepared.loaded));
    Ok(prepared)
}

/// Rows of the own account that are stored under another move first, or their objects would seem new
/// and be announced and booked again. Returns whether any moved.
async fn file_under_own_accounts(
    tx: &mut Tx<'_>,
    events: &mut [Claimed<'_>],
    loaded: &Loaded,
    busy: &[i32],
) -> Result<bool> {
    let connected = loaded.mirror.objects.keys().filter(|key| !key.account.is_empty());
    let connected: HashSet<&str> = connected.map(|key| key.id.as_str()).collect();
    let mut suspects = HashMap::<&str, Vec<String>>::new();
    for claimed in events {
        let source = claimed.source.name.as_str();
        let own = loaded.own_accounts.get(source);
        own.into_iter().for_each(|own| claimed.parsed.note_own_account(&own.id));
        let is_suspect = own.is_some_and(|own| own.has_misfiled)
            || claimed.parsed.object_ids().any(|id| connected.contains(id));
        if is_suspect
            && claimed.parsed.content.account.id.is_empty()
            && !claimed.lock_keys().iter().any(|key| busy.contains(key))
        {
            let ids = claimed.keys().chain(claimed.group_keys()).map(|key| key.id);
            suspects.entry(source).or_default().extend(ids);
        }
    }
    let mut moved = false;
    for (source, ids) in suspects {
        let ids = Vec::from_iter(ids.iter().map(String::as_str));
        moved |= !accounts::refile(tx, source, &ids, true).await?.is_empty();
    }
    Ok(moved)
}

async fn lock(applier: &Applier, tx: &mut Tx<'_>, keys: Vec<i32>) -> Result<Vec<i32>> {
    if keys.iter().any(|key| applier.busy.contains(key)) {
        return locks::lock_objects(tx, keys, Duration::ZERO).await;
    }
    let busy = locks::lock_objects(tx, keys, OBJECT_WAIT).await?;
    applier.busy.extend(busy.iter().copied(), BUSY_LIFE);
    Ok(busy)
}

async fn load(config: &Config, tx: &mut Tx<'_>, keys: &LoadKeys<'_>) -> Result<Loaded> {
    let mut loaded = load::load(tx, keys).await?;
    config
        .sources
        .values()
        .for_each(|source| source.reader.refresh(&mut loaded.mirror, &loaded.data));
    Ok(loaded)
}

fn load_keys<'a>(applier: &'a Applier, events: &'a [Claimed<'_>]) -> LoadKeys<'a> {
    let (own_recipients, is_live) =
        (Some(&*applier.own.stated), events.iter().any(Claimed::is_live));
    let mut keys = LoadKeys { own_recipients, is_live, ..LoadKeys::default() };
    for claimed @ Claimed { event, parsed, .. } in events {
        keys.objects.extend(parsed.object_ids().map(|id| (event.source.as_str(), id)));
        keys.groups.extend(claimed.group_keys());
        keys.maybe_erased.extend(claimed.mentioned().map(|object| object.id));
        keys.retried.extend(event.has_failed.then_some(event.id));
        match parsed.content.twin.as_ref().map(|twin| twin.event_id.as_deref()) {
            Some(Some(named)) => keys.twins.push(named),
            Some(None) => keys.named_by_twins.push(&event.event_id),
            None => {}
        }
    }
    keys.maybe_erased.sort_unstable();
    keys.maybe_erased.dedup();
    keys
}

/// One that can no longer be read is left out, as if its payload were gone.
async fn read_tied<'a>(
    config: &'a Config,
    tx: &mut Tx<'_>,
    events: &[Claimed<'_>],
    loaded: &Loaded,
) -> Result<HashMap<i64, ParsedEvent<'a>>> {
    let mut ids: Vec<i64> = Vec::new();
    for claimed in events {
        for (key, snapshot) in claimed.keys().zip(&claimed.parsed.content.snapshots) {
            let tied = loaded
                .mirror
                .objects
                .get(&key)
                .filter(|stored| guard::rank(snapshot, stored).is_eq());
            let tied = tied.map(|stored| &stored.guard_state.tied_events);
            ids.extend(tied.filter(|tied| tied.len() < TIE_CANDIDATES_MAX).into_iter().flatten());
        }
    }
    ids.sort_unstable();
    ids.dedup();
    let read = |event: events::Event| {
        let reader = &config.sources.get(&event.source)?.reader;
        let mut parsed = reader.read(event.label(), event.payload.as_ref()?).ok()?;
        parsed.erase_if(|object| loaded.is_erased(&event.source, object));
        Some((event.id, parsed))
    };
    Ok(events::read_fitting(tx, &ids, TIED_BYTES_MAX).await?.into_iter().filter_map(read).collect())
}
