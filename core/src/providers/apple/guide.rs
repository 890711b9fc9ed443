//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "",
    other_events: "SUBSCRIBED DID_RENEW DID_CHANGE_RENEWAL_PREF DID_CHANGE_RENEWAL_STATUS DID_FAIL_TO_RENEW \
                   GRACE_PERIOD_EXPIRED EXPIRED OFFER_REDEEMED RENEWAL_EXTENDED RENEWAL_EXTENSION ONE_TIME_CHARGE REFUND \
                   REFUND_REVERSED REFUND_DECLINED CONSUMPTION_REQUEST REVOKE PRICE_INCREASE PRICE_CHANGE METADATA_UPDATE \
                   MIGRATION RESCIND_CONSENT EXTERNAL_PURCHASE_TOKEN TEST",
    secret: "",
    key: Some("an In-App Purchase key: the path of its .p8 file, or its text."),
    settings: "# These two go with `api_key`.\n#key_id = \"\"\n#issuer_id = \"\"\n\
               # Fill these in. The second is the number that App Store Connect calls the Apple ID.\n\
               #bundle_id = \"\"\n#app_id = \"\"\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[("invoice", "payment"), ("transaction", "payment"), ("refund", "payment")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("subscription", "trialing", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "grace_period billing_retry", Some(Failing)),
    ("subscription", "expired revoked", Some(Ended)),
    ("payment", "succeeded free refunded revoked", None),
];
