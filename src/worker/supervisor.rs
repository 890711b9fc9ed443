//! Runs users' code inside a transaction, within a deadline, and says whose fault a failure was.

use std::panic::AssertUnwindSafe;
use std::slice;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::time::sleep;
use tracing::{Instrument, info_span};

use super::call::{Call, Callee};
use super::fault::{Cause, Fault};
use super::handler::Handler;
use super::lanes::Slot;
use crate::billing::message::Message;
use crate::store::handlers::{self, SqlCall};
use crate::store::locks::Backend;
use crate::store::{self, GRACE, Pool, Tx};

pub struct Supervisor<'a> {
    /// Connections that no handler can hold up.
    pub pool: &'a Pool,
    pub backend: &'a Backend,
    pub timeout: Duration,
    /// A slow handler and a dead link look alike from inside, so another connection asks this often.
    pub watch_every: Duration,
}

impl Supervisor<'_> {
    /// Gives each call `timeout`.
    pub async fn run_each(
        &self,
        tx: &mut Tx<'_>,
        calls: &[Call<'_>],
        slot: &Slot<'_>,
    ) -> Result<(), Fault> {
        // `run_handlers` leaves the settings as it found them, and a Rust handler need not.
        let mut after_sql = false;
        for call in calls {
            let (handler, Message { source, event_id, .. }) = (call.callee.name(), &call.head);
            if !(after_sql && call.callee.is_sql()) {
                tx.hand_over(self.timeout, !call.callee.is_sql()).await?;
            }
            after_sql = call.callee.is_sql();
            slot.enter(handler);
            let run = async {
                match call.callee {
                    Callee::Sql { .. } => {
                        self.watch(call_sql(tx, slice::from_ref(call)), GRACE).await
                    }
                    Callee::Rust(rust) => {
                        self.watch(self.call_rust(tx, rust, call), Duration::ZERO).await
                    }
                }
            };
            run.instrument(info_span!("handler", handler, source, event_id))
                .await
                .map_err(blame(call))?;
        }
        self.take_back(tx, calls).await
    }

    /// Gives all the calls `timeout` together. They must be to SQL handlers.
    pub async fn run_together(&self, tx: &mut Tx<'_>, calls: &[Call<'_>]) -> Result<(), Fault> {
        if let Some(first) = calls.first() {
            assert!(
                calls.iter().all(|call| call.callee.is_sql()),
                "Rust handlers never share a transaction"
            );
            tx.hand_over(self.timeout, false).await?;
            self.watch(call_sql(tx, calls), GRACE).await.map_err(blame(first))?;
        }
        self.take_back(tx, calls).await
    }

    /// The handlers' deferred triggers fire here, so it is watched like them.
    async fn take_back(&self, tx: &mut Tx<'_>, calls: &[Call<'_>]) -> Result<(), Fault> {
        let Some(last) = calls.last() else { return Ok(()) };
        let work = async { tx.take_back().await.map_err(Cause::Database) };
        self.watch(work, GRACE).await.map_err(blame(last))
    }

    /// `grace` lets Postgres's own timeout come first, which keeps the connection.
    async fn watch(
        &self,
        work: impl Future<Output = Result<(), Cause>>,
        grace: Duration,
    ) -> Result<(), Cause> {
        let vanished = async {
            sleep(self.watch_every).await;
            while let Ok(true) = handlers::is_running(self.pool, self.backend).await {
                sleep(self.watch_every).await;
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
        handlers::terminate(self.pool, self.backend).await.map_err(Cause::Database)?;
        Err(cause)
    }

    async fn call_rust(
        &self,
        tx: &mut Tx<'_>,
        handler: &dyn Handler,
        call: &Call<'_>,
    ) -> Result<(), Cause> {
        let payload = call.payload.and_then(|text| RawValue::from_string(text.into()).ok());
        let message = Message { payload, ..call.head.clone() };
        let connection = tx.lend().await.map_err(Cause::Database)?;
        let handled = AssertUnwindSafe(async { handler.handle(&message, connection).await });
        let result = handled.catch_unwind().await.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Cause::Panic(text.or(panic.downcast_ref().copied()).unwrap_or_default().into())
        })?;
        match (result, handlers::is_same_transaction(tx, self.backend).await) {
            (_, Ok(false)) => Err(Cause::EndedTransaction),
            (Ok(()), checked) => checked.map(drop).map_err(Cause::Database),
            (Err(error), _) => Err(match error.downcast::<sqlx::Error>() {
                Ok(error) => Cause::Database((*error).into()),
                Err(error) => Cause::Refused(format!("{:#}", anyhow::Error::from_boxed(error))),
            }),
        }
    }
}

fn blame(call: &Call) -> impl FnOnce(Cause) -> Fault {
    |cause| Fault::Handler { name: call.callee.name().into(), cause }
}

async fn call_sql(tx: &mut Tx<'_>, calls: &[Call<'_>]) -> Result<(), Cause> {
    let calls = calls.iter().filter_map(|Call { callee, head, payload }| match callee {
        Callee::Sql { function, .. } => Some(SqlCall { function, head, payload: *payload }),
        Callee::Rust(_) => None,
    });
    handlers::run(tx, &Vec::from_iter(calls)).await.map_err(Cause::Database)
}
