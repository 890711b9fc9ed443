//! Makes jobs of the events that cannot be applied here and now.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;
use sqlx::query;
use sqlx::types::Json;

use crate::db::rows::column;
use crate::db::{Result, Tx};
use crate::replica::context::Backlog;

/// With this, a recipient's name fits in an index entry.
const NAMES_BYTES_MAX: usize = 2000;

/// The handlers that run in an event's transaction. Events with the same ones are one recipient's jobs.
#[derive(Clone, Default, PartialEq, Serialize, serde::Deserialize)]
pub struct Handlers(Vec<String>);

impl Handlers {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let mut bytes = 0;
        let names = names.map(|name| &name[..name.floor_char_boundary(NAMES_BYTES_MAX / 2)]);
        let fitting = BTreeSet::from_iter(names).into_iter().take_while(|name| {
            bytes += name.len() + 4;
            bytes <= NAMES_BYTES_MAX
        });
        Self(fitting.map(String::from).collect())
    }

    /// `None` unless the recipient's jobs are events.
    pub fn of_recipient(recipient: &str) -> Option<Self> {
        serde_json::from_str(recipient.strip_prefix("events:")?).ok()
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|name| self.0.contains(name))
    }
}

#[derive(Serialize)]
pub struct Handover {
    pub id: i64,
    pub handlers: Handlers,
    /// It needs a transaction to itself.
    pub alone: bool,
    pub wait_seconds: f64,
}

impl Handover {
    pub fn new(id: i64, handlers: Handlers) -> Self {
        Self { id, handlers, alone: false, wait_seconds: 0.0 }
    }

    pub fn after(self, wait: Duration) -> Self {
        Self { wait_seconds: wait.as_secs_f64(), ..self }
    }
}

/// An event that an earlier release left failing keeps its attempts, and is passed by later ones.
pub const CREATE: &str = "
    WITH handed AS (
        UPDATE tallyhook.events SET has_job = true WHERE id = ANY ($1)
        RETURNING id, source, object_id, attempts, last_error, next_attempt_at, $2 -> array_position($1, id) - 1 AS given
    ), made AS (
        INSERT INTO tallyhook.jobs (event_row, handlers, alone, attempts, last_error, subject, next_attempt_at)
        SELECT id, given -> 'handlers', (given -> 'alone')::boolean, attempts, last_error,
            CASE WHEN last_error IS NULL THEN tallyhook.subject_of_event(source, object_id) END,
            CASE WHEN last_error IS NULL THEN statement_timestamp() + make_interval(secs => (given -> 'wait_seconds')::float8)
                ELSE next_attempt_at END
        FROM handed ORDER BY id RETURNING handlers, alone
    )
    SELECT DISTINCT 'events:' || handlers::text, alone FROM made";

/// An attempt that is under way is taken back.
const MOVE: &str = "
    WITH moved AS (
        UPDATE tallyhook.jobs j SET (handlers, alone, attempts, lease_id, next_attempt_at) = (
            SELECT given -> 'handlers', (given -> 'alone')::boolean OR made > 0, made, NULL::bigint,
                CASE WHEN wait > 0 OR j.lease_id IS NOT NULL THEN statement_timestamp() + make_interval(secs => wait) ELSE j.next_attempt_at END
            FROM jsonb_array_element($2, array_position($1, j.event_row) - 1) given,
                LATERAL (SELECT j.attempts - (j.lease_id IS NOT NULL)::int, (given -> 'wait_seconds')::float8) n(made, wait))
        WHERE event_row = ANY ($1) AND handlers IS NOT NULL RETURNING handlers, alone
    )
    SELECT DISTINCT 'events:' || handlers::text, alone FROM moved";

/// For locked events that have no job yet. Returns who is to be woken.
pub async fn create(tx: &mut Tx<'_>, events: &[Handover]) -> Result<Vec<Backlog>> {
    run(tx, CREATE, events).await
}

/// For events whose jobs are locked.
pub async fn pass_on(tx: &mut Tx<'_>, events: &[Handover]) -> Result<Vec<Backlog>> {
    run(tx, MOVE, events).await
}

async fn run(tx: &mut Tx<'_>, sql: &'static str, events: &[Handover]) -> Result<Vec<Backlog>> {
    if events.is_empty() {
        return Ok(Vec::new());
    }
    let rows = tx.rows(query(sql).bind(column(events, |one| one.id)).bind(Json(events))).await?;
    Ok(rows.into_iter().map(|(recipient, alone)| Backlog { recipient, alone }).collect())
}
