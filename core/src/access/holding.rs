//! A row of `holdings`: one item of a subscription, one line of an order, or one attempt to pay.

use serde::{Deserialize, Serialize};

use crate::billing::{Item, Key, Kind, Timestamp};

/// A subscription, an order, an attempt to pay, or a processor's own list of a customer's features.
#[derive(Default)]
pub struct Holder {
    pub id: String,
    pub holdings: Vec<Holding>,
    /// The ids of the objects that were read to work those out.
    pub evidence: Vec<String>,
    pub inference: Option<Inference>,
}

/// The status that a checkout has by its payment, and that its processor will not report.
pub struct Inference {
    pub key: Key,
    pub status: &'static str,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub holder_id: String,
    pub source: String,
    pub holder_kind: Kind,
    pub account: String,
    pub livemode: bool,
    /// Among its holder's, from 1.
    pub place: usize,
    /// For an attempt, the order's number.
    pub id: String,
    pub created_at: Option<Timestamp>,
    /// A claim on any of these may name its user.
    pub invoice_id: Option<String>,
    pub subscription_id: Option<String>,
    pub customer_id: Option<String>,
    /// The customers that it has had, the latest first, and then those that were merged into its own.
    pub former_customer_ids: Option<Vec<String>>,
    /// The place of the first of those that were merged, from 1.
    pub first_merged: Option<usize>,
    /// The customers from whom a store's sale has passed to `customer_id`. They have no claim on it.
    pub passed_through: Option<Vec<String>>,
    /// A plan may list these as it does products.
    pub entitlement_ids: Option<Vec<String>>,
    #[serde(flatten)]
    pub grant: Grant,
    /// A subscription's item has been paid for at some time, whether or not it still is.
    pub was_paid: bool,
    /// Of a processor's own list.
    pub features: Option<Vec<String>>,
    /// The newest first.
    pub payment_ids: Option<Vec<String>>,
    pub currency: Option<String>,
    pub amount: Option<i64>,
    pub amount_returned: Option<i64>,
    /// These three are an attempt's, whose `amount` is what was captured, and whose `amount_returned` is its refunds.
    pub attempt_kind: Option<Kind>,
    pub amount_disputed: Option<i64>,
    pub has_fraud_warning: bool,
    pub is_guess: bool,
    /// The order's lines are not all known.
    pub lacks_lines: bool,
    /// A subscription may yet name the order as its start.
    pub may_recur: bool,
    /// News of this price may change the row.
    pub watched_price: Option<String>,
    /// Something about its money is amiss, so even an ordinary payment may change the row.
    pub is_troubled: bool,
    /// Some of its evidence is of an older format, and is not held against it until that is rebuilt.
    pub is_provisional: bool,
}

/// What an item gives, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    #[serde(flatten)]
    pub item: Item,
    pub state: GrantState,
    pub reason: Reason,
    pub period_start: Option<Timestamp>,
    pub period_end: Option<Timestamp>,
    pub ends_at: Option<Timestamp>,
    /// Grace runs from here, and does not end before `paid_until`.
    pub failing_since: Option<Timestamp>,
    pub paid_until: Option<Timestamp>,
    /// From here on, news of a renewal is due.
    pub silent_since: Option<Timestamp>,
    /// When access ends if none comes.
    pub cut_off_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantState {
    Trial,
    Active,
    Leaving,
    Grace,
    Paused,
    Owned,
    /// Only an attempt can be.
    Authorized,
    #[default]
    Pending,
    Ended,
    Refunded,
    Disputed,
}

/// The manual's page on access says what each means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Trial,
    Renews,
    Cancelled,
    PaidPeriod,
    Replaced,
    PaymentFailed,
    FirstPaymentFailed,
    ChangeUnpaid,
    ChangeReturned,
    Paused,
    Bought,
    OnePeriod,
    #[default]
    NotPaid,
    PaidInPart,
    Ended,
    Refunded,
    ChargedBack,
}

impl Grant {
    pub(super) fn with(
        self,
        state: GrantState,
        reason: Reason,
        ends_at: Option<Timestamp>,
    ) -> Self {
        let Self { item, period_start, period_end, .. } = self;
        Self { item, period_start, period_end, state, reason, ends_at, ..Self::default() }
    }
}
