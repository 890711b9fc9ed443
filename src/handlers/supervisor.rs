//! Runs users' code inside a transaction, within a deadline, and says whose fault a failure was.

use std::panic::AssertUnwindSafe;
use std::slice;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
use serde_json::value::RawValue;
use tokio::time::sleep;
use tracing::{Instrument, info_span};

use super::call::{Call, Callee};
use super::sql;
use crate::billing::message::Message;
use crate::db::{self, Answer, GRACE, Merged, Pool, Tx};
use crate::jobs::fault::{Cause, Fault};
use crate::jobs::runner::Run;
use crate::messages::handler::Handler;

pub struct Supervisor<'a> {
    /// Connections that no handler can hold up.
    pub pool: &'a Pool,
    pub run: &'a Run<'a>,
    /// A slow handler and a dead link look alike from inside, so another connection asks this often.
    pub watch_every: Duration,
}

pub struct Ran {
    /// To the writes that came before the handlers.
    pub answer: Answer,
    pub took: Duration,
}

impl Supervisor<'_> {
    /// `writes` are our last before the calls.
    pub async fn call(
        &self,
        tx: &mut Tx<'_>,
        writes: Merged,
        calls: &[Call<'_>],
    ) -> Result<Ran, Fault> {
        let Some(first) = calls.first() else {
            return Ok(Ran { answer: writes.run(tx).await?, took: Duration::ZERO });
        };
        let answer = writes.run_and_hand_over(tx, self.run.timeout).await?;
        let started = Instant::now();
        if self.run.is_attempt {
            self.call_each(tx, calls).await?;
        } else {
            self.watch(sql::run(tx, calls, true).map_err(Cause::Database), GRACE)
                .await
                .map_err(blame(first.callee.name()))?;
        }
        tx.take_back();
        Ok(Ran { answer, took: started.elapsed() })
    }

    /// Calls a SQL handler with the message of each of the run's jobs.
    pub async fn call_with_jobs(
        &self,
        tx: &mut Tx<'_>,
        writes: Merged,
        handler: &str,
    ) -> Result<Ran, Fault> {
        let answer = writes.run_and_hand_over(tx, self.run.timeout).await?;
        let started = Instant::now();
        let calls = sql::run_jobs(tx, handler, &self.run.jobs.ids).map_err(Cause::Database);
        self.watch(calls, GRACE).await.map_err(blame(handler))?;
        tx.take_back();
        Ok(Ran { answer, took: started.elapsed() })
    }

    async fn call_each(&self, tx: &mut Tx<'_>, calls: &[Call<'_>]) -> Result<(), Fault> {
        for (call, number) in calls.iter().zip(1..) {
            let (handler, Message { source, event_id, .. }) = (call.callee.name(), &call.head);
            let is_rust = call.callee.function().is_none();
            if number > 1 || is_rust {
                tx.hand_over(self.run.timeout, is_rust).await?;
            }
            let run = self.run_one(tx, call, number == calls.len());
            run.instrument(info_span!("handler", handler, source, event_id))
                .await
                .map_err(blame(handler))?;
        }
        Ok(())
    }

    async fn run_one(&self, tx: &mut Tx<'_>, call: &Call<'_>, is_last: bool) -> Result<(), Cause> {
        let Callee::Rust(rust) = call.callee else {
            let calls = sql::run(tx, slice::from_ref(call), is_last).map_err(Cause::Database);
            return self.watch(calls, GRACE).await;
        };
        self.watch(self.call_rust(tx, rust, call), Duration::ZERO).await?;
        if is_last {
            self.watch(tx.fire_deferred_triggers().map_err(Cause::Database), GRACE).await?;
        }
        Ok(())
    }

    /// `grace` lets Postgres's own timeout come first, which keeps the connection.
    async fn watch(
        &self,
        work: impl Future<Output = Result<(), Cause>>,
        grace: Duration,
    ) -> Result<(), Cause> {
        let vanished = async {
            sleep(self.watch_every).await;
            while let Ok(true) = sql::is_running(self.pool, &self.run.jobs.backend).await {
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
            () = vanished => Cause::Database(db::Error::Silent),
            () = sleep(self.run.timeout + grace) => Cause::Timeout(self.run.timeout),
        };
        sql::terminate(self.pool, &self.run.jobs.backend).await.map_err(Cause::Database)?;
        Err(cause)
    }

    async fn call_rust(
        &self,
        tx: &mut Tx<'_>,
        handler: &dyn Handler,
        call: &Call<'_>,
    ) -> Result<(), Cause> {
        let mut message = call.head.clone();
        message.payload = call.payload.and_then(|text| RawValue::from_string(text.into()).ok());
        let connection = tx.lend().await.map_err(Cause::Database)?;
        let handled = AssertUnwindSafe(async { handler.handle(&message, connection).await });
        let result = handled.catch_unwind().await.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Cause::Panic(text.or(panic.downcast_ref().copied()).unwrap_or_default().into())
        })?;
        match (result, sql::is_same_transaction(tx, &self.run.jobs.backend).await) {
            (_, Ok(false)) => Err(Cause::EndedTransaction),
            (Ok(()), checked) => checked.map(drop).map_err(Cause::Database),
            (Err(error), _) => Err(match error.downcast::<sqlx::Error>() {
                Ok(error) => Cause::Database((*error).into()),
                Err(error) => Cause::Refused(format!("{:#}", anyhow::Error::from_boxed(error))),
            }),
        }
    }
}

fn blame(handler: &str) -> impl FnOnce(Cause) -> Fault {
    |cause| Fault::Handler { name: handler.into(), cause }
}
