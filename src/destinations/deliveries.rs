//! Deliveries, under a fenced lease.

use std::time::Duration;

use sqlx::query;
use sqlx::types::Json;

use crate::billing::message::Message;
use crate::config::{Destination, Format};
use crate::db::rows::row;
use crate::db::{Pool, Result};
use crate::jobs::{Bookmark, VANISHED};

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
        "CASE WHEN $2 THEN coalesce((SELECT body FROM tallyhook.late_webhooks WHERE event_row = o.event_row), tallyhook.raw_body(o.event_row))
             ELSE (SELECT convert_to(payload::text, 'UTF8') FROM tallyhook.events e WHERE e.id = o.event_row) END"
    };
}

pub const LEASE: &str = concat!(
    "SELECT o.id, o.lease_id, o.attempts, m.head,
         CASE WHEN length(bytes) <= $6 THEN bytes END AS body, coalesce(length(bytes) > $6, false) AS large
     FROM tallyhook.lease_jobs($1, make_interval(secs => $3), $4, $5) o, tallyhook.message_of(o.message_id, o.is_passed) m,
         LATERAL (SELECT ",
    body_of_delivery!(),
    " AS bytes OFFSET 0) b"
);

/// A delivery that was answered with a 2xx, by its id and its lease.
pub type Delivered = (i64, i64);

/// Records what was `delivered`, and leases up to `count` more, in one transaction.
pub async fn claim(
    pool: &Pool,
    destination: &Destination,
    delivered: &[Delivered],
    count: usize,
    lease: Duration,
    bookmark: &mut Bookmark,
) -> Result<Vec<Delivery>> {
    let mut tx = pool.begin().await?;
    if !delivered.is_empty() {
        // Matching the lease keeps a stalled sender from overwriting its successor's result.
        let finish = query(
            "SELECT tallyhook.finish_jobs(ARRAY(
                 SELECT id FROM tallyhook.jobs WHERE id = ANY ($1) AND lease_id = ($2::bigint[])[array_position($1, id)] FOR UPDATE))",
        );
        let (ids, leases): (Vec<_>, Vec<_>) = delivered.iter().copied().unzip();
        tx.execute(finish.bind(ids).bind(leases)).await?;
    }
    let select = query(
        "SELECT * FROM tallyhook.claim_jobs('destination:' || $1, false, $2, false, NULL, $3)",
    );
    let select = select.bind(&destination.name).bind(count as i32).bind(bookmark.take());
    let ids: Vec<i64>;
    (*bookmark, ids) = tx.rows(select).await?.pop().unwrap_or_default();
    let mut claimed = Vec::new();
    if !ids.is_empty() {
        let select = query(LEASE).bind(ids).bind(destination.format == Format::Relay);
        let select =
            select.bind(lease.as_secs_f64()).bind(i64::from(destination.retries.attempts_max));
        claimed = tx.rows(select.bind(VANISHED).bind(SMALL_BYTES_MAX)).await?;
    }
    tx.commit().await.map(|()| claimed)
}

pub async fn renew(pool: &Pool, delivery: &Delivery, lease: Duration) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.jobs SET next_attempt_at = now() + make_interval(secs => $3) WHERE id = $1 AND lease_id = $2",
    );
    let update = update.bind(delivery.id).bind(delivery.lease_id);
    pool.execute(update.bind(lease.as_secs_f64())).await.map(drop)
}

/// Reads the body that `claim` left out. Returns false if the lease was lost.
pub async fn read_large_body(pool: &Pool, delivery: &mut Delivery, raw: bool) -> Result<bool> {
    let select = query(concat!(
        "SELECT ",
        body_of_delivery!(),
        " FROM tallyhook.jobs o WHERE id = $1 AND lease_id = $3"
    ));
    let select = select.bind(delivery.id).bind(raw).bind(delivery.lease_id);
    Ok(pool.value(select).await?.map(|body| delivery.body = body).is_some())
}
