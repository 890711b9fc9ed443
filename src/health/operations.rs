//! What the command line, the console and the metrics ask. All of it is the public SQL.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::query;

use crate::billing::Timestamp;
use crate::db::{Pool, Result, Tx};

/// A row of `health`, with its intervals in seconds.
#[derive(Serialize, Deserialize)]
pub struct Health {
    pub source: String,
    pub pending: i64,
    pub retrying: i64,
    pub dead: i64,
    pub uncertain: i64,
    pub oldest_pending: Option<f64>,
    pub lag_p50: Option<f64>,
    pub lag_p99: Option<f64>,
    pub failure_rate: f64,
    pub last_received_at: Option<Timestamp>,
    pub last_reconciled_at: Option<Timestamp>,
    pub reconcile_error: Option<String>,
    /// Absent until the schema has been migrated.
    #[serde(default)]
    pub rebuilding: i64,
}

pub async fn health(pool: &Pool) -> Result<Vec<Health>> {
    pool.documents(query(
        "SELECT to_jsonb(h) || jsonb_build_object('oldest_pending', extract(epoch FROM oldest_pending),
             'lag_p50', extract(epoch FROM lag_p50), 'lag_p99', extract(epoch FROM lag_p99))
         FROM tallyhook.health h ORDER BY source",
    ))
    .await
}

#[derive(Serialize, Deserialize)]
pub struct DestinationHealth {
    pub destination: String,
    pub pending: i64,
    pub oldest_pending: Option<f64>,
    pub dead: i64,
    pub last_error: Option<String>,
}

pub async fn destination_health(pool: &Pool) -> Result<Vec<DestinationHealth>> {
    pool.documents(query(
        "SELECT to_jsonb(h) || jsonb_build_object('oldest_pending', extract(epoch FROM oldest_pending))
         FROM tallyhook.destination_health h ORDER BY destination",
    ))
    .await
}

#[derive(Serialize, Deserialize)]
pub struct RecipientHealth {
    pub kind: String,
    pub recipient: String,
    pub pending: i64,
    pub oldest_pending: Option<f64>,
    pub dead: i64,
    pub last_error: Option<String>,
    pub paused: bool,
}

impl RecipientHealth {
    pub fn as_destination(&self) -> Option<DestinationHealth> {
        let Self { pending, oldest_pending, dead, .. } = *self;
        let (destination, last_error) = (self.recipient.clone(), self.last_error.clone());
        (self.kind == "destination").then_some(DestinationHealth {
            destination,
            pending,
            oldest_pending,
            dead,
            last_error,
        })
    }
}

pub async fn recipient_health(pool: &Pool) -> Result<Vec<RecipientHealth>> {
    pool.documents(query(
        "SELECT to_jsonb(h) || jsonb_build_object('oldest_pending', extract(epoch FROM oldest_pending))
         FROM tallyhook.recipient_health h ORDER BY kind, recipient",
    ))
    .await
}

/// False on a schema that `serve` has yet to migrate.
pub async fn has_alerts(pool: &Pool) -> Result<bool> {
    Ok(pool
        .value(query("SELECT to_regclass('tallyhook.alerts') IS NOT NULL"))
        .await?
        .unwrap_or(false))
}

/// False for the levels below `server`, and on a schema that `serve` has yet to migrate.
pub async fn can_read_sources(pool: &Pool) -> Result<bool> {
    let select = query("SELECT has_table_privilege('tallyhook.sources', 'SELECT')");
    Ok(has_alerts(pool).await? && pool.value(select).await?.unwrap_or(false))
}

/// What `rerun` or `catch_up` is asked.
pub struct Resend<'a> {
    pub recipient: &'a str,
    /// Since when, until when, and of which event. `None` for a catch-up.
    pub past: Option<(Option<Timestamp>, Option<Timestamp>, Option<String>)>,
    pub pattern: Option<&'a str>,
    pub dry_run: bool,
}

/// Returns the number of messages.
pub async fn resend(
    pool: &Pool,
    Resend { recipient, past, pattern, dry_run }: Resend<'_>,
) -> Result<i64> {
    let mut tx = pool.begin().await?;
    tx.execute(query("SELECT set_config('tallyhook.via', 'cli', true)")).await?;
    let call = match past {
        Some((since, until, event_id)) => {
            query("SELECT tallyhook.rerun($4, $1, coalesce($2, now()), coalesce($5, '*'), $6, $3)")
                .bind(since)
                .bind(until)
                .bind(event_id)
        }
        None => query("SELECT tallyhook.catch_up($1, $2, $3)"),
    };
    let count = tx.value(call.bind(recipient).bind(pattern).bind(dry_run)).await?;
    tx.commit().await.map(|()| count)
}

#[derive(Serialize, Deserialize)]
pub struct SigningSecret {
    pub source: String,
    pub place: i64,
    pub fingerprint: String,
    pub last_matched_at: Option<Timestamp>,
    pub last_needed_at: Option<Timestamp>,
}

