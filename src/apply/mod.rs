//! Applies events: each one's record, state, ledger, messages and handlers commit together.
//!
//! [`shards`] is the fast path. It claims new events with SKIP LOCKED, and [`batch`] commits their
//! effects with their processed ids, behind the version guard. An event that is slow, large or
//! failing becomes a job, and [`jobs`] takes it through the same code.

mod batch;
mod claimed;
mod effects;
pub mod handover;
pub mod jobs;
pub mod linking;
mod overtaken;
mod plan;
mod prepare;
mod recent;
pub mod shards;
mod telling;

use std::sync::Arc;

use crate::messages::routes::OwnRecipients;
use crate::replica::context::Context;
use recent::Recent;

pub struct Applier {
    context: Arc<Context>,
    own: Arc<OwnRecipients>,
    /// The keys of objects that were just waited for in vain.
    busy: Recent<i32>,
}

impl Applier {
    pub fn new(context: Arc<Context>, own: Arc<OwnRecipients>) -> Arc<Self> {
        Arc::new(Self { context, own, busy: Recent::default() })
    }
}
