//! How one attempt to pay for a shop's order stands.

use super::holding::GrantState;
use super::money::{Fate, Funds, Payment, fate};
use crate::billing::Signal;

/// A checkout or an invoice, an intent and some payments that report the same money. Any may be missing.
pub struct Attempt {
    pub sale: Option<Part>,
    pub intent: Option<Part>,
    pub payments: Vec<Payment>,
}

#[derive(Clone, Copy)]
pub struct Part {
    /// `None` while it is open.
    pub signal: Option<Signal>,
    pub amount: Option<i64>,
}

pub struct Outcome {
    pub state: GrantState,
    pub captured: i64,
    pub refunded: i64,
    pub disputed: i64,
    pub payment_ids: Vec<String>,
    /// It would be paid in full without one of its payments.
    pub is_paid_twice: bool,
}

impl Attempt {
    pub fn outcome(&self) -> Outcome {
        // A debit that has not cleared can say that it is captured.
        let has_money = |one: &&Payment| {
            !one.is_pending && (one.captured > 0 || one.refunded > 0 || !one.disputes.is_empty())
        };
        let payments = Vec::from_iter(self.payments.iter().filter(has_money).cloned());
        let mut funds = Funds { payments, ..Funds::default() };
        let known = clamp(funds.captured());
        let Some(captured) = (known > 0).then_some(known).or_else(|| self.said_to_be_paid()) else {
            let (state, payment_ids) = (self.why_unpaid(), Vec::new());
            return Outcome {
                state,
                captured: 0,
                refunded: 0,
                disputed: 0,
                payment_ids,
                is_paid_twice: false,
            };
        };
        funds.charged = Some(captured);
        let returned = clamp(funds.returned()).min(captured);
        let refunded =
            clamp(funds.payments.iter().map(|one| i128::from(one.refunded)).sum()).min(returned);
        let smallest = funds.payments.iter().map(|one| one.captured).min().unwrap_or(0);
        let price = self.sale.or(self.intent).and_then(|part| part.amount);
        Outcome {
            state: match fate([&funds]) {
                Fate::Kept => GrantState::Owned,
                Fate::Refunded => GrantState::Refunded,
                Fate::Disputed => GrantState::Disputed,
            },
            captured,
            refunded,
            disputed: returned - refunded,
            is_paid_twice: smallest > 0
                && price.is_some_and(|price| price > 0 && captured - returned - smallest >= price),
            payment_ids: funds.payments.into_iter().map(|one| one.id).collect(),
        }
    }

    fn signals(&self) -> impl Iterator<Item = Option<Signal>> {
        self.intent
            .iter()
            .map(|intent| intent.signal)
            .chain(self.payments.iter().map(|one| one.signal))
    }

    /// How much, where no payment is known to have captured anything. A checkout may call a hold paid.
    fn said_to_be_paid(&self) -> Option<i64> {
        let is_hold =
            self.signals().any(|one| matches!(one, Some(Signal::Held | Signal::Cancelled)));
        let mut parts = self.intent.into_iter().chain(self.sale.filter(|_| !is_hold));
        parts
            .find(|part| part.signal == Some(Signal::Paid))
            .map(|part| part.amount.unwrap_or(0).max(0))
    }

    fn why_unpaid(&self) -> GrantState {
        let is_over = |signal| matches!(signal, Some(Signal::Declined | Signal::Cancelled));
        let (sale, intent) =
            (self.sale.map(|sale| sale.signal), self.intent.map(|intent| intent.signal));
        let payments = || self.payments.iter().map(|one| one.signal);
        let have_all_failed = !self.payments.is_empty() && payments().all(is_over);
        let has_lapsed = have_all_failed && payments().any(|one| one == Some(Signal::Cancelled));
        // A buyer who is still at a checkout, or has an open invoice, can try another card.
        let is_open = matches!(sale, Some(None | Some(Signal::Held)));
        if sale.is_some_and(is_over)
            || intent == Some(Some(Signal::Cancelled))
            || has_lapsed && !is_open
        {
            GrantState::Ended
        } else if self.signals().chain(sale).any(|one| one == Some(Signal::Held)) {
            GrantState::Authorized
        } else if !is_open
            && intent.map_or(have_all_failed, |intent| is_over(intent) && payments().all(is_over))
        {
            GrantState::Ended
        } else {
            GrantState::Pending
        }
    }
}

fn clamp(amount: i128) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
