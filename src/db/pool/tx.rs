//! A transaction, with a deadline on every call, which users' code can borrow.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;
use sqlx::postgres::{PgConnection, PgRow};
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow};
use tokio::sync::SemaphorePermit;

use super::{Pool, Query, quiet_limit};
use crate::db::Result;

/// Undoes what users' code has set. `RESET ALL` leaves the two roles alone.
const RESET: &str = "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL;";

pub(super) fn decode<T: for<'r> FromRow<'r, PgRow>>(rows: &[PgRow]) -> Result<Vec<T>> {
    Ok(rows.iter().map(T::from_row).collect::<sqlx::Result<_>>()?)
}

/// Dropping it closes the connection, which rolls it back.
pub struct Tx<'a> {
    pool: &'a Pool,
    connection: PgConnection,
    timeout: Duration,
    /// Users' code has run, and what it left in the session is yet to be dropped.
    needs_cleaning: bool,
    _permits: [SemaphorePermit<'a>; 2],
}

impl<'a> Tx<'a> {
    pub(super) fn new(
        pool: &'a Pool,
        connection: PgConnection,
        permits: [SemaphorePermit<'a>; 2],
    ) -> Self {
        Self { pool, connection, timeout: pool.timeout, needs_cleaning: false, _permits: permits }
    }

    pub(super) async fn begin(&mut self) -> Result<()> {
        self.script(format!("BEGIN ISOLATION LEVEL READ COMMITTED; {}", self.pool.settings)).await
    }

    pub async fn execute(&mut self, query: Query<'_>) -> Result<u64> {
        self.clean().await?;
        Ok(self
            .pool
            .connections
            .within(self.timeout, self.connection.execute(query))
            .await?
            .rows_affected())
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

    pub async fn fetch(&mut self, query: Query<'_>) -> Result<Vec<PgRow>> {
        self.clean().await?;
        self.pool.connections.within(self.timeout, self.connection.fetch_all(query)).await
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

    /// Runs statements that take no arguments. Their text must be our own.
    pub async fn script(&mut self, sql: String) -> Result<()> {
        let sql = self.take_cleaning() + &sql;
        self.pool
            .connections
            .within(self.timeout, self.connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))))
            .await
            .map(drop)
    }

    /// Gives users' code the settings that it expects, and `timeout` for each statement. With
    /// `may_idle`, it may also spend that long between statements.
    pub async fn hand_over(&mut self, timeout: Duration, may_idle: bool) -> Result<()> {
        let quiet = quiet_limit(self.pool.timeout);
        let idle = if may_idle { timeout + quiet } else { quiet };
        let (statement, idle) = (timeout.as_millis(), idle.as_millis());
        self.script(format!(
            "{RESET} SET LOCAL statement_timeout = {statement}; SET LOCAL idle_in_transaction_session_timeout = {idle}"
        ))
        .await?;
        self.allow(timeout);
        Ok(())
    }

    /// The caller's own deadline comes first, and knows whom to blame.
    pub fn allow(&mut self, timeout: Duration) {
        self.timeout = timeout + quiet_limit(self.pool.timeout);
    }

    /// For a statement that undoes every setting, and must put this one back.
    pub fn quiet_limit(&self) -> Duration {
        quiet_limit(self.pool.timeout)
    }

    /// Deferred triggers would escape `statement_timeout` at COMMIT.
    pub async fn fire_deferred_triggers(&mut self) -> Result<()> {
        self.script("SET CONSTRAINTS ALL IMMEDIATE".into()).await
    }

    /// Whatever comes next, usually COMMIT, first drops all that users' code could leave in the
    /// session, and restores our own settings.
    pub fn take_back(&mut self) {
        (self.needs_cleaning, self.timeout) = (true, self.pool.timeout);
    }

    fn take_cleaning(&mut self) -> String {
        match std::mem::take(&mut self.needs_cleaning) {
            true => format!(
                "{RESET} CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_advisory_unlock_all(); {}",
                self.pool.settings
            ),
            false => String::new(),
        }
    }

    async fn clean(&mut self) -> Result<()> {
        if self.needs_cleaning { self.script(String::new()).await } else { Ok(()) }
    }

    /// The connection, for a Rust handler. Its `begin` makes a savepoint, and its COMMIT fails.
    pub async fn lend(&mut self) -> Result<&mut PgConnection> {
        self.script("CLOSE ALL; DECLARE tallyhook_guard CURSOR WITH HOLD FOR SELECT tallyhook.refuse_commit()".into()).await?;
        if !self.connection.is_in_transaction() {
            // sqlx has not seen our BEGIN. From now on it counts this connection as inside a
            // transaction, which is true whenever users' code has it.
            std::mem::forget(
                self.pool
                    .connections
                    .within(self.timeout, self.connection.begin_with("SELECT"))
                    .await?,
            );
        }
        Ok(&mut self.connection)
    }

    pub async fn commit(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub async fn rollback(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    async fn end(mut self, verb: &str) -> Result<()> {
        self.timeout = self.pool.timeout;
        let unanswered = RaiseOnDrop(&self.pool.connections.has_lost_commit);
        self.script(verb.into()).await?;
        self.release(unanswered);
        Ok(())
    }

    /// For a connection that has not begun, so that the statement commits by itself.
    pub(super) async fn end_with(mut self, query: Query<'_>) -> Result<Vec<PgRow>> {
        let unanswered = RaiseOnDrop(&self.pool.connections.has_lost_commit);
        let rows = self.fetch(query).await?;
        self.release(unanswered);
        Ok(rows)
    }

    fn release(self, answered: RaiseOnDrop) {
        std::mem::forget(answered);
        self.put_back();
    }

    pub(super) fn put_back(mut self) {
        // Otherwise each connection would keep room for the largest body that it ever carried.
        self.connection.shrink_buffers();
        self.pool.connections.put_back(self.connection);
    }
}

/// Also works when the caller stops waiting.
pub(super) struct RaiseOnDrop<'a>(pub &'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
