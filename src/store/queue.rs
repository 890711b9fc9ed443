//! Claiming pending events, and sorting them into lanes.

use std::collections::HashSet;

use serde::Serialize;
use sqlx::{FromRow, Row, query};

use super::events::{Event, event_columns};
use super::rows::{column, row};
use super::{Pool, Result, Tx};
use crate::billing::Timestamp;

row! {
    /// An event that is due, and locked by this transaction.
    pub struct Due {
        pub id: i64,
        pub source: String,
        pub event_id: String,
        pub object_id: Option<String>,
        pub attempts: i32,
        pub due_at: Timestamp,
        /// The event before it in its object's line, which must be applied first.
        pub ahead: Option<i64>,
    }
}

macro_rules! with_line {
    ($claim:literal) => {
        concat!(
            "SELECT e.*, next_attempt_at AS due_at, (
                 SELECT u.id FROM tallyhook.lined_up u
                 WHERE u.object_id = e.object_id AND u.source = e.source AND u.id < e.id AND NOT e.retrying
                 ORDER BY u.id DESC LIMIT 1
             ) AS ahead FROM (",
            $claim,
            " AND source = ANY ($1) AND next_attempt_at BETWEEN coalesce($2, '-infinity'::timestamptz) AND now()
             ORDER BY next_attempt_at, id LIMIT $3 FOR UPDATE SKIP LOCKED) e"
        )
    };
}

/// An event that has another ahead of it may have to wait, so its payload is not sent yet.
pub(super) const CLAIM_BATCH: &str = concat!(
    "SELECT id, source, event_id, object_id, attempts, due_at, ahead, CASE WHEN ahead IS NULL AND $4 THEN payload::text END AS payload,
         ahead IS NULL AND (
             SELECT u.id FROM tallyhook.lined_up u
             WHERE u.object_id = e.object_id AND u.source = e.source AND u.id > e.id ORDER BY u.id LIMIT 1
         ) IS NULL AS is_only, ",
    event_columns!(),
    " FROM (",
    with_line!("SELECT *, last_error IS NOT NULL AS retrying FROM tallyhook.events WHERE status = 'pending' AND NOT alone"),
    " OFFSET 0) e"
);
pub(super) const CLAIM_ISOLATED: &str =
    with_line!("SELECT * FROM tallyhook.isolated WHERE lane = $4 AND retrying = $5");

/// Which due events a claim looks at.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub sources: &'a [&'a str],
    pub scan_start: Option<Timestamp>,
    pub size: usize,
}

#[derive(Default)]
pub struct Batch {
    pub due: Vec<Due>,
    /// Those that are the first of their lines, in full, if they were asked for.
    pub heads: Vec<Event>,
    /// The ids of those that are the only ones in their lines.
    pub without_followers: HashSet<i64>,
}

/// Locks the oldest due events that may share a transaction.
pub async fn claim_batch(tx: &mut Tx<'_>, window: Window<'_>, reads_heads: bool) -> Result<Batch> {
    let select =
        query(CLAIM_BATCH).bind(window.sources).bind(window.scan_start).bind(window.size as i64);
    let mut batch = Batch::default();
    for row in tx.fetch(select.bind(reads_heads)).await? {
        let due = Due::from_row(&row)?;
        if reads_heads && due.ahead.is_none() {
            batch.heads.push(Event::from_row(&row)?);
        }
        batch.without_followers.extend(row.try_get::<bool, _>("is_only")?.then_some(due.id));
        batch.due.push(due);
    }
    Ok(batch)
}

/// Locks the oldest due events of one lane.
pub async fn claim_isolated(
    tx: &mut Tx<'_>,
    window: Window<'_>,
    lane: &[String],
    retrying: bool,
) -> Result<Vec<Due>> {
    let select =
        query(CLAIM_ISOLATED).bind(window.sources).bind(window.scan_start).bind(window.size as i64);
    tx.rows(select.bind(lane).bind(retrying)).await
}

