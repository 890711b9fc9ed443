//! `tallyhook rerun` and `tallyhook catch-up`.

use anyhow::{Context, Result};
use chrono::{NaiveDate, NaiveTime, Utc};
use clap::Args;
use humantime_serde::re::humantime;
use serde_json::json;

use super::output::{say, say_json};
use crate::billing::Timestamp;
use crate::db::Pool;
use crate::health::operations::{self, Resend};

#[derive(Args)]
pub struct Arguments {
    /// A handler, queue or destination
    recipient: String,
    /// Only these message types, of those that it wants
    #[arg(long)]
    pattern: Option<String>,
    /// Count the messages, and send none
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Past {
    /// Only the messages of the event that has this id at its processor
    #[arg(long, value_name = "ID")]
    event: Option<String>,
    /// The oldest message to send: an age such as 7d, a date (UTC), or an RFC 3339 time
    #[arg(long, value_parser = time, value_name = "TIME", required_unless_present = "event")]
    since: Option<Timestamp>,
    /// The newest, if not now
    #[arg(long, value_parser = time, value_name = "TIME")]
    until: Option<Timestamp>,
}

fn time(text: &str) -> Result<Timestamp> {
    let midnight = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc());
    let ago = || {
        let age = chrono::TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?;
        Utc::now().checked_sub_signed(age)
    };
    text.parse()
        .ok()
        .or_else(midnight)
        .or_else(ago)
        .context("use 7d, 2026-01-31 or 2026-01-31T12:00:00Z")
}

/// With no `past` it is a catch-up.
pub async fn run(pool: &Pool, arguments: Arguments, past: Option<Past>) -> Result<()> {
    let Arguments { ref recipient, ref pattern, dry_run, json } = arguments;
    let past = past.map(|Past { since, until, event }| (since, until, event));
    let count =
        operations::resend(pool, Resend { recipient, past, pattern: pattern.as_deref(), dry_run })
            .await?;
    if json {
        return say_json(&json!({"messages": count, "dry_run": dry_run}));
    }
    say(&format!("Messages {}: {count}.", if dry_run { "that would be queued" } else { "queued" }));
    Ok(())
}
