//! The messages of one event, and who is to have each.

use serde_json::Value;
use serde_json::value::RawValue;

use super::effects::Effects;
use super::handlers::{Call, Callee, Handler};
use super::input::Input;
use crate::billing::Object;
use crate::billing::message::{Message, News, matches, message_id};
use crate::config::Destination;
use crate::store::effects::Addressed;
use crate::store::state::SqlHandler;

/// An object after an event, and what there is to tell about it.
pub struct Subject {
    pub object: Object,
    pub news: News,
    pub uncertain: bool,
    pub preexisting: bool,
}

pub struct Audience<'a> {
    pub sql: &'a [SqlHandler],
    pub rust: &'a [Box<dyn Handler>],
    pub destinations: &'a [Destination],
}

/// A message that nobody may want.
struct Topic<'a> {
    r#type: String,
    subject: Option<&'a Subject>,
    /// The processor's own event, rather than one derived from it.
    own: bool,
    /// The type under which the event's twin has already told this.
    told_as: Option<&'a str>,
}

impl<'a> Audience<'a> {
    /// `subjects` begins with the object that the event is about.
    pub fn tell(
        &self,
        input: &Input,
        subjects: &[Subject],
        twin_came_first: bool,
        draft: &mut Effects<'a>,
    ) {
        if input.fetched.is_none() {
            let twin = input.reading.twin.as_ref().filter(|_| twin_came_first);
            let topic = Topic {
                r#type: input.event.r#type.clone(),
                subject: subjects.first(),
                own: true,
                told_as: twin.map(|twin| twin.event_type.as_str()),
            };
            self.address(input, topic, draft);
        }
        for subject in subjects {
            let (kind, status) = (&subject.object.key.kind, &subject.object.state.status);
            let changed = subject.news.changed.then(|| format!("changed.{kind}"));
            let became = status.as_ref().filter(|_| subject.news.became);
            let became = became.map(|status| format!("became.{kind}.{status}"));
            for r#type in changed.into_iter().chain(became) {
                let topic = Topic { r#type, subject: Some(subject), own: false, told_as: None };
                self.address(input, topic, draft);
            }
        }
    }

    fn address(&self, input: &Input, topic: Topic, draft: &mut Effects<'a>) {
        let event = input.event;
        let is_news = |wants: &dyn Fn(&str) -> bool| {
            wants(&topic.r#type) && !topic.told_as.is_some_and(wants)
        };
        let (mut callees, mut paused_handlers) = (Vec::new(), Vec::new());
        for handler in self.sql.iter().filter(|handler| matches(&handler.pattern, &topic.r#type)) {
            // One function may be registered under both of the twins' names.
            let alike = || self.sql.iter().filter(|other| other.function == handler.function);
            if is_news(&|name| alike().any(|other| matches(&other.pattern, name))) {
                match handler.paused {
                    true => paused_handlers.push(handler.name.clone()),
                    false => callees.push(Callee::Sql(handler)),
                }
            }
        }
        let rust = self.rust.iter().filter(|one| is_news(&|name| matches(one.pattern(), name)));
        callees.extend(rust.map(|handler| Callee::Rust(handler.as_ref())));
        let destinations: Vec<String> = (self.destinations.iter())
            .filter(|one| is_news(&|name| one.wants(&event.source, event.origin, name, topic.own)))
            .map(|destination| destination.name.clone())
            .collect();
        if callees.is_empty() && paused_handlers.is_empty() && destinations.is_empty() {
            return;
        }
        let head = compose(input, topic);
        for callee in callees {
            let payload = event.payload.clone().and_then(|text| RawValue::from_string(text).ok());
            draft.calls.push(Call { callee, message: Message { payload, ..head.clone() } });
        }
        draft.messages.push(Addressed { event_row: event.id, head, destinations, paused_handlers });
    }
}

fn compose(input: &Input, Topic { r#type, subject, own, .. }: Topic) -> Message {
    let event = input.event;
    let about = subject.filter(|_| !own).map_or("", |subject| &subject.object.key.id);
    Message {
        id: message_id(&event.source, &event.event_id, about, &r#type),
        r#type,
        source: event.source.clone(),
        account: Some(input.reading.account.id.clone()).filter(|id| !id.is_empty()),
        livemode: input.livemode,
        event_id: event.event_id.clone(),
        origin: event.origin,
        occurred_at: event.occurred_at,
        stale: subject.is_some_and(|subject| subject.news.stale),
        previous_status: subject.and_then(|subject| subject.news.previous_status.clone()),
        first_time: subject.is_some_and(|subject| subject.news.first_time),
        preexisting: subject.is_some_and(|subject| subject.preexisting),
        object: subject.map_or(Value::Null, |subject| subject.object.describe(subject.uncertain)),
        payload: None,
    }
}
