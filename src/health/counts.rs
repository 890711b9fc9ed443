//! The counts behind `health`, `activity`, `rejections` and the alerts.

use serde::Serialize;
use sqlx::query;

use crate::db::locks::{self, Lock};
use crate::db::{Pool, Result};

#[derive(Serialize)]
pub struct Count<'a> {
    pub source: &'a str,
    /// A measure of `activity`, a reason of `rejections`, or the mode `live` or `test`.
    pub what: &'a str,
    pub rejected: bool,
    pub is_credible: bool,
    pub lag_seconds: f64,
    pub count: i64,
    /// Since the last of them.
    pub seconds_ago: f64,
}

pub async fn add(pool: &Pool, counts: &[Count<'_>]) -> Result<()> {
    let mut tx = pool.begin().await?;
    let upsert = "WITH counts AS (
             SELECT source, what, rejected, lag_seconds, sum(count) AS count, sum(count) FILTER (WHERE is_credible) AS credible,
                 now() - make_interval(secs => min(seconds_ago)) AS last_at
             FROM jsonb_to_recordset($1)
                 AS c(source text, what text, rejected boolean, is_credible boolean, lag_seconds float8, count bigint, seconds_ago float8)
             GROUP BY 1, 2, 3, 4
         ), activity AS (
             INSERT INTO tallyhook.activity AS a
             SELECT date_trunc('minute', now()), source, what, make_interval(secs => lag_seconds), count
             FROM counts WHERE what IN ('received', 'processed', 'failed') AND NOT rejected ORDER BY 2, 3, 4
             ON CONFLICT (minute, source, measure, lag) DO UPDATE SET count = a.count + excluded.count
         ), tallies AS (
             INSERT INTO tallyhook.tallies AS t
             SELECT date_trunc('minute', now()), source, what, count FROM counts WHERE rejected OR what IN ('live', 'test')
             ON CONFLICT (minute, source, what) DO UPDATE SET count = t.count + excluded.count
         ), rejections AS (
             INSERT INTO tallyhook.rejections AS r
             SELECT source, what, count, last_at FROM counts WHERE rejected ORDER BY 1, 2
             ON CONFLICT (source, reason) DO UPDATE SET count = r.count + excluded.count, last_at = excluded.last_at
         ), turned_away AS (
             INSERT INTO tallyhook.turned_away AS t
             SELECT source, sum(credible), min(what), now(), max(last_at) FROM counts WHERE credible > 0 GROUP BY 1 ORDER BY 1
             ON CONFLICT (source) DO UPDATE SET reason = excluded.reason, last_at = excluded.last_at, (count, first_at) = (
                 -- The count begins again after a webhook that was accepted, or after a day.
                 SELECT excluded.count + CASE WHEN goes_on THEN t.count ELSE 0 END, CASE WHEN goes_on THEN t.first_at ELSE now() END
                 FROM (SELECT t.last_at > greatest(now() - interval '1 day',
                     (SELECT last_received_at FROM tallyhook.sources WHERE source = t.source))) run(goes_on))
         )
         UPDATE tallyhook.sources s SET last_received_at = least(greatest(s.last_received_at, c.last_at), now())
         FROM counts c WHERE c.source = s.source AND c.what = 'answered'";
    // Replicas take turns, so that their counts cannot deadlock.
    locks::take(&mut tx, Lock::Count).await?;
    tx.execute_for(upsert, counts).await?;
    tx.commit().await
}

pub async fn prune(pool: &Pool) -> Result<()> {
    let delete = query(
        "WITH reads AS (DELETE FROM tallyhook.api_reads WHERE day < current_date - 31),
         tallies AS (DELETE FROM tallyhook.tallies WHERE minute < now() - interval '7 days')
         DELETE FROM tallyhook.activity WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM tallyhook.activity WHERE minute < now() - interval '7 days' LIMIT 5000 FOR UPDATE SKIP LOCKED))",
    );
    pool.execute(delete).await.map(drop)
}
