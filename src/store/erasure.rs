//! The workers' part in erasure. `erase` itself is in `sql/erasure.sql`.

use sqlx::query;

use super::rows::column;
use super::{Pool, Result, Tx};

/// An event about somebody who was erased, and the objects that it is about.
pub struct Scrub<'a> {
    pub event_row: i64,
    pub source: &'a str,
    pub object_ids: Vec<&'a str>,
}

/// Scrubs these events only. An object that is new to the erased gets a tombstone, and whatever
/// else hangs from it is left to `repeat_one`.
pub async fn scrub(tx: &mut Tx<'_>, events: &[Scrub<'_>]) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let objects: Vec<_> =
        events.iter().flat_map(|one| one.object_ids.iter().map(|id| (one.source, *id))).collect();
    let select = query(
        "WITH new AS (
             INSERT INTO tallyhook.erasures (source, id) SELECT * FROM unnest($1::text[], $2::text[]) ORDER BY 1, 2
             ON CONFLICT DO NOTHING RETURNING source, id
         ), checks AS (
             INSERT INTO tallyhook.erasure_checks (source, id) TABLE new
         )
         SELECT tallyhook.scrub_events($3)",
    );
    let select =
        select.bind(column(&objects, |object| object.0)).bind(column(&objects, |object| object.1));
    tx.execute(select.bind(column(events, |one| one.event_row))).await.map(drop)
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
