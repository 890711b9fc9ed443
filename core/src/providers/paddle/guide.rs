//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "customer.created customer.updated customer.imported subscription.created \
             subscription.updated subscription.activated subscription.trialing \
             subscription.past_due subscription.paused subscription.resumed subscription.canceled \
             subscription.imported transaction.created transaction.updated transaction.ready \
             transaction.billed transaction.paid transaction.completed transaction.past_due \
             transaction.payment_failed transaction.canceled transaction.revised \
             adjustment.created adjustment.updated product.created product.updated price.created \
             price.updated payout.created payout.paid",
    other_events: "product.imported price.imported",
    secret: "the notification destination's secret key",
    key: Some(
        "an API key with notification.read, customer.read, subscription.read, transaction.read, \
         adjustment.read, product.read and price.read. For `check` it also has \
         notification_setting.read.",
    ),
    settings: "",
    has_silent_sandbox: true,
    statuses: STATUSES,
    synonyms: &[("transaction", "invoice"), ("checkout", "invoice"), ("chargeback", "dispute")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("customer", "active archived", None),
    ("product", "active archived", None),
    ("price", "active archived", None),
    ("subscription", "trialing", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "past_due", Some(Failing)),
    ("subscription", "paused", Some(Suspended)),
    ("subscription", "canceled inactive", Some(Ended)),
    ("invoice", "draft ready", None),
    ("invoice", "billed past_due", Some(Pending)),
    ("invoice", "paid completed", Some(Paid)),
    ("invoice", "canceled", Some(Failed)),
    ("payment", "draft ready billed paid completed past_due canceled", None),
    ("refund", "pending_approval approved rejected reversed", None),
    ("dispute", "pending_approval approved", Some(Disputed)),
    ("dispute", "rejected reversed", None),
    ("adjustment", "pending_approval approved rejected reversed", None),
    ("payout", "unpaid paid", None),
];
