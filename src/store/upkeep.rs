//! Counters and retention.

use std::time::Duration;

use serde::Serialize;
use sqlx::query;

use super::{Pool, Result};
use crate::billing::Timestamp;

#[derive(Serialize)]
pub struct Count<'a> {
    pub source: &'a str,
    /// A measure of `activity`, or a reason of `rejections`.
    pub what: &'a str,
    pub rejected: bool,
    pub lag_seconds: f64,
    pub count: i64,
    pub last_at: Timestamp,
}

pub async fn add_counts(pool: &Pool, counts: &[Count<'_>]) -> Result<()> {
    let mut tx = pool.begin().await?;
    let upsert = "WITH counts AS (
             SELECT * FROM jsonb_to_recordset($1)
                 AS c(source text, what text, rejected boolean, lag_seconds float8, count bigint, last_at timestamptz)
         ), activity AS (
             INSERT INTO tallyhook.activity AS a
             SELECT date_trunc('minute', now()), source, what, make_interval(secs => lag_seconds), count
             FROM counts WHERE NOT rejected AND what <> 'answered' ORDER BY 2, 3, 4
             ON CONFLICT (minute, source, measure, lag) DO UPDATE SET count = a.count + excluded.count
         ), rejections AS (
             INSERT INTO tallyhook.rejections AS r
             SELECT source, what, count, last_at FROM counts WHERE rejected ORDER BY 1, 2
             ON CONFLICT (source, reason) DO UPDATE SET count = r.count + excluded.count, last_at = excluded.last_at
         )
         UPDATE tallyhook.sources s SET last_received_at = greatest(s.last_received_at, c.last_at)
         FROM counts c WHERE c.source = s.source AND c.what = 'answered'";
    // Replicas take turns, so that their counts cannot deadlock. The class number spells "talc".
    tx.execute(query("SELECT pg_advisory_xact_lock(1952541795, 0)")).await?;
    tx.execute_for(upsert, counts).await?;
    tx.commit().await
}

pub async fn prune_counts(pool: &Pool) -> Result<()> {
    let delete = query(
        "WITH reads AS (DELETE FROM tallyhook.api_reads WHERE day < current_date - 31)
         DELETE FROM tallyhook.activity WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM tallyhook.activity WHERE minute < now() - interval '7 days' LIMIT 5000 FOR UPDATE SKIP LOCKED))",
    );
    pool.execute(delete).await.map(drop)
}

/// Marks the resolved events that newer state has overtaken, so that `health` can pass over them.
pub async fn mark_overtaken(pool: &Pool) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.events SET overtaken = true WHERE id = ANY (ARRAY(
             SELECT id FROM tallyhook.events e
             WHERE status = 'resolved' AND object_id IS NOT NULL AND NOT overtaken AND occurred_at < (
                 SELECT min(as_of) FROM tallyhook.stored_objects o WHERE o.id = e.object_id AND o.source = e.source)
             LIMIT 10000 FOR UPDATE SKIP LOCKED))",
    );
    pool.execute(update).await.map(drop)
}

/// Drops the payloads and messages of up to `count` finished events received from `after` until
/// `age` ago. Returns how many, and when the last of them was received.
pub async fn prune_payloads(
    pool: &Pool,
    age: Duration,
    after: Option<Timestamp>,
    count: i64,
) -> Result<(i64, Option<Timestamp>)> {
    // Two replicas at once could each leave a shared body to the other. The class spells "talp".
    let select = query(
        "SELECT count(*), max(received_at), tallyhook.drop_payloads(coalesce(array_agg(id), '{}'), false) IS NULL FROM (
             SELECT id, received_at FROM tallyhook.events e
             WHERE status IN ('processed', 'resolved') AND (payload IS NOT NULL OR body_hash IS NOT NULL)
                 AND received_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now() - make_interval(secs => $1)
                 AND NOT EXISTS (
                     SELECT FROM tallyhook.outbox o WHERE o.event_row = e.id AND o.status IN ('pending', 'dead') OFFSET 0)
                 AND (SELECT pg_try_advisory_xact_lock(1952541808, 0))
             ORDER BY received_at LIMIT $3 FOR UPDATE SKIP LOCKED
         ) old",
    );
    Ok(pool
        .rows(select.bind(age.as_secs_f64()).bind(after).bind(count))
        .await?
        .pop()
        .unwrap_or_default())
}
