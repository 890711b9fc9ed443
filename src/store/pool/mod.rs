//! Connections, with a deadline on every call.
//!
//! sqlx's pool pings on each release with no deadline, so a silent network pins its slots. Here a
//! connection is reused only after its transaction has ended cleanly, and is closed otherwise.

mod tx;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::de::DeserializeOwned;
use sqlx::postgres::{PgArguments, PgConnection, PgRow};
use sqlx::types::Json;
use sqlx::{Connection, Executor, FromRow, Postgres, Row};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};

use super::connect::connect;
use super::error::{Error, Result};
use crate::config::DatabaseUrl;
pub use tx::Tx;
use tx::{RaiseOnDrop, decode};

pub type Query<'q> = sqlx::query::Query<'q, Postgres, PgArguments>;

/// A connection that has rested this long must answer a ping, within as long again.
const TRUSTED_REST: Duration = Duration::from_secs(1);
/// How long after Postgres should have given up on a statement we give up on Postgres.
pub const GRACE: Duration = Duration::from_secs(1);
/// Postgres ends a transaction whose client has been quiet for a little over the pool's timeout,
/// or for this long. That frees its locks.
const QUIET_MAX: Duration = Duration::from_secs(8);

/// The queue's tables swing between empty and huge faster than their statistics follow, and a
/// plan made when they were empty would read them whole. So every table is read by an index, and
/// every join is a loop of look-ups. Such plans are made once, and are too short to compile.
const INDEX_PLANS: &str = "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;";
const FRESH_PLANS: &str = "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off;";
const HAS_PLAIN_DEFAULTS: &str =
    "SELECT current_setting('transaction_isolation') = 'read committed'
    AND current_setting('statement_timeout')::interval NOT BETWEEN '1 ms' AND '5 s'";
const IS_STANDBY_AWAY: &str = "SELECT EXISTS (
    SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query_start < clock_timestamp() - interval '1 s')";

#[derive(Clone, Copy, PartialEq)]
pub enum Plans {
    ByIndex,
    /// For questions whose best plan depends on their arguments.
    Fresh,
}

pub struct Pool {
    url: DatabaseUrl,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    size: usize,
    slots: Semaphore,
    /// A connection has become idle.
    returned: Notify,
    /// A COMMIT got no answer, so its backend may still be there.
    has_lost_commit: AtomicBool,
    /// A statement outside any transaction gets our isolation level, and time enough, as last seen.
    has_plain_defaults: AtomicBool,
    /// The last `call` failed or was given up, so Postgres may still be running it.
    has_lost_call: AtomicBool,
    asking_about_standby: tokio::sync::Mutex<()>,
    pub(super) timeout: Duration,
    /// All are local to the transaction, which is what a transaction pooler needs.
    settings: String,
}

impl Pool {
    /// `timeout` bounds each statement, and the wait for a free connection.
    pub fn new(url: &DatabaseUrl, size: usize, timeout: Duration, plans: Plans) -> Self {
        let settings = format!(
            "{} SET LOCAL statement_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {};
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') IN ('off', 'local');",
            if plans == Plans::ByIndex { INDEX_PLANS } else { FRESH_PLANS },
            timeout.as_millis(),
            quiet_limit(timeout).as_millis(),
        );
        Self {
            url: url.clone(),
            idle: Mutex::default(),
            size,
            slots: Semaphore::new(size),
            returned: Notify::new(),
            has_lost_commit: AtomicBool::new(false),
            has_plain_defaults: AtomicBool::new(false),
            has_lost_call: AtomicBool::new(false),
            asking_about_standby: tokio::sync::Mutex::default(),
            timeout,
            settings,
        }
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
    pub(super) async fn call<T: for<'r> FromRow<'r, PgRow>>(
        &self,
        query: Query<'_>,
    ) -> Result<Vec<T>> {
        let mut tx = self.take().await?;
        if self.has_plain_defaults.load(Relaxed) && !self.has_lost_call.load(Relaxed) {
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
        let slot = timeout(self.timeout, self.slots.acquire()).await.map_err(|_| Error::Busy)?;
        let slot = slot.map_err(|_| Error::Busy)?;
        let connection = match self.rested().await {
            Some(connection) => connection,
            None => self.open_or_borrow().await?,
        };
        Ok(Tx::new(self, connection, slot))
    }

    /// Makes sure of one live connection, so that others who use up `max_connections` cannot shut us out.
    pub async fn keep_one(&self) -> Result<()> {
        let is_unused = self.slots.available_permits() == self.size;
        if is_unused && let Ok(_slot) = self.slots.try_acquire() {
            self.put_back(match self.rested().await {
                Some(connection) => connection,
                None => self.open().await?,
            });
        }
        Ok(())
    }

    fn put_back(&self, connection: PgConnection) {
        self.idle.lock().unwrap().push((connection, Instant::now()));
        self.returned.notify_one();
    }

    /// If Postgres has no room for another connection, waits for one that is in use.
    async fn open_or_borrow(&self) -> Result<PgConnection> {
        let refusal = match self.open().await {
            Err(error) if error.is(&["53300"]) => error,
            opened => return opened,
        };
        let borrow = async {
            loop {
                let are_others_busy = self.slots.available_permits() + 1 < self.size;
                match self.rested().await {
                    None if are_others_busy => self.returned.notified().await,
                    connection => return connection,
                }
            }
        };
        timeout(self.timeout, borrow).await.ok().flatten().ok_or(refusal)
    }

    async fn open(&self) -> Result<PgConnection> {
        let mut connection = self.connect_unless_standby_is_away().await?;
        let asked = connection.fetch_one(sqlx::raw_sql(HAS_PLAIN_DEFAULTS));
        self.has_plain_defaults.store(self.within(self.timeout, asked).await?.try_get(0)?, Relaxed);
        Ok(connection)
    }

    /// A backend that waits for a synchronous standby does not notice that its client has left.
    /// To replace each such connection would fill the server with them.
    async fn connect_unless_standby_is_away(&self) -> Result<PgConnection> {
        if !self.has_lost_commit.load(Relaxed) {
            return connect(&self.url).await;
        }
        let _turn = self.asking_about_standby.lock().await;
        let mut connection = connect(&self.url).await?;
        let asked = connection.fetch_one(sqlx::raw_sql(IS_STANDBY_AWAY));
        if self.within(TRUSTED_REST, asked).await?.try_get(0)? {
            timeout(GRACE, connection.close()).await.ok();
            return Err(Error::StandbyAway);
        }
        self.has_lost_commit.store(false, Relaxed);
        Ok(connection)
    }

    async fn rested(&self) -> Option<PgConnection> {
        let (mut connection, since) = self.idle.lock().unwrap().pop()?;
        if since.elapsed() < TRUSTED_REST
            || matches!(timeout(TRUSTED_REST, connection.ping()).await, Ok(Ok(())))
        {
            return Some(connection);
        }
        self.idle.lock().unwrap().clear();
        None
    }

    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        let result =
            timeout(limit + GRACE, call).await.map_or(Err(Error::Silent), |result| Ok(result?));
        if result.as_ref().is_err_and(Error::is_outage) {
            // The others lead to the same server, which is gone or no longer the primary.
            self.idle.lock().unwrap().clear();
        }
        result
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
