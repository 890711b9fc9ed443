//! Connections, transactions and migrations. Each feature keeps its own statements.
//!
//! Queues swing between empty and huge faster than their statistics follow, so two spellings keep the
//! planner on the index that is meant. Neither changes a result:
//!
//! - `source || ''` and `id + 0` hide a column from the other indexes on it.
//! - `OFFSET 0` keeps a subquery as one look-up for each outer row, instead of a join.
//!
//! `server/plans.rs` holds the hot statements to their indexes.

mod connect;
mod constants;
mod error;
mod lock_order;
pub mod locks;
mod merged;
pub mod migrate;
mod pool;
pub mod rows;
pub mod schema;

pub use connect::connect;
pub use error::{Error, Result};
pub use merged::{Answer, Merged};
pub use pool::{GRACE, Plans, Pool, Query, Tx};
