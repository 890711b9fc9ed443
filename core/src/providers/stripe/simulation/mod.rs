//! The events that Stripe sends at each step of a user's story.

mod objects;
mod payments;
mod story;
mod subscriptions;

use anyhow::Result;
use serde_json::Value;

use crate::payload::hash_id;
use crate::providers::simulation::{Scene, Simulator, Step};
use story::Story;

pub struct StripeSimulator;

impl Simulator for StripeSimulator {
    fn customer_id(&self, user_id: &str, times_erased: usize) -> String {
        hash_id(format!("{times_erased} {user_id}").as_bytes()).replace("sha256:", "cus_sim")[..23]
            .into()
    }

    fn play(&self, scene: &Scene) -> Result<Vec<Value>> {
        let mut story = Story::begin(scene);
        match scene.step {
            Step::Subscribe => story.subscribe()?,
            Step::Renew => story.collect(true)?,
            Step::FailPayment => story.collect(false)?,
            Step::Change => story.change_plan()?,
            Step::Cancel => story.cancel()?,
            Step::Buy => story.buy(),
            Step::Decline => story.decline(),
            Step::Refund => story.refund()?,
            Step::Dispute => story.dispute()?,
            Step::WinDispute => story.close_dispute(true)?,
            Step::LoseDispute => story.close_dispute(false)?,
        }
        Ok(story.events)
    }
}
