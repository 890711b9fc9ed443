//! Jobs: every message, and each event that cannot be applied in a batch. `jobs.sql` has their one
//! claim, lease and end, and [`runner`] runs those that need a transaction.

mod blame;
pub mod fault;
mod pace;
pub mod runner;

use std::time::Duration;

use serde_json::Value;
use sqlx::query;
use sqlx::types::Json;

use crate::config::RetryPolicy;
use crate::db::rows::row;
use crate::db::{Answer, Merged, Pool, Result, Tx};
use crate::replica::context::Backlog;

/// The error of a job whose lease ran out.
pub const VANISHED: &str = "the process or its connection ended during the last attempt";

/// Where a recipient's last claim began. Only `tallyhook.claim_jobs` reads it.
pub type Bookmark = Option<Json<Value>>;

row! {
    /// Who is running a transaction.
    pub struct Backend {
        pub pid: i32,
        pub transaction: String,
    }
}

row! {
    /// One try at a job, which is on record before it starts.
    pub struct Attempt {
        pub id: i64,
        pub event_row: i64,
        /// It fences off a worker that others have taken over from.
        pub lease_id: i64,
        /// Counting from one.
        pub attempts: i32,
        pub source: String,
        pub event_id: String,
        /// Of its payload.
        pub bytes: i32,
    }
}

/// The runner's claim.
pub struct Claim<'a> {
    pub backlog: &'a Backlog,
    pub count: usize,
    pub sources: &'a [&'a str],
    /// Whether this replica has the recipient, unless it is a SQL handler.
    pub is_here: bool,
}

pub const CLAIM: &str = "
    SELECT bookmark, ids, ARRAY(SELECT event_row FROM tallyhook.jobs WHERE id = ANY (ids) ORDER BY id),
        pg_backend_pid(), coalesce(pg_current_xact_id_if_assigned()::text, '')
    FROM tallyhook.claim_jobs($1, $2, CASE WHEN coalesce((
        SELECT NOT paused FROM tallyhook.handlers WHERE name = substring($1 FROM '^handler:(.*)')), $6) THEN $3 ELSE 0 END, true,
        CASE WHEN EXISTS (SELECT FROM tallyhook.sources WHERE source <> ALL ($4::text[])) THEN $4 END, $5)";

/// Locked jobs, in order, and the event of each.
pub struct Claimed {
    pub ids: Vec<i64>,
    pub event_rows: Vec<i64>,
    pub backend: Backend,
}

async fn claim(tx: &mut Tx<'_>, claim: Claim<'_>, bookmark: &mut Bookmark) -> Result<Claimed> {
    let Claim { backlog, count, sources, is_here } = claim;
    let select = query(CLAIM).bind(&backlog.recipient).bind(backlog.alone).bind(count as i32);
    let mut rows = tx.rows(select.bind(sources).bind(bookmark.take()).bind(is_here)).await?;
    let (moved, mut ids, event_rows, pid, transaction): (_, Vec<i64>, _, _, _) =
        rows.pop().ok_or(sqlx::Error::RowNotFound)?;
    ids.sort_unstable();
    *bookmark = moved;
    Ok(Claimed { ids, event_rows, backend: Backend { pid, transaction } })
}

/// Others leave the job alone for `first` if this is its first attempt, and otherwise for `later`.
/// `None` if its attempts were used up, and it is now a dead letter.
async fn lease(
    tx: &mut Tx<'_>,
    id: i64,
    [first, later]: [Duration; 2],
    attempts_max: u32,
) -> Result<Option<Attempt>> {
    let select = query(
        "SELECT l.id, l.event_row, l.lease_id, l.attempts, coalesce(m.head ->> 'source', e.source, '') AS source,
             coalesce(m.head ->> 'event_id', e.event_id, '') AS event_id,
             CASE WHEN e.alone THEN coalesce(octet_length(e.payload::text), 0) ELSE 0 END AS bytes
         FROM tallyhook.lease_jobs(ARRAY[$1], make_interval(secs => (
             SELECT CASE WHEN attempts = 0 AND $4 > 1 THEN $2 ELSE $3 END FROM tallyhook.jobs WHERE id = $1)), $4, $5) l
         LEFT JOIN tallyhook.events e ON e.id = l.event_row LEFT JOIN tallyhook.stored_messages m ON m.id = l.message_id",
    );
    let select = select.bind(id).bind(first.as_secs_f64()).bind(later.as_secs_f64());
    Ok(tx.rows(select.bind(i64::from(attempts_max)).bind(VANISHED)).await?.pop())
}

