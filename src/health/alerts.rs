//! Reading the alerts, and announcing their changes.

use serde::{Deserialize, Serialize};
use sqlx::query;

use crate::billing::Timestamp;
use crate::db::locks::{self, Lock};
use crate::db::{Pool, Result};

#[derive(Serialize, Deserialize)]
pub struct Alert {
    pub name: String,
    pub source: Option<String>,
    pub since: Timestamp,
    pub detail: String,
    pub recipient: Option<String>,
}

pub async fn list(pool: &Pool) -> Result<Vec<Alert>> {
    pool.documents(query("SELECT to_json(a) FROM tallyhook.alerts a ORDER BY since, name, source"))
        .await
}

/// Says that these sources are in a running server's config.
pub async fn note_served(pool: &Pool, sources: &[&str]) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.served_sources (source) SELECT unnest($1::text[]) ORDER BY 1
         ON CONFLICT (source) DO UPDATE SET last_at = excluded.last_at",
    );
    pool.execute(upsert.bind(sources)).await.map(drop)
}

pub async fn announce(pool: &Pool) -> Result<()> {
    let mut tx = pool.begin().await?;
    if locks::try_take(&mut tx, Lock::Alert).await? {
        tx.execute(query("SELECT tallyhook.announce_alerts()")).await?;
    }
    tx.commit().await
}
