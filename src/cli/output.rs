//! What the commands print: lines, JSON and tables.

use std::io::Write;

use anyhow::Result;
use comfy_table::Table;
use comfy_table::presets::NOTHING;

use crate::payload::one_line;

/// Unlike `println!`, it does not panic when `head` closes the pipe.
pub fn say(text: &str) {
    writeln!(std::io::stdout(), "{text}").ok();
}

pub fn say_json(value: &impl serde::Serialize) -> Result<()> {
    // JSON escapes the other control characters, but a terminal obeys these too.
    let escape = |character: char| match character {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", character as u32),
        _ => character.into(),
    };
    say(&serde_json::to_string_pretty(value)?.chars().map(escape).collect::<String>());
    Ok(())
}

pub fn say_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    say(&table.trim_fmt());
}

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}
