//! Whether the money adds up: the processor's balance, where the ledger differs from it, and a month's report.

pub mod balance;
pub mod breaks;
pub mod month;
pub mod report;
