//! Derives stored state again, beside live traffic. It sends no messages and records no drift.

pub mod chunk;
pub mod comparison;
pub mod derive;
pub mod difference;
pub mod queries;

use std::time::{Duration, Instant};

use tracing::{info, instrument};

use crate::access::holdings::{self, Occasion};
use crate::billing::Touch;
use crate::config::Source;
use crate::db::locks::{self, Lock};
use crate::db::{Plans, Pool, Result};
use crate::replica::context::{Context, POLL_EVERY};
use crate::sources::accounts;
use crate::state;
pub use chunk::Rebuilt;

const IDS_PER_CHUNK: i32 = 200;
/// One statement may list all the events of a huge object, or scrub a large customer.
const TIMEOUT: Duration = Duration::from_mins(5);
/// Workers wait for the objects that a chunk holds, so it waits only briefly for anything else.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

pub fn pool(database: &Pool) -> Pool {
    database.share(1, TIMEOUT, Plans::ByIndex).with_lock_timeout(LOCK_TIMEOUT)
}

/// `tallyhook rebuild`, for one source.
pub struct Rebuild<'a> {
    pub context: &'a Context,
    pub pool: &'a Pool,
    pub source: &'a Source,
    /// Rolls each chunk back, and neither resumes nor leaves a place to resume from.
    pub dry_run: bool,
}

impl Rebuild<'_> {
    /// Gives `report` each chunk as it ends. Returns false if the process began to stop first.
    pub async fn run(&self, mut report: impl FnMut(Rebuilt)) -> Result<bool> {
        let name = &self.source.name;
        let resumed = if self.dry_run { None } else { queries::cursor(self.pool, name).await? };
        let mut after = resumed.unwrap_or_default();
        loop {
            let mut tx = self.pool.begin().await?;
            let mut ids = queries::next_ids(&mut tx, &after, IDS_PER_CHUNK).await?;
            tx.rollback().await?;
            let last = ids.last().cloned();
            while !ids.is_empty() {
                let rebuilt = self.chunk(&ids).await?;
                let only_busy = rebuilt.objects == 0 && !rebuilt.busy.is_empty();
                ids.drain(..rebuilt.ids);
                ids.extend(rebuilt.busy.iter().cloned());
                ids.sort_unstable();
                ids.dedup();
                report(rebuilt);
                if !self.context.rest(if only_busy { POLL_EVERY } else { Duration::ZERO }).await {
                    return Ok(false);
                }
            }
            if !self.dry_run && last.is_none() {
                accounts::finish_refiling(self.pool, name).await?;
                if !self.refresh_holdings().await? {
                    return Ok(false);
                }
            }
            if !self.dry_run {
                queries::save_cursor(self.pool, name, last.as_deref()).await?;
            }
            match last {
                Some(last) => after = last,
                None => return Ok(true),
            }
        }
    }

    async fn chunk(&self, ids: &[String]) -> Result<Rebuilt> {
        let mut tx = self.pool.begin().await?;
        let rebuilt = async {
            let mut rebuilt = chunk::rebuild(&mut tx, &self.source.reader, ids).await?;
            // An upgrade's holders already wait for all of their objects.
            rebuilt.touches.retain(|touch| rebuilt.upgraded.contains(&touch.key.id));
            holdings::refresh(&mut tx, &rebuilt.touches, Occasion::Rebuild).await.map(|()| rebuilt)
        };
        let rebuilt = match rebuilt.await {
            // An erasure is under way.
            Err(error) if error.is_lock_timeout() => Rebuilt::default(),
            rebuilt => rebuilt?,
        };
        match self.dry_run || rebuilt.ids == 0 {
            true => tx.rollback().await?,
            false => tx.commit().await?,
        }
        Ok(rebuilt)
    }

    /// This is a pass of its own, since a holder's objects are in many chunks. Halfway through the first,
    /// a subscription may be missing, or an order's refund, and nobody's access or messages must follow that.
    async fn refresh_holdings(&self) -> Result<bool> {
        let mut after = String::new();
        while self.context.is_running() {
            match self.refresh_some(&after).await {
                Ok(None) => return Ok(true),
                Ok(Some(last)) => after = last,
                Err(error) if error.is_lock_timeout() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Returns the last id that it reached, if there was any.
    async fn refresh_some(&self, after: &str) -> Result<Option<String>> {
        let mut tx = self.pool.begin().await?;
        let page = queries::stored_ids(&mut tx, after, IDS_PER_CHUNK).await?;
        let last = page.last().map(|(id, _)| id.clone());
        let ids = page.into_iter().filter(|(_, is_newer)| !is_newer).map(|(id, _)| id);
        let mut rows = state::find(&mut tx, &Vec::from_iter(ids)).await?;
        rows.retain(|row| row.key.source == self.source.name);
        let touches = Vec::from_iter(rows.iter().filter_map(Touch::afresh));
        holdings::refresh(&mut tx, &touches, Occasion::Rebuild).await?;
        tx.commit().await.map(|()| last)
    }
}

/// Brings a source's rows of older formats up to date. One replica does so at a time, and whatever
/// is busy is left for the next call.
#[instrument(level = "debug", skip_all, fields(source = source.name))]
pub async fn rebuild_outdated(context: &Context, pool: &Pool, source: &Source) -> Result<()> {
    let (mut after, mut objects, mut corrected) = (String::new(), 0, 0);
    loop {
        let (started, mut tx) = (Instant::now(), pool.begin().await?);
        let ids = queries::outdated_ids(&mut tx, &source.name, &after, IDS_PER_CHUNK).await?;
        if ids.is_empty() || !locks::try_take(&mut tx, Lock::Rebuild).await? {
            tx.rollback().await?;
            break;
        }
        let rebuilt = chunk::rebuild(&mut tx, &source.reader, &ids).await?;
        holdings::refresh(&mut tx, &rebuilt.touches, Occasion::Rebuild).await?;
        tx.commit().await?;
        after.clone_from(&ids[rebuilt.ids - 1]);
        (objects, corrected) = (objects + rebuilt.objects, corrected + rebuilt.differences.len());
        // Resting as long as it worked leaves the database to the live traffic.
        if !context.rest(started.elapsed()).await {
            break;
        }
    }
    if objects > 0 {
        info!(source = source.name, objects, corrected, "Rebuilt objects of an older format");
    }
    Ok(())
}

/// Rebuilds a whole source, if a setting has changed what is derived from its events.
pub async fn rebuild_if_read_otherwise(
    context: &Context,
    pool: &Pool,
    source: &Source,
) -> Result<()> {
    let Some(reading) = source.provider().reading(&source.reader.options) else { return Ok(()) };
    if queries::is_due(pool, &source.name, &reading).await?
        && (Rebuild { context, pool, source, dry_run: false }).run(drop).await?
    {
        queries::note_reading(pool, &source.name, &reading).await?;
        info!(source = source.name, "Rebuilt the source for its new settings");
    }
    Ok(())
}
