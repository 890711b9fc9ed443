//! Searching the events, and all about one.

use chrono::TimeDelta;
use serde::Serialize;
use sqlx::query;

use super::{Asker, PAGE_ROWS, Rows, where_given, written_out};
use crate::billing::Timestamp;
use crate::db::{Pool, Result};
use crate::sources::accounts;
use crate::state::events::{self, Event};

/// A search that no index serves looks through this many events for each page.
pub const SCANNED_MAX: i64 = 200_000;
pub const COUNTED_MAX: i64 = 10_000;
pub const SHOWN_BYTES_MAX: usize = 256 << 10;
const HISTORY_BYTES_MAX: i64 = 4 << 20;

/// What is empty matches all.
pub struct Filter<'a> {
    /// The id of an event, an object, a customer or a user, or an email address.
    pub id: &'a str,
    pub source: &'a str,
    pub status: &'a str,
    pub origin: &'a str,
    /// Any part of a type.
    pub r#type: &'a str,
    /// When they occurred.
    pub from: &'a str,
    pub until: &'a str,
    /// The page is the next one in either direction from this row.
    pub before: Option<i64>,
    pub after: Option<i64>,
}

#[derive(Serialize)]
pub struct Found {
    /// The last to arrive comes first.
    pub events: Rows,
    /// Up to one more than `COUNTED_MAX`.
    count: i64,
    /// The search did not reach every event.
    is_partial: bool,
    /// The `before` and `after` of the neighbouring pages.
    older: Option<i64>,
    newer: Option<i64>,
}

/// The index by time is coarse, and serves a period of up to a week.
fn is_short_period(Filter { from, until, .. }: &Filter) -> bool {
    let [from, until] = [from, until].map(|time| time.parse::<Timestamp>().ok());
    from.zip(until).is_some_and(|(from, until)| until - from <= TimeDelta::days(7))
}

pub async fn search(asker: &Asker<'_>, filter: &Filter<'_>) -> Result<Found> {
    let newest: i64 = asker
        .pool
        .value(query("SELECT coalesce(max(id), 0) FROM tallyhook.events"))
        .await?
        .unwrap_or(0);
    let is_indexed = !filter.id.is_empty()
        || !matches!(filter.status, "" | "processed")
        || is_short_period(filter);
    let start = filter.before.or(filter.after).unwrap_or(newest).clamp(0, newest);
    let (lowest, highest) = match is_indexed {
        true => (None, None),
        false => (
            Some(start - SCANNED_MAX).filter(|id| *id > 1),
            Some(start + SCANNED_MAX).filter(|id| *id < newest),
        ),
    };
    let about = "id IN (SELECT id FROM tallyhook.events WHERE event_id = $?
             UNION SELECT id FROM tallyhook.timeline($?) JOIN tallyhook.events USING (source, event_id)
             UNION SELECT e.id FROM tallyhook.find($?) f, tallyhook.timeline_of(f.id, f.kind) t JOIN tallyhook.events e USING (source, event_id)
             WHERE is_meant AND matched_by NOT IN ('id', 'same person') AND t.source = f.source)";
    let (mut matching, arguments) = where_given(&[
        (about, filter.id),
        ("source = $?", filter.source),
        ("status = $?", filter.status),
        ("origin = $?", filter.origin),
        ("strpos(lower(type), lower($?)) > 0", filter.r#type.trim_matches('*')),
        ("occurred_at >= $?::timestamptz", filter.from),
        ("occurred_at < $?::timestamptz", filter.until),
    ]);
    let bound = |matching: &mut String, comparison, id: Option<i64>| {
        let joiner = if matching.is_empty() { "WHERE" } else { "AND" };
        matching.extend(id.map(|id| format!("\n{joiner} id {comparison} {id}")));
    };
    bound(&mut matching, ">=", lowest);
    bound(&mut matching, "<=", highest);
    let count = format!(
        "SELECT count(*), min(id), max(id) FROM (SELECT id FROM tallyhook.events{matching} LIMIT {}) found",
        COUNTED_MAX + 1
    );
    let counted = &asker.ask(&count, &arguments).await?.rows[0];
    let [count, first, last] =
        ["count", "min", "max"].map(|name| counted[name].as_i64().unwrap_or(0));
    let mut shown = matching.clone();
    // The count has seen every match, which spares the page a second look at all the others.
    if count <= COUNTED_MAX {
        bound(&mut matching, ">=", Some(first));
        bound(&mut matching, "<=", Some(last));
    }

    let after = filter.after.filter(|_| filter.before.is_none());
    for conditions in [&mut matching, &mut shown] {
        bound(conditions, "<", filter.before);
        bound(conditions, ">", after);
    }
    // With few matches, `+ 0` keeps the planner from walking the whole primary key in search of them.
    let (order, direction) = (
        if count <= COUNTED_MAX { "id + 0" } else { "id" },
        if after.is_some() { "" } else { " DESC" },
    );
    let sql = |matching: &str, limit| {
        format!(
        "SELECT e.*, o.amount, o.currency, booked.amount AS booked, booked.currency AS booked_currency,
             coalesce((SELECT max(email) FROM tallyhook.customers WHERE id = e.customer_id AND source = e.source), o.email) AS email,
             (e.source, e.event_id) IN (SELECT source, event_id FROM tallyhook.letters WHERE event_row < 0)
                 OR EXISTS (SELECT FROM tallyhook.sent_messages WHERE event = e.id AND status = 'dead') AS has_dead_message
         FROM (
         SELECT id, source, event_id, type, object_id, object_kind, customer_id, occurred_at, received_at, origin, status, outcome, attempts
         FROM tallyhook.events{matching}
         ORDER BY {order}{direction} LIMIT {limit}
         ) e LEFT JOIN LATERAL (
             SELECT amount, currency, email, payment_id FROM tallyhook.summaries WHERE id = e.object_id AND source = e.source AND kind = e.object_kind LIMIT 1
         ) o ON true LEFT JOIN LATERAL (
             SELECT sum(amount) AS amount, currency FROM tallyhook.ledger
             WHERE payment_id IN (e.object_id, o.payment_id) AND (source, event_id) = (e.source, e.event_id) GROUP BY currency LIMIT 1
         ) booked ON true ORDER BY id{direction}"
    )
    };
    let mut events = asker.ask(&sql(&matching, PAGE_ROWS + 1), &arguments).await?;
    events.sql = written_out(&sql(&shown, PAGE_ROWS), &arguments);
    let has_more = events.rows.len() > PAGE_ROWS;
    events.rows.truncate(PAGE_ROWS);
    let farthest = events.rows.last().and_then(|row| row["id"].as_i64()).filter(|_| has_more);
    let (older, newer) = match after {
        Some(after) => (Some(after.saturating_add(1)), farthest.or(highest)),
        None => (farthest.or(lowest), filter.before.map(|before| before.saturating_sub(1))),
    };
    events.rows.sort_by_key(|row| std::cmp::Reverse(row["id"].as_i64()));
    Ok(Found { events, count, is_partial: lowest.or(highest).is_some(), older, newer })
}

