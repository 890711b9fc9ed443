//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "BILLING.SUBSCRIPTION.CREATED BILLING.SUBSCRIPTION.ACTIVATED \
             BILLING.SUBSCRIPTION.UPDATED BILLING.SUBSCRIPTION.SUSPENDED \
             BILLING.SUBSCRIPTION.CANCELLED BILLING.SUBSCRIPTION.EXPIRED \
             BILLING.SUBSCRIPTION.PAYMENT.FAILED BILLING.PLAN.CREATED BILLING.PLAN.UPDATED \
             BILLING.PLAN.ACTIVATED BILLING.PLAN.DEACTIVATED PAYMENT.SALE.COMPLETED \
             PAYMENT.SALE.PENDING PAYMENT.SALE.DENIED PAYMENT.SALE.REFUNDED PAYMENT.SALE.REVERSED \
             PAYMENT.CAPTURE.COMPLETED PAYMENT.CAPTURE.PENDING PAYMENT.CAPTURE.DECLINED \
             PAYMENT.CAPTURE.DENIED PAYMENT.CAPTURE.REFUNDED PAYMENT.CAPTURE.REVERSED \
             PAYMENT.AUTHORIZATION.CREATED PAYMENT.AUTHORIZATION.VOIDED \
             CHECKOUT.ORDER.APPROVED CHECKOUT.ORDER.COMPLETED CUSTOMER.DISPUTE.CREATED \
             CUSTOMER.DISPUTE.UPDATED CUSTOMER.DISPUTE.RESOLVED",
    other_events: "",
    secret: "the webhook's id, from the app's page",
    key: Some(
        "the secret of the app that has the webhook, with Subscriptions and Customer disputes \
         turned on. A backfill of money also needs Transaction search.",
    ),
    settings: "# The app's client id, which goes with `api_key`.\n\
               #client_id = \"\"\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[
        ("sale", "payment"),
        ("capture", "payment"),
        ("order", "checkout"),
        ("plan", "price"),
        ("reversal", "dispute"),
    ],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("product", "", None),
    ("price", "CREATED ACTIVE INACTIVE DELETED", None),
    ("subscription", "APPROVAL_PENDING APPROVED PENDING Pending", Some(Pending)),
    ("subscription", "ACTIVE Active", Some(Active)),
    ("subscription", "SUSPENDED Suspended", Some(Suspended)),
    ("subscription", "CANCELLED EXPIRED Cancelled Expired", Some(Ended)),
    ("payment", "pending completed denied partially_refunded refunded reversed", None),
    ("payment", "PENDING COMPLETED DECLINED DENIED FAILED", None),
    ("payment", "PARTIALLY_REFUNDED REFUNDED REVERSED", None),
    ("refund", "pending completed cancelled failed PENDING COMPLETED CANCELLED FAILED", None),
    ("dispute", "OPEN WAITING_FOR_BUYER_RESPONSE WAITING_FOR_SELLER_RESPONSE", None),
    ("dispute", "UNDER_REVIEW OTHER RESOLVED reversed", None),
    ("checkout", "CREATED", None),
    ("checkout", "SAVED PAYER_ACTION_REQUIRED APPROVED COMPLETED", Some(Pending)),
    ("checkout", "VOIDED FAILED", Some(Failed)),
];
