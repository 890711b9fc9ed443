//! Who wants messages, and what keeps each one's way clear.

use sqlx::query;

use crate::config::RetryPolicy;
use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};

pub async fn note_live_event(tx: &mut Tx<'_>) -> Result<()> {
    tx.execute(query("INSERT INTO tallyhook.went_live DEFAULT VALUES ON CONFLICT DO NOTHING"))
        .await
        .map(drop)
}

/// Tells `claim` and `nack` the `[worker]` settings.
pub async fn set_retries(pool: &Pool, retries: RetryPolicy) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.retry_policy SET max_attempts = $1, retry_base = make_interval(secs => $2),
             retry_max = make_interval(secs => $3) WHERE only_row",
    );
    let update = update.bind(i64::from(retries.attempts_max)).bind(retries.base.as_secs_f64());
    pool.execute(update.bind(retries.max.as_secs_f64())).await.map(drop)
}

/// Returns whether there may be more to do.
pub async fn clear_the_way(pool: &Pool) -> Result<bool> {
    Ok(pool.value(query("SELECT tallyhook.clear_the_way()")).await?.unwrap_or(false))
}

/// Each queue that has a message due, with the id of the last of them.
pub async fn due_queues(pool: &Pool) -> Result<Vec<(String, i64)>> {
    pool.rows(query(
        "SELECT name, id FROM tallyhook.stored_queues, LATERAL (
             SELECT id FROM tallyhook.pending_jobs WHERE recipient = 'queue:' || name AND NOT alone AND next_attempt_at <= now()
             ORDER BY next_attempt_at DESC, id DESC LIMIT 1) last",
    ))
    .await
}

pub async fn notify(pool: &Pool, queues: &[String]) -> Result<()> {
    let select = query("SELECT pg_notify('tallyhook_' || name, '') FROM unnest($1::text[]) name");
    pool.execute(select.bind(queues)).await.map(drop)
}

row! {
    /// A recipient, and what it asks for.
    pub struct Listener {
        pub kind: String,
        pub name: String,
        pub pattern: String,
        /// `None` for every source.
        pub sources: Option<Vec<String>>,
    }
}

impl Listener {
    pub fn hears(&self, source: &str) -> bool {
        self.sources.as_ref().is_none_or(|sources| sources.iter().any(|name| name == source))
    }

    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.pattern.split(',').map(str::trim).filter(|pattern| !pattern.is_empty())
    }
}

/// The handlers and queues. The destinations that count are those in the config.
pub async fn listeners(pool: &Pool) -> Result<Vec<Listener>> {
    pool.rows(query(
        "SELECT * FROM tallyhook.recipients WHERE kind <> 'destination' ORDER BY kind, name",
    ))
    .await
}
