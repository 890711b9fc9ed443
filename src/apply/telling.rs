//! The messages of one event, and who is to have each.

use serde_json::Value;

use super::claimed::Claimed;
use super::effects::Effects;
use crate::billing::{Change, Object, Origin};
use crate::handlers::call::{Call, Callee};
use crate::messages::message::{Interest, Message, message_id};
use crate::messages::recipients::{Configured, Recipient, RecipientKind};
use crate::messages::subscribers::Subscribers;
use crate::messages::{Addressed, Owed, handler};

/// An object after an event, with all that a message says about it.
#[derive(Clone)]
pub struct About {
    pub object: Object,
    pub change: Change,
    pub uncertain: bool,
    pub preexisting: bool,
}

/// How a recipient hears the same change under the name of the event's twin.
#[derive(Clone, Copy, PartialEq)]
pub enum TwinTold {
    Already,
    /// At the latest as a recovered event.
    BySweep,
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
    /// The processor's own event. Its twin may tell it, under another type.
    Own {
        twin: Option<(&'a str, TwinTold)>,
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
        told: Option<TwinTold>,
        draft: &mut Effects<'a>,
    ) {
        let twin_type = claimed.parsed.content.twin.as_ref().map(|twin| twin.event_type.as_str());
        let family = Family::Own { twin: twin_type.zip(told) };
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
        let (message_type, twin) = match topic.family {
            Family::Own { twin } => (event.event_type.clone(), twin),
            Family::Changed => (format!("changed.{kind}"), None),
            Family::Became(status) => (format!("became.{kind}.{status}"), None),
        };
        let (told_as, told) = twin.unzip();
        let wants = |interest: Interest, name: &str| {
            self.with_mode(interest).wants(&event.source, claimed.parsed.livemode, name)
        };
        let is_news = |interest| {
            wants(interest, &message_type) && !told_as.is_some_and(|name| wants(interest, name))
        };

        // Handlers that run now, and the recipients for which the message becomes a job.
        let (mut callees, mut recipients) = (Vec::new(), Vec::new());
        let mut queue_for = |kind, name: &str, is_ordered| {
            recipients.push(Recipient { kind, name: name.into(), is_ordered })
        };
        let is_given_up = |name: &str| event.given_up.iter().any(|one| one == name);
        // Where it is not known which handler killed the event, each is tried by itself.
        let must_wait = topic.overtaken || is_given_up("");
        for handler in self.sql.handlers.iter().filter(|one| !is_given_up(&one.subscription.name)) {
            let (name, function) = (&handler.subscription.name, &handler.function);
            // One function may be registered under both of the twins' names.
            let mut alike = self.sql.handlers.iter().filter(|other| other.function == *function);
            if !wants(handler.subscription.interest(), &message_type)
                || told_as.is_some_and(|name| {
                    alike.any(|other| wants(other.subscription.interest(), name))
                })
            {
                continue;
            }
            match handler.paused || handler.after_commit || must_wait {
                true => queue_for(RecipientKind::Handler, name, handler.after_commit),
                false => callees.push(Callee::Sql { name, function }),
            }
        }
        for rust in self
            .rust
            .iter()
            .map(Box::as_ref)
            .filter(|rust| is_news(handler::interest(*rust)) && !is_given_up(rust.name()))
        {
            match rust.after_commit() || must_wait {
                true => queue_for(RecipientKind::Handler, rust.name(), rust.after_commit()),
                false => callees.push(Callee::Rust(rust)),
            }
        }
        for queue in self.sql.queues.iter().filter(|queue| is_news(queue.interest())) {
            queue_for(RecipientKind::Queue, &queue.name, true);
        }
        let own = matches!(topic.family, Family::Own { .. });
        let is_here = |one: &Configured| {
            one.kind == RecipientKind::Handler
                && (is_given_up(&one.name) || self.rust.iter().any(|rust| rust.name() == one.name))
        };
        recipients.extend(self.configured_that(|one| {
            let misses_twin = told == Some(TwinTold::BySweep) && !one.takes(Origin::Recovered, own);
            let is_wanted =
                is_news(one.interest()) || misses_twin && wants(one.interest(), &message_type);
            one.takes(*event.origin, own) && is_wanted && !is_here(one)
        }));
        if callees.is_empty() && recipients.is_empty() {
            return;
        }

        let (head, payload) = (topic.compose(claimed, message_type), event.payload.as_deref());
        draft.calls.extend(callees.into_iter().map(|callee| Call {
            callee,
            head: head.clone(),
            payload,
        }));
        let (news, overtaken) = (topic.news(event.id), topic.overtaken);
        draft.messages.push(Addressed { event_row: event.id, head, recipients, overtaken, news });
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
            rerun_of: None,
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
