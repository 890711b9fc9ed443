//! What is particular to each processor's fake API.

use serde_json::{Value, json};

use super::Event;
use super::request::{Refusal, Reply, Request};
use super::shelves::Shelves;

pub struct Answers {
    pub answer: fn(&Shelves, &Request) -> Reply,
    /// What the collection `events` holds for an event.
    pub listed: fn(&Event) -> Value,
    /// The body of a refusal.
    pub error: fn(Refusal) -> Value,
}

impl Answers {
    pub const fn new(answer: fn(&Shelves, &Request) -> Reply) -> Self {
        Self {
            answer,
            listed: |event| json!({"id": event.id, "body": event.body}),
            error: |Refusal(_, code)| json!({"error": {"type": "invalid_request_error", "code": code, "message": code, "detail": code}}),
        }
    }
}
