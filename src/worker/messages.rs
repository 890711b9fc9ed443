//! The messages of one event, and who is to have each.

use serde_json::Value;

use super::call::{Call, Callee};
use super::claimed::Claimed;
use super::effects::Effects;
use super::handler::Handler;
use crate::billing::message::{Message, matches, message_id};
use crate::billing::{Change, Object};
use crate::config::Destination;
use crate::store::load::SqlHandler;
use crate::store::messages::{Addressed, Owed};

pub struct Subscribers<'a> {
    pub sql: &'a [SqlHandler],
    pub rust: &'a [Box<dyn Handler>],
    pub destinations: &'a [Destination],
}

/// An object after an event, with all that a message says about it.
#[derive(Clone)]
pub struct About {
    pub object: Object,
    pub change: Change,
    pub uncertain: bool,
    pub preexisting: bool,
}

/// A message that nobody may want.
struct Topic<'a> {
    family: Family<'a>,
    about: Option<&'a About>,
    first_time: bool,
    /// It is to become a dead letter instead of running.
    overtaken: bool,
}

#[derive(Clone, Copy)]
enum Family<'a> {
    /// The processor's own event. Its twin may already have told it, under another type.
    Own {
        told_as: Option<&'a str>,
    },
    Changed,
    Became(&'a str),
}

impl<'a> Subscribers<'a> {
    /// `about` is the object that the event is about.
    pub fn tell_event(
        &self,
        claimed: &Claimed<'a>,
        about: Option<&About>,
        twin_came_first: bool,
        draft: &mut Effects<'a>,
    ) {
        let twin = claimed.parsed.content.twin.as_ref().filter(|_| twin_came_first);
        let family = Family::Own { told_as: twin.map(|twin| twin.event_type.as_str()) };
        let first_time = about.is_some_and(|about| about.change.first_time);
        self.address(claimed, Topic { family, about, first_time, overtaken: false }, draft);
    }

    /// With `overtaken`, its `became` messages become dead letters.
    pub fn tell_change(
        &self,
        claimed: &Claimed<'a>,
        about: &About,
        overtaken: bool,
        draft: &mut Effects<'a>,
    ) {
        let Change { changed, ref became, first_time, .. } = about.change;
        if changed {
            self.address(
                claimed,
                Topic { family: Family::Changed, about: Some(about), first_time, overtaken: false },
                draft,
            );
        }
        for status in became {
            // A status that another implies is announced only the first time.
            let first_time = first_time || Some(status) != became.last();
            self.address(
                claimed,
                Topic { family: Family::Became(status), about: Some(about), first_time, overtaken },
                draft,
            );
        }
    }

    fn address(&self, claimed: &Claimed<'a>, topic: Topic, draft: &mut Effects<'a>) {
        let event = claimed.event;
        let kind = topic.about.map_or("", |about| about.object.key.kind.as_str());
        let (message_type, told_as) = match topic.family {
            Family::Own { told_as } => (event.event_type.clone(), told_as),
            Family::Changed => (format!("changed.{kind}"), None),
            Family::Became(status) => (format!("became.{kind}.{status}"), None),
        };
        let is_news =
            |wants: &dyn Fn(&str) -> bool| wants(&message_type) && !told_as.is_some_and(wants);

        // Handlers that run now, and those for which the message goes into the outbox.
        let (mut callees, mut handlers) = (Vec::new(), Vec::new());
        for handler in self.sql.iter().filter(|handler| matches(&handler.pattern, &message_type)) {
            // One function may be registered under both of the twins' names.
            let alike = || self.sql.iter().filter(|other| other.function == handler.function);
            if is_news(&|name| alike().any(|other| matches(&other.pattern, name))) {
                match handler.paused {
                    true => handlers.push(handler.name.clone()),
                    false => callees
                        .push(Callee::Sql { name: &handler.name, function: &handler.function }),
                }
            }
        }
        let rust = self.rust.iter().filter(|one| is_news(&|name| matches(one.pattern(), name)));
        callees.extend(rust.map(|handler| Callee::Rust(handler.as_ref())));
        if topic.overtaken {
            handlers.extend(callees.drain(..).map(|callee| callee.name().into()));
        }
        let own = matches!(topic.family, Family::Own { .. });
        let destinations: Vec<String> = (self.destinations.iter())
            .filter(|one| is_news(&|name| one.wants(&event.source, *event.origin, name, own)))
            .map(|destination| destination.name.clone())
            .collect();
        if callees.is_empty() && handlers.is_empty() && destinations.is_empty() {
            return;
        }

        let (head, payload) = (topic.compose(claimed, message_type), event.payload.as_deref());
        draft.calls.extend(callees.into_iter().map(|callee| Call {
            callee,
            head: head.clone(),
            payload,
        }));
        let (news, overtaken) = (topic.news(event.id), topic.overtaken);
        draft.messages.push(Addressed {
            event_row: event.id,
            head,
            destinations,
            handlers,
            overtaken,
            news,
            subject: None,
        });
    }
}

impl Topic<'_> {
    fn compose(&self, Claimed { event, parsed, .. }: &Claimed, message_type: String) -> Message {
        let (about, own) = (self.about, matches!(self.family, Family::Own { .. }));
        let object_id = about.filter(|_| !own).map_or("", |about| &about.object.key.id);
        Message {
            id: message_id(&event.source, &event.event_id, object_id, &message_type),
            r#type: message_type,
            source: event.source.clone(),
            account: Some(parsed.content.account.id.clone()).filter(|id| !id.is_empty()),
            livemode: parsed.livemode,
            event_id: event.event_id.clone(),
            origin: *event.origin,
            occurred_at: event.occurred_at,
            stale: about.is_some_and(|about| about.change.stale),
            previous_status: about.and_then(|about| about.change.previous_status.clone()),
            first_time: self.first_time,
            preexisting: about.is_some_and(|about| about.preexisting),
            user_id: None,
            object: about.map_or(Value::Null, |about| about.object.describe(about.uncertain)),
            payload: None,
        }
    }

    fn news(&self, event_row: i64) -> Option<Owed> {
        let About { object: Object { key, .. }, change, .. } = self.about?;
        let became = match self.family {
            Family::Own { .. } => return None,
            Family::Changed => None,
            Family::Became(status) => Some(status.into()),
        };
        Some(Owed {
            event_row,
            source: key.source.clone(),
            object_id: key.id.clone(),
            kind: key.kind.clone(),
            became,
            previous_status: change.previous_status.clone(),
            first_time: self.first_time,
        })
    }
}
