//! Plays many customers' histories at one processor.

use std::time::Duration;

use axum::http::HeaderMap;
use chrono::Utc;

use super::processor::Processor;
use crate::billing::{NewEvent, Timestamp};
use crate::http::sender;
use crate::model::story::{Settings, Story};
use crate::model::{Event, History};
use crate::providers;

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
        let Self { processor, start, gap_max, tie_share, full_size, counts_failed_refunds } = *self;
        let id_of = |name: &str, event: &Event| event.stored_as(Processor::named(name)).event_id;
        let settings =
            Settings { start, gap_max, tie_share, full_size, counts_failed_refunds, id_of };
        let model = processor.model();
        for seed in seeds {
            let one = (model.play)(Story::new(processor.name(), settings, model.salt, seed));
            all.events.extend(one.events);
            all.resources.extend(one.resources);
            all.truth.extend(one.truth);
            all.irreplaceable.extend(one.irreplaceable);
            all.only_in_events.extend(one.only_in_events);
        }
        all
    }
}

impl Event {
    /// What ingest makes of it.
    pub fn stored_as(&self, processor: Processor) -> NewEvent {
        let (bytes, mut headers) = (self.bytes(), HeaderMap::new());
        for name in ["webhook-signature", "webhook-id", "x-razorpay-event-id"] {
            headers.insert(name, sender::id_for(&bytes).parse().expect("it is plain text"));
        }
        let provider = providers::named(processor.name()).expect("each has a provider");
        providers::unpack(provider, &headers, &bytes).remove(0)
    }
}
