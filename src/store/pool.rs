//! Connections and transactions, with a deadline on every call.
//!
//! sqlx's pool pings on each release with no deadline, so a silent network pins its slots. Here a
//! connection is reused only after its transaction has ended cleanly, and is closed otherwise.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgConnection, PgRow};
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, FromRow, Postgres};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::{Error, Result};

pub type Query<'q> = sqlx::query::Query<'q, Postgres, PgArguments>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that has rested this long must answer a ping, within as long again.
const TRUSTED_REST: Duration = Duration::from_secs(1);
/// How long after Postgres should have given up on a statement we give up on Postgres.
pub const GRACE: Duration = Duration::from_secs(1);
/// Postgres ends a transaction whose client has gone quiet, which frees its locks.
const ABANDONED_AFTER: Duration = Duration::from_secs(8);

/// The queue's tables swing between empty and huge faster than their statistics follow, and a
/// plan cached when they were empty would read them whole.
const INDEX_PLANS: [(&str, &str); 6] = [
    ("plan_cache_mode", "force_generic_plan"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("jit", "off"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Plans {
    ByIndex,
    /// For questions whose best plan depends on their arguments.
    Fresh,
}

pub struct Pool {
    options: PgConnectOptions,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    slots: Semaphore,
    patience: Duration,
    begin: Arc<str>,
}

impl Pool {
    /// `patience` bounds each statement, and the wait for a free connection.
    pub fn new(options: &PgConnectOptions, size: usize, patience: Duration, plans: Plans) -> Self {
        let planning: String = match plans {
            Plans::ByIndex => INDEX_PLANS
                .iter()
                .map(|(name, value)| format!("SET LOCAL {name} = {value};"))
                .collect(),
            Plans::Fresh => {
                "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off;".into()
            }
        };
        // All of it is local to the transaction, which is what a transaction pooler needs.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {planning}
             SET LOCAL statement_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {};
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
            patience.as_millis(),
            ABANDONED_AFTER.as_millis(),
        );
        Self {
            options: options.clone(),
            idle: Mutex::default(),
            slots: Semaphore::new(size),
            patience,
            begin: begin.into(),
        }
    }

    pub async fn begin(&self) -> Result<Tx<'_>> {
        let slot = timeout(self.patience, self.slots.acquire()).await.map_err(|_| Error::Busy)?;
        let slot = slot.map_err(|_| Error::Busy)?;
        let connection = match self.rested().await {
            Some(connection) => connection,
            None => connect(&self.options).await?,
        };
        let mut tx = Tx { pool: self, connection, patience: self.patience, _slot: slot };
        tx.script(self.begin.clone()).await?;
        Ok(tx)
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
        patience: Duration,
        call: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        let result =
            timeout(patience + GRACE, call).await.map_or(Err(Error::Silent), |result| Ok(result?));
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

pub async fn connect(options: &PgConnectOptions) -> Result<PgConnection> {
    let name = options.get_application_name().unwrap_or("tallyhook");
    let options =
        options.clone().application_name(name).extra_float_digits(None).disable_statement_logging();
    timeout(CONNECT_TIMEOUT, options.connect())
        .await
        .map_err(|_| Error::Silent)?
        .map_err(Error::Connect)
}

fn decode<T: for<'r> FromRow<'r, PgRow>>(rows: &[PgRow]) -> Result<Vec<T>> {
    Ok(rows.iter().map(T::from_row).collect::<sqlx::Result<_>>()?)
}

/// Dropping it closes the connection, which rolls it back.
pub struct Tx<'a> {
    pool: &'a Pool,
    connection: PgConnection,
    patience: Duration,
    _slot: SemaphorePermit<'a>,
}

impl Tx<'_> {
    pub async fn execute(&mut self, query: Query<'_>) -> Result<u64> {
        Ok(self.pool.within(self.patience, self.connection.execute(query)).await?.rows_affected())
    }

    /// Runs a statement that takes `rows` as one JSON array, unless there are none.
    pub async fn execute_for<T: Serialize + Sync>(
        &mut self,
        sql: &'static str,
        rows: &[T],
    ) -> Result<()> {
        if !rows.is_empty() {
            self.execute(sqlx::query(sql).bind(Json(rows))).await?;
        }
        Ok(())
    }

    async fn fetch(&mut self, query: Query<'_>) -> Result<Vec<PgRow>> {
        self.pool.within(self.patience, self.connection.fetch_all(query)).await
    }

    pub async fn rows<T: for<'r> FromRow<'r, PgRow>>(
        &mut self,
        query: Query<'_>,
    ) -> Result<Vec<T>> {
        decode(&self.fetch(query).await?)
    }

    pub async fn value<T>(&mut self, query: Query<'_>) -> Result<T>
    where
        (T,): for<'r> FromRow<'r, PgRow>,
    {
        Ok(self.rows::<(T,)>(query).await?.pop().ok_or(sqlx::Error::RowNotFound)?.0)
    }

    async fn script(&mut self, sql: Arc<str>) -> Result<()> {
        self.pool
            .within(self.patience, self.connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))))
            .await
            .map(drop)
    }

    /// Gives users' code the planner that it expects, and `patience` for each statement. With
    /// `may_idle`, it may also spend that long between statements.
    pub async fn hand_over(&mut self, patience: Duration, may_idle: bool) -> Result<()> {
        let mut sql: String =
            INDEX_PLANS.iter().map(|(name, _)| format!("SET LOCAL {name} TO DEFAULT;")).collect();
        sql += &format!("SET LOCAL statement_timeout = {};", patience.as_millis());
        if may_idle {
            sql += &format!(
                "SET LOCAL idle_in_transaction_session_timeout = {}",
                (patience + ABANDONED_AFTER).as_millis()
            );
        }
        self.script(sql.into()).await?;
        // The caller's own deadline comes first, and knows whom to blame.
        self.patience = patience + ABANDONED_AFTER;
        Ok(())
    }

    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.connection
    }

    pub async fn commit(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub async fn rollback(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    async fn end(mut self, verb: &str) -> Result<()> {
        self.patience = self.pool.patience;
        self.script(verb.into()).await?;
        self.pool.idle.lock().unwrap().push((self.connection, Instant::now()));
        Ok(())
    }
}
