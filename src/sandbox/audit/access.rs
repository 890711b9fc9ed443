//! Compares what each sample user may do with what they should.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use sqlx::types::Json;
use sqlx::{PgConnection, query_as, query_scalar, raw_sql};

use super::disagreements;
use crate::sample::{AccessTruth, Audit, Processor, same};

/// Defines the sample plans, and records what is announced. Call it before any event is sent.
pub async fn prepare(database: &mut PgConnection) -> sqlx::Result<()> {
    raw_sql(include_str!("access.sql")).execute(database).await.map(drop)
}

/// The same, for one processor. Stripe's sample references are not users, and the others' are.
pub async fn prepare_for(processor: Processor, database: &mut PgConnection) -> sqlx::Result<()> {
    prepare(database).await?;
    if processor != Processor::STRIPE {
        raw_sql("SELECT tallyhook.set_policy(user_keys => '{metadata.user_id,reference}')")
            .execute(database)
            .await?;
    }
    Ok(())
}

/// Compares the views, `can` at every time that matters, and the messages.
pub async fn access(truth: &AccessTruth, database: &mut PgConnection) -> sqlx::Result<Audit> {
    let mut audit = Audit { rows: truth.grants.len() + truth.plans.len(), ..Audit::default() };
    // An order that may be a subscription's is held back for some minutes, which this skips.
    let age = "UPDATE tallyhook.events SET processed_at = processed_at - interval '5 minutes' WHERE object_kind = 'order'";
    raw_sql(age).execute(&mut *database).await?;
    let truth = &AccessTruth { grants: truth.added_up(), ..truth.clone() };
    let doubtful = compare_rows(truth, database, &mut audit).await?;
    compare_answers(truth, database, &doubtful, &mut audit).await?;
    let select = "SELECT what FROM tallyhook_sample.disagreements LIMIT 20";
    audit.misses.extend(disagreements(select, database).await?);
    Ok(audit)
}

/// Returns the users who have a row that is rightly in doubt.
async fn compare_rows<'a>(
    truth: &'a AccessTruth,
    database: &mut PgConnection,
    audit: &mut Audit,
) -> sqlx::Result<BTreeSet<&'a str>> {
    let select = "SELECT id, coalesce(to_jsonb(p), '{}') || to_jsonb(g) FROM tallyhook.grants g LEFT JOIN tallyhook.purchases p USING (id)";
    let found: Vec<(String, Json<Value>)> = query_as(select).fetch_all(&mut *database).await?;
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    found.into_iter().for_each(|(id, row)| rows.entry(id).or_default().push(row.0));
    let select =
        "SELECT object_id FROM tallyhook.events WHERE status = 'dead' AND object_id IS NOT NULL";
    let dead: Vec<String> = query_scalar(select).fetch_all(&mut *database).await?;

    let select = "SELECT id FROM tallyhook.purchases WHERE order_id = ANY ($1)";
    let unwanted: Vec<String> =
        query_scalar(select).bind(&truth.no_purchases).fetch_all(&mut *database).await?;
    audit.misses.extend(
        unwanted.iter().map(|id| format!("{id} is a subscription's payment, and no purchase")),
    );

    let mut doubtful = BTreeSet::new();
    for (id, expected) in &truth.grants {
        let rows = rows.get(id).map_or(&[][..], Vec::as_slice);
        if dead.iter().any(|object| id.starts_with(object))
            || rows.iter().any(|row| row["uncertain"] == true)
        {
            audit.uncertain += 1;
            doubtful.extend(expected["user_id"].as_str());
        } else if rows.iter().any(|row| may_differ(expected, row)) {
            doubtful.extend(expected["user_id"].as_str());
        } else if let [row] = rows {
            let mut columns = expected
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(name, _)| !name.starts_with('_'));
            let wrong = columns.find(|(name, value)| !same(value, &row[name]));
            audit.misses.extend(wrong.map(|(name, value)| {
                format!("{id} has {name} {}, not {value}, as {}", row[name], row["reason"])
            }));
        } else {
            audit.misses.push(format!("{id} has {} grants, not 1", rows.len()));
        }
    }
    Ok(doubtful)
}

fn may_differ(expected: &Value, row: &Value) -> bool {
    let until = row["until"].as_str().and_then(|time| DateTime::parse_from_rfc3339(time).ok());
    let is_paid_ahead = until
        .zip(expected["_or_until_after"].as_i64())
        .is_some_and(|(until, time)| until.timestamp() > time);
    row["state"] == expected["state"] && is_paid_ahead
        || expected["_unless"].as_array().is_some_and(|reasons| reasons.contains(&row["reason"]))
}

async fn compare_answers(
    truth: &AccessTruth,
    database: &mut PgConnection,
    doubtful: &BTreeSet<&str>,
    audit: &mut Audit,
) -> sqlx::Result<()> {
    let mut held = BTreeMap::<_, Vec<&Value>>::new();
    for grant in truth.grants.values() {
        if let Some(key) = grant["user_id"]
            .as_str()
            .filter(|user| !doubtful.contains(user))
            .zip(grant["plan"].as_str())
        {
            held.entry(key).or_default().push(grant);
        }
    }
    let (now, mut questions) = (Utc::now().timestamp(), Vec::new());
    for ((user_id, plan), grants) in held {
        let ends = Vec::from_iter(grants.iter().filter_map(|grant| grant["until"].as_i64()));
        let times =
            ends.iter().flat_map(|until| [until - 1, until + 1]).chain([now, now + 400 * 86_400]);
        // The truth does not know the fraction of a second at which access ends.
        for at in times.filter(|at| !ends.contains(at)) {
            let can = grants.iter().any(|grant| match grant["until"].as_i64() {
                Some(until) => at < until,
                None => ["trial", "active", "owned"].iter().any(|state| grant["state"] == *state),
            });
            questions.push(json!({"user_id": user_id, "plan": plan, "at": DateTime::from_timestamp(at, 0), "can": can}));
        }
    }
    for (user_id, days) in &truth.plans {
        // The first day, and those around each change.
        let changes = days.windows(2).filter(|pair| pair[0].1 != pair[1].1).flatten();
        for (at, held) in changes.chain(&days[..1]).chain(days.last()) {
            questions.extend(["pro", "team"].map(|plan| json!({"user_id": user_id, "plan": plan, "at": at, "can": *held == Some(plan)})));
        }
    }
    let select = "SELECT format('can(%L, %L, %L) is not %s', user_id, plan, at, can::text)
             FROM jsonb_to_recordset($1) AS q(user_id text, plan text, at timestamptz, can boolean)
             WHERE tallyhook.can(user_id, plan, at) <> can";
    audit
        .misses
        .extend(query_scalar::<_, String>(select).bind(Json(questions)).fetch_all(database).await?);
    Ok(())
}
