//! The ways in which an attempt can fail.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

use crate::db::{self, Tx};
use crate::payload::Unreadable;

pub const OVERTAKEN: &str = "overtaken: the object's status moved on before this message ran; resolve it, or replay it with even_if_overtaken";

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error(transparent)]
    Database(#[from] db::Error),
    #[error("handler {name}: {cause}")]
    Handler { name: String, cause: Cause },
    #[error("another event holds its object, or the memory that it needs")]
    Busy,
    #[error("{OVERTAKEN}")]
    Overtaken,
    #[error("tallyhook panicked on this event, which is a bug; the log has the place")]
    Bug,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Database(db::Error),
    #[error("timed out after {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("panicked: {0}")]
    Panic(String),
    #[error("{0}")]
    Refused(String),
    #[error(
        "ended the event's transaction; what it wrote after that is committed, so check before a replay"
    )]
    EndedTransaction,
}

/// A payload that trips a bug must become a dead letter, not stop every replica in turn.
pub async fn contain<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or(Err(Fault::Bug))
}

pub struct Failed {
    pub fault: Fault,
    pub connection_survived: bool,
}

impl From<db::Error> for Failed {
    fn from(error: db::Error) -> Self {
        Self { fault: error.into(), connection_survived: false }
    }
}

/// Commits what succeeded, and rolls back what did not.
pub async fn end<T>(tx: Tx<'_>, result: Result<T, Fault>) -> Result<T, Failed> {
    let fault = match result {
        Ok(value) => return Ok(tx.commit().await.map(|()| value)?),
        Err(fault) => fault,
    };
    let unusable = match &fault {
        Fault::Database(db::Error::Silent) => true,
        Fault::Handler { cause, .. } => matches!(
            cause,
            Cause::Database(db::Error::Silent)
                | Cause::Timeout(_)
                | Cause::Panic(_)
                | Cause::EndedTransaction
        ),
        _ => false,
    };
    Err(Failed { connection_survived: !unusable && tx.rollback().await.is_ok(), fault })
}
