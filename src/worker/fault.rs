//! The ways in which an attempt can fail.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

use crate::payload::Unreadable;
use crate::store::{self, Tx};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error(transparent)]
    Database(#[from] store::Error),
    /// `pause_handler` knows this prefix.
    #[error("handler {name}: {cause}")]
    Handler { name: String, cause: Cause },
    #[error("another event holds its object")]
    Busy,
    #[error("the process or its connection ended during the last attempt")]
    Vanished,
    #[error("tallyhook panicked on this event, which is a bug; the log has the place")]
    Bug,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Database(store::Error),
    #[error("timed out after {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("panicked: {0}")]
    Panic(String),
    #[error("{0}")]
    Refused(String),
}

/// A payload that trips a bug must become a dead letter, not stop every replica in turn.
pub async fn contain<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or(Err(Fault::Bug))
}

impl Fault {
    /// Ends the failed transaction, and says whether its connection survived.
    pub async fn roll_back(&self, tx: Tx<'_>) -> bool {
        match self {
            Self::Database(store::Error::Silent)
            | Self::Handler {
                cause: Cause::Database(store::Error::Silent) | Cause::Timeout(_) | Cause::Panic(_),
                ..
            } => false,
            _ => tx.rollback().await.is_ok(),
        }
    }
}
