//! Finds the events in a body, whatever it holds. What cannot be read is still an event.

use axum::http::HeaderMap;

use super::provider::{Envelope, Provider, Request};
use crate::billing::NewEvent;
use crate::payload::{ID_BYTES_MAX, Unreadable, hash_id, json};

/// The most that any processor sends in one request is 250.
const EVENTS_PER_REQUEST_MAX: usize = 1000;

/// About 25,000 objects of four fields. A real event has some dozens.
const WEIGHT_MAX: usize = 24 << 20;
const TOO_HEAVY: &str = "it has so many objects and values that reading it would take over 24 MiB";

pub fn unpack(provider: &dyn Provider, headers: &HeaderMap, body: &[u8]) -> Vec<NewEvent> {
    read(provider, headers, body).unwrap_or_else(|cause| {
        vec![NewEvent {
            event_id: hash_id(body),
            event_type: "unreadable".into(),
            unreadable: Some(format!("unreadable body: {cause}")),
            ..NewEvent::default()
        }]
    })
}

fn read(
    provider: &dyn Provider,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Vec<NewEvent>, Unreadable> {
    let cleaned = json::repair(body);
    let too_deep = || format!("nested deeper than {} levels", json::DEPTH_MAX);
    // Without its lists, a heavy event still says which it is.
    let outline = (cleaned.weight > WEIGHT_MAX).then(|| json::without_lists(&cleaned.text));
    if outline.as_ref().is_some_and(|outline| json::repair(outline.as_bytes()).weight > WEIGHT_MAX)
    {
        return Err(Unreadable(TOO_HEAVY.into()));
    }
    let json = outline.as_deref().unwrap_or(&cleaned.text);
    let envelopes = match provider.envelopes(&Request { headers, body, json }) {
        found if outline.is_some() && !found.as_ref().is_ok_and(|found| found.len() == 1) => {
            return Err(Unreadable(TOO_HEAVY.into()));
        }
        Err(_) if cleaned.too_deep => return Err(Unreadable(too_deep())),
        envelopes => envelopes?,
    };
    if envelopes.len() > EVENTS_PER_REQUEST_MAX {
        return Err(Unreadable(format!("it holds over {EVENTS_PER_REQUEST_MAX} events")));
    }
    let fits = |name: &String| (1..=ID_BYTES_MAX).contains(&name.len());
    let event = |envelope: Envelope| {
        if !fits(&envelope.event_id) {
            return Err(Unreadable(format!("the event's id is not 1 to {ID_BYTES_MAX} bytes")));
        }
        // One event of several may be the only deep one.
        let deep = cleaned.too_deep && json::clean(envelope.payload.as_bytes())?.too_deep;
        let refusal = deep.then(too_deep).or(outline.as_ref().map(|_| TOO_HEAVY.into()));
        Ok(NewEvent {
            event_id: envelope.event_id,
            event_type: envelope.event_type.filter(fits).unwrap_or_else(|| "unknown".into()),
            object_id: envelope.object_id.filter(fits),
            occurred_at: envelope.occurred_at,
            fingerprint: envelope.fingerprint,
            former_id: envelope.former_id,
            payload: refusal.is_none().then(|| envelope.payload.into_owned()),
            unreadable: refusal.map(|cause| format!("unreadable body: {cause}")),
        })
    };
    envelopes.into_iter().map(event).collect()
}
