//! Rebuilds a few objects in one transaction: their rows, and their payments' ledger entries.

use std::collections::HashSet;
use std::time::Duration;

use super::comparison::{Comparison, Target};
use super::derive::Derived;
use super::difference::Difference;
use super::queries;
use crate::billing::{
    BalanceRow, Cause, Claims, Entry, FORMAT, Kind, Object, Sighting, Touch, Writes, group_key,
    guard,
};
use crate::db::locks::{self, lock_key};
use crate::db::{Merged, Result, Tx};
use crate::providers::Reader;
use crate::sources::accounts;
use crate::state;
use crate::state::load::{self, LoadKeys, Loaded};
use crate::{access, erasure};

const LOCK_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Rebuilt {
    /// How many of the ids it got through.
    pub ids: usize,
    /// Those of them that a worker held, and that are still to do.
    pub busy: Vec<String>,
    pub objects: usize,
    pub events: usize,
    pub differences: Vec<Difference>,
    pub entries: Vec<Entry>,
    /// The former account and the id of each object that moved to the source's own account.
    pub refiled: Vec<(String, String)>,
    /// What `holdings` are to follow.
    pub touches: Vec<Touch>,
    /// The ids that had a row of an older format.
    pub upgraded: HashSet<String>,
}

/// Events are read before their objects are locked, so that workers wait only for the comparison.
pub async fn rebuild(tx: &mut Tx<'_>, reader: &Reader, ids: &[String]) -> Result<Rebuilt> {
    let source = reader.source.as_str();
    erasure::hold_off(tx, source).await?;
    let (refiled, mut busy) = refile(tx, source, ids).await?;
    let mut derived = Derived::from_events(tx, reader, ids).await?;
    let ids = &ids[..derived.ids];
    let derived_ids = derived.rows.keys().map(|key| &key.id);
    busy.extend(lock(tx, source, ids.iter().chain(derived_ids).map(String::as_str)).await?);
    derived.recheck(tx, source).await?;

    let rows = || derived.rows.iter().map(|(key, row)| (key.id.as_str(), &row.object.state));
    let objects: Vec<&str> =
        ids.iter().map(String::as_str).chain(rows().map(|(id, _)| id)).collect();
    let mut keys = LoadKeys {
        objects: objects.iter().map(|id| (source, *id)).collect(),
        maybe_erased: objects
            .iter()
            .copied()
            .chain(rows().flat_map(|(_, state)| state.parents()).map(|parent| parent.id))
            .collect(),
        all_data: true,
        ..LoadKeys::default()
    };
    let stored = load::load(tx, &keys).await?;
    let comparison = Comparison { reader, ids, stored: &stored, derived: &derived };
    let mut targets = comparison.targets(tx).await?;

    let groups_of = |Target { object, .. }: &Target| {
        let before = stored.mirror.objects.get(&object.key);
        Vec::from_iter(
            before.into_iter().chain([object]).filter_map(|row| group_key(&row.key, &row.state)),
        )
    };
    keys = LoadKeys {
        groups: targets.iter().flat_map(groups_of).collect(),
        objects: keys.objects,
        ..LoadKeys::default()
    };
    busy.extend(lock(tx, source, keys.groups.iter().map(|group| group.id.as_str())).await?);
    let loaded = load_groups(tx, keys, ids, &targets, &stored).await?;

    let mut rebuilt =
        Rebuilt { ids: derived.ids, events: derived.events, refiled, ..Rebuilt::default() };
    targets.retain(|target| {
        let (own, groups) = (&target.object.key.id, groups_of(target));
        let involved = || groups.iter().map(|group| &group.id).chain([own]);
        let is_busy = involved().any(|id| busy.contains(&lock_key(source, id)));
        rebuilt.busy.extend(is_busy.then(|| own.clone()));
        !is_busy && !involved().any(|id| loaded.is_newer(source, id))
    });
    write(tx, reader, &loaded, targets, &derived, &mut rebuilt).await?;
    Ok(rebuilt)
}

/// Returns what moved, and the lock keys of what could not.
async fn refile(
    tx: &mut Tx<'_>,
    source: &str,
    ids: &[String],
) -> Result<(Vec<(String, String)>, HashSet<i32>)> {
    let misfiled = accounts::misfiled(tx, source, ids).await?;
    if misfiled.is_empty() {
        return Ok(Default::default());
    }
    let locked = misfiled.iter().flat_map(|(id, payment_id)| [id.as_str(), payment_id]);
    let mut busy = lock(tx, source, locked).await?;
    let mut free = Vec::new();
    for (id, payment_id) in &misfiled {
        match [id, payment_id].iter().any(|id| busy.contains(&lock_key(source, id))) {
            true => busy.extend([lock_key(source, id)]),
            false => free.push(id.as_str()),
        }
    }
    Ok((accounts::refile(tx, source, &free, false).await?, busy))
}

