//! How a source is set up, and the words that its messages use.

use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "AUTHORISATION CAPTURE CAPTURE_FAILED CANCELLATION CANCEL_OR_REFUND EXPIRE REFUND \
             REFUND_FAILED REFUNDED_REVERSED REQUEST_FOR_INFORMATION NOTIFICATION_OF_CHARGEBACK \
             CHARGEBACK CHARGEBACK_REVERSED SECOND_CHARGEBACK PREARBITRATION_WON \
             PREARBITRATION_LOST NOTIFICATION_OF_FRAUD",
    other_events: "AUTHORISATION_ADJUSTMENT TECHNICAL_CANCEL REFUND_WITH_DATA SCHEME_ARBITRATION_WON \
                   SCHEME_ARBITRATION_LOST DISPUTE_DEFENSE_PERIOD_ENDED \
                   ISSUER_RESPONSE_TIMEFRAME_EXPIRED REPORT_AVAILABLE VOID_PENDING_REFUND \
                   PREARBITRATION_OPEN PREARBITRATION_ACCEPTED PREARBITRATION_DECLINED \
                   PREARBITRATION_ISSUER_WITHDRAWN SCHEME_ARBITRATION",
    secret: "the standard webhook's HMAC key, in hexadecimal. Turn on originalReference for \
             chargebacks",
    key: None,
    settings: "# Adyen signs only a few fields, so demand a password as well.\n\
               #basic_auth = \"user:password\"\n\
               # \"automatic\" or \"manual\", as the merchant account captures. Without it there is no ledger.\n\
               #capture = \"automatic\"\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[("chargeback", "dispute")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("payment", "unknown authorised refused captured capture_failed cancelled expired", None),
    ("refund", "succeeded failed refused cancelled", None),
    ("dispute", "inquiry notified charged_back reversed", None),
    ("dispute", "pre_arbitration arbitration won lost", None),
];
