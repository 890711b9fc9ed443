//! Which period an item is in, and which invoices have paid for it.

use chrono::TimeDelta;

use super::money::{Fate, fate};
use super::subscription::{Invoice, SAME_DAY, SAME_MOMENT, Span, Subscription};
use crate::billing::{Item, Length, Period, Purpose, Standing, Timestamp};

/// Months differ in length by less than this.
const MONTH_SLACK: TimeDelta = TimeDelta::days(4);

/// The latest period of an item that was paid for.
pub struct Paid<'a> {
    pub invoice: &'a Invoice,
    pub span: Span,
    /// Of all that paid for it, prorations too.
    pub fate: Fate,
}

impl Paid<'_> {
    /// Whether no other period, of which nothing was heard, can lie between it and that time.
    pub fn is_last_before(&self, at: Timestamp) -> bool {
        self.span
            .start
            .zip(self.span.end)
            .is_none_or(|(start, end)| at < end + (end - start) * 3 / 4)
    }

    /// Whether no later period, and no extension, is known.
    pub fn covers(&self, running: Span) -> bool {
        self.span.end.zip(running.end).is_none_or(|(paid, running)| paid + SAME_DAY >= running)
    }
}

/// One item, among those that a subscription is taken to have.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub subscription: &'a Subscription,
    pub item: &'a Item,
    pub all: &'a [Item],
}

impl<'a> Held<'a> {
    pub fn own_period(self) -> Option<&'a Period> {
        self.subscription.periods.iter().find(|period| period.item.price_id == self.item.price_id)
    }

    fn stated(self) -> Span {
        self.own_period().map_or(self.subscription.span, span_of)
    }

    /// Its lines that buy time for this item. Usage is billed afterwards, and buys none. A price that
    /// no other item has is one that this item had before.
    fn lines(self, invoice: &'a Invoice) -> impl Iterator<Item = &'a Period> {
        let is_anothers = move |price: &Option<String>| {
            *price != self.item.price_id
                && price.is_some()
                && self.all.iter().any(|other| other.price_id == *price)
        };
        (invoice.periods.iter()).filter(move |line| {
            !line.is_credit && line.end > invoice.created_at && !is_anothers(&line.item.price_id)
        })
    }

    /// Whether the invoice is for a whole new period.
    pub fn opens_period(self, invoice: &'a Invoice) -> bool {
        if !invoice.periods.is_empty() {
            return self
                .lines(invoice)
                .any(|line| !line.is_proration || invoice.purpose == Purpose::First);
        }
        match invoice.purpose {
            Purpose::First | Purpose::Renewal => true,
            Purpose::Change => self
                .stated()
                .start
                .is_some_and(|start| (start - invoice.created_at).abs() < SAME_MOMENT),
            Purpose::Other => false,
        }
    }

    /// The invoices for whole periods, the newest first.
    pub fn openers(self) -> impl Iterator<Item = &'a Invoice> + Clone {
        self.subscription.invoices.iter().rev().filter(move |invoice| self.opens_period(invoice))
    }

    fn adds_to_period(self, invoice: &'a Invoice) -> bool {
        match invoice.periods.is_empty() {
            true => invoice.purpose == Purpose::Change,
            false => self.lines(invoice).next().is_some(),
        }
    }

    /// The times at which one period is known to have given way to another. While it fails, a
    /// subscription's period may end at the next retry.
    fn boundaries(self) -> impl Iterator<Item = Timestamp> {
        let (Subscription { history, standing, .. }, stated) = (self.subscription, self.stated());
        let in_order = history.iter().filter(|seen| seen.standing != Some(Standing::Failing));
        (in_order.filter_map(|seen| seen.period_end))
            .chain(stated.start)
            .chain(stated.end.filter(|_| *standing != Standing::Failing))
    }

    /// The time that an invoice buys. Where it does not say, that runs to the next boundary.
    pub fn span_bought(self, invoice: &'a Invoice) -> Span {
        if let Some(line) = self.lines(invoice).max_by_key(|line| (!line.is_proration, line.end)) {
            return span_of(line);
        }
        let start = invoice.created_at;
        let is_later = |at: &Timestamp| *at > start + SAME_DAY;
        let boundary = self.boundaries().filter(is_later).min();
        let end = match self.length_from(invoice).map(|length| length.after(start)) {
            Some(end) => boundary.filter(|at| *at <= end + MONTH_SLACK).or(Some(end)),
            None => {
                self.openers().map(|next| next.created_at).filter(is_later).chain(boundary).min()
            }
        };
        Span { start: Some(start), end }
    }

    /// How long the period is that an invoice begins. Another price may be another phase, of another length.
    fn length_from(self, invoice: &'a Invoice) -> Option<Length> {
        self.subscription.length.or_else(|| {
            let before = self.openers().find(|one| one.created_at < invoice.created_at)?;
            Length::between(before.created_at, invoice.created_at)
                .filter(|_| before.funds.charged == invoice.funds.charged)
        })
    }

    /// The period that it is in, and how long the next would be. A paid invoice begins a period, even
    /// if the subscription has not been heard of since.
    pub fn running(self) -> (Span, Option<Length>) {
        let (subscription, stated) = (self.subscription, self.stated());
        let is_next = |invoice: &&Invoice| {
            let start = self.span_bought(invoice).start;
            stated.end.zip(start).is_none_or(|(end, start)| start + SAME_DAY >= end)
        };
        if let Some(invoice) = self.openers().find(|one| one.is_paid()).filter(is_next) {
            let span = self.span_bought(invoice);
            let of_lines = span.start.zip(span.end).filter(|_| !invoice.periods.is_empty());
            return (
                span,
                of_lines
                    .and_then(|(start, end)| Length::between(start, end))
                    .or(self.length_from(invoice)),
            );
        }
        // The latest start that is known is never after the true one, so the length is never too short.
        let start = stated.start.or_else(|| {
            let known = self
                .boundaries()
                .chain(self.openers().map(|one| one.created_at))
                .chain(subscription.created_at);
            known.filter(|at| stated.end.is_some_and(|end| *at + SAME_DAY < end)).max()
        });
        let regular = start.zip(stated.end).filter(|_| subscription.standing != Standing::Trial);
        let length =
            subscription.length.or(regular.and_then(|(start, end)| Length::between(start, end)));
        (Span { start, end: stated.end }, length)
    }

    /// Each period that was paid for, the newest first.
    pub fn paid_periods(self) -> impl Iterator<Item = Paid<'a>> {
        self.openers().filter(|invoice| invoice.is_paid()).map(move |invoice| {
            let span = self.span_bought(invoice);
            let prorations = self.subscription.invoices.iter().filter(|one| {
                let is_within = one.created_at >= invoice.created_at
                    && span.end.is_none_or(|end| one.created_at < end);
                one.is_paid() && is_within && !self.opens_period(one) && self.adds_to_period(one)
            });
            Paid { invoice, span, fate: fate(prorations.chain([invoice]).map(|one| &one.funds)) }
        })
    }
}

fn span_of(period: &Period) -> Span {
    Span { start: Some(period.start), end: Some(period.end) }
}
