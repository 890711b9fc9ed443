//! Runs the jobs of a handler: announcements, the messages of one that runs after the commit or was
//! paused, and those that are sent again.

use sqlx::query;
use sqlx::types::Json;

use super::call::{Call, Callee};
use super::supervisor::{Ran, Supervisor};
use crate::billing::Object;
use crate::billing::message::Message;
use crate::db::locks::{self, OBJECT_WAIT, lock_key};
use crate::db::rows::row;
use crate::db::{Merged, Tx};
use crate::jobs::fault::Fault;
use crate::jobs::runner::Done;
use crate::messages::handler::Handler;
use crate::{jobs, state};

row! {
    pub struct Waiting {
        /// `None` unless the handler is in SQL.
        pub function: Option<String>,
        pub head: Json<Message>,
        pub payload: Option<String>,
        /// It has failed, and nothing has held back the later messages about its object.
        pub may_be_passed: bool,
        pub even_if_overtaken: bool,
    }
}

/// `rust` is this replica's handler of that name, if it has one.
pub async fn run(
    tx: &mut Tx<'_>,
    supervisor: Supervisor<'_>,
    name: &str,
    rust: Option<&dyn Handler>,
) -> Result<Done, Fault> {
    let (ids, mut finish) = (&supervisor.run.jobs.ids, Merged::default());
    jobs::finish(&mut finish, ids);
    let Ran { answer, took } = if supervisor.run.is_attempt {
        let mut waiting = read(tx, ids[0]).await?;
        refuse_if_overtaken(tx, &mut waiting).await?;
        let callee = match &waiting.function {
            Some(function) => Callee::Sql { name, function },
            // It was removed a moment ago, and that gives up its messages.
            None => Callee::Rust(rust.ok_or(Fault::Busy)?),
        };
        let (event_row, payload) = (supervisor.run.jobs.event_rows[0], waiting.payload.as_deref());
        let call = Call { callee, head: waiting.head.0, event_row, payload, is_scrubbed: false };
        supervisor.call(tx, finish, &[call]).await?
    } else {
        supervisor.call_with_jobs(tx, finish, name).await?
    };
    let next = jobs::next_in_turn(&answer)?;
    Ok(Done { handlers_took: took, after_commit: Box::new(|context| context.wake(next)) })
}

async fn read(tx: &mut Tx<'_>, id: i64) -> Result<Waiting, Fault> {
    let select = query(
        "SELECT even_if_overtaken, last_error IS NOT NULL AND subject IS NULL AS may_be_passed, m.head,
             (SELECT function FROM tallyhook.handlers WHERE name = j.handler),
             (SELECT payload::text FROM tallyhook.events WHERE id = j.event_row)
         FROM tallyhook.jobs j, tallyhook.message_of(j.message_id, j.is_passed) m WHERE j.id = $1",
    );
    let mut rows = tx.rows(select.bind(id)).await?;
    Ok(rows.pop().ok_or(crate::db::Error::Sql(sqlx::Error::RowNotFound))?)
}

/// The object stays locked, so that it cannot move on while the handler runs.
async fn refuse_if_overtaken(tx: &mut Tx<'_>, waiting: &mut Waiting) -> Result<(), Fault> {
    let head = &waiting.head.0;
    let is_at_risk = waiting.may_be_passed && head.r#type.starts_with("became.");
    let Some(id) = head.object["id"].as_str().filter(|_| is_at_risk) else { return Ok(()) };
    if !locks::lock_objects(tx, vec![lock_key(&head.source, id)], OBJECT_WAIT).await?.is_empty() {
        return Err(Fault::Busy);
    }
    if state::find(tx, &[id.into()]).await?.iter().any(|object| has_moved_on(object, head)) {
        if !waiting.even_if_overtaken {
            return Err(Fault::Overtaken);
        }
        waiting.head.stale = true;
    }
    Ok(())
}

/// Whether `object` is the one that the message is about, and has left the status that it had then.
fn has_moved_on(Object { key, state, .. }: &Object, message: &Message) -> bool {
    let then = &message.object;
    (&key.source, key.livemode) == (&message.source, message.livemode)
        && key.account == message.account.as_deref().unwrap_or_default()
        && then["kind"] == key.kind.as_str()
        && (then["status"].as_str() != state.status.as_deref() || then["deleted"] != state.deleted)
}
