//! The rules of access: what each subscription and order has paid for, as plain rows.
//!
//! Only evidence changes an answer. A payment that was not heard of is none, so where nothing is known
//! about the money, the processor's status is believed. Nothing here reads the clock. Users, plans and
//! grace are joined to the rows when they are read.

mod attempt;
mod changes;
mod evidence;
mod holder;
mod holding;
mod money;
mod order;
mod periods;
mod subscription;
mod verdict;

pub use evidence::{Evidence, History, Recurring, Refunded, Row, Wanted};
pub use holder::holders;
pub use holding::{Grant, GrantState, Holder, Holding, Inference, Reason};
pub use subscription::Seen;
