//! An app store's subscription, and whose its sales now are. The store has decided all that the other rules weigh.

use crate::access::evidence::{By, Row, Scope};
use crate::access::holding::{Grant, GrantState, Holding, Reason};
use crate::billing::{Ending, Facts, Item, Kind, Move, Standing};

/// Two accounts on one phone can pass a purchase back and forth many times.
const MOVES_MAX: usize = 1000;

impl Scope<'_, '_> {
    pub(super) fn store_items(&self, standing: Standing) -> Vec<Holding> {
        let Row { id, state, .. } = self.holder;
        // An API may not know a subscription's id as its webhooks do. Then they have the last word.
        let latest = [Kind::Invoice, Kind::Payment]
            .iter()
            .find_map(|kind| self.one(kind, state.invoice_id.as_deref()));
        let is_a_copy = latest.is_some_and(|invoice| {
            invoice.state.subscription_id.as_ref().is_some_and(|own| own != id)
        });
        let grant = self.store_grant(if is_a_copy { Standing::Ended } else { standing });
        let is_running =
            matches!(grant.state, GrantState::Trial | GrantState::Active | GrantState::Leaving);
        let row = |grant, of: &Row| Holding {
            id: id.clone(),
            grant,
            entitlement_ids: of.entitlement_ids(),
            // Any news of its latest payment may show it to be a copy.
            is_troubled: true,
            ..Holding::default()
        };
        let was_paid = state.facts.get::<1>(Facts::WAS_PAID).is_some() && !is_a_copy;
        let replaced =
            self.replaced().filter(|_| is_running).map(|(grant, invoice)| row(grant, invoice));
        [Holding { was_paid, ..row(grant, self.holder) }].into_iter().chain(replaced).collect()
    }

    fn store_grant(&self, standing: Standing) -> Grant {
        let state = &self.holder.state;
        let (item, end) =
            (state.items.first().cloned().unwrap_or_default(), state.current_period_end);
        let grant = Grant {
            item,
            period_start: state.current_period_start,
            period_end: end,
            ..Grant::default()
        };
        let renewing = |state, reason| Grant {
            silent_since: end,
            cut_off_at: end,
            ..grant.clone().with(state, reason, None)
        };
        match standing {
            _ if state.ending == Some(Ending::Revoked) => {
                grant.with(GrantState::Refunded, Reason::Refunded, None)
            }
            Standing::Trial | Standing::Active if state.cancel_at.is_some() => {
                grant.with(GrantState::Leaving, Reason::Cancelled, end)
            }
            Standing::Trial => renewing(GrantState::Trial, Reason::Trial),
            Standing::Active => renewing(GrantState::Active, Reason::Renews),
            Standing::Failing => {
                grant.with(GrantState::Grace, Reason::PaymentFailed, state.paid_until.or(end))
            }
            Standing::Suspended => grant.with(GrantState::Paused, Reason::Paused, None),
            Standing::Pending => grant,
            _ => grant.with(GrantState::Ended, Reason::Ended, None),
        }
    }

    /// A store bills a renewal up to a day early. If that is for another product, the old one is still paid for.
    fn replaced(&self) -> Option<(Grant, &Row)> {
        let Row { id, state, .. } = self.holder;
        let (invoices, start) =
            (self.all(&Kind::Invoice, By::Subscription, Some(id)), state.current_period_start?);
        let billed_at = self
            .one(&Kind::Invoice, state.invoice_id.as_deref())
            .map_or(self.holder.as_of, |invoice| invoice.paid_at.unwrap_or(invoice.as_of));
        let (invoice, period) =
            (invoices.into_iter().filter(|invoice| invoice.state.ending.is_none()))
                .filter_map(|invoice| Some((invoice, invoice.state.periods.last()?)))
                .filter(|(_, period)| period.start < start)
                .max_by_key(|(_, period)| period.start)?;
        // It adds no unit to the plan, which the new product may give too.
        let grant = Grant {
            item: Item { quantity: Some(0), ..period.item.clone() },
            period_start: Some(period.start),
            period_end: Some(period.end),
            ..Grant::default()
        };
        (billed_at < start && !state.items.contains(&period.item)).then(|| {
            (
                grant.with(GrantState::Leaving, Reason::Replaced, Some(period.end.min(start))),
                invoice,
            )
        })
    }

    /// The holder's customer, after any transfers since it was last described, and those that it has passed through.
    pub(super) fn owner(&self) -> (Option<String>, Option<Vec<String>>) {
        let Row { state, as_of, .. } = self.holder;
        let Some((store, first)) = state.store.as_deref().zip(state.customer_id.as_deref()) else {
            return (state.customer_id.clone(), None);
        };
        let (mut owner, mut since, mut passed) = (first, *as_of, Vec::<String>::new());
        for _ in 0..MOVES_MAX {
            let Some(facts) =
                self.wanted(&Kind::Customer, owner).map(|customer| &customer.state.facts)
            else {
                break;
            };
            let moved = Move::after(facts, store, since).map(|Move { to, at, .. }| (to, at));
            let Some(next) = moved.or(Move::alias(facts).map(|alias| (alias, since))) else {
                break;
            };
            passed.extend((!passed.iter().any(|known| known == owner)).then(|| owner.into()));
            (owner, since) = next;
        }
        (Some(owner.into()), Some(passed).filter(|passed| !passed.is_empty()))
    }
}

impl Row {
    pub(super) fn entitlement_ids(&self) -> Option<Vec<String>> {
        Some(self.state.features.clone()).filter(|ids| !ids.is_empty())
    }
}
