//! Rows for a terminal.

use comfy_table::Table;
use comfy_table::presets::NOTHING;

use crate::text::one_line;

pub fn show<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    super::say(&table.trim_fmt());
}

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}
