//! Messages, and the SQL handlers that are given them.

use std::time::Duration;

use serde::Serialize;
use sqlx::types::Json;
use sqlx::{FromRow, query};

use super::state::Backend;
use super::{Pool, Result, Tx, column};
use crate::billing::message::Message;

/// A message that somebody wants, and those for whom it is to wait in the outbox.
#[derive(Serialize)]
pub struct Addressed {
    pub event_row: i64,
    /// Without its payload.
    pub head: Message,
    pub destinations: Vec<String>,
    pub paused_handlers: Vec<String>,
}

pub async fn record(tx: &mut Tx<'_>, messages: &[Addressed]) -> Result<()> {
    let insert = "WITH new AS (
             SELECT head ->> 'id' AS id, *
             FROM jsonb_to_recordset($1) AS m(event_row bigint, head jsonb, destinations text[], paused_handlers text[])
         ), queued AS (
             INSERT INTO tallyhook.outbox (message_id, event_row, destination, handler)
             SELECT id, event_row, destination, handler FROM new, LATERAL (
                 SELECT unnest(destinations), NULL UNION ALL SELECT NULL, unnest(paused_handlers)
             ) AS recipient(destination, handler)
         )
         INSERT INTO tallyhook.stored_messages (id, event_row, type, head)
         SELECT id, event_row, head ->> 'type', head FROM new";
    tx.execute_for(insert, messages).await
}

/// Calls each function with its message, in order.
pub async fn run_handlers(tx: &mut Tx<'_>, calls: &[(&str, &Message)]) -> Result<()> {
    let select = query(
        "SELECT tallyhook.run_handler(function, '{\"payload\": null}' || message)
         FROM unnest($1::text[], $2::jsonb[]) AS call(function, message)",
    );
    let select = select.bind(column(calls, |call| call.0)).bind(column(calls, |call| Json(call.1)));
    tx.execute(select).await.map(drop)
}

/// Deferred triggers would escape `statement_timeout` at COMMIT. This also fails if a handler
/// swallowed an error, after which COMMIT would roll back without saying so.
pub async fn fire_deferred(tx: &mut Tx<'_>) -> Result<()> {
    tx.execute(query("SET CONSTRAINTS ALL IMMEDIATE")).await.map(drop)
}

#[derive(FromRow)]
pub struct Held {
    pub handler: String,
    pub function: String,
    pub message: Json<Message>,
    #[sqlx(flatten)]
    pub backend: Backend,
}

/// Marks a waiting message as done, in the transaction that is about to run its handler.
pub async fn take_held(tx: &mut Tx<'_>, outbox_id: i64, attempts: i32) -> Result<Option<Held>> {
    let update = query(
        "UPDATE tallyhook.outbox o SET status = 'delivered', delivered_at = now(), last_error = NULL
         FROM tallyhook.handlers h
         WHERE o.id = $1 AND o.status || '' = 'pending' AND o.attempts = $2 AND h.name = o.handler
         RETURNING o.handler, h.function, pg_backend_pid() AS pid, pg_current_xact_id()::text AS transaction,
             (SELECT message FROM tallyhook.messages m WHERE m.id = o.message_id) AS message",
    );
    Ok(tx.rows(update.bind(outbox_id).bind(attempts)).await?.pop())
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
