//! `tallyhook report`: one month's money.

mod cells;
mod entries;
mod totals;

use anyhow::Result;
use chrono::NaiveDate;

use crate::books::report::{Report, first_day};
use crate::db::Pool;

#[derive(clap::Args)]
pub struct Arguments {
    /// The calendar month, such as 2026-11
    #[arg(long, value_name = "YYYY-MM", value_parser = first_day)]
    month: NaiveDate,
    /// Where the month begins and ends at midnight, such as Europe/Berlin
    #[arg(long, value_name = "ZONE", default_value = "UTC", allow_hyphen_values = true)]
    timezone: String,
    /// Report test money instead of live money
    #[arg(long)]
    test: bool,
    /// List each entry instead of the totals
    #[arg(long)]
    entries: bool,
    /// Print CSV, in major units
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON, in minor units
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Text,
    Csv,
    Json,
}

pub async fn run(pool: &Pool, arguments: Arguments) -> Result<()> {
    let Arguments { month: first_day, timezone, test, entries, csv, json } = arguments;
    let report = Report::open(pool, first_day, &timezone, !test).await?;
    let format = match (csv, json) {
        (true, _) => Format::Csv,
        (_, true) => Format::Json,
        _ => Format::Text,
    };
    let printed = match entries {
        true => entries::print(&report, format).await,
        false => totals::print(&report, format).await,
    };
    match printed {
        // As when `head` has had enough.
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => Ok(()),
        printed => printed,
    }
}

fn is_closed_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
