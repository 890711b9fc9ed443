//! An object's balance entries, as they are written beside it.

use serde::Serialize;

use super::{BalanceEntry, Category, Kind, Object, Rules, Timestamp};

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
