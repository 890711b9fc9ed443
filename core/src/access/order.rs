//! One-off purchases: each line of an order, with what has been given back of it.

use std::collections::HashMap;

use super::holding::{Grant, GrantState, Reason};
use super::money::{Fate, Funds, fate};
use crate::billing::{Item, Length, Line, Standing, Timestamp};

pub struct Order {
    pub standing: Standing,
    pub paid_at: Timestamp,
    pub lines: Vec<Line>,
    pub funds: Funds,
    /// An app store took it back, though it may have cost nothing, or an amount that is not known.
    pub is_revoked: bool,
    /// `funds.charged` is only the sum of the payments that are known, so it may fall short of the lines.
    pub may_be_short: bool,
    /// Set if it is known to be of a product that is sold as a subscription.
    pub recurs_every: Option<Length>,
}

pub struct Purchase {
    pub grant: Grant,
    pub amount: Option<i64>,
    pub returned: i64,
}

impl Order {
    pub fn purchases(&self) -> Vec<Purchase> {
        let named = self.named_returns();
        let of_line = |line: &Line| line.id.as_deref().and_then(|id| named.get(id)).copied();
        let own = Vec::from_iter(self.lines.iter().map(|line| {
            let (named, _) = of_line(line).unwrap_or_default();
            line.amount.map_or(named, |amount| named.min(amount.into()))
        }));
        let shares = self.shares(&own, named.values().map(|(amount, _)| amount).sum());
        let (unpaid, of_all) =
            (self.why_unpaid(), if self.is_revoked { Fate::Refunded } else { fate([&self.funds]) });
        let has_shared_dispute =
            self.funds.is_disputed() && named.values().all(|(_, is_disputed)| !is_disputed);
        let purchase = |(line, returned): (&Line, i128)| {
            // Where returns name their lines, one line can go back without the others.
            let is_returned = !named.is_empty()
                && returned > 0
                && line.amount.is_some_and(|amount| returned >= amount.into());
            let fate = match of_line(line) {
                Some((_, true)) if is_returned => Fate::Disputed,
                Some((named, false)) if is_returned && named >= returned => Fate::Refunded,
                _ if is_returned && has_shared_dispute => Fate::Disputed,
                _ if is_returned && of_all == Fate::Kept => Fate::Refunded,
                _ => of_all,
            };
            let returned = returned.try_into().unwrap_or(i64::MAX);
            Purchase { grant: self.grant(line, unpaid, fate), amount: line.amount, returned }
        };
        self.lines.iter().zip(shares).map(purchase).collect()
    }

    fn why_unpaid(&self) -> Option<(GrantState, Reason)> {
        let payments = &self.funds.payments;
        // A checkout that only holds the money says `paid` too.
        let has_expired =
            payments.iter().any(|payment| payment.has_expired) && self.funds.captured() == 0;
        let price: i128 = self.lines.iter().filter_map(|line| line.amount).map(i128::from).sum();
        match self.standing {
            _ if has_expired => Some((GrantState::Ended, Reason::NotPaid)),
            Standing::Paid if self.may_be_short && self.funds.taken() < price => {
                Some((GrantState::Pending, Reason::PaidInPart))
            }
            Standing::Paid => None,
            Standing::Failed => Some((GrantState::Ended, Reason::NotPaid)),
            _ if self.funds.captured() > 0 => Some((GrantState::Pending, Reason::PaidInPart)),
            _ => Some((GrantState::Pending, Reason::NotPaid)),
        }
    }

    fn grant(&self, line: &Line, unpaid: Option<(GrantState, Reason)>, fate: Fate) -> Grant {
        let Line { product_id, price_id, quantity, .. } = line.clone();
        let grant = Grant { item: Item { price_id, product_id, quantity }, ..Grant::default() };
        if let Some((state, reason)) = unpaid {
            return grant.with(state, reason, None);
        }
        let period_end = self.recurs_every.map(|length| length.after(self.paid_at));
        let grant = Grant { period_start: Some(self.paid_at), period_end, ..grant };
        match (fate, period_end) {
            (Fate::Disputed, _) => grant.with(GrantState::Disputed, Reason::ChargedBack, None),
            (Fate::Refunded, _) => grant.with(GrantState::Refunded, Reason::Refunded, None),
            (Fate::Kept, None) => grant.with(GrantState::Owned, Reason::Bought, None),
            (Fate::Kept, Some(end)) => grant.with(GrantState::Owned, Reason::OnePeriod, Some(end)),
        }
    }

    /// By line: how much has gone back, and whether some of it by a dispute.
    fn named_returns(&self) -> HashMap<&str, (i128, bool)> {
        let mut named = HashMap::<_, (i128, bool)>::new();
        let returned = self.funds.payments.iter().filter(|_| self.funds.returned() > 0);
        for (line, is_disputed) in returned.flat_map(|payment| &payment.named_lines) {
            if let Some(id) = &line.id {
                let total = named.entry(id.as_str()).or_default();
                *total = (total.0 + i128::from(line.amount.unwrap_or(0)), total.1 || *is_disputed);
            }
        }
        named
    }

    /// What names no line is shared by what is left of each. Rounding the running total makes the
    /// shares add up. Shipping, and an invoice's recurring lines, take their share too.
    fn shares(&self, own: &[i128], all_named: i128) -> Vec<i128> {
        let left =
            |(line, own): (&Line, &i128)| line.amount.map_or(0, |amount| i128::from(amount) - own);
        let charged = self.funds.charged.map(i128::from);
        let base = self
            .lines
            .iter()
            .zip(own)
            .map(left)
            .sum::<i128>()
            .max(charged.unwrap_or(0) - all_named);
        // To return a double charge takes nothing from the order.
        let excess = charged.map_or(0, |charged| (self.funds.captured() - charged).max(0));
        let shared = (self.funds.returned() - excess - all_named).min(base).max(0);
        let share_of = |part: i128| shared.saturating_mul(part).checked_div(base).unwrap_or(0);
        let mut running = 0;
        let share = |(line, own)| {
            let before = running;
            running += left((line, own));
            own + share_of(running) - share_of(before)
        };
        self.lines.iter().zip(own).map(share).collect()
    }
}
