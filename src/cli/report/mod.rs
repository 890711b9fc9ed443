//! `tallyhook report`: one month's money.

mod cells;
mod entries;
mod notes;
mod totals;

use std::collections::HashMap;

use anyhow::{Context, Result};
use chrono::{Datelike, NaiveDate};
use sqlx::types::Json;

use crate::billing::Entries;
use crate::providers::{self, Provider, iso_decimals};
use crate::store::Pool;
use crate::store::report::{self, Scope, Source};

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

fn first_day(month: &str) -> Result<NaiveDate, &'static str> {
    let day = NaiveDate::parse_from_str(&format!("{}-01", month.trim()), "%Y-%m-%d").ok();
    day.filter(|day| (1970..9999).contains(&day.year()))
        .ok_or("a month is a year from 1970 and a number from 01 to 12, such as 2026-11")
}

struct Report<'a> {
    pool: &'a Pool,
    /// Such as `2026-11`.
    name: String,
    scope: Scope,
    sources: Vec<Source>,
    /// By source. One that only a later release knows is absent.
    providers: HashMap<String, &'static dyn Provider>,
}

impl Report<'_> {
    fn has_payouts(&self, source: &str) -> bool {
        let books = self.sources.iter().find(|one| one.source == source).and_then(|one| one.books);
        books.is_some_and(|books| books.has_payouts)
    }

    fn decimals(&self, source: &str, currency: &str) -> u16 {
        let provider = self.providers.get(source);
        provider.map_or_else(|| iso_decimals(currency), |provider| provider.decimals(currency))
    }
}

pub async fn run(pool: &Pool, arguments: Arguments) -> Result<()> {
    let Arguments { month: first_day, timezone, test, entries, csv, json } = arguments;
    let month = report::month(pool, first_day, timezone.trim()).await?.with_context(|| {
        format!("there is no time zone named `{timezone}`; use a name such as UTC or Europe/Berlin")
    })?;
    let mut sources = report::sources(pool).await?;
    let providers: HashMap<_, _> = (sources.iter())
        .filter_map(|one| Some((one.source.clone(), providers::named(&one.provider)?)))
        .collect();
    for source in sources.iter_mut().filter(|source| source.books.is_none()) {
        // No server of this release has started with it yet.
        let provider = providers.get(&source.source);
        source.books = provider.and_then(|provider| provider.books(&Default::default())).map(Json);
    }
    let with_balance_api = (sources.iter())
        .filter(|one| one.books.is_some_and(|books| books.entries == Entries::Api))
        .map(|one| one.source.clone())
        .collect();
    let scope = Scope { month, livemode: !test, with_balance_api };
    let report =
        Report { pool, name: first_day.format("%Y-%m").to_string(), scope, sources, providers };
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
