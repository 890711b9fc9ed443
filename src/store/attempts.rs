//! The books of work that runs alone. An attempt is charged before it starts, so that one which
//! kills its connection or its process still counts.

use std::time::Duration;

use sqlx::{FromRow, query};

use super::{Pool, Result, Tx};
use crate::billing::Timestamp;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Event,
    /// A message that waited for a paused handler.
    Held,
}

#[derive(FromRow)]
pub struct Charge {
    /// Of the event, or of the outbox row.
    pub id: i64,
    pub attempts: i32,
    pub source: String,
    pub event_id: String,
    pub due_at: Timestamp,
    /// Its last attempt was never heard of again, and it has no more.
    pub exhausted: bool,
}

pub struct Terms<'a> {
    pub sources: &'a [&'a str],
    pub floor: Option<Timestamp>,
    pub attempts_max: u32,
    /// How long others leave it be, should this worker vanish in a first attempt or a later one.
    pub first_lease: Duration,
    pub later_lease: Duration,
}

const CHARGE_EVENT: &str = "
    UPDATE tallyhook.events e SET attempts = e.attempts + (e.attempts < $3)::int,
        next_attempt_at = now() + make_interval(secs => CASE WHEN e.attempts = 0 AND $3 > 1 THEN $4 ELSE $5 END)
    FROM (
        SELECT id, attempts, next_attempt_at FROM tallyhook.events due
        WHERE status = 'pending' AND alone AND source = ANY ($1)
            AND next_attempt_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now()
            -- An object's events take turns, until one of them fails. Unlike `=`, BETWEEN leaves
            -- `events_in_line` as the only index that gives this order.
            AND id <= coalesce((
                SELECT id FROM tallyhook.events
                WHERE status = 'pending' AND alone AND last_error IS NULL
                    AND object_id BETWEEN due.object_id AND due.object_id AND source = due.source
                ORDER BY object_id, id LIMIT 1), id)
        ORDER BY next_attempt_at, id LIMIT 1 FOR UPDATE SKIP LOCKED
    ) due
    WHERE e.id = due.id
    RETURNING e.id, e.attempts, e.source, e.event_id, due.next_attempt_at AS due_at, due.attempts >= $3 AS exhausted";

const CHARGE_HELD: &str = "
    UPDATE tallyhook.outbox o SET attempts = o.attempts + (o.attempts < $3)::int,
        next_attempt_at = now() + make_interval(secs => CASE WHEN o.attempts = 0 AND $3 > 1 THEN $4 ELSE $5 END)
    FROM (
        SELECT due.* FROM tallyhook.handlers h, LATERAL (
            SELECT id, attempts, next_attempt_at, event_row FROM tallyhook.outbox
            WHERE status = 'pending' AND handler = h.name
                AND next_attempt_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now()
            ORDER BY next_attempt_at, id LIMIT 1 FOR UPDATE SKIP LOCKED
        ) due
        WHERE NOT h.paused AND $1::text[] IS NOT NULL ORDER BY due.next_attempt_at LIMIT 1
    ) due, LATERAL (SELECT source, event_id FROM tallyhook.events WHERE id = due.event_row OFFSET 0) e
    WHERE o.id = due.id
    RETURNING o.id, o.attempts, e.source, e.event_id, due.next_attempt_at AS due_at, due.attempts >= $3 AS exhausted";

/// Charges an attempt to the next piece of work that is due.
pub async fn charge(tx: &mut Tx<'_>, work: Work, terms: &Terms<'_>) -> Result<Option<Charge>> {
    let update = query(if work == Work::Event { CHARGE_EVENT } else { CHARGE_HELD })
        .bind(terms.sources)
        .bind(terms.floor)
        .bind(terms.attempts_max as i32)
        .bind(terms.first_lease.as_secs_f64())
        .bind(terms.later_lease.as_secs_f64());
    Ok(tx.rows(update).await?.pop())
}

/// Takes back an attempt that failed through no fault of the work.
pub async fn refund(pool: &Pool, work: Work, charge: &Charge, delay: Duration) -> Result<()> {
    macro_rules! refund_in {
        ($table:literal) => {
            concat!(
                "UPDATE ",
                $table,
                " SET attempts = attempts - 1, next_attempt_at = now() + make_interval(secs => $3)
                 WHERE id = $1 AND status || '' = 'pending' AND attempts = $2"
            )
        };
    }
    let update = query(if work == Work::Event {
        refund_in!("tallyhook.events")
    } else {
        refund_in!("tallyhook.outbox")
    });
    pool.execute(update.bind(charge.id).bind(charge.attempts).bind(delay.as_secs_f64()))
        .await
        .map(drop)
}

pub struct Failure {
    pub error: String,
    pub handler: Option<String>,
    /// `None` makes it a dead letter.
    pub retry_in: Option<Duration>,
}

/// Returns false if another worker has taken over.
pub async fn fail_event(tx: &mut Tx<'_>, charge: &Charge, failure: &Failure) -> Result<bool> {
    let update = query(
        "WITH failed AS (
             UPDATE tallyhook.events SET last_error = $3,
                 status = CASE WHEN $5::float8 IS NULL THEN 'dead' ELSE 'pending' END,
                 next_attempt_at = now() + make_interval(secs => coalesce($5, 0))
             WHERE id = $1 AND status || '' = 'pending' AND attempts = $2
             RETURNING id, source, event_id, type, attempts, status
         ), buried AS (
             INSERT INTO tallyhook.dead_letters (source, event_id, type, handler, attempts, last_error, event_row)
             SELECT source, event_id, type, $4, attempts, $3, id FROM failed WHERE status = 'dead'
             ON CONFLICT (event_row) WHERE outbox_id IS NULL
             DO UPDATE SET handler = excluded.handler, attempts = excluded.attempts, last_error = excluded.last_error
         )
         SELECT EXISTS (SELECT FROM failed)",
    );
    let update =
        update.bind(charge.id).bind(charge.attempts).bind(&failure.error).bind(&failure.handler);
    tx.value(update.bind(failure.retry_in.map(|delay| delay.as_secs_f64()))).await
}

/// The same for a row of the outbox. A delivery is fenced by its lease as well.
pub async fn fail_outbox(
    tx: &mut Tx<'_>,
    id: i64,
    attempts: i32,
    lease_id: Option<i64>,
    failure: &Failure,
) -> Result<bool> {
    let update = query(
        "WITH failed AS (
             UPDATE tallyhook.outbox SET last_error = $4, lease_id = NULL,
                 status = CASE WHEN $5::float8 IS NULL THEN 'dead' ELSE 'pending' END,
                 next_attempt_at = now() + make_interval(secs => coalesce($5, 0))
             WHERE id = $1 AND status || '' = 'pending' AND attempts = $2 AND lease_id IS NOT DISTINCT FROM $3
             RETURNING *
         ), buried AS (
             INSERT INTO tallyhook.dead_letters
                 (source, event_id, type, handler, destination, attempts, last_error, event_row, outbox_id)
             SELECT e.source, e.event_id, m.type, f.handler, f.destination, f.attempts, $4, f.event_row, f.id
             FROM failed f
             JOIN tallyhook.events e ON e.id = f.event_row
             JOIN tallyhook.stored_messages m ON m.id = f.message_id
             WHERE f.status = 'dead'
             ON CONFLICT (outbox_id) DO NOTHING
         )
         SELECT EXISTS (SELECT FROM failed)",
    );
    let update = update.bind(id).bind(attempts).bind(lease_id).bind(&failure.error);
    tx.value(update.bind(failure.retry_in.map(|delay| delay.as_secs_f64()))).await
}
