//! The result of a comparison with the truth.

use chrono::DateTime;
use serde_json::Value;

#[derive(Debug, Default)]
pub struct Audit {
    pub rows: usize,
    pub uncertain: usize,
    /// Rows that are wrong without saying `uncertain`, and ledger totals that are wrong.
    pub misses: Vec<String>,
}

/// The truth has its times in Unix seconds.
pub fn same(expected: &Value, found: &Value) -> bool {
    let time = found.as_str().and_then(|text| DateTime::parse_from_rfc3339(text).ok());
    expected == found || time.is_some_and(|time| *expected == time.timestamp())
}
