//! Sample traffic: small models of a Stripe and a Paddle account, which play out billing
//! histories and know the true end state without asking our own rules.

mod access;
mod api;
mod audit;
mod books;
mod grants;
mod paddle;
#[cfg(test)]
mod properties;
mod story;
mod stripe;
mod truth;

use std::time::Duration;

use chrono::Utc;
use serde_json::Value;

use crate::billing::Timestamp;
pub use access::AccessTruth;
pub use api::{Call, FakeApi, Twist};
pub use audit::Audit;
pub use truth::Truth;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Processor {
    Stripe,
    Paddle,
}

impl Processor {
    /// Its name as a `provider`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stripe => "stripe",
            Self::Paddle => "paddle",
        }
    }
}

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
            };
            all.events.extend(one.events);
            all.resources.extend(one.resources);
            all.truth.extend(one.truth);
        }
        all
    }
}
