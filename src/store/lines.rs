//! Keeps each object's events in the order in which they were stored.
//!
//! An object's line is its pending events that have not failed, and only the first may be applied.
//! The others are parked out of the claims' way, and each is woken when the one before it leaves.

use std::time::Duration;

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;

use super::events::Place;
use super::queue::Due;
use super::rows::{column, row};
use super::{Answer, Merged, Pool, Result, Tx};

row! {
    pub struct Follower {
        /// The place that it follows, perhaps at a distance.
        pub tail_id: i64,
        pub id: i64,
        /// False if it is isolated, or another transaction has it.
        pub locked: bool,
    }
}

pub(super) const LOCK_FOLLOWERS: &str = "
    SELECT tail.id AS tail_id, next.id, mine.id IS NOT NULL AS locked
    FROM unnest($1::text[], $2::text[], $3::bigint[]) tail(source, object_id, id)
    CROSS JOIN LATERAL (
        SELECT id, location FROM tallyhook.lined_up u
        WHERE u.object_id = tail.object_id AND u.source = tail.source AND u.id > tail.id ORDER BY u.id LIMIT $4
    ) next
    LEFT JOIN LATERAL (
        SELECT id FROM tallyhook.events WHERE ctid = next.location AND NOT alone FOR UPDATE SKIP LOCKED
    ) mine ON true
    LIMIT $4";

/// Up to `count` of the events behind these places, parked or not, in order within each line.
pub async fn lock_followers(
    tx: &mut Tx<'_>,
    tails: &[Place<'_>],
    count: usize,
) -> Result<Vec<Follower>> {
    if tails.is_empty() {
        return Ok(Vec::new());
    }
    let select = query(LOCK_FOLLOWERS)
        .bind(column(tails, |place| place.source))
        .bind(column(tails, |place| place.object_id))
        .bind(column(tails, |place| place.id));
    tx.rows(select.bind(count as i64)).await
}

/// A locked event that must wait its turn.
pub struct Behind {
    pub id: i64,
    /// The event before it, unless this transaction has that one locked too.
    pub ahead: Option<i64>,
}

impl Behind {
    /// Those of the events in hand that are not the first of their lines.
    pub fn among(due: &[Due]) -> impl Iterator<Item = Self> {
        let elsewhere = |ahead: &i64| !due.iter().any(|one| one.id == *ahead);
        due.iter()
            .filter(|one| one.ahead.is_some())
            .map(move |one| Self { id: one.id, ahead: one.ahead.filter(elsewhere) })
    }
}

/// An event sleeps only if we can lock the one before it. Whoever applies that one then comes
/// after us, and is sure to see the sleeper and wake it. Otherwise it is looked at again shortly.
/// Our lock is the weakest there is, so it does not keep that event from being woken itself.
/// `wake_stranded` finds any that is missed.
const PARK: &str = "
    UPDATE tallyhook.events e SET leased = false, next_attempt_at = clock_timestamp() + CASE
        WHEN b.ahead IS NULL OR EXISTS (
            SELECT FROM tallyhook.events WHERE id = b.ahead AND status || '' = 'pending' AND last_error IS NULL
            FOR KEY SHARE SKIP LOCKED
        ) THEN (5 + 5 * random()) * interval '1 minute'
        ELSE least(interval '100 ms', (clock_timestamp() - e.received_at) / 4) END
    FROM unnest($1::bigint[], $2::bigint[]) b(id, ahead),
        LATERAL (SELECT ctid FROM tallyhook.events WHERE id = b.id OFFSET 0) found
    WHERE e.ctid = found.ctid
    RETURNING extract(epoch FROM e.next_attempt_at - clock_timestamp())::float8";

/// Returns how soon the first of them is due again.
pub async fn park(tx: &mut Tx<'_>, events: &[Behind]) -> Result<Option<Duration>> {
    if events.is_empty() {
        return Ok(None);
    }
    let update =
        query(PARK).bind(column(events, |one| one.id)).bind(column(events, |one| one.ahead));
    let waits: Vec<(f64,)> = tx.rows(update).await?;
    Ok(waits.into_iter().map(|(seconds,)| Duration::from_secs_f64(seconds.max(0.0))).min())
}

row! {
    #[derive(Deserialize)]
    pub struct Woken {
        pub isolated: bool,
        pub lane: Vec<String>,
    }
}

pub(super) const WAKE: &str = "woken AS (
    UPDATE tallyhook.events SET next_attempt_at = clock_timestamp() WHERE ctid = ANY (ARRAY(
        SELECT parked.ctid FROM unnest($1::text[], $2::text[], $3::bigint[]) gone(source, object_id, id), LATERAL (
            SELECT location FROM tallyhook.lined_up u
            WHERE u.object_id = gone.object_id AND u.source = gone.source AND u.id > gone.id ORDER BY u.id LIMIT 1
        ) next, LATERAL (
            SELECT ctid FROM tallyhook.events
            WHERE ctid = next.location AND NOT leased AND next_attempt_at > clock_timestamp()
            FOR NO KEY UPDATE SKIP LOCKED
        ) parked))
    RETURNING alone AS isolated, coalesce(lane, '{}') AS lane)";

/// Makes due the events that follow these, which this transaction has locked and is taking out of
/// their lines. `woken` reads the answer.
pub fn wake(merged: &mut Merged, mut gone: Vec<Place<'_>>) {
    if gone.is_empty() {
        return;
    }
    gone.sort_unstable_by_key(|place| (place.source, place.object_id, -place.id));
    gone.dedup_by_key(|place| (place.source, place.object_id));
    merged
        .with(WAKE)
        .bind(column(&gone, |place| place.source))
        .bind(column(&gone, |place| place.object_id))
        .bind(column(&gone, |place| place.id))
        .select("to_json(ARRAY(SELECT woken FROM woken)) AS woken");
}

pub fn woken(answer: &Answer) -> Result<Vec<Woken>> {
    Ok(answer.get("woken")?.map(|Json(woken)| woken).unwrap_or_default())
}

pub async fn wake_now(tx: &mut Tx<'_>, gone: Vec<Place<'_>>) -> Result<Vec<Woken>> {
    let mut merged = Merged::default();
    wake(&mut merged, gone);
    woken(&merged.run(tx).await?)
}

/// Wakes the sleepers that have nobody ahead of them: because format 1 applied the event before,
/// a line was changed by hand, or the transaction that was to wake them had to skip them. Short
/// waits are not sleep, and are left to run out.
pub async fn wake_stranded(pool: &Pool) -> Result<Vec<Woken>> {
    let update = query(
        "UPDATE tallyhook.events SET next_attempt_at = clock_timestamp() WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM tallyhook.events e
             WHERE status = 'pending' AND alone = ANY ('{false,true}') AND next_attempt_at > now() + interval '6 s'
                 AND last_error IS NULL AND NOT leased AND (
                     SELECT u.id FROM tallyhook.lined_up u
                     WHERE u.object_id = e.object_id AND u.source = e.source AND u.id < e.id ORDER BY u.id DESC LIMIT 1
                 ) IS NULL
             LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED))
         RETURNING alone AS isolated, coalesce(lane, '{}') AS lane",
    );
    pool.rows(update).await
}
