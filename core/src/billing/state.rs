//! What we derive from a processor's object, in the same words for every processor.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    BalanceEntry, Bill, Category, Costs, Ending, Facts, Identity, Item, Kind, Length, Period,
    Timestamp,
};

/// All that we derive from a snapshot. Two snapshots agree when their states are equal.
///
/// This is a stored format: the SQL views read its field names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deleted: bool,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub metadata: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub customer_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscription_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invoice_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payment_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payment_intent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub email: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub currency: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amount: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit_amount: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookup_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_count: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amount_captured: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amount_due: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amount_paid: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt_count: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billing_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_attempt_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_period_start: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_period_end: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancel_at_period_end: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancel_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial_end: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// The user whom an app store's customer is, whatever the policy's keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    /// The app store that sold it, and that decides its grace and its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<Item>,
    /// What an order sells once, or the lines that a refund or a dispute names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<Line>,
    /// The order may have lines that were not listed.
    #[serde(skip_serializing_if = "is_default")]
    pub more_lines: bool,
    /// A customer's, by the processor's own list, or the entitlements that a store's sale gives.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub money: Option<Money>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub balance: Vec<BalanceEntry>,
    /// The payout that took `balance` to the bank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payout_id: Option<String>,
    /// When a payout is expected in the bank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrives_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub costs: Option<Costs>,
    /// When a subscription's payments began to fail, if its provider knows better than its history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<Timestamp>,
    /// How long a subscription that has ended or is suspended still gives access.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paid_until: Option<Timestamp>,
    /// The end of its period is not stated, so its price's interval from `current_period_start` knows better.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_interval: bool,
    /// An order that does not say whether it starts a subscription.
    #[serde(skip_serializing_if = "is_default")]
    pub may_recur: bool,
    /// An order whose `amount` is only the sum of the payments that are known.
    #[serde(skip_serializing_if = "is_default")]
    pub may_be_short: bool,
    /// For a subscription's invoice, once it is owed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bill: Option<Bill>,
    /// Sorted: the time that such an invoice is for, or the periods of a subscription's items if they differ.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub periods: Vec<Period>,
    /// The part of an invoice that a balance or a credit note paid, beside `amount_due`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credited: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// How long a price's trial is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<Length>,
    /// The start of a subscription's trial, where only its price says how long that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial_from: Option<Timestamp>,
    /// A subscription's other customers, the latest first, or those that were merged into a customer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_customer_ids: Vec<String>,
    /// The provider cannot tell what the events mean, so the row is `uncertain`.
    #[serde(skip_serializing_if = "is_default")]
    pub unclear: bool,
    #[serde(skip_serializing_if = "Facts::is_empty")]
    pub facts: Facts,
    /// Fields that a later release wrote. They are kept as they are.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl State {
    /// The fields of a state, and of a message's object, that say who somebody is.
    pub const PERSONAL_FIELDS: [&str; 5] = ["email", "name", "metadata", "reference", "user_id"];

    pub fn erase(&mut self) {
        self.restore(&Self::default());
    }

    /// Takes its personal fields from `whole`.
    pub fn restore(&mut self, whole: &Self) {
        let is_personal = |(name, _): &(String, _)| Self::PERSONAL_FIELDS.contains(&name.as_str());
        let others = self.fields().into_iter().filter(|field| !is_personal(field));
        *self = Self::from_fields(others.chain(whole.fields().into_iter().filter(is_personal)));
    }

    fn fields(&self) -> Map<String, Value> {
        serde_json::from_value(json!(self)).expect("a state is an object")
    }

    fn from_fields(fields: impl IntoIterator<Item = (String, Value)>) -> Self {
        serde_json::from_value(Value::from_iter(fields)).expect("each field came from a state")
    }

    /// Of each period of a price or a subscription.
    pub fn length(&self) -> Option<Length> {
        Length::of(self.interval.as_deref()?, self.interval_count.unwrap_or(1))
    }

    /// Sets `credited`, from what an invoice came to before any balance was used.
    pub fn with_total(self, total: Option<i64>) -> Self {
        let credited = total.zip(self.amount_due).map(|(total, due)| total.saturating_sub(due));
        Self { credited: credited.filter(|credited| *credited > 0), ..self }
    }

    /// The objects that it hangs from.
    pub fn parents(&self) -> impl Iterator<Item = Identity<'_>> {
        let ids = [
            (&Kind::Customer, &self.customer_id),
            (&Kind::Subscription, &self.subscription_id),
            (&Kind::Invoice, &self.invoice_id),
            (&Kind::Payment, &self.payment_id),
            (&Kind::PaymentIntent, &self.payment_intent_id),
        ];
        ids.into_iter().filter_map(|(kind, id)| Some(Identity::new(kind, id.as_deref()?)))
    }

    /// This state, with each field that it lacks taken from `other`.
    pub fn filled_from(&self, other: &Self) -> Self {
        Self::from_fields(other.fields().into_iter().chain(self.fields()))
    }

    /// The same, and with the keys of `other`'s metadata that its own lacks.
    pub fn completed_by(&self, other: &Self) -> Self {
        let metadata = other.metadata.clone().into_iter().chain(self.metadata.clone()).collect();
        Self { metadata, ..self.filled_from(other) }
    }

    /// As much of its balance entries as its part in the ledger tells.
    pub fn balance_from_money(&self) -> Vec<BalanceEntry> {
        match (&self.money, &self.currency) {
            (Some(Money::Payment { captured: captured @ 1.., .. }), Some(currency)) => {
                vec![BalanceEntry::new(Category::Payment, *captured, currency.clone(), None)]
            }
            (Some(Money::Refund { amount: amount @ 1.., returned: false }), Some(currency)) => {
                vec![BalanceEntry::new(Category::Refund, -amount, currency.clone(), None)]
            }
            (Some(Money::Movements(movements)), _) => (movements.iter())
                .filter_map(|one| {
                    let category = match one.kind {
                        EntryKind::Payment => Category::Payment,
                        EntryKind::Refund => Category::Refund,
                        EntryKind::Dispute => Category::Dispute,
                        EntryKind::DisputeFee => return None,
                    };
                    Some(BalanceEntry::new(category, one.amount, one.currency.clone(), one.at))
                })
                .collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Line {
    pub product_id: Option<String>,
    pub price_id: Option<String>,
    pub quantity: Option<i64>,
    /// After discounts, and with tax.
    pub amount: Option<i64>,
    /// Where refunds name the lines that they are for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

/// An object's part in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Money {
    Payment {
        captured: i64,
        /// What the payment itself says was given back, `released` excluded.
        refunded: i64,
        /// The uncaptured part of an authorisation, where it is reported as if it were a refund.
        released: i64,
        /// An event has proved `released`. Otherwise it is a guess.
        #[serde(default, skip_serializing_if = "is_default")]
        release_known: bool,
        /// The part of `refunded` that is known to have failed, though the payment goes on counting it.
        #[serde(default, skip_serializing_if = "is_default")]
        failed: i64,
    },
    Refund {
        amount: i64,
        /// Failed or canceled: the merchant has the money again.
        returned: bool,
    },
    Movements(Vec<Movement>),
    /// A shape that a later release wrote.
    #[serde(untagged)]
    Unknown(Value),
}

impl Money {
    /// A payment with no part of a hold among its refunds.
    pub fn payment(captured: i64, refunded: i64) -> Self {
        Self::Payment { captured, refunded, released: 0, release_known: false, failed: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Movement {
    pub kind: EntryKind,
    /// Positive towards the merchant.
    pub amount: i64,
    pub currency: String,
    pub at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    Payment,
    Refund,
    Dispute,
    DisputeFee,
}

impl EntryKind {
    pub const ALL: [Self; 4] = [Self::Payment, Self::Refund, Self::Dispute, Self::DisputeFee];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Payment => "payment",
            Self::Refund => "refund",
            Self::Dispute => "dispute",
            Self::DisputeFee => "dispute_fee",
        }
    }
}
