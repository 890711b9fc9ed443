//! Square merges customers into one with a new id, which its subscriptions then name.

use std::cmp::Reverse;

use serde_json::Value;

use crate::billing::State;
use crate::payload::fields::Fields;

/// Before the id of a customer that an object has named or was made from. The value is its version then.
const CUSTOMER: &str = "customer:";

pub fn note_customer(state: &mut State, version: i64) {
    if let Some(id) = &state.customer_id {
        state.facts.note(format!("{CUSTOMER}{id}"), [version]);
    }
}

/// Only the events of a merge tell of it. Returns the new customer's id, and what they tell about it.
pub fn told_by(event: &Value) -> Option<(String, State)> {
    let merge = event.at("data.object.event_context.merge");
    let mut state = State::default();
    for id in merge.list("from_customer_ids").iter().filter_map(|id| id.id("")) {
        state.facts.note(format!("{CUSTOMER}{id}"), [0]);
    }
    Some((merge.id("to_customer_id")?, state))
}

pub fn fold(state: &mut State) {
    let mut others = Vec::from_iter(
        state.facts.under::<1>(CUSTOMER).filter(|(id, _)| state.customer_id.as_deref() != Some(id)),
    );
    others.sort_by_key(|(_, version)| Reverse(*version));
    state.former_customer_ids = others.into_iter().map(|(id, _)| id.into()).collect();
}
