//! `/metrics`: this process's counters, and gauges read from the database at each scrape.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use chrono::Utc;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Admin;
use crate::billing::Timestamp;
use crate::health::alerts::{self, Alert};
use crate::health::operations::{self, DestinationHealth, Health, RecipientHealth};
use crate::replica::metrics::Labels;

/// The counters are worth having even when the database is silent.
const GAUGES_TIMEOUT: Duration = Duration::from_secs(4);

type Reader<'a, Row> = &'a dyn Fn(&Row) -> Option<f64>;

pub async fn scrape(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    let read = async {
        let sources = operations::health(&admin.pool).await.ok()?;
        let recipients = operations::recipient_health(&admin.pool).await.ok()?;
        Some((sources, recipients, alerts::list(&admin.pool).await.ok()?))
    };
    let health = tokio::time::timeout(GAUGES_TIMEOUT, read).await.ok().flatten();
    let mut gauges = Registry::with_prefix("tallyhook");
    let up = Gauge::<i64>::default();
    up.set(health.is_some().into());
    gauges.register("database_up", "Whether the database answered this scrape", up);
    let version = |_: &()| vec![("version", env!("CARGO_PKG_VERSION").into())];
    add(
        &mut gauges,
        &[("build_info", "1, with this replica's version", &|()| Some(1.0))],
        &[()],
        version,
    );
    if let Some((sources, recipients, alerts)) = health {
        add_sources(&mut gauges, &admin, &sources);
        add_destinations(
            &mut gauges,
            &Vec::from_iter(recipients.iter().filter_map(RecipientHealth::as_destination)),
        );
        add_recipients(&mut gauges, &recipients);
        add_alerts(&mut gauges, &alerts);
    }
    let mut text = String::new();
    encode(&mut text, &admin.context.metrics.registry)
        .and_then(|()| encode(&mut text, &gauges))
        .expect("a string takes any text");
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn add_sources(registry: &mut Registry, admin: &Admin, rows: &[Health]) {
    let age = |at: Timestamp| (Utc::now() - at).as_seconds_f64().max(0.0);
    // A source that has left the config is neither silent nor behind.
    let source = |row: &Health| admin.context.config.sources.get(&row.source);
    let interval = |row: &Health| Some(source(row)?.reconciliation.as_ref()?.events_every);
    let gauges: [(&str, &str, Reader<Health>); 9] = [
        ("pending_events", "Events yet to take effect", &|row| Some(row.pending as f64)),
        ("retrying_events", "Pending events that have failed", &|row| Some(row.retrying as f64)),
        ("dead_letters", "Open dead letters", &|row| Some(row.dead as f64)),
        ("uncertain_objects", "Rows that may be wrong", &|row| Some(row.uncertain as f64)),
        ("oldest_pending_seconds", "Age of the oldest pending event", &|row| {
            row.oldest_pending.or(Some(0.0))
        }),
        ("silence_seconds", "Time since the last verified request", &|row| {
            source(row).map(|_| age(row.last_received_at.unwrap_or(admin.started_at)))
        }),
        ("reconcile_age_seconds", "Time since both sweeps last succeeded", &|row| {
            interval(row).map(|_| age(row.last_reconciled_at.unwrap_or(admin.started_at)))
        }),
        ("reconcile_interval_seconds", "The setting events_every", &|row| {
            interval(row).map(|every| every.as_secs_f64())
        }),
        ("reconcile_error", "Whether health.reconcile_error is set", &|row| {
            interval(row).map(|_| row.reconcile_error.is_some().into())
        }),
    ];
    add(registry, &gauges, rows, |row| vec![("source", row.source.clone())]);
}

fn add_destinations(registry: &mut Registry, rows: &[DestinationHealth]) {
    let gauges: [(&str, &str, Reader<DestinationHealth>); 2] = [
        ("destination_pending", "Deliveries yet to be made", &|row| Some(row.pending as f64)),
        ("destination_oldest_pending_seconds", "Age of the oldest of those", &|row| {
            row.oldest_pending.or(Some(0.0))
        }),
    ];
    add(registry, &gauges, rows, |row| vec![("destination", row.destination.clone())]);
}

fn add_recipients(registry: &mut Registry, rows: &[RecipientHealth]) {
    let gauges: [(&str, &str, Reader<RecipientHealth>); 3] = [
        ("recipient_pending", "Messages that wait for a recipient", &|row| {
            Some(row.pending as f64)
        }),
        ("recipient_oldest_pending_seconds", "Age of the oldest of those", &|row| {
            row.oldest_pending.or(Some(0.0))
        }),
        ("recipient_dead_letters", "A recipient's open dead letters", &|row| Some(row.dead as f64)),
    ];
    add(registry, &gauges, rows, |row| {
        vec![("kind", row.kind.clone()), ("recipient", row.recipient.clone())]
    });
}

fn add_alerts(registry: &mut Registry, rows: &[Alert]) {
    let labels = |row: &Alert| {
        let [source, recipient] =
            [&row.source, &row.recipient].map(|name| name.clone().unwrap_or_default());
        vec![("name", row.name.clone()), ("source", source), ("recipient", recipient)]
    };
    add(registry, &[("alert", "1 for each row of the view alerts", &|_| Some(1.0))], rows, labels);
}

fn add<Row>(
    registry: &mut Registry,
    gauges: &[(&str, &str, Reader<Row>)],
    rows: &[Row],
    labels: impl Fn(&Row) -> Labels,
) {
    for (name, help, read) in gauges {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (row, value) in rows.iter().filter_map(|row| Some((row, read(row)?))) {
            family.get_or_create(&labels(row)).set(value);
        }
        registry.register(*name, *help, family);
    }
}
