//! Calling SQL handlers, and watching over a transaction in which users' code runs.

use sqlx::query;
use sqlx::types::Json;

use super::call::Call;
use crate::db::rows::column;
use crate::db::{Pool, Result, Tx};
use crate::jobs::Backend;

/// The handlers' deferred triggers fire if `$1`, and `$2` puts back the limit that they have reset.
macro_rules! after_handlers {
    () => {
        ", CASE WHEN $1 THEN tallyhook.fire_deferred_triggers() END, set_config('idle_in_transaction_session_timeout', $2, true)"
    };
}

/// Makes each call, in order. After a transaction's last calls, the handlers' deferred triggers fire too.
pub async fn run(tx: &mut Tx<'_>, calls: &[Call<'_>], are_last: bool) -> Result<()> {
    let select = query(concat!("SELECT tallyhook.run_handlers($3, $4, $5, $6)", after_handlers!()))
        .bind(are_last)
        .bind(tx.quiet_limit().as_millis().to_string())
        .bind(column(calls, |call| call.callee.function()))
        .bind(column(calls, |call| Json(&call.head)))
        .bind(column(calls, |call| call.event_row));
    let given = column(calls, |call| call.payload.filter(|_| call.is_scrubbed));
    tx.execute(select.bind(given)).await.map(drop)
}

/// Calls a handler with the message of each of these jobs, in order.
pub async fn run_jobs(tx: &mut Tx<'_>, handler: &str, ids: &[i64]) -> Result<()> {
    let select = query(concat!("SELECT tallyhook.run_messages($3, $4)", after_handlers!()));
    let select = select.bind(true).bind(tx.quiet_limit().as_millis().to_string());
    tx.execute(select.bind(handler).bind(ids)).await.map(drop)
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
