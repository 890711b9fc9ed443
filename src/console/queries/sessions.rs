//! Signing out. A cookie is signed and not stored, so it is the ended sessions that are kept.

use std::time::Duration;

use sqlx::query;

use crate::db::{Pool, Result};

/// `life` is how long a cookie lasts.
pub async fn end(pool: &Pool, id: &str, life: Duration) -> Result<()> {
    let insert = query(
        "WITH old AS (DELETE FROM tallyhook.ended_sessions WHERE ended_at < now() - 2 * make_interval(secs => $2))
         INSERT INTO tallyhook.ended_sessions VALUES ($1) ON CONFLICT DO NOTHING",
    );
    pool.execute(insert.bind(id).bind(life.as_secs_f64())).await.map(drop)
}

pub async fn has_ended(pool: &Pool, id: &str) -> Result<bool> {
    Ok(pool
        .value::<bool>(query("SELECT true FROM tallyhook.ended_sessions WHERE id = $1").bind(id))
        .await?
        .is_some())
}
