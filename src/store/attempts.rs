//! Attempts at isolated events. Each is recorded before it starts, so that one which kills its
//! connection or its process still counts.

use std::time::Duration;

use sqlx::query;

use super::rows::row;
use super::{Pool, Result, Tx};

/// An attempt at an event, or at a waiting message.
pub struct Attempt {
    /// Of the event, or of the outbox row.
    pub id: i64,
    /// Counting from one. It fences off a worker that others have taken over from.
    pub number: i32,
    pub source: String,
    pub event_id: String,
    /// The last attempt allowed was never heard of again. This one only records that.
    pub exhausted: bool,
}

impl Attempt {
    /// The attempt that follows `made` others.
    pub fn after(id: i64, made: i32, source: String, event_id: String, attempts_max: u32) -> Self {
        let exhausted = made >= attempts_max as i32;
        Self { id, number: made + i32::from(!exhausted), source, event_id, exhausted }
    }
}

pub struct Failure {
    pub error: String,
    pub handler: Option<String>,
    /// `None` makes it a dead letter.
    pub retry_in: Option<Duration>,
}

/// Others leave the event alone for `lease`. Returns the size of its payload.
pub async fn begin_attempt(tx: &mut Tx<'_>, attempt: &Attempt, lease: Duration) -> Result<i32> {
    let update = query(
        "UPDATE tallyhook.events SET attempts = $2, leased = true, next_attempt_at = now() + make_interval(secs => $3)
         WHERE id = $1 RETURNING coalesce(octet_length(payload::text), 0)",
    );
    tx.value(update.bind(attempt.id).bind(attempt.number).bind(lease.as_secs_f64())).await
}

/// Locks the event for as long as the attempt runs. Returns false if another worker has taken over.
pub async fn lock(tx: &mut Tx<'_>, attempt: &Attempt) -> Result<bool> {
    let select = query(
        "SELECT FROM tallyhook.events WHERE id = $1 AND status || '' = 'pending' AND attempts = $2 FOR UPDATE",
    );
    Ok(tx.execute(select.bind(attempt.id).bind(attempt.number)).await? == 1)
}

/// Takes back an attempt that ended through no fault of the event. `lane` moves it to another.
pub async fn cancel_attempt(
    pool: &Pool,
    attempt: &Attempt,
    lane: Option<&[String]>,
    delay: Duration,
) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.events SET attempts = attempts - 1, leased = false, lane = coalesce($3, lane),
             next_attempt_at = now() + make_interval(secs => $4)
         WHERE id = $1 AND status || '' = 'pending' AND attempts = $2",
    );
    let update = update.bind(attempt.id).bind(attempt.number).bind(lane);
    pool.execute(update.bind(delay.as_secs_f64())).await.map(drop)
}

row! {
    pub struct FailedEvent {
        pub object_id: Option<String>,
        pub linked: bool,
    }
}

/// `None` if another worker has taken over, or this failure is already on record.
pub async fn fail(
    tx: &mut Tx<'_>,
    attempt: &Attempt,
    lane: Option<&[String]>,
    failure: &Failure,
) -> Result<Option<FailedEvent>> {
    let update = query(
        "WITH failed AS (
             UPDATE tallyhook.events SET last_error = $3, failed_handler = $4, leased = false, lane = coalesce($6, lane),
                 status = CASE WHEN $5::float8 IS NULL THEN 'dead' ELSE 'pending' END,
                 next_attempt_at = now() + make_interval(secs => coalesce($5, 0))
             WHERE id = $1 AND status || '' = 'pending' AND attempts = $2 AND leased
             RETURNING id, source, event_id, type, attempts, status, object_id, object_kind
         ), buried AS (
             INSERT INTO tallyhook.dead_letters (source, event_id, type, handler, attempts, last_error, event_row)
             SELECT source, event_id, type, $4, attempts, $3, id FROM failed WHERE status = 'dead'
             ON CONFLICT (event_row) WHERE outbox_id IS NULL
             DO UPDATE SET handler = excluded.handler, attempts = excluded.attempts, last_error = excluded.last_error
         )
         SELECT object_id, object_kind IS NOT NULL AS linked FROM failed",
    );
    let update =
        update.bind(attempt.id).bind(attempt.number).bind(&failure.error).bind(&failure.handler);
    let update = update.bind(failure.retry_in.map(|delay| delay.as_secs_f64())).bind(lane);
    Ok(tx.rows(update).await?.pop())
}
