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
    "WITH o AS (
         UPDATE tallyhook.outbox SET attempts = attempts + 1, lease_id = $5,
             next_attempt_at = now() + make_interval(secs => $4)
         WHERE id = ANY ($3) AND destination || '' = $1
         RETURNING *
     )
     SELECT id, lease_id, attempts, tallyhook.head_for(message_id, is_passed) AS head,
         CASE WHEN length(bytes) <= $6 THEN bytes END AS body, coalesce(length(bytes) > $6, false) AS large
     FROM o, LATERAL (SELECT ",
    body_of_delivery!(),
    " AS bytes OFFSET 0) b"
);

/// A delivery that was answered with a 2xx, by its id and its lease.
pub type Delivered = (i64, i64);

/// Records what was `delivered`, and claims up to `count` more, in one transaction.
pub async fn claim(
    pool: &Pool,
    destination: &str,
    raw: bool,
    delivered: &[Delivered],
    count: usize,
    lease: Duration,
) -> Result<Vec<Delivery>> {
    let mut tx = pool.begin().await?;
    if !delivered.is_empty() {
        // Matching the lease keeps a stalled sender from overwriting its successor's result.
        let update = query(
            "UPDATE tallyhook.outbox SET status = 'delivered', delivered_at = now(), last_error = NULL, lease_id = NULL
             WHERE id = ANY ($1) AND lease_id = ($2::bigint[])[array_position($1, id)]",
        );
        let (ids, leases): (Vec<_>, Vec<_>) = delivered.iter().copied().unzip();
        tx.execute(update.bind(ids).bind(leases)).await?;
    }
    let lock = query("SELECT tallyhook.lock_next('destination', $1, $2)");
    let ids: Vec<i64> = tx.value(lock.bind(destination).bind(count as i32)).await?;
    let mut claimed = Vec::new();
    if !ids.is_empty() {
        let update = query(CLAIM).bind(destination).bind(raw).bind(ids).bind(lease.as_secs_f64());
        claimed = tx.rows(update.bind(fastrand::i64(..)).bind(SMALL_BYTES_MAX)).await?;
    }
    tx.commit().await.map(|()| claimed)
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
