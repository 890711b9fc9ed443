//! Loses some of a Stripe history's money events.

use serde_json::Value;

use super::{Event, History};

impl History {
    /// Takes out a share of the events about charges, refunds and disputes, as if Stripe had never
    /// raised them. Returns how many that was.
    pub fn lose_money_events(&mut self, share: f64, rng: &mut fastrand::Rng) -> usize {
        let is_money = |event: &Event| {
            ["charge.", "refund."].iter().any(|start| event.r#type.starts_with(start))
        };
        self.events.extract_if(.., |event| is_money(event) && rng.f64() < share).count()
    }

    pub fn collection(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.resources.iter().filter(move |one| one.collection == name).map(|one| &one.value)
    }
}
