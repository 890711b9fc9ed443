//! All SQL that the binary sends, as named functions. Each module has one subject.
//!
//! A few spellings change no result, and only keep the planner on the index that is meant:
//!
//! - `status || '' = 'pending'` and `id + 0` hide a column from the indexes on it. Otherwise a
//!   look-up by id could walk a queue's partial index, which stale statistics call empty.
//! - `OFFSET 0` keeps a subquery as one look-up for each outer row, instead of a join.
//! - `ctid` finds again, with no index, a row that the same statement has just found.
//!
//! The tests in `plans` hold the hot statements to their indexes.

pub mod access;
pub mod accounts;
pub mod alerts;
pub mod announcements;
pub mod attempts;
pub mod balance;
pub mod breaks;
mod connect;
pub mod console;
pub mod counts;
pub mod deliveries;
pub mod erasure;
mod error;
pub mod events;
pub mod fetches;
pub mod handlers;
pub mod inbox;
pub mod intake;
pub mod joined;
pub mod keys;
pub mod lines;
pub mod links;
pub mod load;
pub mod locks;
mod merged;
pub mod messages;
pub mod migrate;
pub mod operations;
pub mod pending;
#[cfg(all(test, feature = "sandbox"))]
mod plans;
mod pool;
pub mod progress;
pub mod queue;
pub mod rebuild;
pub mod recipients;
pub mod replicas;
pub mod report;
pub mod retention;
mod rows;
pub mod schema;
pub mod state;
pub mod sweeps;
pub mod waiting;

pub use connect::connect;
pub use error::{Error, Result};
pub use merged::{Answer, Merged};
pub use pool::{GRACE, Plans, Pool, Tx};
