//! The connections on which webhooks are committed, and whether a commit would succeed now.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::config::DatabaseUrl;
use crate::db::{Plans, Pool, Result};

/// One writer fills while the other waits for the disk.
pub const WRITERS: usize = 2;

const WRITE_NOTHING: &str = "SELECT tallyhook.write_nothing()";
const TRY_AN_EVENT: &str = "SELECT tallyhook.try_an_event()";

pub struct Intake {
    pub pool: Pool,
    /// A webhook could not be committed, and no trial has succeeded since.
    is_in_doubt: AtomicBool,
}

impl Intake {
    pub fn new(database: &DatabaseUrl, timeout: Duration) -> Self {
        let pool = Pool::new(database, WRITERS, timeout, Plans::ByIndex);
        Self { pool, is_in_doubt: AtomicBool::new(false) }
    }

    pub fn note_failure(&self) {
        self.is_in_doubt.store(true, Relaxed);
    }

    /// Fails unless a webhook could be committed.
    pub async fn probe(&self) -> Result<()> {
        let is_in_doubt = self.is_in_doubt.load(Relaxed);
        let mut tx = self.pool.begin().await?;
        tx.script(if is_in_doubt { TRY_AN_EVENT } else { WRITE_NOTHING }.into()).await?;
        tx.commit().await?;
        if is_in_doubt {
            self.is_in_doubt.store(false, Relaxed);
        }
        Ok(())
    }
}
