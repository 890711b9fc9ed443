//! The kinds of isolated work. Each lane is a queue of its own, so a backlog in one delays no other.

use std::slice;

/// With these, a lane's name fits in an index entry.
const HANDLERS_MAX: usize = 32;
const NAME_BYTES_MAX: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub work: Work,
    /// Its events have failed before.
    pub retrying: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// Events that reach no handler, or whose handlers are not known yet.
    Unsorted,
    /// Events that found their object held by another.
    Blocked,
    /// Events that reach these handlers.
    Handlers(Vec<String>),
    /// The messages that wait in the outbox for this handler.
    Waiting(String),
}

pub fn short_name(handler: &str) -> &str {
    &handler[..handler.floor_char_boundary(NAME_BYTES_MAX)]
}

impl Work {
    pub fn for_handlers<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let mut names: Vec<String> = names.map(|name| short_name(name).into()).collect();
        names.sort_unstable();
        names.dedup();
        names.truncate(HANDLERS_MAX);
        Self::from_stored(names)
    }

    /// From `events.lane`. No handler has a blank name.
    pub fn from_stored(names: Vec<String>) -> Self {
        match &names[..] {
            [] => Self::Unsorted,
            [name] if name.is_empty() => Self::Blocked,
            _ => Self::Handlers(names),
        }
    }

    pub fn to_stored(&self) -> Vec<String> {
        match self {
            Self::Blocked => vec![String::new()],
            _ => self.handlers().to_vec(),
        }
    }

    pub fn handlers(&self) -> &[String] {
        match self {
            Self::Unsorted | Self::Blocked => &[],
            Self::Handlers(names) => names,
            Self::Waiting(name) => slice::from_ref(name),
        }
    }

    pub fn first_attempts(self) -> Lane {
        Lane { work: self, retrying: false }
    }
}
