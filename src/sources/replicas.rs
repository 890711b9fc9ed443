//! What a replica tells the database of itself. `sources/replicas.sql` says what comes of it.

use chrono::Utc;
use sqlx::query;
use sqlx::types::Json;

use crate::db::schema::Registration;
use crate::db::{Pool, Result};

/// `recipients` is JSON.
pub async fn attend(pool: &Pool, recipients: &str, sources: &[Registration<'_>]) -> Result<()> {
    let select = query("SELECT tallyhook.attend($1::text::jsonb, $2, $3)");
    let select = select.bind(recipients).bind(Json(sources));
    pool.execute(select.bind(Utc::now())).await.map(drop)
}

/// Raises an alert for the next ten seconds.
pub async fn complain(pool: &Pool, alert: &str, source: &str, detail: &str) -> Result<()> {
    let select = query("SELECT tallyhook.complain($1, $2, $3)");
    pool.execute(select.bind(alert).bind(source).bind(detail)).await.map(drop)
}

/// Returns how many events it put back in the queue.
pub async fn requeue_ignored(pool: &Pool, source: &str, livemode: bool, count: i32) -> Result<i64> {
    let select = query("SELECT tallyhook.requeue_ignored($1, $2, $3)");
    Ok(pool.value(select.bind(source).bind(livemode).bind(count)).await?.unwrap_or_default())
}
