//! The reconciler's lease, cursors and work lists.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use sqlx::query;
use sqlx::types::Json;

use crate::billing::{Key, Timestamp};
use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};
use crate::http::api_client::Reads;

pub const LEASE: Duration = Duration::from_secs(10);

row! {
    pub struct Lease {
        pub source: String,
        pub lease_id: i64,
        pub since: Timestamp,
        /// By the database's clock.
        pub taken_at: Timestamp,
    }
}

/// Takes the lease if it is free and no pass has ended within `rest`. A time in the future was written
/// under a wrong clock, and counts for nothing.
pub async fn take_lease(pool: &Pool, source: &str, rest: Duration) -> Result<Option<Lease>> {
    let update = query(
        "UPDATE tallyhook.sources SET lease_id = $2, lease_until = now() + make_interval(secs => $3)
         WHERE source = $1 AND (lease_until BETWEEN now() AND now() + interval '1 minute') IS NOT TRUE
             AND (reconcile_tried_at > now() - make_interval(secs => $4) AND reconcile_tried_at < now() + interval '1 minute') IS NOT TRUE
         RETURNING source, lease_id, since, now() AS taken_at",
    );
    let update = update
        .bind(source)
        .bind(fastrand::i64(..))
        .bind(LEASE.as_secs_f64())
        .bind(rest.as_secs_f64());
    Ok(pool.rows(update).await?.pop())
}

/// Extends the lease, and returns false if it was lost. In a transaction, it fences the rest.
pub async fn renew(tx: &mut Tx<'_>, lease: &Lease) -> Result<bool> {
    let update = query(
        "UPDATE tallyhook.sources SET lease_until = now() + make_interval(secs => $3) WHERE source = $1 AND lease_id = $2",
    );
    Ok(tx
        .execute(update.bind(&lease.source).bind(lease.lease_id).bind(LEASE.as_secs_f64()))
        .await?
        == 1)
}

/// How a pass of both sweeps ended.
pub struct Verdict<'a> {
    pub succeeded: bool,
    pub remark: Option<&'a str>,
}

pub async fn release(
    pool: &Pool,
    lease: &Lease,
    reads: Reads,
    verdict: Option<Verdict<'_>>,
) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.sources SET lease_id = NULL, lease_until = NULL,
             reconcile_tried_at = CASE WHEN $3::boolean IS NULL THEN reconcile_tried_at ELSE now() END,
             failing_since = CASE WHEN reconcile_error IS NULL THEN now() ELSE failing_since END,
             reconcile_error = CASE WHEN $3 IS NULL THEN reconcile_error ELSE $4 END,
             last_reconciled_at = CASE WHEN $3 THEN now() ELSE last_reconciled_at END
         WHERE source = $1 AND lease_id = $2",
    );
    let update = update
        .bind(&lease.source)
        .bind(lease.lease_id)
        .bind(verdict.as_ref().map(|verdict| verdict.succeeded));
    let mut tx = pool.begin().await?;
    tx.execute(update.bind(verdict.and_then(|verdict| verdict.remark))).await?;
    count_reads(&mut tx, &lease.source, reads).await?;
    tx.commit().await
}

/// Ends the back-off of a source's accounts and fetches.
pub async fn skip_back_off(pool: &Pool, source: &str) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.accounts SET gone_at = NULL WHERE source = $1 AND gone_at IS NOT NULL",
    );
    pool.execute(update.bind(source)).await?;
    hurry_fetches(pool, source).await
}

pub async fn hurry_fetches(pool: &Pool, source: &str) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.fetches SET due_at = now() WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM tallyhook.fetches WHERE source = $1 AND last_error IS NOT NULL FOR UPDATE SKIP LOCKED))",
    );
    pool.execute(update.bind(source)).await.map(drop)
}

/// Raises the alert `gap`, unless a backfill has begun since `to`.
pub async fn note_gap(
    pool: &Pool,
    key: SweepKey<'_>,
    from: Timestamp,
    to: Timestamp,
) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.gaps AS g VALUES ($1, $2, tstzrange($3, $4)) ON CONFLICT (source, account) DO UPDATE
         SET missed = CASE WHEN upper(g.missed) > coalesce(g.backfilled_at, '-infinity')
             THEN range_merge(g.missed, excluded.missed) ELSE excluded.missed END",
    );
    pool.execute(upsert.bind(key.source).bind(key.account).bind(from).bind(to)).await.map(drop)
}

/// For a backfill that has read every list.
pub async fn close_gaps(tx: &mut Tx<'_>, key: SweepKey<'_>, started_at: Timestamp) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.gaps VALUES ($1, $2, NULL, $3) ON CONFLICT (source, account) DO UPDATE SET backfilled_at = $3",
    );
    tx.execute(upsert.bind(key.source).bind(key.account).bind(started_at)).await.map(drop)
}

/// Which of these objects were fetched into a dead letter that is still open, and that keeps their
/// rows `uncertain`.
pub async fn fetched_in_vain(tx: &mut Tx<'_>, source: &str, ids: &[String]) -> Result<Vec<String>> {
    let select = query(
        "SELECT ARRAY(SELECT object_id FROM tallyhook.events e
         WHERE object_id = ANY ($2) AND source = $1 AND status = 'dead' AND origin = 'fetched' AND occurred_at >= ALL (
             SELECT as_of FROM tallyhook.stored_objects o WHERE o.id = e.object_id AND o.source = e.source))",
    );
    tx.value(select.bind(source).bind(ids)).await
}

#[derive(Clone, Copy)]
pub enum Sweep {
    Events,
    Objects,
    Backfill,
    Balance,
}

impl Sweep {
    fn as_str(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Objects => "objects",
            Self::Backfill => "backfill",
            Self::Balance => "balance",
        }
    }
}

