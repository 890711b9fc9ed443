//! Links events that are not being applied to their customers: those that have failed, and those
//! that an earlier release finished.

use std::time::Instant;

use super::claimed::Claimed;
use crate::config::Config;
use crate::db::{Pool, Result, Tx};
use crate::erasure;
use crate::jobs::fault::contain;
use crate::replica::context::Context;
use crate::state::events::{self, Event};
use crate::state::links;
use crate::state::load::{self, LoadKeys};

const EVENTS_AT_ONCE: i64 = 200;
const BYTES_AT_ONCE: i64 = 8 << 20;

/// Reads as much of an event as can be read.
pub async fn read<'a>(config: &'a Config, event: &'a Event) -> Claimed<'a> {
    let mut claimed = Claimed::unread(config, event);
    let (reader, Some(payload)) = (&claimed.source.reader, &event.payload) else { return claimed };
    let reading = async {
        let whole = reader.read(event.label(), payload);
        Ok(whole.unwrap_or_else(|_| reader.unreadable(payload)))
    };
    if let Ok(parsed) = contain(reading).await {
        claimed.parsed = parsed;
    }
    claimed
}

pub async fn note_erasures(tx: &mut Tx<'_>, events: &mut [Claimed<'_>]) -> Result<()> {
    let maybe_erased = events.iter().flat_map(Claimed::mentioned).map(|object| object.id).collect();
    let loaded = load::load(tx, &LoadKeys { maybe_erased, ..LoadKeys::default() }).await?;
    events.iter_mut().for_each(|claimed| claimed.note_erasure(&loaded));
    Ok(())
}

/// An upgrade's one pass. It rests as long as it works, to leave the database to new events.
pub async fn link_earlier_events(context: &Context, pool: &Pool, source: &str) -> Result<()> {
    let mut started = Instant::now();
    while link_some(pool, &context.config, source).await? && context.rest(started.elapsed()).await {
        started = Instant::now();
    }
    Ok(())
}

/// Links some of a source's earlier events, and scrubs those that an erasure could not find.
/// Returns false if there were none.
async fn link_some(pool: &Pool, config: &Config, source: &str) -> Result<bool> {
    let mut tx = pool.begin().await?;
    let ids = links::lock_unlinked(&mut tx, source, EVENTS_AT_ONCE).await?;
    let ids = events::fitting(&mut tx, &ids, BYTES_AT_ONCE).await?;
    let events = events::read(&mut tx, ids).await?;
    let mut claimed = Vec::new();
    for event in &events {
        claimed.push(read(config, event).await);
    }
    if !claimed.is_empty() {
        note_erasures(&mut tx, &mut claimed).await?;
        let found = claimed.iter().map(|one| {
            let applied = one.parsed.content.snapshots.first().filter(|_| one.event.done);
            one.links(applied.map(|snapshot| &snapshot.state))
        });
        links::record(&mut tx, &Vec::from_iter(found)).await?;
        for one in claimed.iter().filter(|one| one.event.done && one.event.object_id.is_none()) {
            if let Some(snapshot) = one.parsed.content.snapshots.first() {
                let key = one.parsed.key(&snapshot.kind, &snapshot.id);
                links::name_object(&mut tx, one.event.id, &key).await?;
            }
        }
        let scrubs = Vec::from_iter(claimed.iter().filter_map(|one| one.scrub(false)));
        erasure::scrub(&mut tx, &scrubs).await?;
    }
    tx.commit().await?;
    Ok(!events.is_empty())
}
