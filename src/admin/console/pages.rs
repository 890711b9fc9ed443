//! The pages that only read.

use std::sync::Arc;

use axum::extract::{Extension, Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;

use super::plot::plots;
use super::render::{Problem, Visitor, render};
use crate::admin::Admin;
use crate::store::alerts;
use crate::store::console::{self, EventFilter, SCANNED_EVENTS_MAX};
use crate::store::operations;

/// Each has three plots of up to 120 bars.
const PAGE_SOURCES: usize = 12;

type Page = Result<Response, Problem>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Parameters {
    hours: u32,
    skip: usize,
    q: String,
    source: String,
    id: String,
    kind: String,
}

pub async fn overview(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(parameters): Query<Parameters>,
) -> Page {
    let hours = parameters.hours.clamp(1, 24);
    let mut health = operations::health(&admin.pool).await?;
    health.sort_by_key(|row| row.dead == 0 && row.retrying == 0 && row.reconcile_error.is_none());
    let (count, skipped) = (health.len(), parameters.skip.min(health.len()));
    let shown = &health[skipped..count.min(skipped + PAGE_SOURCES)];
    let names = Vec::from_iter(shown.iter().map(|row| row.source.as_str()));
    let activity = console::activity(&admin.pool, &names, hours).await?;
    let sources: Vec<_> = (shown.iter())
        .map(|row| json!({"plots": plots(&activity.rows, &row.source, hours), "health": row}))
        .collect();
    let values = json!({
        "hours": hours, "sources": sources, "activity_sql": activity.sql, "skipped": skipped, "source_count": count,
        "alerts": alerts::list(&admin.pool).await?,
        "recipients": operations::recipient_health(&admin.pool).await?,
        "rejections": operations::rejections(&admin.pool).await?,
    });
    Ok(render("overview", Some(&visitor), values))
}

pub async fn events(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(filter): Query<EventFilter>,
) -> Page {
    let (events, older) = console::events(&admin.pool, &filter).await?;
    let values = json!({
        "events": events, "older": older, "filter": filter, "scanned": SCANNED_EVENTS_MAX,
        "sources": admin.context.config.source_names(),
    });
    Ok(render("events", Some(&visitor), values))
}

pub async fn event(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<i64>,
) -> Page {
    let page = console::event(&admin.pool, id).await?;
    if page.event.rows.is_empty() {
        return Err(Problem(StatusCode::NOT_FOUND, format!("There is no event with id {id}.")));
    }
    Ok(render("event", Some(&visitor), json!(page)))
}

pub async fn objects(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(Parameters { q, .. }): Query<Parameters>,
) -> Page {
    let found = console::find_objects(&admin.pool, q.trim()).await?;
    Ok(render("objects", Some(&visitor), json!({"found": found, "q": q.trim()})))
}

pub async fn object(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(Parameters { source, id, kind, .. }): Query<Parameters>,
) -> Page {
    let mut values = json!(console::object(&admin.pool, &source, &id, &kind).await?);
    (values["source"], values["id"]) = (json!(source), json!(id));
    Ok(render("object", Some(&visitor), values))
}
