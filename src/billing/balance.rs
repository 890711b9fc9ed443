//! The processor's own account of the money: what each change of its balance was, and what it cost.

use serde::{Deserialize, Serialize};

use super::{EntryKind, Kind, Money, Object, Rules, State, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Payment,
    Refund,
    Dispute,
    /// A fee that is billed by itself.
    Fee,
    Payout,
    Other,
}

/// An object states at most one of each category. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BalanceEntry {
    pub category: Category,
    /// Positive towards the merchant.
    pub gross: i64,
    /// Positive if the processor kept it. `None` is unknown, not free.
    pub fee: Option<i64>,
    /// What a merchant of record keeps.
    pub tax: Option<i64>,
    pub currency: String,
    /// `None` stands for the time of the object's snapshot.
    pub at: Option<Timestamp>,
    /// The object whose money moved, if that is not the one that states the entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub about: Option<(Kind, String)>,
    /// The processor's own word for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    /// A decimal, as text so that storing it changes no digit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exchange_rate: Option<String>,
}

impl BalanceEntry {
    /// With its fee and its tax unknown.
    pub fn new(category: Category, gross: i64, currency: String, at: Option<Timestamp>) -> Self {
        let (fee, tax, about, r#type, exchange_rate) = Default::default();
        Self { category, gross, fee, tax, currency, at, about, r#type, exchange_rate }
    }

    /// As much of an object's entries as its part in the ledger tells.
    pub fn from_money(state: &State) -> Vec<Self> {
        match (&state.money, &state.currency) {
            (Some(Money::Payment { captured: captured @ 1.., .. }), Some(currency)) => {
                vec![Self::new(Category::Payment, *captured, currency.clone(), None)]
            }
            (Some(Money::Movements(movements)), _) => (movements.iter())
                .filter_map(|one| {
                    let category = match one.kind {
                        EntryKind::Payment => Category::Payment,
                        EntryKind::Refund => Category::Refund,
                        EntryKind::Dispute => Category::Dispute,
                        EntryKind::DisputeFee => return None,
                    };
                    Some(Self::new(category, one.amount, one.currency.clone(), one.at))
                })
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// A row of `stored_balance`, less the key of the object that states it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BalanceRow {
    #[serde(flatten)]
    entry: BalanceEntry,
    effective_at: Timestamp,
    object_kind: Kind,
    object_id: Option<String>,
    payout_id: Option<String>,
}

impl BalanceRow {
    pub fn all_of(rules: &dyn Rules, Object { key, state, as_of, .. }: &Object) -> Vec<Self> {
        let row = |mut entry: BalanceEntry| {
            let own = (key.kind != Kind::balance_transaction())
                .then(|| (key.kind.clone(), key.id.clone()));
            let (object_kind, object_id) = entry.about.take().or(own).unzip();
            let is_payout = entry.category == Category::Payout && entry.gross < 0;
            Self {
                effective_at: entry.at.unwrap_or(*as_of),
                payout_id: state.payout_id.clone().or(object_id.clone().filter(|_| is_payout)),
                object_kind: object_kind.unwrap_or_default(),
                object_id,
                entry,
            }
        };
        rules.balance_entries(state).into_iter().map(row).collect()
    }
}
