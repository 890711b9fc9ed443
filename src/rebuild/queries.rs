//! What a rebuild reads, and where it has got to.

use std::collections::{BTreeMap, HashSet};

use sqlx::query;
use sqlx::types::Json;

use crate::billing::{FORMAT, Key};
use crate::db::{Pool, Result, Tx};

/// The next `count` ids that have a row or an event, in any source. Each step is one look-up,
/// however many events an object has.
pub async fn next_ids(tx: &mut Tx<'_>, after: &str, count: i32) -> Result<Vec<String>> {
    let select = query(
        "WITH RECURSIVE ids(id, number) AS (
             SELECT $1::text, 0
             UNION ALL
             SELECT least(
                 (SELECT min(object_id) FROM tallyhook.events WHERE object_id > ids.id),
                 (SELECT min(o.id) FROM tallyhook.stored_objects o WHERE o.id > ids.id)
             ), number + 1
             FROM ids WHERE id IS NOT NULL AND number < $2
         )
         SELECT ARRAY(SELECT id FROM ids WHERE number > 0 AND id IS NOT NULL)",
    );
    tx.value(select.bind(after).bind(count)).await
}

/// The next `count` ids that have a row, in any source, or fewer where their states come to over 1 MB.
/// Each says whether a later release has written one of its rows.
pub async fn stored_ids(tx: &mut Tx<'_>, after: &str, count: i32) -> Result<Vec<(String, bool)>> {
    let select = query(
        "SELECT id, EXISTS (SELECT FROM tallyhook.stored_objects WHERE id = sized.id AND format > $3 OFFSET 0) FROM (
             SELECT id, sum(octet_length(state::text)) OVER (ORDER BY id RANGE UNBOUNDED PRECEDING EXCLUDE GROUP) AS before
             FROM (SELECT id, state FROM tallyhook.stored_objects WHERE id > $1 ORDER BY id LIMIT $2) page
         ) sized WHERE (before > 1e6) IS NOT TRUE ORDER BY id",
    );
    tx.rows(select.bind(after).bind(count).bind(FORMAT)).await
}

/// Its `3` must be `FORMAT`, as in the index. Otherwise the tests in `formats` find rows left over.
pub const OUTDATED_IDS: &str = "
    SELECT ARRAY(SELECT DISTINCT id FROM (
        SELECT id FROM tallyhook.stored_objects WHERE source = $1 AND id > $2 AND format < 3 ORDER BY id LIMIT $3
    ) outdated ORDER BY id)";

/// The next ids of a source that have a row of an older format.
pub async fn outdated_ids(
    tx: &mut Tx<'_>,
    source: &str,
    after: &str,
    count: i32,
) -> Result<Vec<String>> {
    tx.value(query(OUTDATED_IDS).bind(source).bind(after).bind(count)).await
}

/// For each object, the events that have taken effect on it, in the order in which they did. Those
/// are its own, those that its rows were made from, and the `mentions`: events about other objects
/// that describe it too, as a payment's event may describe its refunds.
pub async fn histories(
    tx: &mut Tx<'_>,
    source: &str,
    ids: &[String],
    mentions: &BTreeMap<String, Vec<i64>>,
) -> Result<Vec<Vec<i64>>> {
    let select = query(
        "SELECT ARRAY(
             SELECT id FROM (
                 SELECT id, processed_at FROM tallyhook.events
                 WHERE object_id = wanted.id AND source || '' = $1 AND status = 'processed'
                 UNION
                 SELECT id, processed_at FROM tallyhook.events WHERE id = ANY (ARRAY(
                     SELECT jsonb_array_elements($3 -> wanted.id)::bigint
                     UNION ALL
                     SELECT jsonb_array_elements(memory -> 'tied_events')::bigint FROM tallyhook.stored_objects o
                     WHERE o.id = wanted.id AND source = $1))
             ) e ORDER BY processed_at, id)
         FROM unnest($2::text[]) wanted(id)",
    );
    let rows: Vec<(Vec<i64>,)> =
        tx.rows(select.bind(source).bind(ids).bind(Json(mentions))).await?;
    Ok(rows.into_iter().map(|(history,)| history).collect())
}

pub async fn data(tx: &mut Tx<'_>, key: &Key) -> Result<Option<String>> {
    let select = query(
        "SELECT (SELECT data FROM tallyhook.stored_objects WHERE (id, source, kind, account, livemode) = ($1, $2, $3, $4, $5))",
    );
    tx.value(
        select
            .bind(&key.id)
            .bind(&key.source)
            .bind(key.kind.as_str())
            .bind(&key.account)
            .bind(key.livemode),
    )
    .await
}

pub async fn event_id(tx: &mut Tx<'_>, event_row: Option<i64>) -> Result<Option<String>> {
    tx.value(query("SELECT (SELECT event_id FROM tallyhook.events WHERE id = $1)").bind(event_row))
        .await
}

/// The id after which an interrupted rebuild of this format resumes.
pub async fn cursor(pool: &Pool, source: &str) -> Result<Option<String>> {
    pool.value(
        query("SELECT after_id FROM tallyhook.rebuilds WHERE source = $1 AND format = $2")
            .bind(source)
            .bind(FORMAT),
    )
    .await
}

/// `None` marks the rebuild as finished.
pub async fn save_cursor(pool: &Pool, source: &str, after: Option<&str>) -> Result<()> {
    let statement = query(match after {
        Some(_) => {
            "INSERT INTO tallyhook.rebuilds VALUES ($1, $2, $3)
             ON CONFLICT (source) DO UPDATE SET format = excluded.format, after_id = excluded.after_id"
        }
        None => "DELETE FROM tallyhook.rebuilds WHERE source = $1 AND format <= $2",
    });
    pool.execute(statement.bind(source).bind(FORMAT).bind(after)).await.map(drop)
}

/// These objects are no longer due, whether or not the rebuild changed their rows. Returns those that were.
pub async fn mark_done(tx: &mut Tx<'_>, source: &str, ids: &[String]) -> Result<HashSet<String>> {
    let update = query(
        "UPDATE tallyhook.stored_objects SET format = $3
         WHERE id = ANY ($2) AND source || '' = $1 AND format < $3 RETURNING id",
    );
    let rows = tx.rows(update.bind(source).bind(ids).bind(FORMAT)).await?;
    Ok(rows.into_iter().map(|(id,)| id).collect())
}

/// Whether the source is now read in this way, and has not been rebuilt so.
pub async fn is_due(pool: &Pool, source: &str, reading: &str) -> Result<bool> {
    let select = query(
        "SELECT true FROM tallyhook.sources WHERE source = $1 AND reading = $2 AND rebuilt_reading IS DISTINCT FROM $2",
    );
    Ok(pool.value(select.bind(source).bind(reading)).await?.unwrap_or(false))
}

pub async fn note_reading(pool: &Pool, source: &str, reading: &str) -> Result<()> {
    let update = query("UPDATE tallyhook.sources SET rebuilt_reading = $2 WHERE source = $1");
    pool.execute(update.bind(source).bind(reading)).await.map(drop)
}
