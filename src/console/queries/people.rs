//! One person or one object, as `console/support.sql` finds them.

use serde::Serialize;
use sqlx::query;

use super::{Asker, Rows};
use crate::billing::Kind;
use crate::db::{Pool, Result};

/// Words that lead to more customers and guests' objects than this are not one person's.
pub const MATCHES_MAX: i64 = 500;

/// The words that were typed, or else an object's id with its source and perhaps its kind.
#[derive(Clone, Copy)]
pub struct Who<'a> {
    pub text: &'a str,
    pub source: &'a str,
    pub kind: &'a str,
}

/// Each row also says how many are `meant`.
pub async fn matches(asker: &Asker<'_>, Who { text, source, kind }: Who<'_>) -> Result<Rows> {
    let sql = "SELECT f.*, o.account, o.livemode, o.name, o.email, o.created_at, o.deleted,
             count(*) FILTER (WHERE is_meant) OVER () AS meant
         FROM tallyhook.find($1, $2, $3) f
         LEFT JOIN tallyhook.summaries o ON (o.id, o.source, o.kind) = (f.id, f.source, f.kind)
         ORDER BY NOT is_meant, matched_by = 'same person', f.kind <> 'customer', o.created_at DESC, f.id";
    asker.list("matches", sql, &[text, source, kind]).await
}

/// Whether more events have failed than `failures_of` reads.
pub async fn has_unread_failures(pool: &Pool) -> Result<bool> {
    let select = query(
        "SELECT EXISTS (SELECT FROM tallyhook.dead_letters WHERE outbox_id IS NULL OFFSET 1000)
             OR EXISTS (SELECT FROM tallyhook.pending_jobs WHERE handlers IS NOT NULL AND attempts > 0 OFFSET 1000)",
    );
    Ok(pool.value(select).await? == Some(true))
}

pub async fn recent(asker: &Asker<'_>) -> Result<Rows> {
    let sql = "SELECT * FROM tallyhook.summaries
         WHERE id = ANY (ARRAY(SELECT object_id FROM tallyhook.events ORDER BY id DESC LIMIT 25)) ORDER BY as_of DESC";
    asker.ask(sql, &[]).await
}

#[derive(Serialize)]
pub struct Person {
    failures: Rows,
    access: Rows,
    users: Rows,
    orders: Rows,
    totals: Rows,
    kept: Rows,
    ledger: Rows,
    objects: Rows,
    timeline: Rows,
}

pub async fn person(asker: &Asker<'_>, Who { text, source, kind }: Who<'_>) -> Result<Person> {
    let failures =
        "SELECT * FROM tallyhook.failures_of($1, $2, $3) ORDER BY at DESC, event, recipient";
    let access = "SELECT * FROM tallyhook.person_access($1, $2, $3) ORDER BY why_not IS NOT NULL, user_id, plan, holder_id, product_id";
    let totals = "SELECT source, livemode, currency, coalesce(sum(amount) FILTER (WHERE kind = 'payment'), 0) AS paid,
             coalesce(-sum(amount) FILTER (WHERE kind = 'refund'), 0) AS refunded, coalesce(-sum(amount) FILTER (WHERE kind = 'dispute'), 0) AS disputed
         FROM tallyhook.ledger_of($1, $2, $3) GROUP BY 1, 2, 3 ORDER BY livemode DESC, source, currency";
    let kept =
        "SELECT * FROM tallyhook.kept_of($1, $2, $3) ORDER BY livemode DESC, source, currency";
    let users = "SELECT user_id, summary -> 'limits' AS limits, summary -> 'credits' AS credits,
             ARRAY(SELECT team_id FROM tallyhook.members m WHERE m.user_id = u.user_id ORDER BY 1 LIMIT 20) AS teams,
             ARRAY(SELECT m.user_id FROM tallyhook.members m WHERE team_id = u.user_id ORDER BY place LIMIT 21) AS members
         FROM tallyhook.users_of($1, $2, $3) u(user_id), tallyhook.access_summaries(ARRAY[user_id], NULL) summary ORDER BY user_id";
    let orders = "SELECT * FROM tallyhook.orders_of($1, $2, $3) ORDER BY number";
    let ledger =
        "SELECT * FROM tallyhook.ledger_of($1, $2, $3) ORDER BY effective_at DESC, id DESC";
    let objects = "SELECT DISTINCT o.*, o.kind <> 'subscription' AS is_listed_later FROM tallyhook.belongings($1, $2, $3) b, LATERAL (
             SELECT * FROM tallyhook.summaries WHERE id = b.id AND source = b.source AND (kind = b.kind OR id ~ '[^0-9]')) o
         ORDER BY is_listed_later, as_of DESC, id";
    let timeline = "SELECT t.*, e.id AS event, e.object_kind FROM (
             SELECT t.at, t.source, entry, object_id, event_id, type, status, detail, max(ordinality) AS place
             FROM tallyhook.find($1, $2, $3) f, tallyhook.timeline_of(f.id, f.kind) WITH ORDINALITY t
             WHERE is_meant AND t.source = f.source AND entry <> 'ledger' GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
         ) t LEFT JOIN tallyhook.events e USING (source, event_id) ORDER BY at DESC, place DESC";
    let who = &[text, source, kind];
    Ok(Person {
        failures: asker.list("failures", failures, who).await?,
        access: asker.list("access", access, who).await?,
        users: asker.list("users", users, who).await?,
        orders: asker.list("orders", orders, who).await?,
        totals: asker.ask(totals, who).await?,
        kept: asker.ask(kept, who).await?,
        ledger: asker.list("ledger", ledger, who).await?,
        objects: asker.list("objects", objects, who).await?,
        timeline: asker.list("timeline", timeline, who).await?,
    })
}

/// The object's rows, in the view of each kind that has its id, and what sweeps have corrected in it.
pub async fn object(
    asker: &Asker<'_>,
    Who { text: id, source, kind }: Who<'_>,
) -> Result<(Vec<Rows>, Rows)> {
    let kinds = "SELECT DISTINCT kind FROM tallyhook.objects, unnest(tallyhook.kinds_meant($1, $2, $3)) meant
         WHERE source = $1 AND id = $2 AND tallyhook.same_kind(id, kind, meant) ORDER BY kind";
    // As text, these keep every digit of their numbers.
    let texts = "jsonb_pretty(metadata) AS metadata_text, jsonb_pretty(data) AS data_text";
    let mut states = Vec::new();
    for row in asker.ask(kinds, &[source, id, kind]).await?.rows {
        let stored = row["kind"].as_str().unwrap_or_default();
        let from = match Kind::from(stored) {
            Kind::Other(_) => "FROM tallyhook.objects WHERE kind = $3 AND".into(),
            kind => format!(", $3::text AS kind FROM tallyhook.{kind}s WHERE"),
        };
        states.push(
            asker
                .ask(
                    &format!("SELECT *, {texts}\n{from} source = $1 AND id = $2"),
                    &[source, id, stored],
                )
                .await?,
        );
    }
    let drift = "SELECT found_at, before, after FROM tallyhook.drift WHERE source = $1 AND object_id = $2 ORDER BY id DESC";
    Ok((states, asker.list("drift", drift, &[source, id]).await?))
}
