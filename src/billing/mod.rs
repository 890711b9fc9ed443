//! Billing rules that hold for every processor, as pure functions: which snapshot wins, what the
//! ledger should total, and what there is to announce. [`apply`] joins them.

mod apply;
mod balance;
mod balance_row;
mod books;
mod change;
mod claim;
mod event;
mod facts;
pub mod guard;
mod identity;
mod kind;
mod ledger;
mod ledger_group;
pub mod message;
mod mirror;
mod notice;
mod object;
mod rules;
mod sighting;
mod snapshot;
mod standing;
mod state;
mod tie;

pub use apply::{Applied, Report, Subject, apply, is_preexisting};
pub use balance::{BalanceEntry, Category, Costs};
pub use balance_row::BalanceRow;
pub use books::{Books, Entries};
pub use change::Change;
pub use claim::Claim;
pub use event::{Fetch, FetchReason, FormerId, NewEvent, Origin, Outcome};
pub use facts::Facts;
pub use identity::Identity;
pub use kind::Kind;
pub use ledger::{Cause, Entry};
pub use ledger_group::{LedgerGroup, Payment, Refunds, group_key};
pub use mirror::{Mirror, Writes};
pub use notice::{Notice, NoticedEvent};
pub use object::{FORMAT, Key, Object};
pub use rules::{NoQuirks, Rules};
pub use sighting::Sighting;
pub use snapshot::{Evidence, Extent, Snapshot};
pub use standing::Standing;
pub use state::{EntryKind, Item, Line, Money, Movement, State, Timestamp};
pub use tie::TIE_CANDIDATES_MAX;
