//! One month's money, for `tallyhook report` and the console.

mod amounts;
mod notes;
mod totals;
mod verdict;

use std::collections::HashMap;

use anyhow::{Context, Result};
use chrono::{Datelike, NaiveDate};
use sqlx::types::Json;

use super::month::{self, Scope, Source};
use crate::billing::{self, Entries};
use crate::db::Pool;
use crate::providers::{self, Provider, iso_decimals};
pub use amounts::{UNKNOWN, major_units};
pub use notes::Note;
pub use totals::{Books, FIGURES, Total};

pub fn first_day(month: &str) -> Result<NaiveDate, &'static str> {
    let day = NaiveDate::parse_from_str(&format!("{}-01", month.trim()), "%Y-%m-%d").ok();
    day.filter(|day| (1970..9999).contains(&day.year()))
        .ok_or("a month is a year from 1970 and a number from 01 to 12, such as 2026-11")
}

pub struct Report<'a> {
    pub pool: &'a Pool,
    /// Such as `2026-11`.
    pub name: String,
    pub scope: Scope,
    sources: Vec<Source>,
    /// By source. One that only a later release knows is absent.
    providers: HashMap<String, &'static dyn Provider>,
}

impl<'a> Report<'a> {
    pub async fn open(
        pool: &'a Pool,
        first_day: NaiveDate,
        timezone: &str,
        livemode: bool,
    ) -> Result<Self> {
        let month = month::month(pool, first_day, timezone.trim()).await?.with_context(|| {
            format!(
                "there is no time zone named `{timezone}`; use a name such as UTC or Europe/Berlin"
            )
        })?;
        let mut sources = month::sources(pool, &month, livemode).await?;
        let providers: HashMap<_, _> = (sources.iter())
            .filter_map(|one| Some((one.source.clone(), providers::named(&one.provider)?)))
            .collect();
        for source in sources.iter_mut().filter(|source| source.books.is_none()) {
            // No server of this release has started with it yet.
            let provider = providers.get(&source.source);
            source.books =
                provider.and_then(|provider| provider.books(&Default::default())).map(Json);
        }
        let with_balance_api = (sources.iter())
            .filter(|one| one.books.is_some_and(|books| books.entries == Entries::Api))
            .map(|one| one.source.clone())
            .collect();
        let scope = Scope { month, livemode, with_balance_api };
        Ok(Self { pool, name: first_day.format("%Y-%m").to_string(), scope, sources, providers })
    }

    fn books_of(&self, source: &str) -> Option<billing::Books> {
        Some(self.sources.iter().find(|one| one.source == source)?.books?.0)
    }

    pub fn decimals(&self, source: &str, currency: &str) -> u16 {
        let provider = self.providers.get(source);
        provider.map_or_else(|| iso_decimals(currency), |provider| provider.decimals(currency))
    }
}
