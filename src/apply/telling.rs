//! The messages of one event, and who is to have each.

use super::claimed::Claimed;
use super::effects::Effects;
use crate::billing::message::{Message, message_id};
use crate::billing::{Change, Object, Origin};
use crate::handlers::call::{Call, Callee};
use crate::messages::routes::{OwnRecipients, Recipient, RecipientKind, Route};
use crate::messages::{Addressed, Owed};

/// An object after an event, with all that a message says about it.
#[derive(Clone)]
pub struct About {
    pub object: Object,
    pub change: Change,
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

pub struct Audience<'a> {
    pub routes: &'a [Route],
    pub own: &'a OwnRecipients,
}

impl<'a> Audience<'a> {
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
        let wants = |route: &Route, name| route.wants(&event.source, claimed.parsed.livemode, name);
        let is_own = matches!(topic.family, Family::Own { .. });
        let has_heard_twin = |route: &Route| {
            // One function may be registered under both of the twins' names.
            let alike = self.routes.iter().filter(|other| other.function == route.function);
            let mut alike = alike.filter(|_| route.function.is_some()).chain([route]);
            told_as.is_some_and(|name| alike.any(|one| wants(one, name)))
                && (told == Some(TwinTold::Already) || route.takes(Origin::Recovered, is_own))
        };
        let is_given_up = |name: &str| event.given_up.iter().any(|one| one == name);
        // Where it is not known which handler killed the event, each is tried by itself.
        let must_wait = topic.overtaken || is_given_up("");

        // Handlers that run now, and the recipients for which the message becomes a job.
        let (mut callees, mut recipients) = (Vec::new(), Vec::<Recipient>::new());
        for route @ Route { recipient: Recipient { kind, name, is_ordered }, .. } in self.routes {
            // A Rust handler that is here says for itself what it wants.
            let is_other_version =
                !route.is_own && route.function.is_none() && self.own.handler(name).is_some();
            if !wants(route, &message_type)
                || !route.takes(*event.origin, is_own)
                || has_heard_twin(route)
                || *kind == RecipientKind::Handler && (is_given_up(name) || is_other_version)
            {
                continue;
            }
            if route.is_inside && !route.paused && !must_wait {
                let sql = route.function.as_ref().map(|function| Callee::Sql { name, function });
                callees.extend(sql.or_else(|| self.own.handler(name).map(Callee::Rust)));
            } else if !recipients.iter().any(|known| (&known.kind, &known.name) == (kind, name)) {
                let is_ordered = *is_ordered && !route.is_inside;
                recipients.push(Recipient { is_ordered, ..route.recipient.clone() });
            }
        }
        if callees.is_empty() && recipients.is_empty() {
            return;
        }

        let (head, payload) = (topic.compose(claimed, message_type), event.payload.as_deref());
        draft.calls.extend(callees.into_iter().map(|callee| Call {
            callee,
            head: head.clone(),
            event_row: event.id,
            payload,
            is_scrubbed: claimed.parsed.erased,
        }));
        let (news, overtaken) = (topic.news(event.id), topic.overtaken);
        draft.messages.push(Addressed { event_row: event.id, head, recipients, overtaken, news });
    }
}

impl Topic<'_> {
    fn compose(&self, Claimed { event, parsed, .. }: &Claimed, message_type: String) -> Message {
        let (mut head, is_own) = (Message::blank(), matches!(self.family, Family::Own { .. }));
        let object_id = self.about.filter(|_| !is_own).map_or("", |about| &about.object.key.id);
        head.id = message_id(&event.source, &event.event_id, object_id, &message_type);
        (head.r#type, head.first_time) = (message_type, self.first_time);
        (head.source, head.livemode) = (event.source.clone(), parsed.livemode);
        head.account = Some(parsed.content.account.id.clone()).filter(|id| !id.is_empty());
        head.event_id = event.event_id.clone();
        (head.origin, head.occurred_at) = (*event.origin, event.occurred_at);
        if let Some(About { object, change, preexisting }) = self.about {
            (head.stale, head.previous_status) = (change.stale, change.previous_status.clone());
            (head.object, head.preexisting) = (object.describe(), *preexisting);
        }
        head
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
