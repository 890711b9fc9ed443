//! Works out the effects of some locked events, in order, and sets aside those that must wait.

use std::collections::HashMap;
use std::time::Duration;

use tracing::warn;

use super::Applier;
use super::claimed::Claimed;
use super::effects::Effects;
use super::handover::{Handlers, Handover};
use super::plan::Plan;
use super::prepare::{Obstacle, Prepared, prepare};
use crate::db::Tx;
use crate::db::locks::OBJECT_WAIT;
use crate::jobs::fault::Fault;
use crate::payload::{Unreadable, json};
use crate::state::events::Event;

/// What a batch's events may take once they are parsed. The largest batch of ordinary ones takes 9 MiB.
const WEIGHT_MAX: usize = 12 << 20;
const NEWER_FORMAT_WAIT: Duration = Duration::from_secs(5);

/// Events that have been read, with their objects locked and loaded.
pub struct Batch<'a> {
    applier: &'a Applier,
    events: &'a [Event],
    /// Those for which there is no room in memory.
    left_over: &'a [Event],
    /// Those of `events` that could be read.
    claimed: Vec<Claimed<'a>>,
    pub unreadable: Vec<Unreadable>,
    pub prepared: Prepared<'a>,
}

impl<'a> Batch<'a> {
    pub async fn open(
        applier: &'a Applier,
        tx: &mut Tx<'_>,
        events: &'a [Event],
    ) -> Result<Self, Fault> {
        let (mut claimed, mut unreadable, mut weight, mut read) = (Vec::new(), Vec::new(), 0, 0);
        while let Some(event) = events.get(read).filter(|_| weight < WEIGHT_MAX) {
            weight += event.payload.as_deref().map_or(0, json::rough_weight);
            read += 1;
            match Claimed::read(&applier.context.config, event) {
                Ok(one) => {
                    weight += 10 * one.parsed.metadata_weight();
                    claimed.push(one);
                }
                Err(error) => unreadable.push(error),
            }
        }
        let (events, left_over) = events.split_at(read);
        let prepared = prepare(applier, tx, &mut claimed).await?;
        Ok(Self { applier, events, left_over, claimed, unreadable, prepared })
    }

    /// The effects of the events that reach no handlers but `allowed`, and the other events.
    pub fn plan(&'a self, allowed: &Handlers) -> (Effects<'a>, Vec<Handover>) {
        let mut plan = Plan::new(&self.prepared, &self.applier.own, &self.claimed);
        let (mut others, mut stopped) = (Vec::new(), HashMap::<_, Handlers>::new());
        let mut readable = self.claimed.iter().peekable();
        for event in self.events {
            let claimed = readable.next_if(|claimed| claimed.event.id == event.id);
            let here = Handover { alone: event.alone, ..Handover::new(event.id, allowed.clone()) };
            // Once one of an object's events is set aside, the later ones wait behind it.
            let ahead = event.object().and_then(|object| stopped.get(&object));
            let handover = match (claimed, ahead) {
                (None, _) => Handover { alone: true, ..here },
                (_, Some(handlers)) => Handover { handlers: handlers.clone(), ..here },
                (Some(claimed), None) => match self.prepared.obstacle(claimed) {
                    Some(Obstacle::Busy) => here.after(OBJECT_WAIT),
                    Some(Obstacle::NewerFormat) => {
                        let Event { source, event_id, .. } = event;
                        warn!(
                            source,
                            event_id,
                            "An event waits, because a later release has written its object"
                        );
                        here.after(NEWER_FORMAT_WAIT)
                    }
                    None => {
                        let draft = plan.draft(claimed);
                        let handlers =
                            Handlers::new(draft.calls.iter().map(|call| call.callee.name()));
                        if allowed.covers(&handlers) {
                            plan.accept(draft);
                            continue;
                        }
                        Handover { handlers, ..here }
                    }
                },
            };
            stopped.extend(event.object().map(|object| (object, handover.handlers.clone())));
            others.push(handover);
        }
        others.extend(self.left_over.iter().map(|event| Handover::new(event.id, allowed.clone())));
        (plan.accepted, others)
    }
}
