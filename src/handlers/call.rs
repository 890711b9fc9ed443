//! One message, on its way to one handler.

use crate::messages::handler::Handler;
use crate::messages::message::Message;

#[derive(Clone, Copy)]
pub enum Callee<'a> {
    Sql { name: &'a str, function: &'a str },
    Rust(&'a dyn Handler),
}

pub struct Call<'a> {
    pub callee: Callee<'a>,
    /// Without its payload, which all of an event's calls share.
    pub head: Message,
    pub payload: Option<&'a str>,
}

impl<'a> Callee<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Sql { name, .. } => name,
            Self::Rust(handler) => handler.name(),
        }
    }

    pub fn is_sql(self) -> bool {
        matches!(self, Self::Sql { .. })
    }
}
