//! Sample traffic: a small model of an account at each processor. They play out billing
//! histories and know the true end state without asking our own rules.

mod access;
mod api;
mod audit;
mod books;
mod grants;
mod paddle;
mod processor;
#[cfg(test)]
mod properties;
mod story;
mod stripe;
mod truth;
mod vendors;

use std::collections::HashSet;
use std::time::Duration;

use axum::http::HeaderMap;
use chrono::Utc;
use serde_json::Value;

use crate::billing::{NewEvent, Timestamp};
use crate::http::sender;
use crate::providers;
pub use access::AccessTruth;
pub use api::{Call, FakeApi, Twist};
pub use audit::{Audit, same};
pub use processor::{Endpoint, Processor};
pub use truth::{Rows, Truth};

#[derive(Clone, Copy)]
pub struct Generator {
    pub processor: Processor,
    pub start: Timestamp,
    /// The longest pause between two changes.
    pub gap_max: Duration,
    /// The share of changes that have the timestamp of the change before.
    pub tie_share: f64,
    /// With every field that the processor sends, rather than only those that matter.
    pub full_size: bool,
    /// A Stripe charge goes on counting a refund that has failed. Stripe does not say whether it does.
    pub counts_failed_refunds: bool,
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

    /// What ingest makes of it.
    fn stored_as(&self, processor: Processor) -> NewEvent {
        let (bytes, mut headers) = (self.bytes(), HeaderMap::new());
        for name in ["webhook-signature", "webhook-id", "x-razorpay-event-id"] {
            headers.insert(name, sender::id_for(&bytes).parse().expect("it is plain text"));
        }
        let provider = providers::named(processor.name()).expect("each has a provider");
        providers::unpack(provider, &headers, &bytes).remove(0)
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

impl Generator {
    /// Histories that have all ended within the last hour.
    pub fn new(processor: Processor) -> Self {
        Self {
            processor,
            start: Utc::now() - Duration::from_hours(1),
            gap_max: Duration::from_secs(10),
            tie_share: 0.5,
            full_size: true,
            counts_failed_refunds: false,
        }
    }

    /// One customer for each seed.
    pub fn play(&self, seeds: impl IntoIterator<Item = u64>) -> History {
        let mut all = History::default();
        for seed in seeds {
            let story = story::Story::new(*self, seed);
            let one = match self.processor {
                Processor::Stripe => stripe::play(story),
                Processor::Paddle => paddle::play(story),
                _ => vendors::play(story),
            };
            all.events.extend(one.events);
            all.resources.extend(one.resources);
            all.truth.extend(one.truth);
            all.irreplaceable.extend(one.irreplaceable);
            all.only_in_events.extend(one.only_in_events);
        }
        all
    }
}

impl History {
    /// The events that arrive if a share of them is lost, in so far as an API can make up for that.
    pub fn surviving(&self, share_lost: f64, rng: &mut fastrand::Rng) -> Vec<Event> {
        let arrives =
            |event: &&Event| rng.f64() > share_lost || self.irreplaceable.contains(&event.id);
        self.events.iter().filter(arrives).cloned().collect()
    }
}
