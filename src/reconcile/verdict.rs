//! What is known of an API key.

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It has found something that a signed webhook reported.
    Proved,
    /// Nothing speaks against it, and nothing yet for it.
    Unproved,
    Refused(WrongAccount),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}. Nothing is read with it. Put the right key in `api_key`")]
pub struct WrongAccount(pub String);
