//! Whether a failed attempt counts against its job.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sqlx::query;

use super::fault::{Cause, Failed, Fault};
use crate::db::{self, Pool};

/// How often a job is let off a failure that may not be its own.
const EXCUSES_MAX: u8 = 3;
/// The count of excuses starts afresh once this many jobs have one.
const EXCUSED_MAX: usize = 100_000;
/// A database that has started within this time was down when the attempt failed.
const JUST_STARTED: Duration = Duration::from_secs(5);

/// By job.
#[derive(Default)]
pub struct Excuses(Mutex<HashMap<i64, u8>>);

impl Excuses {
    /// A wait and an outage cost nothing. But a job can look like an outage, by using up memory or
    /// ending its connection. So if the database is well, that is excused only a few times.
    pub async fn is_to_blame(&self, pool: &Pool, job: i64, failed: &Failed) -> bool {
        let is_doubtful = match &failed.fault {
            Fault::Busy | Fault::Database(db::Error::Busy | db::Error::Connect(_)) => return false,
            Fault::Database(error) if error.is_lock_timeout() => return false,
            Fault::Database(error) | Fault::Handler { cause: Cause::Database(error), .. } => {
                error.is_outage() || error.is_deadlock()
            }
            Fault::Handler { cause: Cause::Refused(_), .. } => !failed.connection_survived,
            _ => false,
        };
        !is_doubtful || is_well(pool).await && !self.excuse(job)
    }

    fn excuse(&self, job: i64) -> bool {
        let mut excused = self.0.lock().unwrap();
        if excused.len() >= EXCUSED_MAX {
            excused.clear();
        }
        let times = excused.entry(job).or_default();
        *times = times.saturating_add(1);
        *times <= EXCUSES_MAX
    }
}

/// Whether Postgres has been up for a while, and could store an event.
async fn is_well(pool: &Pool) -> bool {
    let select = query(
        "SELECT pg_postmaster_start_time() < now() - make_interval(secs => $1) FROM tallyhook.try_an_event()",
    );
    matches!(pool.value(select.bind(JUST_STARTED.as_secs_f64())).await, Ok(Some(true)))
}
