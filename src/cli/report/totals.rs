//! Prints a month's totals.

use std::io::{Write, stdout};

use anyhow::Result;

use super::Format;
use super::cells::{spreadsheet_text, write_csv};
use crate::books::report::{Books, FIGURES, Note, Report, Total, UNKNOWN};
use crate::cli::output::{figures_table, safe_json};

pub async fn print(report: &Report<'_>, format: Format) -> Result<()> {
    let (books, out) = (Books::read(report).await?, &mut stdout());
    match format {
        Format::Text => write_text(&books, out),
        Format::Csv => write_table(&books, out),
        Format::Json => Ok(writeln!(out, "{}", safe_json(&serde_json::to_string_pretty(&books)?))?),
    }
}

fn write_text(books: &Books, out: &mut impl Write) -> Result<()> {
    let mode = if books.livemode { "Live" } else { "Test" };
    writeln!(out, "{mode} money in {}, {}. {}\n", books.month, books.timezone, books.verdict.text)?;
    let header = ["source", "currency"].into_iter().chain(FIGURES).map(str::to_uppercase);
    let rows = books.totals.iter().map(|total| {
        let source = format!("{} {}", total.source, total.account()).trim_end().into();
        [source, total.currency.clone()].into_iter().chain(total.figures()).collect()
    });
    if !books.totals.is_empty() {
        writeln!(out, "{}\n", figures_table(header.collect(), 2, rows))?;
    }
    Ok(books.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?)
}

fn write_table(books: &Books, out: &mut impl Write) -> Result<()> {
    let row = |key: [&str; 3], figures: [String; 8], notes: Vec<&Note>| {
        let notes = Vec::from_iter(notes.iter().map(|note| note.text.as_str())).join(" ");
        let cells = key.map(spreadsheet_text).into_iter().chain(figures);
        Vec::from_iter(cells.chain([spreadsheet_text(&notes)]))
    };
    let applies = |note: &Note, total: &Total| {
        note.applies_to(&total.source, total.account(), &total.currency)
    };
    let totals = books.totals.iter().map(|total| {
        let notes = books.notes.iter().filter(|note| applies(note, total)).collect();
        row([&total.source, total.account(), &total.currency], total.figures(), notes)
    });
    // A note with no figures, such as that of a source with no ledger, gets a row of its own.
    let others = (books.notes.iter())
        .filter(|note| !books.totals.iter().any(|total| applies(note, total)))
        .map(|note| {
            let key = [&note.source, note.account.as_deref().unwrap_or_default(), ""];
            row(key, FIGURES.map(|_| UNKNOWN.into()), vec![note])
        });
    write_csv(
        out,
        [["source", "account", "currency"].into_iter().chain(FIGURES).chain(["notes"])],
    )?;
    write_csv(out, totals.chain(others))
}
