//! How a source is set up, and the words that its messages use.

use crate::providers::Guide;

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
    kinds: &[
        ("customer", "active archived"),
        ("product", "active archived"),
        ("price", "active archived"),
        ("subscription", "trialing active past_due paused canceled inactive"),
        ("invoice", "draft ready billed paid completed past_due canceled"),
        ("payment", "draft ready billed paid completed past_due canceled"),
        ("refund", "pending_approval approved rejected reversed"),
        ("dispute", "pending_approval approved rejected reversed"),
        ("adjustment", "pending_approval approved rejected reversed"),
        ("payout", "unpaid paid"),
    ],
    synonyms: &[("transaction", "invoice"), ("checkout", "invoice"), ("chargeback", "dispute")],
};
