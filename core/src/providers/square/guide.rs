//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "customer.created customer.updated customer.deleted subscription.created \
             subscription.updated invoice.created invoice.published invoice.updated \
             invoice.payment_made invoice.scheduled_charge_failed invoice.canceled \
             invoice.refunded invoice.deleted payment.created payment.updated refund.created \
             refund.updated dispute.created dispute.state.updated",
    other_events: "",
    secret: "the webhook subscription's signature key",
    key: Some(
        "the application's personal access token, which may read everything. To recover lost \
         events, turn their list on once with PUT /v2/events/enable.",
    ),
    settings: "# Square signs the notification URL, so give it exactly as it is registered.\n\
               url = \"https://hooks.example.com/webhooks/square\"\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[("checkout", "payment")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("customer", "", None),
    ("subscription", "PENDING", Some(Pending)),
    ("subscription", "ACTIVE", Some(Active)),
    ("subscription", "PAUSED", Some(Suspended)),
    ("subscription", "DEACTIVATED CANCELED COMPLETED", Some(Ended)),
    ("invoice", "DRAFT SCHEDULED UNPAID PAYMENT_PENDING PARTIALLY_PAID PAID", None),
    ("invoice", "PARTIALLY_REFUNDED REFUNDED CANCELED FAILED", None),
    ("payment", "APPROVED PENDING COMPLETED CANCELED FAILED", None),
    ("refund", "PENDING COMPLETED REJECTED FAILED", None),
    ("dispute", "INQUIRY_EVIDENCE_REQUIRED INQUIRY_PROCESSING INQUIRY_CLOSED WON", None),
    ("dispute", "EVIDENCE_REQUIRED PROCESSING LOST ACCEPTED", Some(Disputed)),
];
