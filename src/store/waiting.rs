//! Messages that wait in the outbox for a handler: announcements, those of a handler that runs after
//! the commit or was paused, and those that are sent again.

use std::time::Duration;

use sqlx::query;
use sqlx::types::Json;

use super::attempts::Attempt;
use super::rows::row;
use super::{Pool, Result, Tx};
use crate::billing::message::Message;

/// The handlers that have a message due and can run it. `rust` names this process's own.
pub async fn due_handlers(tx: &mut Tx<'_>, rust: &[&str]) -> Result<Vec<String>> {
    let select = query(
        "SELECT ARRAY(
             SELECT name FROM (SELECT name FROM tallyhook.handlers WHERE NOT paused UNION SELECT unnest($1::text[])) h
             WHERE now() >= (
                 SELECT next_attempt_at FROM tallyhook.outbox WHERE status = 'pending' AND handler = h.name
                 ORDER BY next_attempt_at LIMIT 1))",
    );
    tx.value(select.bind(rust)).await
}

row! {
    pub struct DueMessage {
        pub id: i64,
        pub attempts: i32,
        pub source: String,
        pub event_id: String,
        pub has_event: bool,
        pub after_commit: bool,
        /// An earlier message of its subject is still pending.
        pub is_behind: bool,
    }
}

/// An after-commit handler's messages run side by side, in order for each subject. Another's run in
/// order and one at a time, and those that have failed come after the rest. `$2` says that it is an
/// after-commit handler in Rust.
pub(super) const CLAIM: &str = "
    WITH handler AS (
        SELECT $2 OR bool_or(after_commit) IS TRUE AS after_commit, bool_or(paused) IS TRUE AS paused
        FROM tallyhook.handlers WHERE name = $1
    )
    SELECT o.id, o.attempts, m.head ->> 'source' AS source, m.head ->> 'event_id' AS event_id,
        o.event_row > 0 AS has_event, (SELECT after_commit FROM handler), tallyhook.is_behind(o.id, o.subject)
    FROM (
        SELECT id, attempts, event_row, message_id, subject FROM tallyhook.outbox
        WHERE status || '' = 'pending' AND next_attempt_at <= statement_timestamp() AND id = (
            SELECT CASE WHEN after_commit THEN (tallyhook.lock_next('handler', $1, 1))[1] ELSE coalesce(
                (SELECT id FROM tallyhook.outbox WHERE status || '' = 'pending' AND last_error IS NULL AND handler = $1
                    ORDER BY id + 0 LIMIT 1),
                (SELECT id FROM tallyhook.outbox WHERE status = 'pending' AND handler = $1
                    ORDER BY next_attempt_at, id LIMIT 1)) END
            FROM handler WHERE NOT paused)
        FOR UPDATE SKIP LOCKED
    ) o, LATERAL (SELECT head FROM tallyhook.stored_messages WHERE id = o.message_id OFFSET 0) m";

pub async fn claim(
    tx: &mut Tx<'_>,
    handler: &str,
    after_commit: bool,
) -> Result<Option<DueMessage>> {
    Ok(tx.rows(query(CLAIM).bind(handler).bind(after_commit)).await?.pop())
}

/// Sets a claimed message aside until the one before it has ended, or for a second if that is running.
pub async fn hold_back(tx: &mut Tx<'_>, id: i64) -> Result<()> {
    if tx.value::<i32>(query("SELECT tallyhook.hold_back(ARRAY[$1])").bind(id)).await? == 0 {
        let update = query(
            "UPDATE tallyhook.outbox SET next_attempt_at = now() + interval '1 second',
                 last_error = coalesce(last_error, 'waiting for an earlier message about the same thing')
             WHERE id = $1",
        );
        tx.execute(update.bind(id)).await?;
    }
    Ok(())
}

