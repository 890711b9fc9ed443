//! The open connections of a pool, and how it gets more.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sqlx::postgres::PgConnection;
use sqlx::{Connection, Executor, Row};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};

use crate::config::DatabaseUrl;
use crate::db::connect::connect;
use crate::db::error::{Error, Result};

/// A connection that has rested this long must answer a ping, within as long again.
const TRUSTED_REST: Duration = Duration::from_secs(1);
/// How long after Postgres should have given up on a statement we give up on Postgres.
pub const GRACE: Duration = Duration::from_secs(1);
/// A connection that has rested this long is closed.
const IDLE_MAX: Duration = Duration::from_secs(10);
/// With this many in use, one is waited for briefly before another is opened. Otherwise an idle
/// replica would keep as many as its timers ever wanted at one moment.
const OPENED_AT_ONCE: usize = 2;
const WAIT_BEFORE_OPENING: Duration = Duration::from_millis(20);
const HAS_PLAIN_DEFAULTS: &str =
    "SELECT current_setting('transaction_isolation') = 'read committed'
    AND current_setting('statement_timeout')::interval NOT BETWEEN '1 ms' AND '5 s'";
const IS_STANDBY_AWAY: &str = "SELECT EXISTS (
    SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query_start < clock_timestamp() - interval '1 s')";

pub struct Connections {
    url: DatabaseUrl,
    /// The one that was used last is on top, so that the others can rest until they are closed.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    size: usize,
    pub unused: Semaphore,
    /// A connection has become idle.
    returned: Notify,
    /// A COMMIT got no answer, so its backend may still be there.
    pub has_lost_commit: AtomicBool,
    /// A statement outside any transaction gets our isolation level, and time enough, as last seen.
    pub has_plain_defaults: AtomicBool,
    asking_about_standby: tokio::sync::Mutex<()>,
}

impl Connections {
    pub fn new(url: &DatabaseUrl, size: usize) -> Self {
        Self {
            url: url.clone(),
            idle: Mutex::default(),
            size,
            unused: Semaphore::new(size),
            returned: Notify::new(),
            has_lost_commit: AtomicBool::new(false),
            has_plain_defaults: AtomicBool::new(false),
            asking_about_standby: tokio::sync::Mutex::default(),
        }
    }

    pub fn in_use(&self) -> usize {
        self.size - self.unused.available_permits()
    }

    /// The caller has a permit of `unused`.
    pub async fn get(&self, limit: Duration) -> Result<PgConnection> {
        let patience = Instant::now() + WAIT_BEFORE_OPENING;
        loop {
            if let Some(connection) = self.rested().await {
                return Ok(connection);
            }
            if self.in_use() <= OPENED_AT_ONCE
                || tokio::time::timeout_at(patience, self.returned.notified()).await.is_err()
            {
                return self.open_or_borrow(limit).await;
            }
        }
    }

    pub fn close_unused(&self) {
        let mut idle = self.idle.lock().unwrap();
        for (connection, _) in idle.extract_if(.., |(_, since)| since.elapsed() > IDLE_MAX) {
            tokio::spawn(timeout(GRACE, connection.close()));
        }
    }

    pub fn put_back(&self, connection: PgConnection) {
        self.idle.lock().unwrap().push((connection, Instant::now()));
        self.returned.notify_one();
    }

    /// If Postgres has no room for another connection, waits for one that is in use.
    async fn open_or_borrow(&self, limit: Duration) -> Result<PgConnection> {
        let refusal = match self.open(limit).await {
            Err(error) if error.is(&["53300"]) => error,
            opened => return opened,
        };
        let borrow = async {
            loop {
                let are_others_busy = self.in_use() > 1;
                match self.rested().await {
                    None if are_others_busy => self.returned.notified().await,
                    connection => return connection,
                }
            }
        };
        timeout(limit, borrow).await.ok().flatten().ok_or(refusal)
    }

    async fn open(&self, limit: Duration) -> Result<PgConnection> {
        let mut connection = self.connect_unless_standby_is_away().await?;
        let asked = connection.fetch_one(sqlx::raw_sql(HAS_PLAIN_DEFAULTS));
        self.has_plain_defaults.store(self.within(limit, asked).await?.try_get(0)?, Relaxed);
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

    pub async fn within<T>(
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
}
