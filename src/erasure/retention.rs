//! Dropping what is no longer needed.

use std::time::Duration;

use sqlx::query;

use crate::billing::Timestamp;
use crate::db::locks::Lock;
use crate::db::{Pool, Result};

/// Looks at up to `count` doubts about the objects after `after`, and takes out of `doubts` those
/// that newer state has made harmless. Returns the last object's id, unless there were none.
pub async fn drop_superseded_doubts(
    pool: &Pool,
    after: &str,
    count: i64,
) -> Result<Option<String>> {
    let update = query(
        "WITH page AS (
             SELECT * FROM tallyhook.doubts WHERE object_id > $1 ORDER BY object_id, occurred_at LIMIT $2
         ), dropped AS (
             UPDATE tallyhook.events SET overtaken = true WHERE id = ANY (ARRAY(
                 SELECT id FROM tallyhook.events WHERE id = ANY (ARRAY(
                     SELECT id FROM page WHERE status IN ('resolved', 'processed') AND occurred_at < (
                         SELECT min(as_of) FROM tallyhook.stored_objects o
                         WHERE o.id = page.object_id AND o.source = page.source AND page.object_kind IN ('', o.kind))))
                 FOR UPDATE SKIP LOCKED))
         )
         SELECT max(object_id) FROM page",
    );
    Ok(pool.value(update.bind(after).bind(count)).await?.flatten())
}

/// Drops the payloads and messages of up to `count` finished events received from `after` until
/// `age` ago. Returns how many, and when the last of them was received.
pub async fn prune_payloads(
    pool: &Pool,
    age: Duration,
    after: Option<Timestamp>,
    count: i64,
) -> Result<(i64, Option<Timestamp>)> {
    // Two replicas at once could each leave a shared body to the other.
    let select = query(
        "SELECT count(*), max(received_at), tallyhook.drop_payloads(coalesce(array_agg(id), '{}'), false) IS NULL FROM (
             SELECT id, received_at FROM tallyhook.events e
             WHERE status IN ('processed', 'resolved') AND (payload IS NOT NULL OR body_hash IS NOT NULL)
                 AND received_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now() - make_interval(secs => $1)
                 AND NOT EXISTS (
                     SELECT FROM tallyhook.jobs o WHERE o.event_row = e.id AND o.status IN ('pending', 'dead') OFFSET 0)
                 AND (SELECT pg_try_advisory_xact_lock($4, 0))
             ORDER BY received_at LIMIT $3 FOR UPDATE SKIP LOCKED
         ) old",
    );
    Ok(pool
        .rows(select.bind(age.as_secs_f64()).bind(after).bind(count).bind(Lock::Prune as i32))
        .await?
        .pop()
        .unwrap_or_default())
}

/// Looks at the `count` announcements after `after`, and drops those that are done and older than `age`.
/// Returns where to go on, unless it has come to younger ones.
pub async fn prune_announcements(
    pool: &Pool,
    age: Duration,
    after: i64,
    count: i64,
) -> Result<Option<i64>> {
    let select = query(
        "SELECT CASE WHEN count(*) = $3 THEN min(event_row) END,
             tallyhook.drop_payloads(coalesce(array_agg(event_row), '{}'), false) IS NULL
         FROM (
             SELECT event_row, created_at FROM tallyhook.stored_messages WHERE event_row < $2 ORDER BY event_row DESC LIMIT $3
         ) page WHERE created_at < now() - make_interval(secs => $1)",
    );
    Ok(pool.value(select.bind(age.as_secs_f64()).bind(after).bind(count)).await?.flatten())
}

pub async fn forget_departed_users(pool: &Pool) -> Result<()> {
    pool.execute(query("SELECT tallyhook.forget_departed_users()")).await.map(drop)
}
