//! What a processor's statuses mean, and what `init` and `check` tell somebody who sets a source up.

use crate::billing::{Kind, Standing};

/// A kind that sends messages, some of its statuses, and what those mean for access.
pub type Statuses = (&'static str, &'static str, Option<Standing>);

/// Its lists are words with spaces between.
#[derive(Default)]
pub struct Guide {
    /// The types that the endpoint must send. Empty if tallyhook needs none in particular.
    pub events: &'static str,
    /// Other types that are known to exist.
    pub other_events: &'static str,
    /// What goes in `secrets`. Empty if it has none.
    pub secret: &'static str,
    /// What goes in `api_key`, with its permissions.
    pub key: Option<&'static str>,
    /// More lines for the source's part of a new config.
    pub settings: &'static str,
    /// Whether it has a sandbox whose requests look just like live ones.
    pub has_silent_sandbox: bool,
    /// Empty if they are not known.
    pub statuses: &'static [Statuses],
    /// Words that somebody might take for a kind, each with the kind that they mean.
    pub synonyms: &'static [(&'static str, &'static str)],
}

impl Guide {
    pub fn event_types(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.events.split_whitespace().chain(self.other_events.split_whitespace())
    }

    /// The kinds that send messages.
    pub fn kinds(&self) -> Vec<&'static str> {
        let mut kinds = Vec::from_iter(self.statuses.iter().map(|(kind, ..)| *kind));
        kinds.dedup();
        kinds
    }

    pub fn statuses_of(
        &self,
        kind: &str,
    ) -> impl Iterator<Item = (&'static str, Option<Standing>)> {
        let rows = self.statuses.iter().filter(move |(listed, ..)| *listed == kind);
        rows.flat_map(|(_, words, standing)| words.split_whitespace().map(|word| (word, *standing)))
    }

    /// Any status passes for known if the kind has no list of them.
    pub fn knows(&self, kind: &Kind, status: &str) -> bool {
        let mut listed = self.statuses_of(kind.as_str()).peekable();
        listed.peek().is_none() || listed.any(|(known, _)| known == status)
    }

    /// What the status alone means for an object of this kind. One that is not listed restores nothing.
    pub fn standing(&self, kind: &str, status: &str) -> Option<Standing> {
        match (self.statuses_of(kind).find(|(known, _)| *known == status), kind) {
            (Some((_, standing)), _) => standing,
            (None, "subscription") => Some(Standing::Ended),
            (None, "dispute") => Some(Standing::Disputed),
            (None, _) => None,
        }
    }

    /// Every type of message that its events are known to yield.
    pub fn message_types(&self) -> Vec<String> {
        let mut types = Vec::from_iter(self.event_types().map(String::from));
        for kind in self.kinds() {
            types.push(format!("changed.{kind}"));
            types.extend(self.statuses_of(kind).map(|(word, _)| format!("became.{kind}.{word}")));
        }
        types
    }
}
