//! Reading stored events in full, and recording what came of them.

use sqlx::query;
use sqlx::types::Json;

use super::links::{self, Links};
use crate::billing::{Label, Origin, Outcome, Timestamp};
use crate::db::rows::{column, row};
use crate::db::{Answer, Merged, Pool, Result, Tx};

row! {
    pub struct Event {
        pub id: i64,
        pub source: String,
        pub event_id: String,
        pub event_type: String,
        pub object_id: Option<String>,
        pub occurred_at: Timestamp,
        pub received_at: Timestamp,
        pub origin: Json<Origin>,
        pub account: Option<String>,
        pub request_livemode: Option<bool>,
        pub payload: Option<String>,
        pub last_error: Option<String>,
        /// It has failed before, and may since have been replayed.
        pub has_failed: bool,
        pub failed_handler: Option<String>,
        pub even_if_overtaken: bool,
        /// The handlers that killed it, once that has been resolved. '' stands for one that is not known.
        pub given_up: Vec<String>,
        /// It has taken effect. If it is pending, somebody has set it back.
        pub done: bool,
        /// It is too large to share a transaction.
        pub alone: bool,
    }
}

impl Event {
    pub fn label(&self) -> Label<'_> {
        let (origin, account) = (*self.origin, self.account.as_deref());
        Label {
            event_type: &self.event_type,
            origin,
            received_at: self.received_at,
            account,
            livemode: self.request_livemode,
        }
    }

    /// Its source and object, if it has one.
    pub fn object(&self) -> Option<(&str, &str)> {
        Some((&self.source, self.object_id.as_deref()?))
    }
}

/// The columns of `Event` from a row `e`.
macro_rules! event_columns {
    () => {
        "SELECT id, source, event_id, object_id, payload::text, alone, type AS event_type, occurred_at, received_at, account, to_json(origin) AS origin, last_error, failed_handler,
         request_livemode, coalesce(given_up, '{}') AS given_up,
         last_error IS NOT NULL OR replayed IS NOT NULL AS has_failed,
         replayed IS NOT DISTINCT FROM 'even_if_overtaken' AS even_if_overtaken,
         (SELECT true FROM tallyhook.processed_events p WHERE p.event_id = e.event_id AND p.source = e.source) IS TRUE AS done"
    };
}

/// The events with these ids, in the order given, and as often.
pub async fn read(tx: &mut Tx<'_>, ids: &[i64]) -> Result<Vec<Event>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let select = query(concat!(
        event_columns!(),
        " FROM unnest($1::bigint[]) wanted(event_row), LATERAL (SELECT * FROM tallyhook.events WHERE id = event_row OFFSET 0) e"
    ));
    tx.rows(select.bind(ids)).await
}

/// Locks those that are still pending, and reads them in the order of their ids.
pub async fn lock_pending(tx: &mut Tx<'_>, ids: &[i64]) -> Result<Vec<Event>> {
    let select = query(concat!(
        event_columns!(),
        " FROM tallyhook.events e WHERE id = ANY ($1) AND has_job ORDER BY id FOR UPDATE"
    ));
    tx.rows(select.bind(ids)).await
}

/// Those that `fitting` would choose, in one round trip.
pub async fn read_fitting(tx: &mut Tx<'_>, ids: &[i64], bytes_max: i64) -> Result<Vec<Event>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let select = query(concat!(
        event_columns!(),
        " FROM (
             SELECT e.*, place, sum(CASE WHEN alone THEN coalesce(octet_length(payload::text), 0) ELSE 0 END) OVER (ORDER BY place) AS total
             FROM unnest($1::bigint[]) WITH ORDINALITY wanted(id, place),
                 LATERAL (SELECT * FROM tallyhook.events WHERE id = wanted.id OFFSET 0) e
         ) e WHERE total <= $2 OR place = 1"
    ));
    tx.rows(select.bind(ids).bind(bytes_max)).await
}

/// The first of `ids` whose large payloads add up to no more than `bytes_max`, or else just one.
/// Only those that are `alone` can be large, which spares measuring the others.
pub async fn fitting<'a>(tx: &mut Tx<'_>, ids: &'a [i64], bytes_max: i64) -> Result<&'a [i64]> {
    if ids.len() < 2 {
        return Ok(ids);
    }
    let count = query(
        "SELECT count(*) FILTER (WHERE total <= $2) FROM (
             SELECT sum(coalesce((
                 SELECT octet_length(payload::text) FROM tallyhook.events WHERE id = wanted.id AND alone
             ), 0)) OVER (ORDER BY place) AS total
             FROM unnest($1::bigint[]) WITH ORDINALITY wanted(id, place)
         ) sizes",
    );
    let count: i64 = tx.value(count.bind(ids).bind(bytes_max)).await?;
    Ok(&ids[..count.max(1) as usize])
}

