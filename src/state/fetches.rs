//! Requests to read one object from the API, coalesced per object.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use serde::Serialize;
use sqlx::query;

use crate::billing::{Key, Kind, Timestamp};
use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};

/// A fetch outranks only the seconds before its own, and the processor's clock is known to a second.
const OUTRANK_DELAY: TimeDelta = TimeDelta::milliseconds(2100);
const LEASE: Duration = Duration::from_secs(30);

#[derive(Default, Serialize)]
pub struct Request {
    pub source: String,
    pub account: String,
    pub id: String,
    pub kind: Option<Kind>,
    pub path: Option<String>,
    pub livemode: Option<bool>,
    pub wait_seconds: f64,
    /// It can be dropped if more events make the row certain first.
    pub if_uncertain: bool,
}

impl Request {
    /// A request for an object, timed to outrank its snapshot of `as_of`.
    pub fn after(key: &Key, as_of: Timestamp, if_uncertain: bool) -> Self {
        Self {
            source: key.source.clone(),
            account: key.account.clone(),
            id: key.id.clone(),
            kind: Some(key.kind.clone()).filter(|kind| *kind != Kind::default()),
            path: None,
            livemode: Some(key.livemode),
            wait_seconds: seconds_to_outrank(as_of),
            if_uncertain,
        }
    }

    pub fn now(key: &Key) -> Self {
        Self { wait_seconds: 0.0, ..Self::after(key, Utc::now(), false) }
    }
}

/// How long a fetch must wait to outrank a snapshot of this time.
fn seconds_to_outrank(as_of: Timestamp) -> f64 {
    (as_of + OUTRANK_DELAY - Utc::now()).clamp(TimeDelta::zero(), OUTRANK_DELAY).as_seconds_f64()
}

pub async fn request(tx: &mut Tx<'_>, requests: &[Request]) -> Result<()> {
    let upsert = "INSERT INTO tallyhook.fetches AS f (source, account, id, kind, path, livemode, due_at, if_uncertain)
         SELECT source, account, id, max(kind), max(path), bool_or(livemode),
             now() + make_interval(secs => max(wait_seconds)), bool_and(if_uncertain)
         FROM jsonb_to_recordset($1) AS r(source text, account text, id text, kind text, path text, livemode boolean,
             wait_seconds float8, if_uncertain boolean)
         GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
         ON CONFLICT (source, account, id) DO UPDATE SET requests = f.requests + 1,
             kind = coalesce(f.kind, excluded.kind), path = coalesce(f.path, excluded.path),
             if_uncertain = f.if_uncertain AND excluded.if_uncertain";
    tx.execute_for(upsert, requests).await
}

row! {
    pub struct Fetch {
        pub source: String,
        pub account: String,
        pub context: Option<String>,
        pub id: String,
        pub kind: Option<String>,
        pub path: Option<String>,
        pub livemode: Option<bool>,
        pub requests: i64,
        pub attempts: i32,
        pub needed: bool,
    }
}

pub async fn claim(pool: &Pool, source: &str) -> Result<Option<Fetch>> {
    let update = query(
        "UPDATE tallyhook.fetches f SET due_at = now() + make_interval(secs => $2), attempts = attempts + 1
         WHERE ctid = (
             SELECT ctid FROM tallyhook.fetches WHERE source = $1 AND due_at <= now()
             ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
         RETURNING source, account, id, kind, path, livemode, requests, attempts,
             (SELECT context FROM tallyhook.accounts a WHERE a.source = f.source AND a.account = f.account),
             CASE WHEN kind = 'line_items' THEN NOT tallyhook.has_fetched(source, id)
                 ELSE NOT if_uncertain OR EXISTS (
                     SELECT FROM tallyhook.objects o WHERE o.id = f.id AND o.source = f.source AND o.uncertain)
             END AS needed",
    );
    Ok(pool.rows(update.bind(source).bind(LEASE.as_secs_f64())).await?.pop())
}

/// Looks at up to `orders_max` orders after the id `after`, and asks for the lines of the first
/// `requests_max` that lack them. Returns where to go on, unless it has come to the end.
pub async fn request_missing_lines(
    pool: &Pool,
    source: &str,
    after: &str,
    orders_max: i64,
    requests_max: i64,
) -> Result<Option<String>> {
    let insert = query(
        "WITH page AS (
             SELECT id, account, livemode, kind, state FROM tallyhook.stored_objects
             WHERE source = $1 AND id > $2 AND standing <> '' AND kind IN ('checkout', 'invoice') ORDER BY id LIMIT $3
         ), lacking AS (
             SELECT * FROM page WHERE (kind = 'checkout' OR state ? 'more_lines')
                 AND NOT tallyhook.has_fetched($1, tallyhook.lines_id(id))
             ORDER BY id LIMIT $4
         ), requested AS (
             INSERT INTO tallyhook.fetches (source, account, id, kind, livemode, due_at, if_uncertain)
             SELECT $1, account, tallyhook.lines_id(id), 'line_items', livemode, now(), false FROM lacking
             ON CONFLICT DO NOTHING
         )
         SELECT coalesce((SELECT max(id) FROM lacking HAVING count(*) = $4), (SELECT max(id) FROM page HAVING count(*) = $3))",
    );
    Ok(pool
        .value(insert.bind(source).bind(after).bind(orders_max).bind(requests_max))
        .await?
        .flatten())
}

