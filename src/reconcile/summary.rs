//! What one pass read, and what it had to leave out.

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::http::api_client::ApiError;

/// One missing permission can be the reason for thousands of objects.
const REASONS_MAX: usize = 10;

#[derive(Clone, Default, Serialize)]
pub struct Summary {
    pub events_listed: u64,
    pub recovered: u64,
    pub objects_read: u64,
    pub differences: u64,
    /// Stored objects that the API does not know. They are left as they are.
    pub not_found: u64,
    /// Payments that were read again, because the ledger differed from the balance.
    pub payments_fetched: u64,
    pub requests: i64,
    /// What the API refused, or failed on.
    pub lists_skipped: u64,
    pub objects_skipped: u64,
    pub skipped_for: Vec<String>,
}

impl Summary {
    pub(super) fn skip_list(&mut self, error: &ApiError) {
        self.lists_skipped += 1;
        self.note_reason(error.to_string());
    }

    pub(super) fn skip_objects(&mut self, count: u64, reason: &impl ToString) {
        self.objects_skipped += count;
        self.note_reason(reason.to_string());
    }

    fn note_reason(&mut self, reason: String) {
        if self.skipped_for.len() < REASONS_MAX && !self.skipped_for.contains(&reason) {
            self.skipped_for.push(reason);
        }
    }

    pub(super) fn require_whole(&self) -> Result<()> {
        let Self { lists_skipped: lists, objects_skipped: objects, skipped_for, .. } = self;
        ensure!(
            lists + objects == 0,
            "{} (lists skipped: {lists}, objects skipped: {objects})",
            skipped_for.join("; ")
        );
        Ok(())
    }
}
