//! What the commands print: lines, JSON and tables.

use std::io::Write;

use anyhow::Result;
use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, Table};

use crate::payload::one_line;

/// Unlike `println!`, it does not panic when `head` closes the pipe.
pub fn say(text: &str) {
    writeln!(std::io::stdout(), "{text}").ok();
}

pub fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say(&safe_json(&serde_json::to_string_pretty(value)?));
    Ok(())
}

/// JSON escapes the other control characters, but a terminal obeys these too.
pub fn safe_json(json: &str) -> String {
    let escape = |character: char| match character {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", character as u32),
        _ => character.into(),
    };
    match json.bytes().all(|byte| byte < 0x7f) {
        true => json.into(),
        false => json.chars().map(escape).collect(),
    }
}

pub fn say_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    say(&figures_table(header.map(String::from).into(), N, rows.into_iter().map(Vec::from)));
}

/// The columns from `first_figure` on are aligned to the right.
pub fn figures_table(
    header: Vec<String>,
    first_figure: usize,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.into_iter().map(|cell| one_line(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
        if column.index >= first_figure {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}