/// One sweep of one account.
#[derive(Clone, Copy)]
pub struct SweepKey<'a> {
    pub source: &'a str,
    pub account: &'a str,
    pub sweep: Sweep,
}

pub async fn cursor<T: DeserializeOwned + Default + 'static>(
    pool: &Pool,
    key: SweepKey<'_>,
) -> Result<T> {
    let select = query(
        "SELECT cursor FROM tallyhook.sweeps WHERE source = $1 AND account = $2 AND sweep = $3",
    );
    Ok(pool
        .documents(select.bind(key.source).bind(key.account).bind(key.sweep.as_str()))
        .await?
        .pop()
        .unwrap_or_default())
}

pub async fn save_cursor(tx: &mut Tx<'_>, key: SweepKey<'_>, cursor: &Value) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.sweeps VALUES ($1, $2, $3, $4)
         ON CONFLICT (source, account, sweep) DO UPDATE SET cursor = excluded.cursor",
    );
    tx.execute(
        upsert.bind(key.source).bind(key.account).bind(key.sweep.as_str()).bind(Json(cursor)),
    )
    .await
    .map(drop)
}

/// Lets the next backfill start afresh for the accounts that this one finished.
pub async fn forget_finished_backfills(pool: &Pool, source: &str) -> Result<()> {
    let delete = query(
        "DELETE FROM tallyhook.sweeps WHERE source = $1 AND sweep = 'backfill' AND (cursor ->> 'finished')::boolean",
    );
    pool.execute(delete.bind(source)).await.map(drop)
}

/// The two reasons for which an object sweep must see an object.
#[derive(Clone, Copy)]
pub enum Concern {
    /// It may still change by itself, or its row is ambiguous.
    Open,
    /// An event about it could not be applied.
    Doubted,
}

pub const LIST_OPEN: &str = "
    WITH page AS (
        SELECT source, account, id, kind, livemode, state ? 'deleted' AS deleted FROM tallyhook.stored_objects
        WHERE source = $1 AND account = $2 AND id > $3 AND (NOT settled OR undecided)
        ORDER BY id FETCH FIRST $4 ROWS WITH TIES
    ), listed AS (
        INSERT INTO tallyhook.unchecked SELECT source, account, id, kind, livemode FROM page WHERE NOT deleted
        ON CONFLICT DO NOTHING
    )
    SELECT max(id) FROM page";

const LIST_DOUBTED: &str = "
    WITH page AS (
        SELECT DISTINCT object_id FROM (
            SELECT object_id FROM tallyhook.doubts WHERE source = $1 AND object_id > $3 ORDER BY 1 LIMIT $4) d
    ), listed AS (
        INSERT INTO tallyhook.unchecked SELECT $1, $2, id, kind, livemode FROM tallyhook.object_columns
        WHERE id = ANY (ARRAY(TABLE page)) AND source = $1 AND coalesce(account, '') = $2 AND uncertain AND NOT deleted
        ON CONFLICT DO NOTHING
    )
    SELECT max(object_id) FROM page";

/// Adds to the sweep's list about `count` objects from after an id. Returns the last id that it
/// looked at, unless there were no more.
pub async fn extend_list(
    tx: &mut Tx<'_>,
    key: SweepKey<'_>,
    concern: Concern,
    after: &str,
    count: i64,
) -> Result<Option<String>> {
    let insert = query(match concern {
        Concern::Open => LIST_OPEN,
        Concern::Doubted => LIST_DOUBTED,
    });
    tx.value(insert.bind(key.source).bind(key.account).bind(after).bind(count)).await
}

/// Objects on the sweep's list, in the order of their ids.
pub async fn next_listed(
    pool: &Pool,
    key: SweepKey<'_>,
    after: &str,
    count: i64,
) -> Result<Vec<Key>> {
    let select = query(
        "SELECT to_json(u) FROM tallyhook.unchecked u WHERE source = $1 AND account = $2 AND id > $3 ORDER BY id LIMIT $4",
    );
    pool.documents(select.bind(key.source).bind(key.account).bind(after).bind(count)).await
}

pub async fn check_off(tx: &mut Tx<'_>, key: SweepKey<'_>, ids: &[String]) -> Result<()> {
    let delete = query(
        "DELETE FROM tallyhook.unchecked WHERE source = $1 AND account = $2 AND id = ANY ($3)",
    );
    tx.execute(delete.bind(key.source).bind(key.account).bind(ids)).await.map(drop)
}

pub async fn count_reads(tx: &mut Tx<'_>, source: &str, reads: Reads) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.api_reads AS r SELECT $1, current_date, $2, $3 WHERE $2 + $3 > 0
         ON CONFLICT (source, day) DO UPDATE
         SET reads = r.reads + excluded.reads, connected_reads = r.connected_reads + excluded.connected_reads",
    );
    tx.execute(upsert.bind(source).bind(reads.own).bind(reads.connected)).await.map(drop)
}

/// Our API reads and the payments of the last 30 days, in the own account or in connected ones.
pub async fn usage(pool: &Pool, source: &str, connected: bool) -> Result<(i64, i64)> {
    let select = query(
        "SELECT (SELECT coalesce(sum(CASE WHEN $2 THEN connected_reads ELSE reads END), 0)::bigint
                 FROM tallyhook.api_reads WHERE source = $1 AND day >= current_date - 30),
             (SELECT count(*) FROM (
                 SELECT FROM tallyhook.ledger
                 WHERE effective_at > now() - interval '30 days' AND source = $1 AND kind = 'payment' AND amount > 0
                     AND (account IS NOT NULL) = $2
                 LIMIT 10000) recent)",
    );
    Ok(pool.rows(select.bind(source).bind(connected)).await?.pop().unwrap_or_default())
}
