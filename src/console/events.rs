//! The search for events, and one event's page.

use axum::extract::Path;
use axum::http::StatusCode;
use chrono::{NaiveDate, NaiveDateTime, TimeDelta, Utc};
use serde_json::json;

use super::changes;
use super::queries::events::{self, COUNTED_MAX, Filter, SCANNED_MAX};
use super::render::Problem;
use super::visit::{Fields, Page, Visit, bad_request};
use crate::billing::Timestamp;

pub async fn search(visit: Visit) -> Page {
    let fields = &visit.fields;
    if !["", "pending", "processed", "dead", "resolved"].contains(&fields.text("status")) {
        return Err(bad_request("`status` must be pending, processed, dead or resolved."));
    }
    let (from, until) = match [("from", false), ("until", true)]
        .map(|(name, is_end)| moment(fields, name, is_end))
    {
        [Ok(from), Ok(until)] => (from, until),
        [Err(complaint), _] | [_, Err(complaint)] => {
            return visit.complain("events", json!({}), &complaint);
        }
    };
    let filter = Filter {
        id: &fields.person("q"),
        source: fields.text("source"),
        status: fields.text("status"),
        origin: fields.text("origin"),
        r#type: &fields.typed("type"),
        from: &from,
        until: &until,
        before: fields.number("before")?,
        after: fields.number("after")?,
    };
    let mut values = json!(events::search(&visit.asker(), &filter).await?);
    (values["scanned_max"], values["counted_max"]) = (json!(SCANNED_MAX), json!(COUNTED_MAX));
    values["yesterday"] = json!((Utc::now() - TimeDelta::days(1)).format("%F %R").to_string());
    visit.render("events", values)
}

/// A day, a minute or a second in UTC, or an exact time. At the end of a period, all of the day, minute or second counts.
fn moment(fields: &Fields, name: &str, is_end: bool) -> Result<String, String> {
    let text = fields.typed(name).trim_end_matches("UTC").trim_end().replace(' ', "T");
    if text.is_empty() {
        return Ok(text);
    }
    let time = |format, seconds| {
        NaiveDateTime::parse_from_str(&text, format).map(|time| (time, TimeDelta::seconds(seconds)))
    };
    let read = (NaiveDate::parse_from_str(&text, "%F")
        .map(|day| (NaiveDateTime::from(day), TimeDelta::days(1))))
    .or_else(|_| time("%FT%R", 60))
    .or_else(|_| time("%FT%T", 1))
    .or_else(|_| text.parse::<Timestamp>().map(|time| (time.naive_utc(), TimeDelta::zero())));
    let (start, length) = (read.ok().filter(|_| !text.starts_with(['+', '-', '0']))).ok_or(
        format!("`{name}` must be a day or a time, such as 2026-11-30 or 2026-11-30 14:00."),
    )?;
    Ok((if is_end { start + length } else { start }).and_utc().to_rfc3339())
}

pub async fn event(visit: Visit, Path(id): Path<String>) -> Page {
    let missing = || {
        Problem(
            StatusCode::NOT_FOUND,
            format!(
                "There is no event with the number {id}. Search for a processor's id under Events."
            ),
        )
    };
    let (pool, id) = (&visit.admin.pool, id.parse().map_err(|_| missing())?);
    let details = events::details(&visit.asker(), id).await?;
    let source =
        details.event.rows.first().ok_or_else(missing)?["source"].as_str().unwrap_or_default();
    let mut values = json!(details);
    if let Some(source) = visit.admin.context.config.sources.get(source) {
        values["change"] = json!(changes::of_event(pool, &source.reader, id).await?);
    }
    if let Some((bytes, size)) = events::body(pool, id).await? {
        values["body"] = json!({"text": String::from_utf8_lossy(&bytes), "shown": bytes.len(), "size": size, "is_text": is_text(&bytes)});
    }
    visit.render("event", values)
}

/// Whether Postgres would take it as text. Its end may have been cut off.
fn is_text(body: &[u8]) -> bool {
    !body.contains(&0) && str::from_utf8(body).err().is_none_or(|error| error.error_len().is_none())
}
