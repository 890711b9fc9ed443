//! Text as spreadsheets are to see it.

use std::io::Write;

use anyhow::Result;

use crate::payload::one_line;

/// A spreadsheet runs `=1+1`, and rounds a long number. After an apostrophe it leaves both alone.
pub fn spreadsheet_text(text: &str) -> String {
    // Where the list separator is a semicolon, each one begins a cell.
    let text = one_line(text).replace(';', ",");
    match text.chars().next() {
        Some(first) if !first.is_alphabetic() => format!("'{text}"),
        _ => text,
    }
}

pub fn write_csv<Row: IntoIterator<Item: AsRef<[u8]>>>(
    out: &mut impl Write,
    rows: impl IntoIterator<Item = Row>,
) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(out.write_all(&writer.into_inner()?)?)
}