#[derive(Serialize)]
pub struct Details {
    pub event: Rows,
    letters: Rows,
    ledger: Rows,
    messages: Rows,
    audit: Rows,
}

pub async fn details(asker: &Asker<'_>, id: i64) -> Result<Details> {
    let id = [&*id.to_string()];
    let event = "SELECT id, source, event_id, type, object_id, object_kind, customer_id, occurred_at, received_at, origin, status,
             outcome, attempts, next_attempt_at, last_error, processed_at
         FROM tallyhook.events WHERE id = $1::bigint";
    let letters =
        "SELECT l.* FROM tallyhook.events e JOIN tallyhook.letters l USING (source, event_id)
         WHERE e.id = $1::bigint ORDER BY l.id";
    let ledger = "SELECT l.* FROM tallyhook.events e, LATERAL (
             SELECT * FROM tallyhook.ledger_of(e.object_id, e.source, coalesce(e.object_kind, '')) WHERE event_id = e.event_id) l
         WHERE e.id = $1::bigint AND e.object_id IS NOT NULL ORDER BY l.id";
    let messages =
        "SELECT * FROM tallyhook.sent_messages WHERE event = $1::bigint ORDER BY type, recipient";
    let audit =
        "SELECT a.* FROM tallyhook.events e JOIN tallyhook.actions a USING (source, event_id)
         WHERE e.id = $1::bigint ORDER BY a.id DESC";
    Ok(Details {
        event: asker.ask(event, &id).await?,
        letters: asker.list("letters", letters, &id).await?,
        ledger: asker.list("ledger", ledger, &id).await?,
        messages: asker.list("messages", messages, &id).await?,
        audit: asker.list("audit", audit, &id).await?,
    })
}

/// The first `SHOWN_BYTES_MAX` of the request that brought an event, and its whole size.
pub async fn body(pool: &Pool, id: i64) -> Result<Option<(Vec<u8>, i32)>> {
    let select = query(
        "SELECT substr(body, 1, $2), octet_length(body) FROM tallyhook.raw_body($1) body WHERE body IS NOT NULL",
    );
    Ok(pool.rows(select.bind(id).bind(SHOWN_BYTES_MAX as i32)).await?.pop())
}

pub struct History {
    /// From the last backwards.
    pub events: Vec<Event>,
    /// Earlier ones were too many, or too large, to read.
    pub is_cut: bool,
    pub own_account: Option<String>,
}

/// Up to `count` of an object's processed events, ending with this one.
pub async fn history(pool: &Pool, source: &str, id: i64, count: i64) -> Result<History> {
    let select = query(
        "SELECT ARRAY(SELECT e.id FROM tallyhook.events last, tallyhook.events e
             WHERE last.id = $1 AND e.object_id = last.object_id AND e.source = last.source AND e.status = 'processed'
                 AND (e.processed_at, e.id) <= (last.processed_at, last.id)
             ORDER BY e.processed_at DESC, e.id DESC LIMIT $2)",
    );
    let mut tx = pool.begin().await?;
    let ids: Vec<i64> = tx.value(select.bind(id).bind(count)).await?;
    let events = events::read_fitting(&mut tx, &ids, HISTORY_BYTES_MAX).await?;
    let is_cut = events.len() < ids.len() || ids.len() == count as usize;
    let own_account = accounts::own(&mut tx, source).await?;
    tx.rollback().await.map(|()| History { events, is_cut, own_account })
}
