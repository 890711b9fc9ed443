//! Who wants messages, and what keeps each one's way clear.

use serde::{Deserialize, Serialize};
use sqlx::query;
use sqlx::types::Json;

use super::message::Interest;
use crate::billing::Origin;
use crate::config::RetryPolicy;
use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};
use crate::replica::context::Backlog;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecipientKind {
    Handler,
    Queue,
    Destination,
}

impl RecipientKind {
    /// The first attempts of the recipient with this name.
    pub fn backlog(self, name: &str) -> Backlog {
        let kind = match self {
            Self::Handler => "handler",
            Self::Queue => "queue",
            Self::Destination => "destination",
        };
        Backlog { recipient: format!("{kind}:{name}"), alone: false }
    }
}

#[derive(Serialize)]
pub struct Recipient {
    pub kind: RecipientKind,
    pub name: String,
    /// It gets this message after the earlier ones about the same thing.
    pub is_ordered: bool,
}

/// What a SQL handler or a queue was added with.
#[derive(Deserialize)]
pub struct Subscription {
    pub name: String,
    pattern: String,
    livemode: Option<bool>,
    source: Option<String>,
}

impl Subscription {
    pub fn interest(&self) -> Interest<'_> {
        let sources = self.source.as_ref().map(std::slice::from_ref);
        Interest { pattern: &self.pattern, livemode: self.livemode, sources }
    }
}

#[derive(Deserialize)]
pub struct SqlHandler {
    #[serde(flatten)]
    pub subscription: Subscription,
    pub function: String,
    pub paused: bool,
    pub after_commit: bool,
}

/// The recipients that are kept in the database.
#[derive(Default, Deserialize)]
pub struct SqlRecipients {
    pub handlers: Vec<SqlHandler>,
    pub queues: Vec<Subscription>,
    pub registered: Vec<Configured>,
    /// A live event has been applied.
    pub has_been_live: bool,
    /// As in the policy.
    pub test_mode: bool,
}

pub async fn note_live_event(tx: &mut Tx<'_>) -> Result<()> {
    tx.execute(query("INSERT INTO tallyhook.went_live DEFAULT VALUES ON CONFLICT DO NOTHING"))
        .await
        .map(drop)
}

pub async fn load(tx: &mut Tx<'_>) -> Result<SqlRecipients> {
    Ok(tx.value::<Json<_>>(query("SELECT recipients FROM tallyhook.sql_recipients")).await?.0)
}

/// A destination or a Rust handler, as one replica's config has it.
#[derive(Serialize, Deserialize)]
pub struct Configured {
    pub kind: RecipientKind,
    pub name: String,
    pub pattern: String,
    pub livemode: Option<bool>,
    pub sources: Option<Vec<String>>,
    pub origins: Option<Vec<Origin>>,
    pub is_relay: bool,
    pub is_ordered: bool,
}

impl Configured {
    pub fn interest(&self) -> Interest<'_> {
        Interest {
            pattern: &self.pattern,
            livemode: self.livemode,
            sources: self.sources.as_deref(),
        }
    }

    /// Whether it takes messages of this kind at all. `own` says that the message is the
    /// processor's event, rather than one derived from it.
    pub fn takes(&self, origin: Origin, own: bool) -> bool {
        (own || !self.is_relay)
            && self.origins.as_ref().is_none_or(|origins| origins.contains(&origin))
    }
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
