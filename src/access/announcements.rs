//! The announcer's side of `access/announcements.sql`.

use std::time::Duration;

use sqlx::query;
use sqlx::types::Json;

use crate::db::{Pool, Result, Tx};
use crate::messages::message::Message;

pub async fn start(pool: &Pool) -> Result<()> {
    pool.execute(query("SELECT tallyhook.start_announcing(true)")).await.map(drop)
}

pub async fn is_due(pool: &Pool) -> Result<bool> {
    Ok(pool.value(query("TABLE tallyhook.announcing_due")).await?.unwrap_or(false))
}

/// Returns how many notices it took.
pub async fn announce(tx: &mut Tx<'_>, count: i32) -> Result<i32> {
    tx.execute(query("SELECT tallyhook.recheck_start()")).await?;
    tx.value(query("SELECT tallyhook.announce($1)").bind(count)).await
}

/// The oldest announcements, each with its `event_row`.
pub async fn take(tx: &mut Tx<'_>, count: i32) -> Result<Vec<(i64, Json<Message>)>> {
    let delete = query(
        "WITH taken AS (
             DELETE FROM tallyhook.announcements WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tallyhook.announcements ORDER BY number LIMIT $1))
             RETURNING *
         )
         SELECT -number, head FROM taken ORDER BY number",
    );
    tx.rows(delete.bind(count)).await
}

/// Looks at the `count` messages after `after`, and drops those that are done and older than `age`.
/// Returns where to go on, unless it has come to younger ones.
pub async fn prune(pool: &Pool, age: Duration, after: i64, count: i64) -> Result<Option<i64>> {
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
