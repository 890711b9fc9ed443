//! The processor's own account of the money: what each change of its balance was, and what it cost.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Payment,
    Refund,
    Dispute,
    /// A fee that is billed by itself.
    Fee,
    Payout,
    Other,
}

/// An object states at most one of each category. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BalanceEntry {
    pub category: Category,
    /// Positive towards the merchant.
    pub gross: i64,
    /// Positive if the processor kept it. `None` is unknown, not free.
    pub fee: Option<i64>,
    /// What a merchant of record keeps.
    pub tax: Option<i64>,
    pub currency: String,
    /// `None` stands for the time of the object's snapshot.
    pub at: Option<DateTime<Utc>>,
    /// The object whose money moved, if that is not the one that states the entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub about: Option<(Kind, String)>,
    /// The processor's own word for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    /// A decimal, as text so that storing it changes no digit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exchange_rate: Option<String>,
}

impl BalanceEntry {
    /// With its fee and its tax unknown.
    pub fn new(
        category: Category,
        gross: i64,
        currency: String,
        at: Option<DateTime<Utc>>,
    ) -> Self {
        let (fee, tax, about, r#type, exchange_rate) = Default::default();
        Self { category, gross, fee, tax, currency, at, about, r#type, exchange_rate }
    }
}

/// What a payment cost, where the ledger stands in for the balance. Its refunds and disputes give
/// back the same share of the tax. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// The amount that `fee` and `tax` are part of.
    pub of: i64,
    pub fee: Option<i64>,
    pub tax: Option<i64>,
    /// A refund neither costs a fee nor gives one back. Otherwise that is not known.
    pub refunds_are_free: bool,
}
