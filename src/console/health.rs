//! The first page: whether anything is wrong, where, and since when.

use std::collections::HashMap;

use chrono::{TimeDelta, Utc};
use serde::Serialize;
use serde_json::json;

use super::plot::plots;
use super::queries::{PAGE_ROWS, lists};
use super::visit::{Page, Visit};
use crate::billing::Timestamp;
use crate::health::alerts::{self, Alert};
use crate::health::operations::{self, Health, RecipientHealth, Rejections};

/// Each has three plots of up to 120 bars.
const PAGE_SOURCES: usize = 12;
const SIGNS_SQL: &str = "SELECT * FROM tallyhook.health;\nSELECT * FROM tallyhook.recipient_health;\nSELECT * FROM tallyhook.rejections;";

/// Trouble that has not lasted long enough to raise an alert.
#[derive(Serialize)]
struct Sign {
    name: &'static str,
    source: Option<String>,
    recipient: Option<String>,
    since: Option<Timestamp>,
    detail: String,
}

pub async fn overview(visit: Visit) -> Page {
    let (pool, asker) = (&visit.admin.pool, visit.asker());
    let hours = visit.fields.number("hours")?.unwrap_or(1_u32).clamp(1, 24);
    let (mut health, alerts) = tokio::try_join!(operations::health(pool), alerts::list(pool))?;
    let (recipients, rejections) =
        tokio::try_join!(operations::recipient_health(pool), operations::rejections(pool))?;
    let refusing = lists::refusing_since(pool).await?;
    let mut signs =
        Vec::from_iter(health.iter().flat_map(|row| signs_of_source(row, &rejections, &refusing)));
    signs.extend(recipients.iter().filter_map(sign_of_recipient));
    signs.retain(|sign| !alerts.iter().any(|alert| tells_of(alert, sign)));

    let badges = |row: &Health| {
        let is_its = |source: &Option<String>| source.as_ref() == Some(&row.source);
        let raised =
            alerts.iter().filter(|alert| is_its(&alert.source)).map(|alert| alert.name.as_str());
        (
            Vec::from_iter(raised),
            Vec::from_iter(signs.iter().filter(|sign| is_its(&sign.source)).map(|sign| sign.name)),
        )
    };
    health.sort_by_cached_key(|row| {
        let (raised, signs) = badges(row);
        (
            row.dead == 0,
            raised.iter().all(|name| *name == "silence"),
            signs.is_empty(),
            raised.is_empty(),
        )
    });
    let all =
        Vec::from_iter(health.iter().map(|row| json!({"health": row, "badges": badges(row)})));
    let mut sources = asker.page_of("skip", PAGE_SOURCES, "SELECT * FROM tallyhook.health;", &all);
    let name = |source: &serde_json::Value| {
        source["health"]["source"].as_str().unwrap_or_default().to_owned()
    };
    let names = Vec::from_iter(sources.rows.iter().map(name));
    let activity =
        lists::activity(&asker, &Vec::from_iter(names.iter().map(String::as_str)), hours).await?;
    for (source, name) in sources.rows.iter_mut().zip(&names) {
        source["plots"] = json!(plots(&activity.rows, name, hours));
    }
    let values = json!({
        "hours": hours, "sources": sources, "activity_sql": activity.sql,
        "alerts": asker.page_of("alerts", PAGE_ROWS, "SELECT * FROM tallyhook.alerts;", &alerts),
        "signs": asker.page_of("signs", PAGE_ROWS, SIGNS_SQL, &signs),
        "rejections": asker.page_of("rejections", PAGE_ROWS, "SELECT * FROM tallyhook.rejections;", &rejections),
    });
    visit.render("overview", values)
}

fn tells_of(alert: &Alert, sign: &Sign) -> bool {
    (&alert.source, &alert.recipient) == (&sign.source, &sign.recipient)
        && matches!(
            (alert.name.as_str(), sign.name),
            ("rejections", "rejecting")
                | ("dead_letters", "dead")
                | ("reconcile_failing", "reconciling")
                | ("recipient_behind", "failing")
        )
}

fn seconds_ago(seconds: Option<f64>) -> Option<Timestamp> {
    Some(Utc::now() - TimeDelta::seconds(seconds? as i64))
}

fn signs_of_source(
    row: &Health,
    rejections: &[Rejections],
    refusing: &HashMap<String, Timestamp>,
) -> Vec<Sign> {
    let sign = |name, since, detail| Sign {
        name,
        source: Some(row.source.clone()),
        recipient: None,
        since,
        detail,
    };
    let is_since_last_webhook =
        |one: &&Rejections| one.source == row.source && Some(one.last_at) > row.last_received_at;
    let rejecting =
        rejections.iter().find(is_since_last_webhook).map(|Rejections { reason, .. }| {
            sign(
                "rejecting",
                refusing.get(&row.source).copied(),
                format!(
                    "Its last request was refused ({reason}), and none has been accepted since."
                ),
            )
        });
    let retrying = (row.retrying > 0).then(|| {
        sign(
            "retrying",
            seconds_ago(row.oldest_pending),
            format!("Events that have failed, and will be tried again: {}", row.retrying),
        )
    });
    let dead =
        (row.dead > 0).then(|| sign("dead", None, format!("Open dead letters: {}", row.dead)));
    let reconciling = row.reconcile_error.clone().map(|error| sign("reconciling", None, error));
    [rejecting, retrying, dead, reconciling].into_iter().flatten().collect()
}

fn sign_of_recipient(row: &RecipientHealth) -> Option<Sign> {
    let RecipientHealth { kind, recipient, pending, .. } = row;
    let (name, detail) = match &row.last_error {
        _ if row.paused => ("paused", format!("It is paused. Messages waiting: {pending}")),
        Some(error) if *pending > 0 => {
            ("failing", format!("Messages waiting: {pending}. The last error was: {error}"))
        }
        _ => return None,
    };
    Some(Sign {
        name,
        source: None,
        recipient: Some(format!("{kind}:{recipient}")),
        since: seconds_ago(row.oldest_pending),
        detail,
    })
}
