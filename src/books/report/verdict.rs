//! Whether a month's money adds up.

use std::collections::BTreeSet;

use serde::Serialize;

use super::notes::Note;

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
    /// `totals` has the source of each total, and whether that was compared with a balance.
    pub fn of(totals: &[(&str, bool)], notes: &[Note]) -> Self {
        let uncompared =
            totals.iter().filter(|(_, is_compared)| !is_compared).map(|(source, _)| *source);
        let uncompared = Vec::from_iter(BTreeSet::from_iter(uncompared));
        let (code, text) = if notes.iter().any(Note::is_a_difference) {
            ("differs", "The money does not add up.".into())
        } else if !uncompared.is_empty() {
            (
                "unproved",
                format!("Not compared with a processor's balance: {}.", uncompared.join(", ")),
            )
        } else if notes.iter().any(|note| !HARMLESS.contains(&note.code)) {
            ("unproved", "Some money may be missing, or was not compared.".into())
        } else {
            let (code, text) = if totals.is_empty() {
                ("empty", "No money is recorded")
            } else {
                ("agrees", "The money adds up")
            };
            let is_partial = notes.iter().any(|note| note.code == "read_through");
            (
                code,
                format!(
                    "{text}{}.",
                    if is_partial { ", as far as the balance has been read" } else { "" }
                ),
            )
        };
        Self { code, text }
    }
}
