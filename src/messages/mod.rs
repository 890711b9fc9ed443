//! Messages: who is to have them later, and which of them a failed attempt still owes.

pub mod handler;
pub mod queues;
pub mod recipients;
pub mod routes;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use sqlx::query;

use crate::billing::Kind;
use crate::billing::message::Message;
use crate::db::{Merged, Result, Tx};
use crate::jobs::fault::OVERTAKEN;
use crate::replica::context::Backlog;
use routes::Recipient;

/// A message that somebody wants, and those for whom it is to be a job.
#[derive(Serialize)]
pub struct Addressed {
    pub event_row: i64,
    /// Without its payload.
    pub head: Message,
    pub recipients: Vec<Recipient>,
    /// It becomes a dead letter for each of them instead.
    pub overtaken: bool,
    /// For `changed` and `became`: what the event would owe, were it to fail.
    pub news: Option<Owed>,
}

/// Who has new jobs, once these are committed.
pub fn backlogs(messages: &[Addressed]) -> HashSet<Backlog> {
    let recipients = messages.iter().flat_map(|message| &message.recipients);
    recipients.map(|one| one.kind.backlog(&one.name)).collect()
}

/// A `changed` or `became` message that a failed attempt rolled back.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Owed {
    pub event_row: i64,
    pub source: String,
    pub object_id: String,
    pub kind: Kind,
    /// `None` for `changed`.
    pub became: Option<String>,
    pub previous_status: Option<String>,
    pub first_time: bool,
}

impl Owed {
    /// Whether both are of one type, and about one object.
    pub fn is_same_message(&self, other: &Self) -> bool {
        (&self.object_id, &self.source, &self.kind, &self.became)
            == (&other.object_id, &other.source, &other.kind, &other.became)
    }

    /// Whether both tell of one change of status. `RECORD` has the same test.
    pub fn is_same_change(&self, other: &Self) -> bool {
        self.became.is_some()
            && self.is_same_message(other)
            && (self.previous_status == other.previous_status
                || self.first_time && other.first_time)
    }
}

/// A change of status that is told now is no longer owed by an earlier event that failed on it.
const RECORD: &str = "
    new AS (
        SELECT head ->> 'id' AS id, * FROM jsonb_to_recordset($1) AS m(
            event_row bigint, head jsonb, recipients jsonb, overtaken boolean, news jsonb)
    ), queued AS (
        INSERT INTO tallyhook.jobs (message_id, event_row, destination, handler, queue, subject, status, last_error)
        SELECT id, event_row, CASE kind WHEN 'destination' THEN name END, CASE kind WHEN 'handler' THEN name END,
            CASE kind WHEN 'queue' THEN name END, tallyhook.subject_of(kind, name, head, is_ordered),
            CASE WHEN overtaken THEN 'dead' ELSE 'pending' END, CASE WHEN overtaken THEN $2 END
        FROM new, jsonb_to_recordset(recipients) AS r(kind text, name text, is_ordered boolean)
        RETURNING *
    ), buried AS (
        INSERT INTO tallyhook.dead_letters
            (source, event_id, type, handler, destination, queue, attempts, last_error, event_row, outbox_id, overtaken)
        SELECT head ->> 'source', head ->> 'event_id', head ->> 'type', handler, destination, queue, 0, $2,
            q.event_row, q.id, true
        FROM new JOIN queued q ON q.message_id = new.id WHERE overtaken AND status = 'dead'
    ), told AS (
        DELETE FROM tallyhook.owed_messages WHERE ctid = ANY (ARRAY(
            SELECT o.ctid FROM new, LATERAL (
                SELECT ctid FROM tallyhook.owed_messages
                WHERE object_id = news ->> 'object_id' AND became = news ->> 'became' AND source = news ->> 'source'
                    AND kind = news ->> 'kind' AND (previous_status IS NOT DISTINCT FROM news ->> 'previous_status'
                        OR first_time AND (news -> 'first_time')::boolean)
                OFFSET 0
            ) o WHERE news ->> 'became' IS NOT NULL))
    ), kept AS (
        INSERT INTO tallyhook.stored_messages (id, event_row, type, head) SELECT id, event_row, head ->> 'type', head FROM new
    )";

pub fn record(merged: &mut Merged, messages: &[Addressed]) {
    if !messages.is_empty() {
        merged.with(RECORD).bind(sqlx::types::Json(messages)).bind(OVERTAKEN);
    }
}

pub async fn owe(tx: &mut Tx<'_>, owed: &[Owed]) -> Result<()> {
    let insert = "INSERT INTO tallyhook.owed_messages
         SELECT event_row, source, object_id, kind, became, previous_status, first_time
         FROM jsonb_populate_recordset(NULL::tallyhook.owed_messages, $1)";
    tx.execute_for(insert, owed).await
}

/// For events that have now taken effect.
pub async fn clear_owed(tx: &mut Tx<'_>, event_rows: &[i64]) -> Result<()> {
    if !event_rows.is_empty() {
        tx.execute(
            query("DELETE FROM tallyhook.owed_messages WHERE event_row = ANY ($1)")
                .bind(event_rows),
        )
        .await?;
    }
    Ok(())
}