/// Asks for some subscriptions that have been silent since their period ended: once their webhooks have
/// had half an hour, and then each day.
pub async fn request_silent(pool: &Pool, source: &str) -> Result<()> {
    let insert = query(
        "WITH asked AS (
             UPDATE tallyhook.holdings SET asked_at = now() WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tallyhook.holdings
                 WHERE silent_since < now() - interval '30 minutes' AND source || '' = $1 AND (ends_at < now()) IS NOT TRUE
                     AND (greatest(asked_at, nullif(silent_since, period_end)) > now() - interval '1 day') IS NOT TRUE
                 LIMIT 500 FOR UPDATE SKIP LOCKED))
             RETURNING account, holder_id, livemode
         )
         INSERT INTO tallyhook.fetches (source, account, id, kind, livemode, due_at, if_uncertain)
         SELECT DISTINCT $1, account, holder_id, 'subscription', livemode, now(), false FROM asked a
         WHERE NOT EXISTS (SELECT FROM tallyhook.fetches WHERE (source, account, id) = ($1, a.account, a.holder_id))
         ON CONFLICT DO NOTHING",
    );
    pool.execute(insert.bind(source)).await.map(drop)
}

/// Those of these ids under which some of an order's lines are stored.
pub async fn stored_lines(pool: &Pool, source: &str, ids: &[&str]) -> Result<Vec<String>> {
    let select = query(
        "SELECT ARRAY(SELECT id FROM tallyhook.objects_by_ids
         WHERE id = ANY ($2) AND source = $1 AND (state ? 'lines' OR NOT state ? 'more_lines'))",
    );
    Ok(pool.value(select.bind(source).bind(ids)).await?.unwrap_or_default())
}

/// Closes a fetch, unless it was asked for again meanwhile.
pub async fn finish(tx: &mut Tx<'_>, fetch: &Fetch) -> Result<()> {
    let delete = query(
        "DELETE FROM tallyhook.fetches WHERE source = $1 AND account = $2 AND id = $3 AND requests = $4",
    );
    if tx
        .execute(
            delete.bind(&fetch.source).bind(&fetch.account).bind(&fetch.id).bind(fetch.requests),
        )
        .await?
        == 0
    {
        let update = query(
            "UPDATE tallyhook.fetches SET due_at = now() + make_interval(secs => $4), last_error = NULL, attempts = 0
             WHERE source = $1 AND account = $2 AND id = $3",
        );
        let update = update.bind(&fetch.source).bind(&fetch.account).bind(&fetch.id);
        tx.execute(update.bind(OUTRANK_DELAY.as_seconds_f64())).await?;
    }
    Ok(())
}

pub async fn back_off(tx: &mut Tx<'_>, fetch: &Fetch, error: &str) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.fetches SET due_at = now() + tallyhook.back_off(attempts, attempts + 1, '5 s', '1 h'), last_error = $4
         WHERE source = $1 AND account = $2 AND id = $3",
    );
    let update = update.bind(&fetch.source).bind(&fetch.account).bind(&fetch.id);
    tx.execute(update.bind(error)).await.map(drop)
}