pub struct Finished<'a> {
    pub event: &'a Event,
    /// `None` for an event that had taken effect before.
    pub outcome: Option<Outcome>,
    /// `None` for an event that was passed over, or that does not say.
    pub livemode: Option<bool>,
    /// Its mode, if it was passed over for being of the other one.
    pub ignored_livemode: Option<bool>,
    /// `None` for an event that was not read.
    pub links: Option<Links<'a>>,
    pub twin_event_id: Option<&'a str>,
    /// It names an object whose new state we have not seen.
    pub thin: bool,
    /// A `Record`, as JSON.
    pub record: Option<String>,
}

/// The primary key of `processed_events` is the last line of defence against a second effect.
pub const FINISH: &str = "
    finished AS (
        UPDATE tallyhook.events e SET status = 'processed', last_error = NULL, failed_handler = NULL,
            has_job = false, thin = e.thin OR f.thin, ignored_livemode = f.ignored_livemode,
            outcome = coalesce(f.outcome, e.outcome),
            attempts = greatest(e.attempts, 1), record = coalesce(f.record::json, e.record),
            customer_id = coalesce(f.customer_id, e.customer_id), object_kind = coalesce(f.object_kind, e.object_kind),
            processed_at = CASE WHEN f.outcome IS NULL THEN coalesce(e.processed_at, now()) ELSE clock_timestamp() END
        FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::boolean[], $6::text[], $7::boolean[], $8::text[])
                AS f(id, outcome, customer_id, twin_event_id, thin, object_kind, ignored_livemode, record),
            LATERAL (SELECT ctid FROM tallyhook.events WHERE id = f.id OFFSET 0) found
        WHERE e.ctid = found.ctid
        RETURNING e.source, e.event_id, e.processed_at, f.outcome, f.twin_event_id
    ), recorded AS (
        INSERT INTO tallyhook.processed_events (source, event_id, processed_at, twin_event_id)
        SELECT source, event_id, processed_at, twin_event_id FROM finished WHERE outcome IS NOT NULL RETURNING 1
    )";

/// `confirm_finished` must see the answer.
pub fn finish(merged: &mut Merged, finished: &[Finished<'_>]) {
    if finished.is_empty() {
        return;
    }
    merged
        .with(FINISH)
        .bind(column(finished, |f| f.event.id))
        .bind(column(finished, |f| f.outcome.map(Outcome::as_str)))
        .bind(column(finished, |f| f.links.as_ref()?.customer_id))
        .bind(column(finished, |f| f.twin_event_id))
        .bind(column(finished, |f| f.thin))
        .bind(column(finished, |f| f.links.as_ref().map(|links| links.object_kind)))
        .bind(column(finished, |f| f.ignored_livemode))
        .bind(column(finished, |f| f.record.as_deref()));
    merged.select("(SELECT count(*) FROM recorded) AS recorded");
    links::record_others(merged, finished.iter().filter_map(|f| f.links.as_ref()).collect());
}

pub fn confirm_finished(answer: &Answer, finished: &[Finished<'_>]) -> Result<()> {
    let recorded: i64 = answer.get("recorded")?.unwrap_or_default();
    let new = finished.iter().filter(|f| f.outcome.is_some()).count();
    assert_eq!(recorded, new as i64, "every applied event is recorded exactly once");
    Ok(())
}

/// These events describe what their thin twins, which came first, only pointed at.
pub async fn clear_thin_twins(tx: &mut Tx<'_>, described: &[&Event]) -> Result<()> {
    if described.is_empty() {
        return Ok(());
    }
    let update = query(
        "UPDATE tallyhook.events SET thin = false WHERE id = ANY (ARRAY(
             SELECT (SELECT id FROM tallyhook.events e WHERE e.event_id = p.event_id AND e.source = p.source)
             FROM tallyhook.processed_events p
             WHERE twin_event_id = ANY ($2) AND (source || '', twin_event_id || '') IN (SELECT * FROM unnest($1::text[], $2::text[]))))",
    );
    let update = update.bind(column(described, |event| event.source.as_str()));
    tx.execute(update.bind(column(described, |event| event.event_id.as_str()))).await.map(drop)
}

/// How many of a source's events, up to an id, have yet to be tried, and the id of the newest.
pub async fn untried(pool: &Pool, source: &str, up_to: i64) -> Result<(i64, i64)> {
    let count = query(
        "SELECT count(*), coalesce(max(id + 0), 0) FROM tallyhook.events
         WHERE status = 'pending' AND source = $1 AND last_error IS NULL AND id + 0 <= $2",
    );
    Ok(pool.rows(count.bind(source).bind(up_to)).await?.pop().unwrap_or_default())
}
