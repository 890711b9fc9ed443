//! The steps of a user's story, for which `tallyhook simulate` has a provider make up events.

use serde_json::Value;

use crate::billing::Timestamp;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Step {
    /// Start a subscription, or take back its cancellation
    Subscribe,
    /// Pay for the next period, or pay the invoice that failed
    Renew,
    /// Fail to pay for the next period
    FailPayment,
    /// Move the subscription to this product, or to another quantity
    Change,
    /// Cancel at the end of the period
    Cancel,
    /// Buy the product once
    Buy,
    /// Have a card declined at the checkout
    Decline,
    /// Refund the last payment for the product that is not yet refunded
    Refund,
    /// Charge back the last payment for the product
    Dispute,
    /// Win that dispute
    WinDispute,
    /// Lose that dispute
    LoseDispute,
}

/// What a step may be told, beside its user and its product.
#[derive(Clone, Default, clap::Args)]
pub struct Terms {
    /// The price of one unit, or how much `refund` returns, in minor units [default: 1000, or all]
    #[arg(long, value_parser = clap::value_parser!(i64).range(1..100_000_000))]
    pub amount: Option<i64>,
    /// Its currency [default: usd]
    #[arg(long, value_parser = currency, value_name = "CODE")]
    pub currency: Option<String>,
    /// How many seats or units [default: 1]
    #[arg(long, visible_alias = "seats", value_parser = clap::value_parser!(u32).range(1..=1_000_000), value_name = "COUNT")]
    pub quantity: Option<u32>,
    /// With `subscribe`, begin with a free trial
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=730), value_name = "DAYS")]
    pub trial_days: Option<u32>,
    /// With `subscribe` or `change`, bill by the year and not by the month
    #[arg(long)]
    pub yearly: bool,
    /// With `change`, the product to leave, if the user has several subscriptions
    #[arg(long, value_name = "ID")]
    pub from: Option<String>,
    /// With `cancel`, end the subscription at once
    #[arg(long)]
    pub now: bool,
    /// The id of the link that was paid.
    #[arg(skip)]
    pub checkout_id: Option<String>,
}

fn currency(text: &str) -> Result<String, &'static str> {
    let known = iso_currency::Currency::from_code(&text.to_uppercase());
    known.map(|_| text.to_lowercase()).ok_or("it must be a code such as usd or eur")
}

impl Terms {
    pub const USUAL_AMOUNT: i64 = 1000;

    /// The first option that would have no effect on this step.
    pub fn out_of_place(&self, step: Step) -> Option<&'static str> {
        use Step::{Buy, Cancel, Change, Decline, Refund, Subscribe};
        let options: [(_, _, &[Step]); 7] = [
            ("--amount", self.amount.is_some(), &[Subscribe, Change, Buy, Decline, Refund]),
            ("--currency", self.currency.is_some(), &[Subscribe, Buy, Decline]),
            ("--quantity", self.quantity.is_some(), &[Subscribe, Change, Buy, Decline]),
            ("--trial-days", self.trial_days.is_some(), &[Subscribe]),
            ("--yearly", self.yearly, &[Subscribe, Change]),
            ("--from", self.from.is_some(), &[Change]),
            ("--now", self.now, &[Cancel]),
        ];
        options
            .iter()
            .find(|(_, is_given, steps)| *is_given && !steps.contains(&step))
            .map(|(name, ..)| *name)
    }
}

pub struct Scene {
    pub step: Step,
    pub terms: Terms,
    pub user_id: String,
    pub customer_id: String,
    /// Where the policy looks for the user's id: `reference`, or `metadata.NAME`.
    pub user_key: String,
    pub product_id: String,
    /// Later than all that has happened to this user.
    pub at: Timestamp,
    /// The processor's objects for this user's customer, oldest first.
    pub objects: Vec<Value>,
}

impl Scene {
    pub fn quantity(&self) -> u32 {
        self.terms.quantity.unwrap_or(1)
    }

    pub fn unit_amount(&self) -> i64 {
        self.terms.amount.unwrap_or(Terms::USUAL_AMOUNT)
    }

    pub fn total(&self) -> i64 {
        self.unit_amount() * i64::from(self.quantity())
    }

    pub fn currency(&self) -> &str {
        self.terms.currency.as_deref().unwrap_or("usd")
    }
}

pub trait Simulator: Sync {
    /// A user is the same customer until that one is erased.
    fn customer_id(&self, user_id: &str, times_erased: usize) -> String;

    /// The step's test-mode events, in order. It fails if the step does not fit the story so far.
    fn play(&self, scene: &Scene) -> anyhow::Result<Vec<Value>>;
}