/// Marks as done the run of untried announcements that begins with the claimed one, and returns
/// them with the SQL handler's function. None of them is behind a message that has failed.
pub async fn take_run(
    tx: &mut Tx<'_>,
    handler: &str,
    first: i64,
    count: i64,
) -> Result<Vec<(String, Json<Message>)>> {
    let update = query(
        "WITH next AS (
             SELECT ctid, id, event_row < 0 AND attempts = 0 AND NOT EXISTS (
                 SELECT FROM tallyhook.outbox e WHERE e.subject = o.subject AND e.status = 'pending' AND e.id + 0 < o.id
                     AND e.last_error IS NOT NULL OFFSET 0) AS may_run
             FROM tallyhook.outbox o WHERE status || '' = 'pending' AND last_error IS NULL AND handler = $1 AND id + 0 >= $2
             ORDER BY id + 0 LIMIT $3
         ), taken AS (
             UPDATE tallyhook.outbox SET status = 'delivered', delivered_at = now(), attempts = 1
             WHERE ctid = ANY (ARRAY(SELECT ctid FROM next WHERE id < ALL (SELECT id FROM next WHERE NOT may_run)))
                 AND (SELECT min(id) FROM next) = $2 AND EXISTS (SELECT FROM tallyhook.handlers WHERE name = $1)
             RETURNING id, message_id, is_passed
         )
         SELECT (SELECT function FROM tallyhook.handlers WHERE name = $1),
             tallyhook.head_for(message_id, is_passed)
         FROM taken ORDER BY id",
    );
    tx.rows(update.bind(handler).bind(first).bind(count)).await
}

/// Others leave the message alone for `lease`. Returns the size of its payload.
pub async fn begin_attempt(tx: &mut Tx<'_>, attempt: &Attempt, lease: Duration) -> Result<i32> {
    let update = query(
        "UPDATE tallyhook.outbox o SET attempts = $2, next_attempt_at = now() + make_interval(secs => $3) WHERE id = $1
         RETURNING coalesce((SELECT octet_length(payload::text) FROM tallyhook.events e WHERE e.id = o.event_row), 0)",
    );
    tx.value(update.bind(attempt.id).bind(attempt.number).bind(lease.as_secs_f64())).await
}

/// Takes back an attempt that ended through no fault of the message.
pub async fn cancel_attempt(pool: &Pool, attempt: &Attempt, delay: Duration) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.outbox SET attempts = attempts - 1, next_attempt_at = now() + make_interval(secs => $3)
         WHERE id = $1 AND status || '' = 'pending' AND attempts = $2",
    );
    pool.execute(update.bind(attempt.id).bind(attempt.number).bind(delay.as_secs_f64()))
        .await
        .map(drop)
}

row! {
    pub struct Taken {
        /// `None` unless the handler is in SQL.
        pub function: Option<String>,
        pub head: Json<Message>,
        pub payload: Option<String>,
        /// It has failed, and nothing has held back the later messages about its object.
        pub may_be_passed: bool,
        pub even_if_overtaken: bool,
    }
}

/// Marks a message as done, in the transaction that is about to run its handler. `None` if another
/// worker has taken over.
pub async fn take(tx: &mut Tx<'_>, attempt: &Attempt) -> Result<Option<Taken>> {
    let update = query(
        "UPDATE tallyhook.outbox o SET status = 'delivered', delivered_at = now(), last_error = NULL
         WHERE id = $1 AND status || '' = 'pending' AND attempts = $2
         RETURNING even_if_overtaken,
             -- A subquery sees the row as it was before this statement.
             (SELECT last_error IS NOT NULL AND subject IS NULL FROM tallyhook.outbox WHERE id = o.id) AS may_be_passed,
             (SELECT function FROM tallyhook.handlers WHERE name = o.handler),
             tallyhook.head_for(message_id, is_passed) AS head,
             (SELECT payload::text FROM tallyhook.events WHERE id = o.event_row)",
    );
    Ok(tx.rows(update.bind(attempt.id).bind(attempt.number)).await?.pop())
}
