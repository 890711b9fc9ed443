//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "subscription.authenticated subscription.activated subscription.charged \
             subscription.pending subscription.halted subscription.paused subscription.resumed \
             subscription.updated subscription.cancelled subscription.completed \
             payment.authorized payment.captured payment.failed payment.dispute.created \
             payment.dispute.under_review payment.dispute.action_required payment.dispute.won \
             payment.dispute.lost payment.dispute.closed refund.created refund.processed \
             refund.failed order.paid invoice.paid",
    other_events: "refund.speed_changed invoice.partially_paid invoice.expired payment_link.paid \
                   payment_link.partially_paid payment_link.cancelled payment_link.expired",
    secret: "the secret that you typed for the webhook",
    key: Some("the key secret. A key has no permissions."),
    settings: "# The key id, which goes with `api_key`.\n\
               #client_id = \"\"\n",
    has_silent_sandbox: true,
    statuses: STATUSES,
    synonyms: &[("checkout", "order")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("subscription", "created", Some(Pending)),
    ("subscription", "authenticated", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "pending", Some(Failing)),
    ("subscription", "paused", Some(Suspended)),
    ("subscription", "halted cancelled completed expired", Some(Ended)),
    ("invoice", "draft issued partially_paid cancelled expired deleted", None),
    ("invoice", "paid", Some(Paid)),
    ("payment", "created authorized captured refunded failed", None),
    ("refund", "pending processed failed", None),
    ("dispute", "open under_review lost", Some(Disputed)),
    ("dispute", "won closed", None),
    ("order", "created attempted paid", None),
    ("payment_link", "created partially_paid paid cancelled expired", None),
];
