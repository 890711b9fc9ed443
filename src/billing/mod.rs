//! Billing rules that hold for every processor, as pure functions: which snapshot wins, what the
//! ledger should total, and what there is to announce. [`apply`] joins them.

mod apply;
mod change;
mod event;
pub mod guard;
mod identity;
mod kind;
mod ledger;
mod ledger_group;
pub mod message;
mod mirror;
mod object;
mod rules;
mod snapshot;
mod state;
mod tie;

pub use apply::{Applied, Report, Subject, apply, is_preexisting};
pub use change::Change;
pub use event::{Fetch, FetchReason, FormerId, NewEvent, Origin, Outcome};
pub use identity::Identity;
pub use kind::Kind;
pub use ledger::{Cause, Entry};
pub use ledger_group::{LedgerGroup, Payment, Refunds, group_key};
pub use mirror::{Mirror, Writes};
pub use object::{FORMAT, Key, Object};
pub use rules::{NoQuirks, Rules};
pub use snapshot::{Evidence, Extent, Snapshot};
pub use state::{EntryKind, Item, Money, Movement, State, Timestamp};
pub use tie::TIE_CANDIDATES_MAX;
