//! What an object says about an attempt to pay, in the same words for every processor.

use serde::{Deserialize, Serialize};

/// Each provider maps its own statuses to these. Money that is captured needs none. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// The money is held, and not captured.
    Held,
    Paid,
    /// The buyer may try again.
    Declined,
    /// It was called off, or ran out, with nothing captured.
    Cancelled,
    /// A checkout that is complete, and may never be told what becomes of its payment.
    AwaitsPayment,
    /// A payment that says it has all gone back, and not by which refunds.
    Refunded,
    /// A dispute of which only its movements of money tell how it stands.
    MovesMoney,
    /// The card's issuer suspects that a payment was fraud.
    FraudWarning,
}
