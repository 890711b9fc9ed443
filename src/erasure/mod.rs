//! The workers' part in erasure. `erase` itself is in `erasure/erasure.sql`.

pub mod retention;

use sqlx::query;

use crate::billing::{Identity, Timestamp};
use crate::db::rows::column;
use crate::db::{Pool, Result, Tx};

/// An event about somebody who was erased, and the objects that it is about.
pub struct Scrub<'a> {
    pub event_row: i64,
    pub source: &'a str,
    pub objects: Vec<Identity<'a>>,
    /// It has an effect still to come that needs it whole. `scrub_spared` takes it afterwards.
    pub spared: bool,
    /// The customer, the user and the time of a purchase at an app store, where a customer's id never changes.
    pub buyer: Option<(&'a str, &'a str, Timestamp)>,
}

/// Scrubs these events only. An object that is new to the erased is marked, and whatever else
/// hangs from it is left to `repeat_one`.
pub async fn scrub(tx: &mut Tx<'_>, events: &[Scrub<'_>]) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    for (source, (customer_id, user_id, at)) in
        events.iter().filter_map(|one| Some((one.source, one.buyer?)))
    {
        let select = query("SELECT tallyhook.link_returning_buyer($1, $2, $3, $4)");
        tx.execute(select.bind(source).bind(customer_id).bind(user_id).bind(at)).await?;
    }
    let objects: Vec<_> = events
        .iter()
        .flat_map(|one| one.objects.iter().map(|object| (one.source, object)))
        .collect();
    let rows = |spared| -> Vec<i64> {
        events.iter().filter(|one| one.spared == spared).map(|one| one.event_row).collect()
    };
    let select = query(
        "WITH checks AS (
             INSERT INTO tallyhook.erasure_checks (source, id) SELECT * FROM tallyhook.mark_erased($1, $2, $3)
         ), spared AS (
             INSERT INTO tallyhook.spared_events SELECT unnest($4::bigint[]) ON CONFLICT DO NOTHING
         )
         SELECT tallyhook.scrub_events($5)",
    );
    let select = select
        .bind(column(&objects, |(source, _)| *source))
        .bind(column(&objects, |(_, object)| object.kind))
        .bind(column(&objects, |(_, object)| object.id));
    tx.execute(select.bind(rows(true)).bind(rows(false))).await.map(drop)
}

/// Scrubs each spared event that is neither dead nor owes a message.
pub async fn scrub_spared(pool: &Pool) -> Result<()> {
    let select = query(
        "WITH done AS (
             DELETE FROM tallyhook.spared_events WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tallyhook.spared_events s
                 WHERE (SELECT status IN ('processed', 'resolved') FROM tallyhook.events WHERE id = s.event_row)
                     AND NOT EXISTS (
                         SELECT FROM tallyhook.jobs o
                         WHERE o.event_row = s.event_row AND o.status IN ('pending', 'dead'))
                 LIMIT 1000 FOR UPDATE SKIP LOCKED))
             RETURNING event_row
         )
         SELECT tallyhook.scrub_events(array_agg(event_row)) FROM done HAVING count(*) > 0",
    );
    pool.execute(select).await.map(drop)
}

/// Each erasure that is visible now has committed, so no transaction from this one on can miss it.
pub async fn set_horizons(pool: &Pool) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.erasure_checks SET horizon = pg_current_xact_id() WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM tallyhook.erasure_checks WHERE due_at <= now() AND horizon IS NULL FOR UPDATE SKIP LOCKED))",
    );
    pool.execute(update).await.map(drop)
}

/// Repeats one erasure that is due. It is due again, ever more rarely, until every transaction
/// that could have missed it has ended. Returns false if none was due.
pub async fn repeat_one(pool: &Pool) -> Result<bool> {
    let mut tx = pool.begin().await?;
    // A day is longer than any of our transactions, and a restored dump has other transaction ids.
    let take = query(
        "WITH taken AS (
             DELETE FROM tallyhook.erasure_checks WHERE ctid = (
                 SELECT ctid FROM tallyhook.erasure_checks WHERE due_at <= now() AND horizon IS NOT NULL
                 ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING *
         ), again AS (
             INSERT INTO tallyhook.erasure_checks
             SELECT source, id, created_at, now() + least(now() - created_at, '10 min') + '1 s', horizon FROM taken
             WHERE horizon > pg_snapshot_xmin(pg_current_snapshot()) AND created_at > now() - interval '1 day'
         )
         SELECT source, id FROM taken",
    );
    let taken: Vec<(String, String)> = tx.rows(take).await?;
    for (source, id) in &taken {
        tx.execute(query("SELECT tallyhook.scrub($1, $2)").bind(source).bind(id)).await?;
    }
    tx.commit().await?;
    Ok(!taken.is_empty())
}

/// Drops an event's body, if it is not JSON and names somebody who was erased.
pub async fn scrub_unreadable(tx: &mut Tx<'_>, event_row: i64) -> Result<()> {
    tx.execute(query("SELECT tallyhook.scrub_unreadable($1)").bind(event_row)).await.map(drop)
}

/// Waits for the source's erasures that are under way, and holds off others until the transaction ends.
pub async fn hold_off(tx: &mut Tx<'_>, source: &str) -> Result<()> {
    tx.execute(query("SELECT tallyhook.lock_erasure($1, true)").bind(source)).await.map(drop)
}