/// A first attempt can outlast its lease, and lets go of its lock a moment before it records its
/// failure. So such a job is put off once, for a second. Returns whether this one was.
async fn wait_for_its_worker(tx: &mut Tx<'_>, id: i64) -> Result<bool> {
    let update = query(
        "UPDATE tallyhook.jobs SET last_error = $2, next_attempt_at = now() + interval '1 second'
         WHERE id = $1 AND lease_id IS NOT NULL AND last_error IS NULL",
    );
    Ok(tx.execute(update.bind(id).bind(VANISHED)).await? == 1)
}

/// Locks the job for as long as the attempt runs. `None` if another worker has taken over.
async fn lock(tx: &mut Tx<'_>, attempt: &Attempt) -> Result<Option<Claimed>> {
    let select = query(
        "SELECT pg_backend_pid() AS pid, pg_current_xact_id()::text AS transaction FROM tallyhook.jobs
         WHERE id = $1 AND (status, lease_id) IS NOT DISTINCT FROM ('pending', $2) FOR UPDATE",
    );
    let backend = tx.rows(select.bind(attempt.id).bind(attempt.lease_id)).await?.pop();
    let (ids, event_rows) = (vec![attempt.id], vec![attempt.event_row]);
    Ok(backend.map(|backend| Claimed { ids, event_rows, backend }))
}

/// Ends these locked jobs as done. `next_in_turn` reads the answer.
pub fn finish(merged: &mut Merged, ids: &[i64]) {
    if !ids.is_empty() {
        merged.select("tallyhook.finish_jobs($1) AS next_in_turn").bind(ids);
    }
}

/// Whose jobs were waiting for those that have ended.
pub fn next_in_turn(answer: &Answer) -> Result<Vec<Backlog>> {
    Ok(answer.get("next_in_turn")?.map(|Json(backlogs)| backlogs).unwrap_or_default())
}

/// Takes back an attempt that ended through no fault of the job.
async fn cancel(pool: &Pool, attempt: &Attempt, delay: Duration) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.jobs SET attempts = attempts - 1, lease_id = NULL, last_error = nullif(last_error, $4),
             next_attempt_at = now() + make_interval(secs => $3)
         WHERE id = $1 AND lease_id = $2",
    );
    let update = update.bind(attempt.id).bind(attempt.lease_id);
    pool.execute(update.bind(delay.as_secs_f64()).bind(VANISHED)).await.map(drop)
}

pub struct Failure<'a> {
    pub error: &'a str,
    pub handler: Option<&'a str>,
    /// The least wait before another try. `None` if no other try can succeed.
    pub wait: Option<Duration>,
    pub is_overtaken: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Retry,
    Dead,
    /// Another worker has the job now, so this failure does not count.
    TakenOver,
}

pub async fn fail(
    tx: &mut Tx<'_>,
    (id, lease_id): (i64, i64),
    failure: &Failure<'_>,
    retries: RetryPolicy,
) -> Result<Fate> {
    let select = query(
        "SELECT tallyhook.fail_job(id, $2, $3, wait + greatest(make_interval(secs => $6) - wait, '0'), $4, $5), wait IS NULL
         FROM tallyhook.jobs, tallyhook.back_off(attempts, $7, make_interval(secs => $8), make_interval(secs => $9)) wait
         WHERE id = $1",
    );
    let select = select.bind(id).bind(lease_id).bind(failure.error).bind(failure.handler);
    let select =
        select.bind(failure.is_overtaken).bind(failure.wait.unwrap_or_default().as_secs_f64());
    let attempts_max = failure.wait.map_or(0, |_| i64::from(retries.attempts_max));
    let select = select.bind(attempts_max).bind(retries.base.as_secs_f64());
    Ok(match tx.rows(select.bind(retries.max.as_secs_f64())).await?.pop() {
        Some((true, false)) => Fate::Retry,
        Some((true, true)) => Fate::Dead,
        _ => Fate::TakenOver,
    })
}
