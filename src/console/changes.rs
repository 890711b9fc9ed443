//! What an event changed. Only the latest state is stored, so its object's events are played again.

use serde::Serialize;
use serde_json::Value;

use super::queries::events::{self, History};
use crate::billing::{self, Key, Mirror, Money, Object};
use crate::db::{Pool, Result};
use crate::providers::Reader;

const PLAYED_MAX: i64 = 64;

#[derive(Serialize)]
pub struct Change {
    /// `None` if no earlier event describes the object.
    before: Option<Value>,
    after: Value,
    /// Some earlier events have lost their payloads, or were too many to play.
    is_partial: bool,
}

/// `None` unless the event is processed, can still be read, and describes an object.
pub async fn of_event(pool: &Pool, reader: &Reader, id: i64) -> Result<Option<Change>> {
    let History { events: history, is_cut, own_account } =
        events::history(pool, &reader.source, id, PLAYED_MAX).await?;
    let readable = Vec::from_iter(history.iter().rev().filter_map(|event| {
        let mut parsed = reader.read(event.label(), event.payload.as_ref()?).ok()?;
        own_account.iter().for_each(|own| parsed.note_own_account(own));
        Some((event, parsed))
    }));
    let last = readable.last().filter(|(event, _)| event.id == id);
    let Some(key) = last.and_then(|(_, parsed)| {
        parsed.content.snapshots.first().map(|one| parsed.key(&one.kind, &one.id))
    }) else {
        return Ok(None);
    };

    let earlier =
        |row, key: &Key| readable.iter().find(|(event, _)| event.id == row)?.1.snapshot_of(key);
    let (mut mirror, mut before) = (Mirror::default(), None);
    for (event, parsed) in &readable {
        before = mirror.objects.get(&key).map(fields);
        let mut writes =
            billing::apply(&mirror, &parsed.report(event.id, *event.origin, None), &earlier).writes;
        writes.groups.clear();
        mirror.update(&writes);
    }
    let is_partial = is_cut || readable.len() < history.len();
    Ok(mirror.objects.get(&key).map(|object| Change { before, after: fields(object), is_partial }))
}

fn fields(object: &Object) -> Value {
    let mut fields = object.describe();
    if let Some(Money::Payment { refunded, .. }) = object.state.money {
        fields["amount_refunded"] = refunded.into();
    }
    fields
}
