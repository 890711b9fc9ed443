//! What a report's figures leave out, in words.

use std::fmt;

use serde::Serialize;

use super::Report;
use crate::billing::Timestamp;
use crate::books::month::Period;
use crate::payload::one_line;

#[derive(Serialize)]
pub struct Note {
    pub source: String,
    /// Empty for the source's own, and `None` for all of its accounts.
    #[serde(skip_serializing_if = "is_no_connected_account")]
    pub account: Option<String>,
    /// `None` for all currencies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub currency: Option<String>,
    /// For programs.
    pub code: &'static str,
    pub text: String,
}

fn is_no_connected_account(account: &Option<String>) -> bool {
    account.as_ref().is_none_or(String::is_empty)
}

impl Note {
    pub fn new(source: &str, account: Option<&str>, code: &'static str, text: String) -> Self {
        Self {
            source: source.into(),
            account: account.map(String::from),
            currency: None,
            code,
            text,
        }
    }

    pub fn applies_to(&self, source: &str, account: &str, currency: &str) -> bool {
        self.source == source
            && self.account.as_ref().is_none_or(|own| own == account)
            && self.currency.as_ref().is_none_or(|own| own == currency)
    }
}

impl fmt::Display for Note {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts = [Some(&self.source), self.account.as_ref(), self.currency.as_ref()];
        let subject =
            parts.into_iter().flatten().map(String::as_str).filter(|part| !part.is_empty());
        formatter.write_str(&one_line(&format!(
            "{}: {}",
            Vec::from_iter(subject).join(" "),
            self.text
        )))
    }
}

pub const NO_LEDGER: &str = "no_ledger";

pub fn on_sources(report: &Report) -> Vec<Note> {
    let mut notes = Vec::new();
    for source in &report.sources {
        let mut add = |code, text| notes.push(Note::new(&source.source, None, code, text));
        if source.books.is_none() {
            let provider = &source.provider;
            add(
                NO_LEDGER,
                format!(
                    "No ledger is kept for this source of {provider}, so its money is not in this report."
                ),
            );
            continue;
        }
        if let count @ 1.. = source.unapplied_events {
            add(
                "unapplied_events",
                format!("Events that are pending or dead, and may hold money: {count}."),
            );
        }
        if let count @ 1.. = source.resolved_events {
            add(
                "resolved_events",
                format!(
                    "Events that were resolved without being applied, and may hold money: {count}."
                ),
            );
        }
        if let count @ 1.. = source.unpriced_payments {
            add(
                "unpriced_payments",
                format!(
                    "Payments that are left out, since no webhook has stated their amounts: {count}."
                ),
            );
        }
        if source.is_rebuilding {
            add(
                "rebuilding",
                "An upgrade is still rebuilding its state, so entries may be missing.".into(),
            );
        }
    }
    notes
}

pub fn on_periods(report: &Report, periods: &[Period]) -> Vec<Note> {
    let (mut notes, month) = (Vec::new(), &report.scope.month);
    let time = |time: Timestamp| time.format("%F %R UTC");
    for source in report.sources.iter().filter(|source| source.books.is_some()) {
        let name = &source.source;
        if periods.iter().any(|period| period.source == *name && period.account.is_empty()) {
            continue;
        }
        let mut add = |code, text| notes.push(Note::new(name, None, code, text));
        if report.scope.with_balance_api.contains(name) {
            let text = "The balance has not been read for this month, so only the ledger is shown. \
                Set `reconcile.balance`, and run `tallyhook backfill`.";
            notes.push(Note::new(name, Some(""), "not_read", text.into()));
        } else if source.since > month.from {
            let since = time(source.since);
            add(
                "since",
                format!(
                    "It has been heard only from {since}. Earlier money is here only after a backfill."
                ),
            );
        }
    }
    for Period { source, account, read_from, read_through } in periods {
        let mut add = |code, text| notes.push(Note::new(source, Some(account), code, text));
        if *read_from > month.from {
            let from = time(*read_from);
            add(
                "read_from",
                format!(
                    "The balance has been read only from {from}. `tallyhook backfill` reads the rest."
                ),
            );
        }
        if *read_through < month.to {
            add(
                "read_through",
                format!("The balance has been read only up to {}.", time(*read_through)),
            );
        }
    }
    notes
}