/// There are none on a schema that `serve` has yet to migrate.
pub async fn signing_secrets(pool: &Pool) -> Result<Vec<SigningSecret>> {
    match pool.value(query("SELECT to_regclass('tallyhook.signing_secrets') IS NOT NULL")).await? {
        Some(true) => {
            pool.documents(query(
                "SELECT to_json(s) FROM tallyhook.signing_secrets s ORDER BY source, place",
            ))
            .await
        }
        _ => Ok(Vec::new()),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Rejections {
    pub source: String,
    pub reason: String,
    pub count: i64,
    pub last_at: Timestamp,
}

pub async fn rejections(pool: &Pool) -> Result<Vec<Rejections>> {
    pool.documents(query("SELECT to_json(r) FROM tallyhook.rejections r ORDER BY last_at DESC"))
        .await
}

#[derive(Serialize, Deserialize)]
pub struct DeadLetter {
    pub id: i64,
    pub source: String,
    pub event_id: String,
    pub r#type: String,
    pub handler: Option<String>,
    pub destination: Option<String>,
    #[serde(default)]
    pub queue: Option<String>,
    pub attempts: i32,
    pub last_error: String,
    pub died_at: Timestamp,
    #[serde(default)]
    pub overtaken: bool,
}

pub async fn dead_letters(
    pool: &Pool,
    source: Option<&str>,
    limit: i64,
) -> Result<Vec<DeadLetter>> {
    let select = query(
        "SELECT to_json(d) FROM tallyhook.dead_letters d WHERE $1::text IS NULL OR source = $1 ORDER BY id LIMIT $2",
    );
    pool.documents(select.bind(source).bind(limit)).await
}

pub async fn dead_letter_ids(pool: &Pool) -> Result<Vec<i64>> {
    let select = query("SELECT ARRAY(SELECT id FROM tallyhook.dead_letters ORDER BY id)");
    Ok(pool.value(select).await?.unwrap_or_default())
}

/// A dead letter, and its event's payload. An announcement has no event, and stands for itself.
pub async fn dead_letter(pool: &Pool, id: i64) -> Result<Option<(DeadLetter, Value)>> {
    let select = query(
        "SELECT json_build_array(d, CASE WHEN d.event_row > 0 THEN (SELECT payload FROM tallyhook.events WHERE id = d.event_row)
             ELSE (SELECT message::json FROM tallyhook.messages WHERE id = (
                 SELECT message_id FROM tallyhook.jobs WHERE id = d.outbox_id)) END)
         FROM tallyhook.dead_letters d WHERE d.id = $1",
    );
    Ok(pool.documents(select.bind(id)).await?.pop())
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Replay,
    #[serde(skip)]
    ReplayEvenIfOvertaken,
    Resolve,
}

/// Acts on all of these dead letters, or none. `via` names the tool in `audit_log`. Returns those
/// that a plain replay left open, because they were overtaken.
pub async fn close_letters(
    pool: &Pool,
    action: Action,
    ids: &[i64],
    note: Option<&str>,
    via: &str,
) -> Result<Vec<i64>> {
    let mut tx = pool.begin().await?;
    let open = close_letters_in(&mut tx, action, ids, note, via).await?;
    tx.commit().await.map(|()| open)
}

pub async fn close_letters_in(
    tx: &mut Tx<'_>,
    action: Action,
    ids: &[i64],
    note: Option<&str>,
    via: &str,
) -> Result<Vec<i64>> {
    tx.execute(query("SELECT set_config('tallyhook.via', $1, true)").bind(via)).await?;
    let call = query(match action {
        Action::Replay => {
            "SELECT tallyhook.replay(id, $2) FROM (SELECT DISTINCT unnest($1::bigint[]) ORDER BY 1) ids(id)"
        }
        Action::ReplayEvenIfOvertaken => {
            "SELECT tallyhook.replay(id, $2, true) FROM (SELECT DISTINCT unnest($1::bigint[]) ORDER BY 1) ids(id)"
        }
        Action::Resolve => {
            "SELECT tallyhook.resolve(id, $2) FROM (SELECT DISTINCT unnest($1::bigint[]) ORDER BY 1) ids(id)"
        }
    });
    tx.execute(call.bind(ids).bind(note)).await?;
    let open = query(
        "SELECT ARRAY(SELECT id FROM tallyhook.dead_letters WHERE id = ANY ($1) ORDER BY id)",
    );
    tx.value(open.bind(ids)).await
}

/// Each source, its provider, and the types of the webhooks among the newest `count` events of all sources.
pub async fn recent_types(pool: &Pool, count: i64) -> Result<Vec<(String, String, Vec<String>)>> {
    let select = query(
        "SELECT source, provider, array_agg(type) FROM (
             SELECT DISTINCT source, type FROM (SELECT source, type, origin FROM tallyhook.events ORDER BY id DESC LIMIT $1) e
             WHERE origin = 'webhook'
         ) types JOIN tallyhook.sources USING (source) GROUP BY 1, 2 ORDER BY 1",
    );
    pool.rows(select.bind(count)).await
}
