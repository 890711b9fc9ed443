//! Deliveries, under a fenced lease.

use std::time::Duration;

use sqlx::query;
use sqlx::types::Json;

use super::rows::row;
use super::{Pool, Result};
use crate::billing::message::Message;

const SMALL_BYTES_MAX: i32 = 256 << 10;

row! {
    pub struct Delivery {
        pub id: i64,
        pub lease_id: i64,
        pub attempts: i32,
        /// Without its payload.
        pub head: Json<Message>,
        /// The request's bytes for a relay, and the event's payload otherwise. `None` once erased.
        pub body: Option<Vec<u8>>,
        /// The body was left out, for `read_large_body` to read when there is room.
        pub large: bool,
    }
}

macro_rules! body_of_delivery {
    () => {
        "CASE WHEN $2 THEN tallyhook.raw_body(o.event_row)
             ELSE (SELECT convert_to(payload::text, 'UTF8') FROM tallyhook.events e WHERE e.id = o.event_row) END"
    };
}

pub(super) const CLAIM: &str = concat!(
    "WITH due AS (
         SELECT id, tallyhook.is_behind(id, subject, NULL, $1) FROM (
             SELECT id, subject FROM tallyhook.outbox
             WHERE status = 'pending' AND destination = $1 AND next_attempt_at <= now()
             ORDER BY next_attempt_at, id LIMIT $3 FOR UPDATE SKIP LOCKED) locked
     ), held AS (
         UPDATE tallyhook.outbox SET (last_error, next_attempt_at) = (SELECT * FROM tallyhook.held_back(created_at))
         WHERE id = ANY (ARRAY(SELECT id FROM due WHERE is_behind))
     ), o AS (
         UPDATE tallyhook.outbox SET attempts = attempts + 1, lease_id = $5,
             next_attempt_at = now() + make_interval(secs => $4)
         WHERE id = ANY (ARRAY(SELECT id FROM due WHERE NOT is_behind))
         RETURNING *
     )
     SELECT id, lease_id, attempts, (
             SELECT tallyhook.head_for(head, m.event_row, even_if_overtaken) AS head
             FROM tallyhook.stored_messages m WHERE m.id = o.message_id),
         CASE WHEN length(bytes) <= $6 THEN bytes END AS body, coalesce(length(bytes) > $6, false) AS large
     FROM o, LATERAL (SELECT ",
    body_of_delivery!(),
    " AS bytes OFFSET 0) b"
);

pub async fn claim(
    pool: &Pool,
    destination: &str,
    raw: bool,
    count: usize,
    lease: Duration,
) -> Result<Vec<Delivery>> {
    let update =
        query(CLAIM).bind(destination).bind(raw).bind(count as i64).bind(lease.as_secs_f64());
    pool.rows(update.bind(fastrand::i64(..)).bind(SMALL_BYTES_MAX)).await
}

/// Renews the lease, and reads the body that `claim` left out. Returns false if the lease was lost.
pub async fn read_large_body(
    pool: &Pool,
    delivery: &mut Delivery,
    raw: bool,
    lease: Duration,
) -> Result<bool> {
    let update = query(concat!(
        "UPDATE tallyhook.outbox o SET next_attempt_at = now() + make_interval(secs => $4)
         WHERE id = $1 AND lease_id = $3 RETURNING ",
        body_of_delivery!()
    ));
    let update =
        update.bind(delivery.id).bind(raw).bind(delivery.lease_id).bind(lease.as_secs_f64());
    Ok(pool.value(update).await?.map(|body| delivery.body = body).is_some())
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
pub async fn heartbeat(pool: &Pool, destinations: &[&str]) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.destinations SELECT unnest($1::text[]), now() ORDER BY 1
         ON CONFLICT (destination) DO UPDATE SET attended_at = excluded.attended_at",
    );
    pool.execute(upsert.bind(destinations)).await.map(drop)
}
