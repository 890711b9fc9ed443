//! Which kinds of work there are, in one round trip.

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;

use super::{Pool, Result};

/// False means that there is none. True may be out of date, or be work that is not yet due.
#[derive(Clone, Copy, Deserialize)]
pub struct Pending {
    pub new_events: bool,
    pub parked_events: bool,
    pub isolated_events: bool,
    /// These three are messages in the outbox.
    pub for_handlers: bool,
    pub for_queues: bool,
    pub for_destinations: bool,
    pub announcements: bool,
    pub erasures: bool,
}

impl Pending {
    /// Every stage has to look for itself.
    pub const UNKNOWN: Self = Self {
        new_events: true,
        parked_events: true,
        isolated_events: true,
        for_handlers: true,
        for_queues: true,
        for_destinations: true,
        announcements: true,
        erasures: true,
    };
}

pub(super) const LOOK: &str = "SELECT tallyhook.pending_work()";

pub async fn look(pool: &Pool) -> Result<Pending> {
    let rows: Vec<(Json<Pending>,)> = pool.call(query(LOOK)).await?;
    Ok(rows.first().ok_or(sqlx::Error::RowNotFound)?.0.0)
}
