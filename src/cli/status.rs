//! `tallyhook status`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::output::{or_dash, say, say_json, say_table};
use super::warnings::{self, Warning};
use crate::db::Pool;
use crate::health::alerts::{self, Alert};
use crate::health::durations::{ago, span};
use crate::health::operations::{self, DestinationHealth, RecipientHealth};
use crate::payload::one_line;

pub async fn run(pool: &Pool, as_json: bool, check: bool) -> Result<()> {
    let is_current = operations::has_alerts(pool).await?;
    ensure!(is_current || !check, "the schema has no alerts yet; run `tallyhook migrate`");
    let (alerts, recipients) = match is_current {
        true => (alerts::list(pool).await?, operations::recipient_health(pool).await?),
        false => Default::default(),
    };
    // Both views count the whole outbox, so the older is read only where the newer is missing.
    let destinations = match is_current {
        true => recipients.iter().filter_map(RecipientHealth::as_destination).collect(),
        false => operations::destination_health(pool).await?,
    };
    show(pool, &alerts, destinations, recipients, as_json).await?;
    ensure!(!check || alerts.is_empty(), "alerts raised: {}", alerts.len());
    Ok(())
}

async fn show(
    pool: &Pool,
    alerts: &[Alert],
    destinations: Vec<DestinationHealth>,
    mut recipients: Vec<RecipientHealth>,
    as_json: bool,
) -> Result<()> {
    let sources = operations::health(pool).await?;
    let rejections = operations::rejections(pool).await?;
    let warnings = warnings::find(pool).await?;
    let secrets = operations::signing_secrets(pool).await?;
    if as_json {
        return say_json(&json!({
            "sources": sources, "destinations": destinations, "rejections": rejections, "warnings": warnings,
            "recipients": recipients, "alerts": alerts, "signing_secrets": secrets,
        }));
    }
    if sources.is_empty() {
        say("No source has started yet. Run `tallyhook serve`.");
        return Ok(());
    }
    #[rustfmt::skip]
    let header = [
        "SOURCE", "PENDING", "RETRYING", "DEAD", "UNCERTAIN", "OLDEST", "LAG P99", "FAILING",
        "RECEIVED", "RECONCILED",
    ];
    let rows = sources.iter().map(|row| {
        [
            row.source.clone(),
            row.pending.to_string(),
            row.retrying.to_string(),
            row.dead.to_string(),
            row.uncertain.to_string(),
            or_dash(row.oldest_pending.map(span)),
            or_dash(row.lag_p99.map(span)),
            format!("{:.1}%", row.failure_rate * 100.0),
            or_dash(row.last_received_at.map(ago)),
            or_dash(row.last_reconciled_at.map(ago)),
        ]
    });
    say_table(header, rows);
    for row in &sources {
        if let Some(error) = &row.reconcile_error {
            say(&format!("\nReconciling {}: {}", row.source, one_line(error)));
        }
    }
    for Warning { source, message } in &warnings {
        say(&format!("\nWarning for {source}: {}", one_line(message)));
    }
    if !destinations.is_empty() {
        say("");
        let rows = destinations.into_iter().map(|row| {
            let (oldest, error) = (or_dash(row.oldest_pending.map(span)), or_dash(row.last_error));
            [row.destination, row.pending.to_string(), oldest, row.dead.to_string(), error]
        });
        say_table(["DESTINATION", "PENDING", "OLDEST", "DEAD", "LAST ERROR"], rows);
    }
    recipients.retain(|row| row.kind != "destination");
    if !recipients.is_empty() {
        say("");
        let rows = recipients.into_iter().map(|row| {
            let (oldest, error) = (or_dash(row.oldest_pending.map(span)), or_dash(row.last_error));
            [
                format!(
                    "{} {}{}",
                    row.kind,
                    row.recipient,
                    if row.paused { " (paused)" } else { "" }
                ),
                row.pending.to_string(),
                oldest,
                row.dead.to_string(),
                error,
            ]
        });
        say_table(["RECIPIENT", "PENDING", "OLDEST", "DEAD", "LAST ERROR"], rows);
    }
    if !rejections.is_empty() {
        say("");
        let rows = (rejections.into_iter())
            .map(|row| [row.source, row.reason, row.count.to_string(), ago(row.last_at)]);
        say_table(["SOURCE", "REJECTED FOR", "REQUESTS", "LAST"], rows);
    }
    if secrets.iter().any(|row| row.place > 1) {
        say("");
        let rows = secrets.into_iter().map(|row| {
            let [matched, needed] =
                [row.last_matched_at, row.last_needed_at].map(|at| or_dash(at.map(ago)));
            [row.source, format!("{} ({})", row.place, row.fingerprint), matched, needed]
        });
        say_table(["SOURCE", "SECRET", "LAST MATCHED", "LAST NEEDED"], rows);
    }
    if !alerts.is_empty() {
        say("");
        let rows = alerts.iter().map(|row| {
            [row.name.clone(), or_dash(row.source.clone()), ago(row.since), row.detail.clone()]
        });
        say_table(["ALERT", "SOURCE", "SINCE", "DETAIL"], rows);
    }
    Ok(())
}
