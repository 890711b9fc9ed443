//! The console's questions. Each is public SQL, and comes back with the text to show for it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{AssertSqlSafe, query};

use super::{Pool, Result};
use crate::billing::Kind;

pub const PAGE_ROWS: usize = 50;
/// A filter that no index serves looks through this many events for each page.
pub const SCANNED_EVENTS_MAX: i64 = 100_000;

#[derive(Serialize)]
pub struct Answer {
    /// With its arguments written in, to paste into psql. What ran had them bound.
    pub sql: String,
    pub rows: Vec<Value>,
}

async fn ask(pool: &Pool, sql: &str, arguments: &[&str]) -> Result<Answer> {
    let arguments: Vec<String> =
        arguments.iter().map(|text| text.replace('\0', "\u{fffd}")).collect();
    let select = query(AssertSqlSafe(format!("SELECT to_json(q) FROM ({sql}) q")));
    let rows =
        pool.documents(arguments.iter().fold(select, |select, text| select.bind(text))).await?;
    let written = sql.split('$').enumerate().map(|(index, part)| match index {
        0 => part.into(),
        _ => {
            let argument = &arguments[usize::from(part.as_bytes()[0] - b'1')];
            format!("'{}'{}", argument.replace('\'', "''"), &part[1..])
        }
    });
    let sql: String = written.collect();
    Ok(Answer { sql: sql.replace("\n         ", "\n") + ";", rows })
}

