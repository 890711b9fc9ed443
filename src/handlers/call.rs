//! One message, on its way to one handler.

use crate::billing::message::Message;
use crate::messages::handler::Handler;

#[derive(Clone, Copy)]
pub enum Callee<'a> {
    Sql { name: &'a str, function: &'a str },
    Rust(&'a dyn Handler),
}

pub struct Call<'a> {
    pub callee: Callee<'a>,
    /// Without its payload, which all of an event's calls share.
    pub head: Message,
    pub event_row: i64,
    pub payload: Option<&'a str>,
    /// The event's row may have lost its payload in this transaction.
    pub is_scrubbed: bool,
}

impl<'a> Callee<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Sql { name, .. } => name,
            Self::Rust(handler) => handler.name(),
        }
    }

    /// `None` for a Rust handler.
    pub fn function(self) -> Option<&'a str> {
        match self {
            Self::Sql { function, .. } => Some(function),
            Self::Rust(_) => None,
        }
    }
}
