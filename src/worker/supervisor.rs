//! Runs users' code inside a transaction, within a deadline, and says whose fault a failure was.

use std::panic::AssertUnwindSafe;
use std::slice;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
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
use crate::store::{self, GRACE, Merged, Pool, Tx};

pub struct Supervisor<'a> {
    /// Connections that no handler can hold up.
    pub pool: &'a Pool,
    pub backend: &'a Backend,
    pub timeout: Duration,
    /// A slow handler and a dead link look alike from inside, so another connection asks this often.
    pub watch_every: Duration,
}

impl Supervisor<'_> {
    /// Gives each call `timeout`. `writes` are our last before them.
    pub async fn run_each(
        &self,
        tx: &mut Tx<'_>,
        writes: Merged,
        calls: &[Call<'_>],
        slot: &Slot<'_>,
    ) -> Result<(), Fault> {
        self.write(tx, writes, calls).await?;
        // `run_handlers` leaves the timeouts as it found them, and a Rust handler need not.
        let mut is_ready_for_sql = true;
        for (call, number) in calls.iter().zip(1..) {
            let (handler, Message { source, event_id, .. }) = (call.callee.name(), &call.head);
            if !(is_ready_for_sql && call.callee.is_sql()) {
                tx.hand_over(self.timeout, !call.callee.is_sql()).await?;
            }
            is_ready_for_sql = call.callee.is_sql();
            slot.enter(handler);
            let run = self.run_one(tx, call, number == calls.len());
            run.instrument(info_span!("handler", handler, source, event_id))
                .await
                .map_err(blame(call))?;
        }
        if !calls.is_empty() {
            tx.take_back();
        }
        Ok(())
    }

    /// Gives all the calls `timeout` together. They must be to SQL handlers. Returns how long they took.
    pub async fn run_together(
        &self,
        tx: &mut Tx<'_>,
        writes: Merged,
        calls: &[Call<'_>],
    ) -> Result<Duration, Fault> {
        assert!(
            calls.iter().all(|call| call.callee.is_sql()),
            "Rust handlers never share a transaction"
        );
        self.write(tx, writes, calls).await?;
        let started = Instant::now();
        if let Some(first) = calls.first() {
            self.watch(call_sql(tx, calls, true), GRACE).await.map_err(blame(first))?;
            tx.take_back();
        }
        Ok(started.elapsed())
    }

    async fn write(
        &self,
        tx: &mut Tx<'_>,
        writes: Merged,
        calls: &[Call<'_>],
    ) -> store::Result<()> {
        match calls.first().is_some_and(|first| first.callee.is_sql()) {
            true => writes.run_and_hand_over(tx, self.timeout).await,
            false => writes.run(tx).await.map(drop),
        }
    }

    async fn run_one(&self, tx: &mut Tx<'_>, call: &Call<'_>, is_last: bool) -> Result<(), Cause> {
        let Callee::Rust(rust) = call.callee else {
            return self.watch(call_sql(tx, slice::from_ref(call), is_last), GRACE).await;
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

async fn call_sql(tx: &mut Tx<'_>, calls: &[Call<'_>], are_last: bool) -> Result<(), Cause> {
    let calls = calls.iter().filter_map(|Call { callee, head, payload }| match callee {
        Callee::Sql { function, .. } => Some(SqlCall { function, head, payload: *payload }),
        Callee::Rust(_) => None,
    });
    handlers::run(tx, &Vec::from_iter(calls), are_last).await.map_err(Cause::Database)
}