/// Sixty bins that end now, for each of these sources.
pub async fn activity(pool: &Pool, sources: &[&str], bin_minutes: u32) -> Result<Answer> {
    let sql = "SELECT source, bins_ago,
             sum(count) FILTER (WHERE measure = 'received') AS received,
             sum(count) FILTER (WHERE measure = 'failed') AS failed,
             min(seconds) FILTER (WHERE measure = 'processed' AND quantile >= 0.5) AS lag_p50,
             min(seconds) FILTER (WHERE measure = 'processed' AND quantile >= 0.99) AS lag_p99
         FROM (
             SELECT *, sum(count) OVER (bin ORDER BY seconds) / sum(count) OVER bin AS quantile
             FROM (
                 SELECT source, measure, extract(epoch FROM lag) AS seconds, count,
                     floor(extract(epoch FROM now() - minute) / 60 / $1::int)::int AS bins_ago
                 FROM tallyhook.activity WHERE minute > now() - $1::int * interval '1 hour'
                     AND source = ANY (string_to_array($2, ','))
             ) counts
             WINDOW bin AS (PARTITION BY source, bins_ago, measure)
         ) ranked GROUP BY 1, 2";
    ask(pool, sql, &[&bin_minutes.to_string(), &sources.join(",")]).await
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EventFilter {
    /// The id of an event, of an object or of a customer.
    pub q: String,
    pub source: String,
    pub status: String,
    pub origin: String,
    /// The beginning of a type.
    pub r#type: String,
    pub before: Option<i64>,
}

/// A page of events, newest first, and the `before` of the next.
pub async fn events(pool: &Pool, filter: &EventFilter) -> Result<(Answer, Option<i64>)> {
    let newest: Option<i64> =
        pool.value(query("SELECT coalesce(max(id), 0) FROM tallyhook.events")).await?;
    let before = filter.before.unwrap_or(newest.unwrap_or(0) + 1);
    let indexed = !filter.q.trim().is_empty() || !matches!(&*filter.status, "" | "processed");
    let oldest =
        Some(before.saturating_sub(SCANNED_EVENTS_MAX)).filter(|oldest| *oldest > 1 && !indexed);
    let [before_text, oldest_text] =
        [filter.before, oldest].map(|id| id.map_or(String::new(), |id| id.to_string()));
    let about = "id IN (SELECT id FROM tallyhook.events WHERE event_id = $?
             UNION SELECT id FROM tallyhook.timeline($?) JOIN tallyhook.events USING (source, event_id))";
    let conditions = [
        (about, filter.q.trim()),
        ("source = $?", &filter.source),
        ("status = $?", &filter.status),
        ("origin = $?", &filter.origin),
        ("starts_with(type, $?)", filter.r#type.trim().trim_end_matches('*')),
        ("id < $?::bigint", &before_text),
        ("id >= $?::bigint", &oldest_text),
    ];
    let mut sql = "SELECT id, source, event_id, type, object_id, object_kind, occurred_at, origin, status, outcome, attempts
         FROM tallyhook.events".to_owned();
    let mut arguments = Vec::new();
    for (condition, argument) in conditions.into_iter().filter(|(_, argument)| !argument.is_empty())
    {
        arguments.push(argument);
        let joiner = if arguments.len() == 1 { "WHERE" } else { "AND" };
        sql += &format!("\n{joiner} {}", condition.replace('?', &arguments.len().to_string()));
    }
    // `+ 0` keeps the planner from walking the whole primary key in search of a few rows.
    sql += &format!("\nORDER BY id{} DESC LIMIT {PAGE_ROWS}", if indexed { " + 0" } else { "" });
    let answer = ask(pool, &sql, &arguments).await?;
    let last = answer.rows.get(PAGE_ROWS - 1).and_then(|row| row["id"].as_i64());
    Ok((answer, last.or(oldest)))
}

#[derive(Serialize)]
pub struct EventPage {
    pub event: Answer,
    letters: Answer,
    messages: Answer,
    audit: Answer,
}

pub async fn event(pool: &Pool, id: i64) -> Result<EventPage> {
    let id = [&*id.to_string()];
    let event =
        "SELECT id, source, event_id, type, object_id, object_kind, occurred_at, received_at, origin, status,
             outcome, attempts, next_attempt_at, last_error, processed_at, payload
         FROM tallyhook.events WHERE id = $1::bigint";
    let letters = "SELECT id, handler, destination, queue, attempts, last_error, died_at
         FROM tallyhook.dead_letters
         WHERE (source, event_id) = (SELECT source, event_id FROM tallyhook.events WHERE id = $1::bigint)";
    let messages =
        "SELECT m.type, m.id, d.destination, d.status, d.attempts, d.last_error, d.next_attempt_at
         FROM tallyhook.events e JOIN tallyhook.messages m USING (source, event_id)
         LEFT JOIN tallyhook.deliveries d ON d.message_id = m.id
         WHERE e.id = $1::bigint ORDER BY m.type, d.destination";
    let audit = "SELECT at, actor, action, note, details ->> 'error' AS error, details ->> 'attempts' AS attempts
         FROM tallyhook.events e JOIN tallyhook.audit_log USING (source, event_id)
         WHERE e.id = $1::bigint ORDER BY at DESC LIMIT 100";
    Ok(EventPage {
        event: ask(pool, event, &id).await?,
        letters: ask(pool, letters, &id).await?,
        messages: ask(pool, messages, &id).await?,
        audit: ask(pool, audit, &id).await?,
    })
}

pub async fn letter_groups(pool: &Pool) -> Result<Answer> {
    let sql = "SELECT last_error, md5(last_error) AS hash, count(*), sum(count(*)) OVER () AS total,
             min(died_at) AS first_at, max(died_at) AS last_at,
             string_agg(DISTINCT coalesce(handler, destination, queue), ', ') AS failed_in
         FROM tallyhook.dead_letters GROUP BY last_error ORDER BY count(*) DESC, last_at DESC LIMIT 50";
    ask(pool, sql, &[]).await
}

pub async fn letters_of_group(pool: &Pool, hash: &str) -> Result<Answer> {
    let sql = "SELECT d.*, e.id AS event
         FROM (
             SELECT id, source, event_id, type, attempts, last_error, died_at, count(*) OVER () AS total
             FROM tallyhook.dead_letters WHERE md5(last_error) = $1 ORDER BY id LIMIT 200
         ) d LEFT JOIN tallyhook.events e USING (source, event_id) ORDER BY d.id";
    ask(pool, sql, &[hash]).await
}

pub async fn closed_letters(pool: &Pool) -> Result<Answer> {
    let sql = "SELECT a.at, a.actor, a.action, a.note, a.event_id, e.id AS event, e.status
         FROM (
             SELECT * FROM tallyhook.audit_log WHERE action IN ('replay', 'resolve') ORDER BY id DESC LIMIT 10
         ) a LEFT JOIN tallyhook.events e USING (source, event_id) ORDER BY a.id DESC";
    ask(pool, sql, &[]).await
}

pub async fn find_objects(pool: &Pool, text: &str) -> Result<Answer> {
    let sql =
        "SELECT source, kind, id, status, as_of, uncertain FROM tallyhook.objects WHERE (id, kind) IN (
             SELECT id, kind FROM tallyhook.objects WHERE id = $1
             UNION SELECT id, 'customer' FROM tallyhook.customers WHERE lower(email) = lower($1)
             UNION SELECT id, 'checkout' FROM tallyhook.checkouts WHERE reference = $1
         ) ORDER BY as_of DESC LIMIT 50";
    let recent = "SELECT source, kind, id, status, as_of, uncertain FROM tallyhook.objects
         WHERE id = ANY (ARRAY(SELECT object_id FROM tallyhook.events ORDER BY id DESC LIMIT 200))
         ORDER BY as_of DESC LIMIT 25";
    if text.is_empty() { ask(pool, recent, &[]).await } else { ask(pool, sql, &[text]).await }
}

