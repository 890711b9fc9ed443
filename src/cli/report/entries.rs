//! Lists a month's entries, a batch at a time.

use std::io::{Write, stdout};

use anyhow::Result;
use serde_json::json;

use super::Format;
use super::cells::{spreadsheet_text, write_csv};
use crate::books::month::{Entries, Entry};
use crate::books::report::{Books, Report, major_units};
use crate::cli::output::safe_json;
use crate::payload::one_line;

const HEADER: [&str; 14] = [
    "effective_at",
    "source",
    "account",
    "id",
    "category",
    "currency",
    "gross",
    "fee",
    "tax",
    "net",
    "payment_id",
    "customer_id",
    "payout_id",
    "type",
];

pub async fn print(report: &Report<'_>, format: Format) -> Result<()> {
    // They go apart from the entries, which a program may be reading.
    for note in Books::read(report).await?.notes {
        eprintln!("note: {note}");
    }
    let mut entries = Entries::open(report.pool, &report.scope).await?;
    let (mut out, mut separator) = (Vec::new(), "");
    match format {
        Format::Text => write_line(&mut out, HEADER.map(|name| name.to_uppercase()))?,
        Format::Csv => write_csv(&mut out, [HEADER])?,
        Format::Json => write!(out, "[")?,
    }
    loop {
        let batch = entries.next_batch().await?;
        match format {
            Format::Text => (batch.iter())
                .try_for_each(|entry| write_line(&mut out, cells(report, entry, one_line)))?,
            Format::Csv => write_csv(
                &mut out,
                batch.iter().map(|entry| cells(report, entry, spreadsheet_text)),
            )?,
            Format::Json if batch.is_empty() => writeln!(out, "\n]")?,
            Format::Json => {
                for entry in &batch {
                    let mut object = json!(entry);
                    object["decimals"] = json!(report.decimals(&entry.source, &entry.currency));
                    write!(out, "{separator}\n{}", safe_json(&object.to_string()))?;
                    separator = ",";
                }
            }
        }
        stdout().write_all(&std::mem::take(&mut out))?;
        if batch.is_empty() {
            return Ok(entries.close().await?);
        }
    }
}

/// In the order of `HEADER`. `text` makes a processor's text safe.
fn cells(report: &Report, entry: &Entry, text: fn(&str) -> String) -> [String; 14] {
    let decimals = report.decimals(&entry.source, &entry.currency);
    let amount = |amount| major_units(amount, decimals);
    let optional = |value: &Option<String>| value.as_deref().map(text).unwrap_or_default();
    [
        entry.effective_at.clone(),
        text(&entry.source),
        optional(&entry.account),
        text(&entry.id),
        text(&entry.category),
        text(&entry.currency),
        amount(Some(entry.gross)),
        amount(entry.fee),
        amount(entry.tax),
        amount(entry.net),
        optional(&entry.payment_id),
        optional(&entry.customer_id),
        optional(&entry.payout_id),
        optional(&entry.r#type),
    ]
}

/// The columns have fixed widths, since the first line goes out before the widest is known.
fn write_line(out: &mut impl Write, cells: [String; 14]) -> std::io::Result<()> {
    let [at, source, account, id, category, currency, gross, fee, tax, net, payment_id, ..] = cells;
    let source = if account.is_empty() { source } else { format!("{source}/{account}") };
    // The time without its fraction and its offset.
    let at = at.get(..19).unwrap_or(&at);
    let line = format!(
        "{at:19}  {source:14}  {category:8}  {currency:8}  {gross:>10}  {fee:>8}  {tax:>8}  {net:>10}  {id:30}  {payment_id}"
    );
    writeln!(out, "{}", line.trim_end())
}
