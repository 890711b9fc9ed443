//! Connections, with a deadline on every call.
//!
//! sqlx's pool pings on each release with no deadline, so a silent network pins its slots. Here a
//! connection is reused only after its transaction has ended cleanly, and is closed otherwise.

mod connections;
mod tx;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::de::DeserializeOwned;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::types::Json;
use sqlx::{FromRow, Postgres};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::error::{Error, Result};
use crate::config::DatabaseUrl;
use connections::Connections;
pub use connections::GRACE;
pub use tx::Tx;
use tx::{RaiseOnDrop, decode};

pub type Query<'q> = sqlx::query::Query<'q, Postgres, PgArguments>;

/// Postgres ends a transaction whose client has been quiet for a little over the pool's timeout,
/// or for this long. That frees its locks.
const QUIET_MAX: Duration = Duration::from_secs(8);

/// The queue's tables swing between empty and huge faster than their statistics follow, and a
/// plan made when they were empty would read them whole. So every table is read by an index, and
/// every join is a loop of look-ups. Such plans are made once, and are too short to compile or to
/// share among processes.
const INDEX_PLANS: &str = "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit = off;
    SET LOCAL max_parallel_workers_per_gather = 0;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;";
const FRESH_PLANS: &str = "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off;";

#[derive(Clone, Copy, PartialEq)]
pub enum Plans {
    ByIndex,
    /// For questions whose best plan depends on their arguments.
    Fresh,
}

/// One stage's share of some connections, with its own limits and settings.
pub struct Pool {
    connections: Arc<Connections>,
    /// How many more this stage may use at once.
    unused: Semaphore,
    /// The last `call` failed or was given up, so Postgres may still be running it.
    has_lost_call: AtomicBool,
    pub timeout: Duration,
    /// All are local to the transaction, which is what a transaction pooler needs.
    settings: String,
}

impl Pool {
    /// `timeout` bounds each statement, and the wait for a free connection.
    pub fn new(url: &DatabaseUrl, size: usize, timeout: Duration, plans: Plans) -> Self {
        Self::on(Arc::new(Connections::new(url, size)), size, timeout, plans)
    }

    /// For a stage that may use `size` of the same connections at once.
    pub fn share(&self, size: usize, timeout: Duration, plans: Plans) -> Self {
        Self::on(self.connections.clone(), size, timeout, plans)
    }

    fn on(connections: Arc<Connections>, size: usize, timeout: Duration, plans: Plans) -> Self {
        let settings = format!(
            "{} SET LOCAL statement_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {};
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') IN ('off', 'local');",
            if plans == Plans::ByIndex { INDEX_PLANS } else { FRESH_PLANS },
            timeout.as_millis(),
            quiet_limit(timeout).as_millis(),
        );
        let has_lost_call = AtomicBool::new(false);
        Self { connections, unused: Semaphore::new(size), has_lost_call, timeout, settings }
    }

    /// Makes a statement give up sooner if it is only waiting for a lock.
    pub fn with_lock_timeout(mut self, lock_timeout: Duration) -> Self {
        self.settings += &format!("SET LOCAL lock_timeout = {};", lock_timeout.as_millis());
        self
    }

    pub async fn begin(&self) -> Result<Tx<'_>> {
        let mut tx = self.take().await?;
        tx.begin().await.map(|()| tx)
    }

    /// Runs and commits one statement in one round trip. None of the pool's settings apply, so it
    /// must call a function that chooses its own plans and bounds its own waits for locks. It cannot
    /// have a timeout of its own, so after one has failed, the next get a transaction with ours.
    pub async fn call<T: for<'r> FromRow<'r, PgRow>>(&self, query: Query<'_>) -> Result<Vec<T>> {
        let mut tx = self.take().await?;
        if self.connections.has_plain_defaults.load(Relaxed) && !self.has_lost_call.load(Relaxed) {
            let failed = RaiseOnDrop(&self.has_lost_call);
            let rows = tx.end_with(query).await?;
            std::mem::forget(failed);
            return decode(&rows);
        }
        tx.begin().await?;
        let rows = tx.rows(query).await?;
        tx.commit().await?;
        self.has_lost_call.store(false, Relaxed);
        Ok(rows)
    }

    async fn take(&self) -> Result<Tx<'_>> {
        let permits = async {
            Some([self.unused.acquire().await.ok()?, self.connections.unused.acquire().await.ok()?])
        };
        let permits = timeout(self.timeout, permits).await.ok().flatten().ok_or(Error::Busy)?;
        Ok(Tx::new(self, self.connections.get(self.timeout).await?, permits))
    }

    /// Makes sure of one live connection, so that others who use up `max_connections` cannot shut us out.
    pub async fn keep_one(&self) -> Result<()> {
        if self.connections.in_use() == 0 {
            self.take().await?.put_back();
        }
        self.close_unused();
        Ok(())
    }

    pub fn close_unused(&self) {
        self.connections.close_unused();
    }

    /// Runs one statement in a transaction of its own.
    pub async fn rows<T: for<'r> FromRow<'r, PgRow>>(&self, query: Query<'_>) -> Result<Vec<T>> {
        let mut tx = self.begin().await?;
        let rows = tx.fetch(query).await?;
        tx.commit().await?;
        decode(&rows)
    }

    pub async fn value<T: Send>(&self, query: Query<'_>) -> Result<Option<T>>
    where
        (T,): for<'r> FromRow<'r, PgRow>,
    {
        Ok(self.rows::<(T,)>(query).await?.pop().map(|(value,)| value))
    }

    /// For a statement whose rows are each one JSON value.
    pub async fn documents<T: DeserializeOwned + 'static>(
        &self,
        query: Query<'_>,
    ) -> Result<Vec<T>> {
        Ok(self
            .rows::<(Json<T>,)>(query)
            .await?
            .into_iter()
            .map(|(document,)| document.0)
            .collect())
    }

    pub async fn execute(&self, query: Query<'_>) -> Result<u64> {
        let mut tx = self.begin().await?;
        let count = tx.execute(query).await?;
        tx.commit().await?;
        Ok(count)
    }
}

fn quiet_limit(timeout: Duration) -> Duration {
    QUIET_MAX.min(timeout + GRACE)
}
