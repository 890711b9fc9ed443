//! What a vendor's model of an account is made of. A model plays out billing histories, and knows
//! their true end state without asking our own rules.

mod access;
mod answers;
mod audit;
mod books;
mod days;
pub mod grants;
pub mod life;
mod orders;
pub mod plot;
pub mod request;
pub mod shelves;
pub mod store;
pub mod story;
mod truth;

use std::collections::HashSet;

use serde_json::Value;

use crate::billing::Timestamp;
pub use access::AccessTruth;
pub use answers::Answers;
pub use audit::{Audit, same};
use story::Story;
pub use truth::{Rows, Truth};

pub struct Model {
    /// What happens to one customer.
    pub play: fn(Story) -> History,
    /// `None` for one that has no subscriptions, or whose store decides what they give.
    pub lives: Option<life::Teller>,
    /// `None` for one that has no API.
    pub api: Option<Answers>,
    /// Added to each seed, so that two models tell different stories.
    pub salt: u64,
    /// The settings of its own that its events need.
    pub options: &'static [(&'static str, &'static str)],
    pub keys: Option<fn() -> &'static Keys>,
    pub lists_events: bool,
    pub signs_the_time: bool,
}

/// For a processor that signs with a key of its own, and has no secret.
pub struct Keys {
    /// The setting that says whose signatures count, and two values for it.
    pub setting: &'static str,
    pub genuine: String,
    pub forged: String,
    pub api_key: String,
}

#[derive(Clone)]
pub struct Event {
    pub id: String,
    pub r#type: String,
    pub at: Timestamp,
    pub body: Value,
}

impl Event {
    /// Indented, as Stripe sends it.
    pub fn bytes(&self) -> Vec<u8> {
        format!("{:#}", self.body).into()
    }
}

/// An object as the read API shows it in the end.
#[derive(Clone)]
pub struct Resource {
    pub collection: &'static str,
    pub created: Timestamp,
    pub value: Value,
}

#[derive(Default)]
pub struct History {
    /// Each customer's in the order in which they happened.
    pub events: Vec<Event>,
    pub resources: Vec<Resource>,
    pub truth: Truth,
    /// The ids of the events that hold something which no API gives.
    pub irreplaceable: HashSet<String>,
    /// The ids of the payments and subscriptions of which a backfill cannot learn everything.
    pub only_in_events: Vec<String>,
}

impl History {
    pub fn extend(&mut self, other: Self) {
        self.events.extend(other.events);
        self.resources.extend(other.resources);
        self.truth.extend(other.truth);
        self.irreplaceable.extend(other.irreplaceable);
        self.only_in_events.extend(other.only_in_events);
    }

    /// The events that arrive if a share of them is lost, in so far as an API can make up for that.
    pub fn surviving(&self, share_lost: f64, rng: &mut fastrand::Rng) -> Vec<Event> {
        let arrives =
            |event: &&Event| rng.f64() > share_lost || self.irreplaceable.contains(&event.id);
        self.events.iter().filter(arrives).cloned().collect()
    }
}