async fn lock<'a>(
    tx: &mut Tx<'_>,
    source: &str,
    ids: impl Iterator<Item = &'a str>,
) -> Result<HashSet<i32>> {
    let keys = ids.map(|id| lock_key(source, id)).collect();
    Ok(locks::lock_objects(tx, keys, LOCK_WAIT).await?.into_iter().collect())
}

/// A large group's summary is trusted for its refunds, so that each chunk of them need not read all
/// the others. It is worked out afresh with the payment itself, and when a member's money changes.
async fn load_groups(
    tx: &mut Tx<'_>,
    mut keys: LoadKeys<'_>,
    ids: &[String],
    targets: &[Target],
    stored: &Loaded,
) -> Result<Loaded> {
    let loaded = load::load(tx, &keys).await?;
    let money = |row: &Object| {
        (row.state.money.clone(), row.state.currency.clone(), row.state.payment_id.clone())
    };
    let changes_money = |Target { object, .. }: &Target| {
        stored.mirror.objects.get(&object.key).is_none_or(|row| money(row) != money(object))
    };
    keys.no_summaries = !loaded.summarised.is_empty()
        && (loaded.summarised.iter().any(|key| ids.contains(&key.id))
            || targets.iter().any(changes_money));
    match keys.no_summaries {
        true => Ok(Loaded { summarised: loaded.summarised, ..load::load(tx, &keys).await? }),
        false => Ok(loaded),
    }
}

async fn write(
    tx: &mut Tx<'_>,
    reader: &Reader,
    loaded: &Loaded,
    mut targets: Vec<Target>,
    derived: &Derived,
    rebuilt: &mut Rebuilt,
) -> Result<()> {
    let mirror = &loaded.mirror;
    // The row that changed dates the money, and a refund knows better than its payment.
    targets.sort_by_cached_key(|Target { object, .. }| {
        let unchanged =
            mirror.objects.get(&object.key).is_some_and(|row| row.state == object.state);
        (unchanged, (object.key.kind == Kind::Payment) != unchanged, object.key.clone())
    });
    let ids = targets.iter().map(|target| target.object.key.id.clone());
    let done = Vec::from_iter(ids.filter(|id| !derived.overtaken.contains(id)));
    let (mut writes, mut posted) = (Writes::default(), Vec::new());
    for Target { mut object, data, snapshot } in targets {
        let stored = mirror.objects.get(&object.key);
        let difference = Difference::between(stored, &object);
        object.version += i64::from(stored.is_some_and(|row| is_changed(row, &object)));
        let cause = Cause { snapshot: &snapshot, first_sight: true, fetched: false };
        let entries = writes.put(reader.provider.rules(), mirror, &object, &cause);
        if !entries.is_empty() {
            let event_id =
                queries::event_id(tx, object.guard_state.tied_events.last().copied()).await?;
            let event_id = event_id.as_deref().unwrap_or("rebuild");
            posted.extend(entries.iter().map(|entry| (entry.clone(), event_id.to_owned())));
        }
        // Claims and balance entries are written afresh too.
        let touch = writes.claim(stored, &object);
        writes.touches.extend(touch);
        if Claims::kind_for(&object.key.kind).is_some() {
            writes.claims.insert(object.key.clone(), Claims::of(&object));
        }
        let balance = BalanceRow::all_of(reader.provider.rules(), &object);
        if !balance.is_empty() {
            writes.balance.insert(object.key.clone(), balance);
        }
        let sightings = derived.sightings.get(&object.key).map_or(&[][..], Vec::as_slice);
        writes.sightings.extend_from_slice(sightings);
        if sightings.iter().all(|sighting| sighting.at != object.as_of) {
            writes.sightings.extend(Sighting::of_row(reader.provider.rules(), &object));
        }
        writes.data.extend(data.map(|data| (object.key, data)));
        rebuilt.objects += 1;
        rebuilt.differences.extend(difference);
        rebuilt.entries.extend(entries);
    }
    let mut merged = Merged::default();
    state::post(&mut merged, &posted);
    state::save(&mut merged, &writes, &loaded.summarised);
    access::save(&mut merged, &writes);
    let answer = merged.run(tx).await?;
    access::history::put_in_order(&answer)?.run(tx).await?;
    rebuilt.upgraded = queries::mark_done(tx, &reader.source, &done).await?;
    rebuilt.touches = writes.touches;
    Ok(())
}

/// To gain the fields of a newer format is no change.
fn is_changed(stored: &Object, rebuilt: &Object) -> bool {
    let is_same_state = match stored.guard_state.format < FORMAT {
        true => guard::only_adds_fields(&stored.state, &rebuilt.state),
        false => guard::agrees(stored, &rebuilt.state),
    };
    !is_same_state || (stored.as_of, stored.ambiguous) != (rebuilt.as_of, rebuilt.ambiguous)
}
