//! The kinds of object, and the columns of each.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Kind {
    Customer,
    Product,
    Price,
    Subscription,
    Invoice,
    Payment,
    PaymentIntent,
    Refund,
    Dispute,
    Checkout,
    /// The processor's own name for a kind that has no view of its own.
    Other(String),
}

impl Kind {
    /// The kinds that have a view, which is named by their plural.
    pub const TYPED: [Self; 10] = [
        Self::Customer,
        Self::Product,
        Self::Price,
        Self::Subscription,
        Self::Invoice,
        Self::Payment,
        Self::PaymentIntent,
        Self::Refund,
        Self::Dispute,
        Self::Checkout,
    ];

    /// The kinds that may have a shop's order number. Each can stand for those after it.
    pub const SALES: [Self; 4] =
        [Self::Checkout, Self::Invoice, Self::PaymentIntent, Self::Payment];

    pub fn as_str(&self) -> &str {
        match self {
            Self::Customer => "customer",
            Self::Product => "product",
            Self::Price => "price",
            Self::Subscription => "subscription",
            Self::Invoice => "invoice",
            Self::Payment => "payment",
            Self::PaymentIntent => "payment_intent",
            Self::Refund => "refund",
            Self::Dispute => "dispute",
            Self::Checkout => "checkout",
            Self::Other(name) => name,
        }
    }

    /// An order's lines, where they have to be fetched apart from it.
    pub fn lines() -> Self {
        Self::Other("line_items".into())
    }

    /// The `holder_kind` of an attempt to pay for a shop's order. No object is of this kind.
    pub fn attempt() -> Self {
        Self::Other("attempt".into())
    }

    /// What links an invoice to a payment, where that is an object of its own.
    pub fn invoice_payment() -> Self {
        Self::Other("invoice_payment".into())
    }

    /// An entry of the processor's balance, where its API lists them as objects of their own.
    pub fn balance_transaction() -> Self {
        Self::Other("balance_transaction".into())
    }

    /// Whether a change of it is news. Lines are news of their order, and the balance is only read
    /// to check the other objects.
    pub fn is_announced(&self) -> bool {
        *self != Self::lines() && *self != Self::balance_transaction()
    }

    pub fn is_typed(&self) -> bool {
        !matches!(self, Self::Other(_))
    }

    /// The fields of `State` that its view and its messages show. A test compares them with the views.
    #[rustfmt::skip]
    pub fn columns(&self) -> &'static [&'static str] {
        match self {
            Self::Customer => &["email", "name"],
            Self::Product => &["name", "active"],
            Self::Price => &[
                "product_id", "unit_amount", "currency", "active", "lookup_key", "interval",
                "interval_count",
            ],
            Self::Subscription => &[
                "customer_id", "current_period_start", "current_period_end", "cancel_at_period_end",
                "trial_end", "ended_at", "cancel_at", "paused",
            ],
            Self::Invoice => &[
                "customer_id", "subscription_id", "currency", "amount_due", "amount_paid",
                "attempt_count", "next_attempt_at", "billing_reason",
            ],
            Self::Payment => &[
                "customer_id", "currency", "amount", "amount_captured", "failure_code",
                "payment_intent_id",
            ],
            Self::PaymentIntent => &["customer_id", "currency", "amount"],
            Self::Refund | Self::Dispute => &["payment_id", "currency", "amount"],
            Self::Checkout => &[
                "customer_id", "subscription_id", "payment_intent_id", "mode", "reference", "amount",
                "currency",
            ],
            Self::Other(name) if name == "invoice_payment" => &[
                "invoice_id", "payment_id", "payment_intent_id",
            ],
            Self::Other(_) => &["customer_id"],
        }
    }
}

impl Default for Kind {
    fn default() -> Self {
        Self::Other(String::new())
    }
}

impl From<&str> for Kind {
    fn from(name: &str) -> Self {
        let typed = Self::TYPED.into_iter().find(|kind| kind.as_str() == name);
        typed.unwrap_or_else(|| Self::Other(name.into()))
    }
}

impl From<String> for Kind {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<Kind> for String {
    fn from(kind: Kind) -> Self {
        kind.as_str().into()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}
