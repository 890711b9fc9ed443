//! Plays many customers' histories at one processor.

use std::time::Duration;

use axum::http::HeaderMap;
use chrono::{NaiveDate, NaiveTime, Utc};

use super::processor::Processor;
use crate::billing::{NewEvent, Timestamp};
use crate::http::sender;
use crate::model::life::Life;
use crate::model::story::{Settings, Story};
use crate::model::{Event, History, Truth};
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
        seeds
            .into_iter()
            .for_each(|seed| all.extend((self.processor.model().play)(self.story(seed))));
        all
    }

    /// A subscription that began some months before `start`. Its truth is only what its user may do.
    pub fn life(&self, seed: u64) -> (Life, History) {
        let teller = self.processor.model().lives.as_ref().expect("it has subscriptions");
        // Far from the seeds of other stories, whose ids it would share.
        let mut story = Self { tie_share: 0.0, ..*self }.story(seed + (1 << 31));
        let life = Life::new(&mut story.rng, teller.has, self.start.date_naive());
        let (scenes, user_id) = (life.scenes(), format!("{}_life_{seed}", self.processor.name()));
        (story.now, story.user_id) = (scenes[0].at, user_id.clone());
        let mut history = History { truth: Truth::default(), ..(teller.tell)(story, &scenes) };
        let at_noon = |(day, plan): (NaiveDate, _)| {
            (day.and_time(NaiveTime::MIN).and_utc() + Duration::from_hours(12), plan)
        };
        history
            .truth
            .access
            .plans
            .insert(user_id, life.plans_foreseen().into_iter().map(at_noon).collect());
        (life, history)
    }

    fn story(&self, seed: u64) -> Story {
        let Self { processor, start, gap_max, tie_share, full_size, counts_failed_refunds } = *self;
        let id_of = |name: &str, event: &Event| event.stored_as(Processor::named(name)).event_id;
        let settings =
            Settings { start, gap_max, tie_share, full_size, counts_failed_refunds, id_of };
        Story::new(processor.name(), settings, processor.model().salt, seed)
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
