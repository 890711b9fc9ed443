//! Whether a month's money adds up.

use std::collections::BTreeSet;

use serde::Serialize;

use super::notes::Note;
use super::totals::Total;

/// The notes that tell of a difference.
const DIFFERENCES: [&str; 2] = ["breaks", "payouts_not_tied"];
/// Those that leave no doubt about what was compared.
const HARMLESS: [&str; 3] = ["read_through", "payouts_not_itemised", "unknown_fees"];

#[derive(Serialize)]
pub struct Verdict {
    /// `differs`, `unproved`, `agrees` or `empty`.
    pub code: &'static str,
    pub text: String,
}

impl Note {
    pub fn is_a_difference(&self) -> bool {
        DIFFERENCES.contains(&self.code)
    }
}

impl Verdict {
    pub fn of(totals: &[Total], notes: &[Note]) -> Self {
        let uncompared = totals.iter().filter(|total| total.breaks.is_none());
        let uncompared =
            Vec::from_iter(BTreeSet::from_iter(uncompared.map(|total| &*total.source)));
        let (code, text) = if notes.iter().any(Note::is_a_difference) {
            ("differs", "The money does not add up.".into())
        } else if !uncompared.is_empty() {
            (
                "unproved",
                format!("Not compared with a processor's balance: {}.", uncompared.join(", ")),
            )
        } else if notes.iter().any(|note| !HARMLESS.contains(&note.code)) {
            ("unproved", "Some money may be missing, or was not compared.".into())
        } else if totals.is_empty() {
            ("empty", "No money is recorded.".into())
        } else if notes.iter().any(|note| note.code == "read_through") {
            ("agrees", "The money adds up, as far as the balance has been read.".into())
        } else {
            ("agrees", "The money adds up.".into())
        };
        Self { code, text }
    }
}
