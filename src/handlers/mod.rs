//! Runs users' code inside a transaction: an event's own, or that of some messages.

pub mod call;
pub mod messages;
mod sql;
pub mod supervisor;