row! {
    pub struct DueLane {
        pub lane: Vec<String>,
        pub retrying: bool,
        /// Of its oldest event.
        pub due_at: Timestamp,
    }
}

/// Steps from each lane's first index entry to the next lane's, so a long lane costs no more.
pub(super) const DUE_LANES: &str = "
    WITH RECURSIVE lanes AS (
        (SELECT lane, retrying, next_attempt_at FROM tallyhook.isolated ORDER BY 1, 2, 3 LIMIT 1)
        UNION ALL
        SELECT next.* FROM lanes, LATERAL (
            SELECT lane, retrying, next_attempt_at FROM tallyhook.isolated i
            WHERE (i.lane, i.retrying) > (lanes.lane, lanes.retrying) ORDER BY 1, 2, 3 LIMIT 1
        ) next
    )
    SELECT lane, retrying, next_attempt_at AS due_at FROM lanes WHERE next_attempt_at <= now()";

pub async fn due_lanes(tx: &mut Tx<'_>) -> Result<Vec<DueLane>> {
    tx.rows(query(DUE_LANES)).await
}

#[derive(Serialize)]
pub struct Isolation {
    pub id: i64,
    pub lane: Vec<String>,
}

/// Gives each of these events a transaction to itself. It costs none of them an attempt.
pub async fn isolate(tx: &mut Tx<'_>, events: &[Isolation]) -> Result<()> {
    let update = "UPDATE tallyhook.events e SET alone = true, lane = i.lane, next_attempt_at = clock_timestamp()
         FROM jsonb_to_recordset($1) AS i(id bigint, lane text[]), LATERAL (
             SELECT ctid FROM tallyhook.events WHERE id = i.id AND status || '' = 'pending' FOR UPDATE SKIP LOCKED
         ) found
         WHERE e.ctid = found.ctid";
    tx.execute_for(update, events).await
}

const REJOINED_FOLLOWERS_MAX: i64 = 384;

/// Hands these locked events, and some of those in line behind them, back to the batches. It does
/// nothing unless there are at least `count_min`, and returns how many there were.
pub async fn rejoin(tx: &mut Tx<'_>, due: &[Due], count_min: usize) -> Result<u64> {
    let update = query(
        "WITH wanted AS (
             SELECT unnest($1::bigint[]) AS id
             UNION
             (SELECT behind.id FROM unnest($1, $2::text[], $3::text[]) head(id, source, object_id), LATERAL (
                  SELECT id FROM tallyhook.lined_up u
                  WHERE u.object_id = head.object_id AND u.source = head.source AND u.id > head.id ORDER BY u.id LIMIT $5
              ) behind LIMIT $5)
         ), free AS (
             SELECT e.ctid AS location FROM wanted, LATERAL (
                 SELECT ctid FROM tallyhook.events
                 WHERE id = wanted.id AND alone AND attempts = 0 AND NOT tallyhook.must_isolate(payload::text)
                 FOR UPDATE SKIP LOCKED
             ) e
         )
         UPDATE tallyhook.events SET alone = false, next_attempt_at = greatest(next_attempt_at, clock_timestamp())
         WHERE ctid = ANY (ARRAY(TABLE free)) AND (SELECT count(*) FROM free) >= $4",
    )
    .bind(column(due, |one| one.id))
    .bind(column(due, |one| one.source.as_str()))
    .bind(column(due, |one| one.object_id.as_deref()));
    tx.execute(update.bind(count_min as i64).bind(REJOINED_FOLLOWERS_MAX)).await
}

/// How many of a source's events, up to an id, have yet to be tried, and the id of the newest.
pub async fn untried(pool: &Pool, source: &str, up_to: i64) -> Result<(i64, i64)> {
    let count = query(
        "SELECT count(*), coalesce(max(id + 0), 0) FROM tallyhook.events
         WHERE status = 'pending' AND source = $1 AND last_error IS NULL AND id + 0 <= $2",
    );
    Ok(pool.rows(count.bind(source).bind(up_to)).await?.pop().unwrap_or_default())
}
