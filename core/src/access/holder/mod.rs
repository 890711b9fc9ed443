//! Gathers each holder's evidence into the values that the rules take, and makes rows of their answer.

mod attempts;
mod orders;
mod payments;
mod stores;
mod subscriptions;

use super::evidence::{By, Evidence, Index, Row, Scope, Wanted};
use super::holding::{Grant, GrantState, Holder, Holding, Reason};
use crate::billing::{Kind, Standing};

/// Customers that were merged into one, through any number of merges.
const FORMER_CUSTOMERS_MAX: usize = 50;

/// The holders that have these ids. They are right only once nothing more is `Wanted`.
pub fn holders(source: &str, ids: &[String], evidence: &Evidence) -> (Vec<Holder>, Wanted) {
    let index = Index::new(evidence);
    let rows = Vec::from_iter(ids.iter().flat_map(|id| index.rows(By::Id, id)).copied());
    let holder = |&row: &&Row| {
        let scope = Scope::new(&index, row);
        let holdings = match (&row.kind, row.standing?) {
            (Kind::Subscription, standing) if row.state.store.is_some() => {
                scope.store_items(standing)
            }
            (Kind::Subscription, standing) => scope.items(standing),
            (Kind::Checkout | Kind::Invoice, standing) => scope.purchases(standing),
            (_, Standing::Entitled) => vec![scope.features()],
            _ => return None,
        };
        Some(scope.finish(source, holdings))
    };
    let holders = rows.iter().filter_map(holder).chain(attempts::attempts(source, &index, &rows));
    (holders.collect(), index.wanted.take())
}

impl Scope<'_, '_> {
    /// Adds what all of a holder's rows share.
    fn finish(&self, source: &str, holdings: Vec<Holding>) -> Holder {
        let Row { kind, id, account, livemode, created_at, state, .. } = self.holder;
        let (former_customer_ids, first_merged) = self.former_customers().unzip();
        let ((customer_id, passed_through), is_provisional) = (self.owner(), self.is_provisional());
        let row = |(holding, place)| Holding {
            holder_id: id.clone(),
            source: source.into(),
            holder_kind: kind.clone(),
            account: account.clone(),
            livemode: *livemode,
            place,
            created_at: *created_at,
            invoice_id: state.invoice_id.clone(),
            subscription_id: state.subscription_id.clone(),
            customer_id: customer_id.clone(),
            passed_through: passed_through.clone(),
            former_customer_ids: former_customer_ids.clone(),
            first_merged,
            is_provisional,
            ..holding
        };
        let inference = self.inference(source);
        Holder {
            id: id.clone(),
            inference,
            holdings: holdings.into_iter().zip(1..).map(row).collect(),
            evidence: self.ids_read(),
        }
    }

    /// The rules read nothing new from the other kinds.
    fn is_provisional(&self) -> bool {
        let matters = |kind: &Kind| {
            matches!(
                kind,
                Kind::Subscription | Kind::Invoice | Kind::Checkout | Kind::Price | Kind::Dispute
            )
        };
        self.used.borrow().iter().any(|row| row.is_outdated && matters(&row.kind))
    }

    fn former_customers(&self) -> Option<(Vec<String>, usize)> {
        let state = &self.holder.state;
        let mut ids = Vec::from_iter(state.former_customer_ids.iter().map(String::as_str));
        let first_merged = ids.len() + 1;
        let mut merged = Vec::from_iter(self.one(&Kind::Customer, state.customer_id.as_deref()));
        while let Some(customer) = merged.pop() {
            for id in &customer.state.former_customer_ids {
                if !ids.contains(&id.as_str()) && ids.len() < FORMER_CUSTOMERS_MAX {
                    ids.push(id);
                    merged.extend(self.wanted(&Kind::Customer, id));
                }
            }
        }
        (!ids.is_empty()).then(|| (ids.into_iter().map(String::from).collect(), first_merged))
    }

    fn features(&self) -> Holding {
        let grant = Grant { state: GrantState::Active, reason: Reason::Renews, ..Grant::default() };
        Holding {
            id: self.holder.id.clone(),
            features: Some(self.holder.state.features.clone()),
            grant,
            ..Holding::default()
        }
    }
}
