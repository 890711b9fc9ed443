//! Calling SQL handlers, and watching over a transaction in which users' code runs.

use std::time::Duration;

use sqlx::query;

use super::locks::Backend;
use super::rows::{column, json_text};
use super::{Pool, Result, Tx};
use crate::billing::message::Message;

pub struct SqlCall<'a> {
    pub function: &'a str,
    /// Without its payload.
    pub head: &'a Message,
    pub payload: Option<&'a str>,
}

/// Calls each function with its message, in order. After a transaction's last calls, the
/// handlers' deferred triggers fire too.
pub async fn run(tx: &mut Tx<'_>, calls: &[SqlCall<'_>], are_last: bool) -> Result<()> {
    let (mut payloads, mut numbers) = (Vec::new(), Vec::new());
    for call in calls {
        // One event's calls stand together.
        if payloads.last() != Some(&call.payload) {
            payloads.push(call.payload);
        }
        numbers.push(payloads.len() as i32);
    }
    let select = query(
        "SELECT tallyhook.run_handlers($1, $2::text[], $3, $4::text[]),
             CASE WHEN $5 THEN tallyhook.fire_deferred_triggers() END",
    )
    .bind(column(calls, |call| call.function))
    .bind(column(calls, |call| json_text(call.head)));
    tx.execute(select.bind(numbers).bind(payloads).bind(are_last)).await.map(drop)
}

/// Whether the connection is still in the transaction that it was in. It fails if a handler has
/// swallowed an error, after which COMMIT would roll back without saying so.
pub async fn is_same_transaction(tx: &mut Tx<'_>, backend: &Backend) -> Result<bool> {
    let select =
        query("SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT DISTINCT FROM $1::xid8");
    tx.value(select.bind(&backend.transaction)).await
}

pub async fn is_running(pool: &Pool, backend: &Backend) -> Result<bool> {
    let select = query("SELECT pg_xact_status($1::xid8) IS NOT DISTINCT FROM 'in progress'");
    Ok(pool.value(select.bind(&backend.transaction)).await? == Some(true))
}

/// Ends a transaction that has outlived its timeout, as a handler that traps cancellation can.
pub async fn terminate(pool: &Pool, backend: &Backend) -> Result<()> {
    let select = query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = $1 AND backend_xid = $2::xid8::xid",
    );
    pool.execute(select.bind(backend.pid).bind(&backend.transaction)).await.map(drop)
}

/// Whether Postgres has been up for all of the last `period`, and takes writes.
pub async fn stayed_up(pool: &Pool, period: Duration) -> bool {
    let select = query(
        "SELECT pg_postmaster_start_time() < now() - make_interval(secs => $1)
             AND NOT current_setting('transaction_read_only')::boolean",
    );
    matches!(pool.value(select.bind(period.as_secs_f64())).await, Ok(Some(true)))
}