#[derive(Serialize)]
pub struct ObjectPage {
    /// One for each kind that has this id.
    states: Vec<Answer>,
    owned: Answer,
    entitlements: Answer,
    timeline: Answer,
    ledger: Answer,
    drift: Answer,
}

pub async fn object(pool: &Pool, source: &str, id: &str, kind: &str) -> Result<ObjectPage> {
    let (key, named) = ([source, id], [source, id, kind]);
    let kinds = "SELECT DISTINCT kind FROM tallyhook.objects, unnest(tallyhook.kinds_meant($1, $2, $3)) meant
         WHERE source = $1 AND id = $2 AND tallyhook.same_kind(id, kind, meant)";
    let mut states = Vec::new();
    for row in ask(pool, kinds, &named).await?.rows {
        let stored = row["kind"].as_str().unwrap_or_default();
        states.push(match Kind::from(stored) {
            Kind::Other(_) => {
                let sql = "SELECT * FROM tallyhook.objects WHERE source = $1 AND id = $2 AND kind = $3";
                ask(pool, sql, &[source, id, stored]).await?
            }
            kind => {
                let sql = format!("SELECT '{kind}' AS kind, * FROM tallyhook.{kind}s WHERE source = $1 AND id = $2");
                ask(pool, &sql, &key).await?
            }
        });
    }
    let owned = "SELECT source, kind, id, status, as_of, uncertain FROM tallyhook.objects
         WHERE source = $1 AND customer_id = $2 AND $3 IN ('', 'customer') ORDER BY as_of DESC LIMIT 100";
    let entitlements =
        "SELECT subscription_id, product_id, price_id, quantity FROM tallyhook.entitlements
         WHERE source = $1 AND (customer_id = $2 OR subscription_id = $2) LIMIT 100";
    let timeline = "SELECT t.*, e.id AS event, e.object_kind
         FROM tallyhook.timeline_of($2, $3) WITH ORDINALITY t LEFT JOIN tallyhook.events e USING (source, event_id)
         WHERE source = $1 ORDER BY ordinality DESC LIMIT 200";
    let ledger = "SELECT effective_at, payment_id, kind, amount, currency, sum(amount) OVER (PARTITION BY currency) AS total
         FROM tallyhook.ledger WHERE source = $1 AND payment_id = ANY (ARRAY(
             SELECT object_id FROM tallyhook.timeline_of($2, $3) WHERE entry = 'ledger'))
         ORDER BY effective_at DESC, id DESC LIMIT 200";
    let drift = "SELECT found_at, object_id, before, after
         FROM tallyhook.drift WHERE source = $1 AND object_id = ANY (ARRAY(
             SELECT object_id FROM tallyhook.timeline_of($2, $3) WHERE entry = 'drift'))
         ORDER BY found_at DESC LIMIT 50";
    Ok(ObjectPage {
        states,
        owned: ask(pool, owned, &named).await?,
        entitlements: ask(pool, entitlements, &key).await?,
        timeline: ask(pool, timeline, &named).await?,
        ledger: ask(pool, ledger, &named).await?,
        drift: ask(pool, drift, &named).await?,
    })
}
