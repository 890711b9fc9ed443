//! Deliveries, under a fenced lease.

use std::time::Duration;

use sqlx::types::Json;
use sqlx::{FromRow, query};

use super::{Pool, Result};
use crate::billing::message::Message;

#[derive(FromRow)]
pub struct Delivery {
    pub id: i64,
    pub lease_id: i64,
    pub attempts: i32,
    /// Without its payload.
    pub head: Json<Message>,
    /// The request's bytes for a relay, and the event's payload otherwise. `None` once erased.
    pub body: Option<Vec<u8>>,
}

pub async fn claim(
    pool: &Pool,
    destination: &str,
    raw: bool,
    count: usize,
    lease: Duration,
) -> Result<Vec<Delivery>> {
    let update = query(
        "UPDATE tallyhook.outbox o SET attempts = attempts + 1, lease_id = $5,
             next_attempt_at = now() + make_interval(secs => $4)
         WHERE id = ANY (ARRAY(
             SELECT id FROM tallyhook.outbox
             WHERE status = 'pending' AND destination = $1 AND next_attempt_at <= now()
             ORDER BY next_attempt_at, id LIMIT $3 FOR UPDATE SKIP LOCKED))
         RETURNING id, lease_id, attempts,
             (SELECT head FROM tallyhook.stored_messages m WHERE m.id = o.message_id) AS head,
             CASE WHEN $2 THEN tallyhook.raw_body(event_row)
                 ELSE (SELECT convert_to(payload::text, 'UTF8') FROM tallyhook.events e WHERE e.id = o.event_row)
             END AS body",
    );
    let update = update.bind(destination).bind(raw).bind(count as i64).bind(lease.as_secs_f64());
    pool.rows(update.bind(fastrand::i64(..))).await
}

/// Matching the lease keeps a stalled sender from overwriting its successor's result.
pub async fn delivered(pool: &Pool, delivery: &Delivery) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.outbox SET status = 'delivered', delivered_at = now(), last_error = NULL, lease_id = NULL
         WHERE id = $1 AND lease_id = $2",
    );
    pool.execute(update.bind(delivery.id).bind(delivery.lease_id)).await.map(drop)
}

/// Says that this replica sends to these destinations. Deliveries to others say why they wait.
pub async fn attend(pool: &Pool, destinations: &[&str]) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.destinations SELECT unnest($1::text[]), now() ORDER BY 1
         ON CONFLICT (destination) DO UPDATE SET attended_at = excluded.attended_at",
    );
    pool.execute(upsert.bind(destinations)).await.map(drop)
}
