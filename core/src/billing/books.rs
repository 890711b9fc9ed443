//! What is known of a source's money.

use serde::{Deserialize, Serialize};

/// `books/books.sql` reads it from `sources.books`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Books {
    pub entries: Entries,
    /// It is a merchant of record.
    pub keeps_tax: bool,
    pub has_payouts: bool,
}

/// Where balance entries come from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entries {
    /// Objects of their own, which are read if the source asks for it.
    Api,
    /// Each payment, refund and dispute states its own.
    Objects,
    /// Several objects report the same money, and only the ledger counts it once.
    Ledger,
}
