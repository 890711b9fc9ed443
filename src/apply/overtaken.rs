//! Finds the messages that an event had for its handlers when it failed, and has no longer.
//!
//! Say that `became.subscription.active` fails, and the cancellation is applied before the retry.
//! The retry changes no state, so it has no news. Running the message anyway could undo the
//! cancellation, and dropping it would hide that the handler never ran. It becomes a dead letter.

use super::claimed::Claimed;
use super::telling::About;
use crate::billing::Change;
use crate::messages::{Addressed, Owed};

/// One `About` for each such message about this object. `told` are the messages of earlier events
/// in the same transaction.
pub fn find(claimed: &Claimed, about: &About, owed: &[Owed], told: &[Addressed]) -> Vec<About> {
    let (event, key, now) = (claimed.event, &about.object.key, &about.change);
    if !event.has_failed {
        return Vec::new();
    }
    let mut owed: Vec<Owed> =
        owed.iter().filter(|one| one.event_row == event.id).cloned().collect();
    if owed.is_empty() && event.failed_handler.is_none() && now.stale {
        owed.extend(presumed(claimed, about));
    }
    owed.retain(|one| {
        let is_told =
            told.iter().flat_map(|message| &message.news).any(|news| news.is_same_change(one));
        let is_news_again =
            one.became.as_ref().map_or(now.changed, |status| now.became.contains(status));
        // An event that is level with the row can still have lost its status to a tied one.
        let is_passed =
            now.stale || one.became.is_some() && one.became != about.object.state.status;
        (&one.object_id, &one.kind) == (&key.id, &key.kind)
            && is_passed
            && !is_told
            && !is_news_again
    });
    let late = |Owed { became, previous_status, first_time, .. }| {
        let seen_since =
            became.iter().any(|status| about.object.guard_state.statuses.contains(status));
        let change = Change {
            changed: became.is_none(),
            became: Vec::from_iter(became),
            stale: true,
            previous_status,
            first_time: first_time && !seen_since,
            is_past: false,
        };
        About { change, ..about.clone() }
    };
    owed.into_iter().map(late).collect()
}

/// Nothing records what an event owed if its process died. A status that
/// the object has never announced was news, though.
fn presumed(claimed: &Claimed, About { object, .. }: &About) -> Option<Owed> {
    let state = &claimed.parsed.snapshot_of(&object.key)?.state;
    let status =
        state.status.clone().filter(|status| !object.guard_state.statuses.contains(status))?;
    Some(Owed {
        event_row: claimed.event.id,
        source: object.key.source.clone(),
        object_id: object.key.id.clone(),
        kind: object.key.kind.clone(),
        became: Some(status),
        previous_status: None,
        first_time: true,
    })
}
