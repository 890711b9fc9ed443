//! Processor-neutral billing rules, as pure functions: which snapshot wins, what the ledger
//! should total, and which messages a change yields.

mod event;
pub mod guard;
pub mod ledger;
pub mod message;
mod state;
mod tie;

pub use event::NewEvent;
pub use state::*;
pub use tie::{Evidence, TIE_CANDIDATES_MAX};
