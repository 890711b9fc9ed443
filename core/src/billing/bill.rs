//! What a subscription's invoice asks for and buys, and why a subscription ended, in the same words
//! for every processor. These are stored formats.

use serde::{Deserialize, Serialize};

use super::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Item {
    pub price_id: Option<String>,
    pub product_id: Option<String>,
    pub quantity: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bill {
    pub purpose: Purpose,
    /// `None` if its provider does not list the invoice's status.
    pub status: Option<BillStatus>,
    /// Only for one that is sent on terms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Timestamp>,
}

impl Bill {
    pub fn new(purpose: Purpose, status: Option<BillStatus>) -> Self {
        Self { purpose, status, due_at: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    First,
    Renewal,
    /// Of plan or seats.
    Change,
    /// Usage or an extra charge, which buys no time unless its lines say so.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BillStatus {
    Open,
    /// By any means, and even if it is for nothing.
    Paid,
    /// It will not be collected: the processor gave up, or the seller forgave it.
    Void,
}

/// The time that a line of an invoice is for, or an item of a subscription is in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Period {
    /// It comes first, so that the last of a sorted list ends last.
    pub end: Timestamp,
    pub start: Timestamp,
    /// Its ids are `None` where the period is that of the whole invoice.
    #[serde(flatten)]
    pub item: Item,
    /// It is for a part of a period, after a change.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_proration: bool,
    /// It gives back time that was not used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_credit: bool,
}

impl Period {
    pub fn new(item: Item, start: Option<Timestamp>, end: Option<Timestamp>) -> Option<Self> {
        let (start, end) = start.zip(end).filter(|(start, end)| start < end)?;
        Some(Self { end, start, item, is_proration: false, is_credit: false })
    }
}

/// Why a subscription has ended, where its processor says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The seller, or the seller's portal, ended it.
    Chosen,
    /// A payment failed or was taken back.
    Unpaid,
    /// It can happen with time left, and without the seller, as when a buyer tells their bank.
    Early,
    /// An app store took it back, whatever became of the money. An order can end so too.
    Revoked,
}
