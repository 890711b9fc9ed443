//! Claiming events, and moving them along.

use std::time::Duration;

use sqlx::{FromRow, query};

use super::{Pool, Result, Tx, column};
use crate::billing::Timestamp;
use crate::billing::message::Origin;

#[derive(FromRow)]
pub struct Event {
    pub id: i64,
    pub source: String,
    pub event_id: String,
    pub r#type: String,
    pub object_id: Option<String>,
    pub occurred_at: Timestamp,
    pub next_attempt_at: Timestamp,
    #[sqlx(json)]
    pub origin: Origin,
    pub account: Option<String>,
    pub payload: Option<String>,
    pub last_error: Option<String>,
    /// It took effect before, and somebody has set it back to `pending`.
    pub done: bool,
}

macro_rules! select_events {
    ($rest:literal) => {
        query(concat!(
            "SELECT id, source, event_id, type, object_id, occurred_at, next_attempt_at, account,
                 to_json(origin) AS origin, payload::text, last_error, EXISTS (
                     SELECT FROM tallyhook.processed_events p
                     WHERE p.event_id = e.event_id AND p.source = e.source OFFSET 0
                 ) AS done
             FROM tallyhook.events e ",
            $rest
        ))
    };
}

/// Locks the oldest due events that may share a transaction, from `floor` on.
pub async fn claim_batch(
    tx: &mut Tx<'_>,
    sources: &[&str],
    floor: Option<Timestamp>,
    size: i64,
) -> Result<Vec<Event>> {
    let select = select_events!(
        "WHERE status = 'pending' AND NOT alone AND source = ANY ($1)
             AND next_attempt_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now()
         ORDER BY next_attempt_at, id LIMIT $3 FOR UPDATE SKIP LOCKED"
    );
    tx.rows(select.bind(sources).bind(floor).bind(size)).await
}

/// Locks an event for the attempt that was charged to it, unless another worker has taken over.
pub async fn claim_charged(tx: &mut Tx<'_>, id: i64, attempts: i32) -> Result<Option<Event>> {
    // `||` keeps the planner off the queue's partial indexes, and on the primary key.
    let select =
        select_events!("WHERE id = $1 AND status || '' = 'pending' AND attempts = $2 FOR UPDATE");
    Ok(tx.rows(select.bind(id).bind(attempts)).await?.pop())
}

/// Those of these events that still have their payloads, to be read as if they were new.
pub async fn readable(tx: &mut Tx<'_>, ids: &[i64]) -> Result<Vec<Event>> {
    let select = select_events!("WHERE id = ANY ($1) AND payload IS NOT NULL");
    let events: Vec<Event> = tx.rows(select.bind(ids)).await?;
    Ok(events.into_iter().map(|event| Event { done: false, ..event }).collect())
}

/// Returns the keys that were still locked by others after `patience`.
pub async fn lock_objects(tx: &mut Tx<'_>, keys: &[i32], patience: Duration) -> Result<Vec<i32>> {
    tx.value(
        query("SELECT tallyhook.lock_objects($1, make_interval(secs => $2))")
            .bind(keys)
            .bind(patience.as_secs_f64()),
    )
    .await
}

pub struct Finished<'a> {
    pub event: &'a Event,
    /// `None` for an event that had taken effect before.
    pub outcome: Option<&'static str>,
    /// Set where no stored object leads from the customer to the event.
    pub customer_id: Option<&'a str>,
    pub twin_event_id: Option<&'a str>,
}

/// The primary key of `processed_events` is the last line of defence against a second effect.
pub async fn finish(tx: &mut Tx<'_>, finished: &[Finished<'_>]) -> Result<()> {
    if finished.is_empty() {
        return Ok(());
    }
    let update = query(
        "WITH finished AS (
             UPDATE tallyhook.events e SET status = 'processed', last_error = NULL,
                 outcome = coalesce(f.outcome, e.outcome),
                 attempts = greatest(e.attempts, 1),
                 customer_id = coalesce(f.customer_id, e.customer_id),
                 processed_at = CASE WHEN f.outcome IS NULL THEN coalesce(e.processed_at, now()) ELSE clock_timestamp() END
             FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[]) AS f(id, outcome, customer_id, twin_event_id),
                 LATERAL (SELECT ctid FROM tallyhook.events WHERE id = f.id OFFSET 0) found
             WHERE e.ctid = found.ctid
             RETURNING e.source, e.event_id, e.processed_at, f.outcome, f.twin_event_id
         )
         INSERT INTO tallyhook.processed_events (source, event_id, processed_at, twin_event_id)
         SELECT source, event_id, processed_at, twin_event_id FROM finished WHERE outcome IS NOT NULL",
    )
    .bind(column(finished, |f| f.event.id))
    .bind(column(finished, |f| f.outcome))
    .bind(column(finished, |f| f.customer_id))
    .bind(column(finished, |f| f.twin_event_id));
    tx.execute(update).await.map(drop)
}

/// Hands locked events to the workers that take one at a time.
pub async fn set_apart(tx: &mut Tx<'_>, ids: &[i64]) -> Result<()> {
    if !ids.is_empty() {
        let update = query(
            "UPDATE tallyhook.events SET alone = true, next_attempt_at = now() WHERE id = ANY ($1)",
        );
        tx.execute(update.bind(ids)).await?;
    }
    Ok(())
}

/// The same, for a batch whose transaction failed. None of its events is charged an attempt.
pub async fn split_batch(pool: &Pool, ids: &[i64]) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.events SET alone = true, next_attempt_at = now() WHERE id = ANY ($1) AND status || '' = 'pending'",
    );
    pool.execute(update.bind(ids)).await.map(drop)
}

/// How many of a source's events, up to an id, have yet to be tried, and the id of the newest.
pub async fn untried(pool: &Pool, source: &str, up_to: i64) -> Result<(i64, i64)> {
    let count = query(
        "SELECT count(*), coalesce(max(id + 0), 0) FROM tallyhook.events
         WHERE status = 'pending' AND source = $1 AND last_error IS NULL AND id + 0 <= $2",
    );
    Ok(pool.rows(count.bind(source).bind(up_to)).await?.pop().unwrap_or_default())
}
