//! Runs the messages that wait in the outbox for a handler. Each has a transaction of its own,
//! except that a quick SQL handler without `after_commit` takes a backlog of announcements together.

use std::time::Duration;

use sqlx::types::Json;

use super::batch;
use super::call::{Call, Callee};
use super::failure::{self, Job};
use super::fault::{Fault, contain, end};
use super::lane::short_name;
use super::lanes::Slot;
use super::shared::{OBJECT_WAIT, Shared};
use crate::billing::Object;
use crate::billing::message::Message;
use crate::store::attempts::Attempt;
use crate::store::locks::{self, lock_key};
use crate::store::waiting::{self, DueMessage, Taken};
use crate::store::{self, Merged, Tx, state};

const RUN_MAX: i64 = 128;
const DISTRUST: Duration = Duration::from_secs(10);

pub async fn pass(shared: &Shared, slot: &Slot<'_>, handler: &str) -> store::Result<()> {
    let mut tx = shared.pool.begin().await?;
    let after_commit =
        shared.handlers.iter().any(|rust| rust.name() == handler && rust.after_commit());
    let Some(due) = waiting::claim(&mut tx, handler, after_commit).await? else {
        slot.found_nothing();
        return tx.rollback().await;
    };
    if due.after_commit {
        shared.lanes.changed.notify_one();
    }
    let tried = try_message(shared, slot, tx, handler, due).await;
    slot.finished();
    tried
}

async fn try_message(
    shared: &Shared,
    slot: &Slot<'_>,
    mut tx: Tx<'_>,
    handler: &str,
    due: DueMessage,
) -> store::Result<()> {
    if due.is_behind {
        waiting::hold_back(&mut tx, due.id).await?;
        return tx.commit().await;
    }
    if !due.has_event && !due.after_commit && shared.may_share_batch(short_name(handler), true) {
        let run = waiting::take_run(&mut tx, handler, due.id, RUN_MAX).await?;
        if !run.is_empty() {
            // A failure makes the handler distrusted, and then each message is tried alone.
            let result = contain(run_together(shared, &mut tx, handler, run)).await;
            if end(tx, result).await.is_err() {
                shared.trust.distrust(handler, DISTRUST);
            }
            return Ok(());
        }
    }
    let attempts_max = shared.context.config.retries.attempts_max;
    let attempt = Attempt::after(due.id, due.attempts, due.source, due.event_id, attempts_max);
    let bytes = waiting::begin_attempt(&mut tx, &attempt, shared.lease(&attempt)).await?;
    tx.commit().await?;

    let ended = async {
        let (mut tx, _permit) = shared.begin_with_room(bytes).await?;
        let result = contain(run(shared, slot, &mut tx, handler, &attempt)).await;
        end(tx, result).await
    };
    if let Err(failed) = ended.await {
        failure::record_failure(shared, &attempt, Job::Message, failed).await;
    }
    Ok(())
}

async fn run_together(
    shared: &Shared,
    tx: &mut Tx<'_>,
    name: &str,
    run: Vec<(String, Json<Message>)>,
) -> Result<(), Fault> {
    let function = &run[0].0.clone();
    let call =
        |(_, Json(head))| Call { callee: Callee::Sql { name, function }, head, payload: None };
    let calls = Vec::from_iter(run.into_iter().map(call));
    let backend = locks::lock_objects(tx, Vec::new(), Duration::ZERO).await?.backend;
    batch::run_handlers(shared, tx, &backend, Merged::default(), &calls).await
}

async fn run(
    shared: &Shared,
    slot: &Slot<'_>,
    tx: &mut Tx<'_>,
    name: &str,
    attempt: &Attempt,
) -> Result<(), Fault> {
    if attempt.exhausted {
        return Err(Fault::Vanished);
    }
    let Some(taken) = waiting::take(tx, attempt).await? else { return Ok(()) };
    let Taken { function, head: Json(mut head), payload, may_be_passed, even_if_overtaken } = taken;
    let rust = || shared.handlers.iter().find(|handler| handler.name() == name);
    let callee = match &function {
        Some(function) => Callee::Sql { name, function },
        // It was removed a moment ago, and that gives up its messages.
        None => Callee::Rust(rust().ok_or(Fault::Busy)?.as_ref()),
    };

    let passable =
        head.object["id"].as_str().filter(|_| may_be_passed && head.r#type.starts_with("became."));
    let wait = passable.map_or(Duration::ZERO, |_| OBJECT_WAIT);
    let locked = locks::lock_objects(
        tx,
        Vec::from_iter(passable.map(|id| lock_key(&head.source, id))),
        wait,
    )
    .await?;
    if !locked.busy.is_empty() {
        return Err(Fault::Busy);
    }
    if let Some(id) = passable
        && state::find(tx, &[id.into()])
            .await?
            .iter()
            .any(|(object, _)| has_moved_on(object, &head))
    {
        if !even_if_overtaken {
            return Err(Fault::Overtaken);
        }
        head.stale = true;
    }
    let call = Call { callee, head, payload: payload.as_deref() };
    let timeout = shared.context.config.handler_timeout;
    shared.supervisor(&locked.backend, timeout).run_each(tx, Merged::default(), &[call], slot).await
}

/// Whether `object` is the one that the message is about, and has left the status that it had then.
fn has_moved_on(Object { key, state, .. }: &Object, message: &Message) -> bool {
    let then = &message.object;
    (&key.source, key.livemode) == (&message.source, message.livemode)
        && key.account == message.account.as_deref().unwrap_or_default()
        && then["kind"] == key.kind.as_str()
        && (then["status"].as_str() != state.status.as_deref() || then["deleted"] != state.deleted)
}
