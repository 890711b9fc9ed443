//! The pages that are plain lists.

use std::collections::HashMap;

use sqlx::query;

use super::{Asker, Rows, where_given};
use crate::billing::Timestamp;
use crate::db::{Pool, Result};

/// Sixty bins that end now, for each of these sources.
pub async fn activity(asker: &Asker<'_>, sources: &[&str], bin_minutes: u32) -> Result<Rows> {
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
    asker.ask(sql, &[&bin_minutes.to_string(), &sources.join(",")]).await
}

/// For each source whose last request was refused, the minute of the first refusal since it accepted one.
pub async fn refusing_since(pool: &Pool) -> Result<HashMap<String, Timestamp>> {
    let select = query(
        "SELECT source, min(minute) FROM tallyhook.tallies JOIN tallyhook.sources USING (source)
         WHERE what NOT IN ('live', 'test') AND minute >= coalesce(date_trunc('minute', last_received_at), '-infinity')
             AND source IN (SELECT source FROM tallyhook.rejections WHERE (last_at <= last_received_at) IS NOT TRUE)
         GROUP BY source",
    );
    Ok(HashMap::from_iter(pool.rows(select).await?))
}

pub async fn uncertain(asker: &Asker<'_>, source: &str) -> Result<Rows> {
    let (filter, arguments) = where_given(&[("source = $?", source)]);
    asker
        .list(
            "skip",
            &format!("SELECT * FROM tallyhook.uncertain_objects{filter}\nORDER BY as_of DESC, id"),
            &arguments,
        )
        .await
}

/// The newest actions in brief, and each that matches.
pub async fn audit(asker: &Asker<'_>, action: &str, words: &str) -> Result<[Rows; 2]> {
    let summary = "SELECT max(at) AS at, action, actor, note, count(*) FROM (SELECT * FROM tallyhook.audit_log ORDER BY id DESC LIMIT 100000) newest
         GROUP BY date_trunc('hour', at), action, actor, note ORDER BY max(id) DESC LIMIT 15";
    let matches = "($? IN (event_id, source, details ->> 'user_id', details ->> 'id') OR strpos(actor || ' ' || coalesce(note, ''), $?) > 0)";
    let (filter, arguments) = where_given(&[("action = $?", action), (matches, words)]);
    let each = format!("SELECT * FROM tallyhook.actions{filter}\nORDER BY id DESC");
    Ok([asker.ask(summary, &[]).await?, asker.list("skip", &each, &arguments).await?])
}

pub async fn has_only_test_money(pool: &Pool) -> Result<bool> {
    let select = query(
        "SELECT NOT bool_or(livemode) FROM (SELECT livemode FROM tallyhook.ledger ORDER BY effective_at DESC LIMIT 10000) newest",
    );
    Ok(pool.value(select).await? == Some(Some(true)))
}

pub async fn recipients(asker: &Asker<'_>) -> Result<Rows> {
    let sql = "SELECT kind, name, pattern, livemode, sources, paused, pending, dead, last_error,
             extract(epoch FROM oldest_pending) AS oldest_pending
         FROM tallyhook.recipient_health h(kind, name) FULL JOIN tallyhook.recipients USING (kind, name)
         ORDER BY (paused OR dead > 0 OR last_error IS NOT NULL) IS NOT TRUE, kind, name";
    asker.list("skip", sql, &[]).await
}

/// The plans, the policy, the gifts, and what is paid for and gives nothing.
pub async fn plans(asker: &Asker<'_>) -> Result<[Rows; 4]> {
    Ok([
        asker.list("plans", "SELECT * FROM tallyhook.plans ORDER BY name", &[]).await?,
        asker.ask("SELECT * FROM tallyhook.policy", &[]).await?,
        asker
            .list(
                "gifts",
                "SELECT *, until <= now() AS has_ended, plan NOT IN (SELECT name FROM tallyhook.plans) AS is_removed FROM tallyhook.gifts ORDER BY user_id, plan",
                &[],
            )
            .await?,
        asker
            .list("loose", "SELECT * FROM tallyhook.loose_ends ORDER BY since DESC, id", &[])
            .await?,
    ])
}

/// A period's payouts, and the breaks of any time.
pub async fn payouts_and_breaks(
    asker: &Asker<'_>,
    from: &str,
    to: &str,
    livemode: bool,
) -> Result<[Rows; 2]> {
    let payouts = "SELECT source, id, status, amount, currency, arrival_date, entries_net, ties_out FROM tallyhook.payouts
         WHERE created_at >= $1::timestamptz AND created_at < $2::timestamptz AND livemode = $3::boolean
         ORDER BY created_at, id";
    let breaks =
        "SELECT source, payment_id, kind, currency, ours, theirs FROM tallyhook.ledger_breaks
         WHERE livemode = $1::boolean ORDER BY source, payment_id, kind";
    let livemode = &livemode.to_string();
    Ok([
        asker.list("payouts", payouts, &[from, to, livemode]).await?,
        asker.list("breaks", breaks, &[livemode]).await?,
    ])
}
