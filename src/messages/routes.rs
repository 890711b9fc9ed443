//! All who may want a message, as `tallyhook.routes` gives them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::handler::Handler;
use crate::billing::Origin;
use crate::config::{Config, Format};
use crate::replica::context::Backlog;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecipientKind {
    Handler,
    Queue,
    Destination,
}

impl RecipientKind {
    /// The first attempts of the recipient with this name.
    pub fn backlog(self, name: &str) -> Backlog {
        let kind = match self {
            Self::Handler => "handler",
            Self::Queue => "queue",
            Self::Destination => "destination",
        };
        Backlog { recipient: format!("{kind}:{name}"), alone: false }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Recipient {
    pub kind: RecipientKind,
    pub name: String,
    /// It gets a message after the earlier ones about the same thing.
    pub is_ordered: bool,
}

/// One version of a recipient. Each filter that is `None` lets everything through.
#[derive(Deserialize)]
pub struct Route {
    #[serde(flatten)]
    pub recipient: Recipient,
    patterns: Vec<String>,
    livemode: Option<bool>,
    sources: Option<Vec<String>>,
    origins: Option<Vec<Origin>>,
    is_relay: bool,
    /// A SQL handler's.
    pub function: Option<String>,
    /// It is a handler that this replica can run in the event's transaction.
    pub is_inside: bool,
    pub paused: bool,
    /// It is as this replica has it.
    pub is_own: bool,
}

impl Route {
    pub fn wants(&self, source: &str, livemode: bool, message_type: &str) -> bool {
        self.livemode.is_none_or(|only| only == livemode)
            && self.sources.as_ref().is_none_or(|sources| sources.iter().any(|one| one == source))
            && self.patterns.iter().any(|pattern| matches(pattern, message_type))
    }

    /// `is_own` says that the message is the processor's event, rather than one derived from it.
    pub fn takes(&self, origin: Origin, is_own: bool) -> bool {
        (is_own || !self.is_relay) && self.origins.as_ref().is_none_or(|all| all.contains(&origin))
    }
}

/// The recipients that this replica's config and build give it.
pub struct OwnRecipients {
    handlers: Vec<Box<dyn Handler>>,
    /// Those and its destinations, as a JSON array of rows of `stated_recipients`.
    pub stated: String,
}

impl OwnRecipients {
    pub fn new(config: &Config, handlers: Vec<Box<dyn Handler>>) -> Self {
        let rust = handlers.iter().map(|one| {
            json!({
                "kind": "handler", "name": one.name(), "pattern": one.pattern(), "livemode": one.livemode(),
                "is_relay": false, "is_ordered": true, "is_inside": !one.after_commit(),
            })
        });
        let destinations = config.destinations.iter().map(|one| {
            json!({
                "kind": "destination", "name": one.name, "pattern": one.on, "livemode": one.livemode,
                "sources": one.sources, "origins": one.origins, "is_relay": one.format == Format::Relay,
                "is_ordered": one.is_ordered, "is_inside": false,
            })
        });
        Self { stated: Value::from_iter(rust.chain(destinations)).to_string(), handlers }
    }

    pub fn handler(&self, name: &str) -> Option<&dyn Handler> {
        self.handlers.iter().map(Box::as_ref).find(|handler| handler.name() == name)
    }
}

/// Whether a message type matches a pattern in which `*` stands for anything.
pub fn matches(pattern: &str, message_type: &str) -> bool {
    wildmatch::WildMatchPattern::<'*', '\0'>::new(pattern).matches(message_type)
}
