//! The steps of a user's story, for which `tallyhook simulate` has a provider make up events.

use serde_json::Value;

use crate::billing::Timestamp;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Step {
    /// Start a monthly subscription, or take back its cancellation
    Subscribe,
    /// Pay for the next period, or pay the invoice that failed
    Renew,
    /// Fail to pay for the next period
    FailPayment,
    /// Cancel at the end of the period
    Cancel,
    /// Buy the product once
    Buy,
    /// Refund the last payment for the product that is not yet refunded
    Refund,
}

pub struct Scene {
    pub step: Step,
    /// A cancellation takes effect at once.
    pub ends_now: bool,
    pub user_id: String,
    pub customer_id: String,
    /// Where the policy looks for the user's id: `reference`, or `metadata.NAME`.
    pub user_key: String,
    pub product_id: String,
    pub amount: i64,
    pub currency: String,
    /// Later than all that has happened to this user.
    pub at: Timestamp,
    /// The processor's objects for this user's customer, oldest first.
    pub objects: Vec<Value>,
}

pub trait Simulator: Sync {
    /// A user is the same customer until that one is erased.
    fn customer_id(&self, user_id: &str, times_erased: usize) -> String;

    /// The step's test-mode events, in order. It fails if the step does not fit the story so far.
    fn play(&self, scene: &Scene) -> anyhow::Result<Vec<Value>>;
}
