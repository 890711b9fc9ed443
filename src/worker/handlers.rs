//! Runs users' code inside a transaction, and says whose fault a failure was.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use sqlx::PgConnection;
use tokio::time::sleep;

use super::fault::{Cause, Fault};
use crate::billing::message::Message;
use crate::store::state::{Backend, SqlHandler};
use crate::store::{self, GRACE, Pool, Tx, effects};

/// A slow handler and a dead link look alike from inside, so another connection asks.
const WATCH_EVERY: Duration = Duration::from_secs(5);

/// Why a [`Handler`] failed. Its text becomes the event's `last_error`.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Rust code that runs inside an event's transaction.
///
/// What it writes through `transaction` commits with the event, exactly once. An error, a panic
/// or `worker.handler_timeout` rolls the event back and costs one attempt. Anything else that it
/// does may happen again, so send mail and the like through a destination.
#[async_trait]
pub trait Handler: Send + Sync + 'static {
    /// Names it in errors and in `dead_letters`.
    fn name(&self) -> &str;

    /// The message types that it wants. `*` matches anything, dots included.
    fn pattern(&self) -> &str;

    /// Acts on one message. It must not end the transaction, nor block its thread.
    async fn handle(
        &self,
        message: &Message,
        transaction: &mut PgConnection,
    ) -> Result<(), HandlerError>;
}

#[derive(Clone, Copy)]
pub enum Callee<'a> {
    Sql(&'a SqlHandler),
    Rust(&'a dyn Handler),
}

pub struct Call<'a> {
    pub callee: Callee<'a>,
    pub message: Message,
}

impl Call<'_> {
    fn name(&self) -> &str {
        match self.callee {
            Callee::Sql(handler) => &handler.name,
            Callee::Rust(handler) => handler.name(),
        }
    }

    pub fn function(&self) -> Option<&str> {
        match self.callee {
            Callee::Sql(handler) => Some(&handler.function),
            Callee::Rust(_) => None,
        }
    }
}

pub struct Supervisor<'a> {
    /// Connections that no handler can hold up.
    pub pool: &'a Pool,
    pub backend: &'a Backend,
    pub timeout: Duration,
}

impl Supervisor<'_> {
    /// Gives each group of calls `timeout`. A group of several must be all SQL.
    pub async fn run(
        &self,
        tx: &mut Tx<'_>,
        calls: &[Call<'_>],
        group_size: usize,
    ) -> Result<(), Fault> {
        let Some(last) = calls.last() else { return Ok(()) };
        tx.hand_over(self.timeout, calls.iter().any(|call| call.function().is_none())).await?;
        let blame = |call: &Call, cause| Fault::Handler { name: call.name().into(), cause };
        for group in calls.chunks(group_size) {
            let ran = match group[0].callee {
                Callee::Sql(_) => self.watch(call_sql(tx, group), GRACE).await,
                Callee::Rust(handler) => {
                    self.watch(call_rust(tx, handler, &group[0].message), Duration::ZERO).await
                }
            };
            ran.map_err(|cause| blame(&group[0], cause))?;
        }
        let deferred = async { effects::fire_deferred(tx).await.map_err(Cause::Database) };
        self.watch(deferred, GRACE).await.map_err(|cause| blame(last, cause))
    }

    async fn watch(
        &self,
        work: impl Future<Output = Result<(), Cause>>,
        grace: Duration,
    ) -> Result<(), Cause> {
        let vanished = async {
            sleep(WATCH_EVERY).await;
            while let Ok(true) = effects::is_running(self.pool, self.backend).await {
                sleep(WATCH_EVERY).await;
            }
            // A transaction that has just failed is not running either, so `work` gets a turn.
            sleep(GRACE).await;
        };
        let cause = tokio::select! {
            result = work => match result {
                Err(cause @ Cause::Panic(_)) => cause,
                result => return result,
            },
            () = vanished => Cause::Database(store::Error::Silent),
            () = sleep(self.timeout + grace) => Cause::Timeout(self.timeout),
        };
        effects::terminate(self.pool, self.backend).await.map_err(Cause::Database)?;
        Err(cause)
    }
}

async fn call_sql(tx: &mut Tx<'_>, calls: &[Call<'_>]) -> Result<(), Cause> {
    let calls: Vec<_> =
        calls.iter().filter_map(|call| Some((call.function()?, &call.message))).collect();
    effects::run_handlers(tx, &calls).await.map_err(Cause::Database)
}

async fn call_rust(tx: &mut Tx<'_>, handler: &dyn Handler, message: &Message) -> Result<(), Cause> {
    let call = async { handler.handle(message, tx.connection()).await };
    match AssertUnwindSafe(call).catch_unwind().await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(error)) => Err(match error.downcast::<sqlx::Error>() {
            Ok(error) => Cause::Database((*error).into()),
            Err(error) => Cause::Refused(format!("{:#}", anyhow::Error::from_boxed(error))),
        }),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(Cause::Panic(text.or(panic.downcast_ref().copied()).unwrap_or_default().into()))
        }
    }
}
