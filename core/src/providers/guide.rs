//! What `init` and `check` tell somebody who sets a source up.

use crate::billing::Kind;

/// Its lists are words with spaces between.
#[derive(Default)]
pub struct Guide {
    /// The types that the endpoint must send. Empty if tallyhook needs none in particular.
    pub events: &'static str,
    /// Other types that are known to exist.
    pub other_events: &'static str,
    /// What goes in `secrets`.
    pub secret: &'static str,
    /// What goes in `api_key`, with its permissions.
    pub key: Option<&'static str>,
    /// More lines for the source's part of a new config.
    pub settings: &'static str,
    /// Whether it has a sandbox whose requests look just like live ones.
    pub has_silent_sandbox: bool,
    /// The kinds that send messages, each with all its statuses. Empty if they are not known.
    pub kinds: &'static [(&'static str, &'static str)],
    /// Words that somebody might take for a kind, each with the kind that they mean.
    pub synonyms: &'static [(&'static str, &'static str)],
}

impl Guide {
    pub fn event_types(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.events.split_whitespace().chain(self.other_events.split_whitespace())
    }

    /// Any status passes for known if the kind has no list of them.
    pub fn knows(&self, kind: &Kind, status: &str) -> bool {
        let listed =
            self.kinds.iter().find(|(name, all)| *name == kind.as_str() && !all.is_empty());
        listed.is_none_or(|(_, all)| all.split_whitespace().any(|known| known == status))
    }

    /// Every type of message that its events are known to yield.
    pub fn message_types(&self) -> Vec<String> {
        let mut types = Vec::from_iter(self.event_types().map(String::from));
        for (kind, statuses) in self.kinds {
            types.push(format!("changed.{kind}"));
            types.extend(
                statuses.split_whitespace().map(|status| format!("became.{kind}.{status}")),
            );
        }
        types
    }
}
