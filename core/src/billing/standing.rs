//! What an object means for access, in the same words for every processor.

use serde::{Deserialize, Serialize};

/// Each provider maps its own statuses to these, and [`crate::access`] takes it from there.
/// This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// A subscription or an order whose first payment has not come.
    Pending,
    Trial,
    Active,
    /// A subscription whose payment is being retried.
    Failing,
    /// A subscription that goes on, but is not being charged.
    Paused,
    /// A subscription that is on hold altogether.
    Suspended,
    Ended,
    /// An order.
    Paid,
    /// An order that will not be paid.
    Failed,
    /// A dispute that has taken the money.
    Disputed,
    /// A dispute that gives back what an earlier one took.
    Reinstated,
    /// The processor's own list of a customer's features.
    Entitled,
}

impl Standing {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Trial => "trial",
            Self::Active => "active",
            Self::Failing => "failing",
            Self::Paused => "paused",
            Self::Suspended => "suspended",
            Self::Ended => "ended",
            Self::Paid => "paid",
            Self::Failed => "failed",
            Self::Disputed => "disputed",
            Self::Reinstated => "reinstated",
            Self::Entitled => "entitled",
        }
    }
}
