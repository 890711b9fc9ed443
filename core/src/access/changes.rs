//! Payments that failed, and changes of plan or seats that were not paid for.

use super::money::{Fate, fate};
use super::subscription::{Invoice, SAME_DAY, SAME_MOMENT, Seen, Subscription};
use crate::billing::{BillStatus, Item, Period, Purpose, Standing, Timestamp};

/// A change of a subscription's items.
struct Change<'a> {
    before: &'a [Item],
    seen: &'a Seen,
    /// The sighting that came before it.
    earlier: Option<&'a Seen>,
}

/// A change that is not to be given.
pub struct Undone {
    /// What there was before it.
    pub items: Vec<Item>,
    pub at: Timestamp,
    /// The end of the period that it was in before, if that was in good order.
    pub period_end: Option<Timestamp>,
}

impl Subscription {
    /// Since when an invoice has been failing, unless that is over.
    pub fn failure_of(&self, invoice: &Invoice) -> Option<Timestamp> {
        let [first, last] = invoice.failures.filter(|_| !invoice.is_paid())?;
        let is_retried =
            invoice.funds.payments.iter().any(|one| one.is_pending && one.created_at >= Some(last));
        let has_begun =
            |start: Timestamp| start > first + SAME_DAY && start <= self.seen_at + SAME_DAY;
        let is_later = |one: &Invoice| {
            one.purpose == Purpose::Renewal && one.is_paid() && one.created_at > first
        };
        if is_retried
            || self.span.start.is_some_and(has_begun)
            || self.invoices.iter().any(is_later)
        {
            return None;
        }
        // An invoice on terms has not failed before it is due.
        let recovered_at = self.recovered_at();
        [first, last].into_iter().find(|at| Some(*at) > recovered_at && Some(*at) >= invoice.due_at)
    }

    pub fn first_failure(&self) -> Option<(&Invoice, Timestamp)> {
        let mut firsts = self.invoices.iter().filter(|one| one.purpose == Purpose::First);
        firsts.find_map(|invoice| Some((invoice, self.failure_of(invoice)?)))
    }

    /// Since when its status has been failing. That is never before all that it owes is due.
    pub fn failing_since(&self) -> Timestamp {
        let since =
            self.failing_since.or(self.start_of_run().map(|seen| seen.at)).unwrap_or(self.seen_at);
        let owed = self.invoices.iter().filter(|one| one.is_open());
        // The provider may take an invoice for unpaid whose payment is known.
        let is_settled = |one: &Invoice| {
            one.is_paid()
                && self.failing_since.is_some_and(|at| (one.created_at - at).abs() < SAME_MOMENT)
        };
        let next = owed
            .clone()
            .next()
            .filter(|_| self.invoices.iter().any(is_settled))
            .map(|one| one.created_at);
        [owed.map(|one| one.due_at).min().flatten(), next]
            .into_iter()
            .flatten()
            .fold(since, Timestamp::max)
    }

    fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.history.iter().enumerate().filter_map(|(place, seen)| {
            let earlier = place.checked_sub(1).map(|place| &self.history[place]);
            let told = seen.previous_items.as_deref().filter(|items| *items != seen.items);
            // An ending changes no items, so the event of that change was lost, and its time is not known.
            let inferred = earlier
                .filter(|_| seen.standing != Some(Standing::Ended))
                .map(|one| &one.items[..]);
            let before =
                told.or(inferred).filter(|items| *items != seen.items && !items.is_empty())?;
            Some(Change { before, seen, earlier })
        })
    }

    /// The change that an invoice is for, if the processor made it by the time `by`.
    fn change_for(&self, invoice: &Invoice, by: Timestamp) -> Option<(Undone, Vec<Item>)> {
        let priced = |is_credit| {
            let lines = invoice
                .periods
                .iter()
                .filter(move |line| line.is_credit == is_credit && line.item.price_id.is_some());
            lines.filter(|line| line.end > invoice.created_at).map(|Period { item, .. }| item)
        };
        let is_same = |one: &Item, other: &Item| {
            (&one.price_id, one.quantity) == (&other.price_id, other.quantity)
        };
        let is_charged = |item: &Item| priced(false).any(|charged| is_same(charged, item));
        let is_for = |change: &Change| {
            let mut new = change.seen.items.iter().filter(|item| !change.before.contains(item));
            (invoice.created_at - SAME_MOMENT..=by + SAME_MOMENT).contains(&change.seen.at)
                && (priced(false).next().is_none() || new.any(is_charged))
        };
        if let Some(Change { before, seen, earlier }) = self.changes().filter(is_for).last() {
            let period_end = earlier
                .filter(|one| one.standing == Some(Standing::Active))
                .and_then(|one| one.period_end);
            return Some((
                Undone { items: before.to_vec(), at: by, period_end },
                seen.items.clone(),
            ));
        }
        // With no history, the lines tell: what they give back is what there was.
        let is_proration = invoice.periods.iter().any(|line| line.is_proration);
        let others = self.items.iter().filter(|item| !is_charged(item));
        let items = Vec::from_iter(others.chain(priced(true)).cloned());
        (is_proration && self.items.iter().any(is_charged) && !items.is_empty())
            .then(|| (Undone { items, at: by, period_end: None }, self.items.clone()))
    }

    /// The first change whose payment is failing.
    pub fn unpaid_change(&self) -> Option<Undone> {
        let status_failed_at = (self.standing == Standing::Failing).then(|| self.failing_since());
        let unpaid = |invoice: &Invoice| {
            let is_owed = invoice.is_open()
                || invoice.status == BillStatus::Void && status_failed_at.is_some();
            // Not every processor says of an invoice that it failed.
            let by_status = status_failed_at.filter(|at| {
                (*at - invoice.due_at.unwrap_or(invoice.created_at)).abs() < SAME_DAY
                    && self.span.start <= Some(*at)
            });
            let failed_at = self.failure_of(invoice).or(by_status).filter(|_| is_owed)?;
            let (mut undone, _) = self.change_for(invoice, failed_at)?;
            // It was failing already, so the period itself is not paid for.
            undone.at = status_failed_at.map_or(failed_at, |at| at.min(failed_at));
            undone.period_end.take_if(|_| undone.at + SAME_MOMENT < invoice.created_at);
            Some(undone)
        };
        let mut invoices = self.invoices.iter().filter(|one| one.purpose == Purpose::Change);
        invoices.find_map(unpaid).or_else(|| self.change_that_failed_at(status_failed_at?))
    }

    /// With no word of its invoice, a failure in mid-period is that of a change at the same moment.
    fn change_that_failed_at(&self, at: Timestamp) -> Option<Undone> {
        let is_then = |other: Timestamp| (other - at).abs() < SAME_MOMENT;
        let Change { before, earlier, .. } =
            self.changes().filter(|change| is_then(change.seen.at)).last()?;
        let period_end = earlier.filter(|one| one.standing == Some(Standing::Active))?.period_end;
        let has_other_cause =
            self.invoices.iter().any(|one| one.is_open() || is_then(one.created_at));
        let is_new_period = self.span.start.is_some_and(|start| start + SAME_DAY > at);
        (period_end? > at + SAME_DAY && !has_other_cause && !is_new_period).then(|| Undone {
            items: before.to_vec(),
            at,
            period_end,
        })
    }

    /// What there was before the latest changes of this period, as far back as their money has gone.
    /// While it `renews`, a refund is a courtesy.
    pub fn items_before_returns(&self, renews: bool) -> Option<Vec<Item>> {
        let is_of_period = |one: &&Invoice| {
            self.span.start.is_none_or(|start| one.created_at + SAME_MOMENT > start)
        };
        let changes = self
            .invoices
            .iter()
            .rev()
            .filter(|one| one.purpose == Purpose::Change && one.is_paid());
        let mut items = None;
        for invoice in changes.filter(is_of_period) {
            let has_gone = match fate([&invoice.funds]) {
                Fate::Kept => false,
                Fate::Refunded => !renews,
                Fate::Disputed => true,
            };
            let is_renewed = self.invoices.iter().any(|one| {
                one.purpose == Purpose::Renewal
                    && one.is_paid()
                    && one.created_at > invoice.created_at
            });
            let mut present = items.as_ref().unwrap_or(&self.items).clone();
            present.sort();
            match self.change_for(invoice, invoice.created_at).filter(|_| has_gone && !is_renewed) {
                Some((undone, after)) if after == present => items = Some(undone.items),
                _ => break,
            }
        }
        items
    }

    /// The items of the last payment, if they were changed after it.
    pub fn items_last_paid(&self) -> Option<Vec<Item>> {
        let last = self.invoices.iter().rfind(|one| one.is_paid() && one.purpose != Purpose::Other);
        // Where the provider knows up to when it is paid, its period began with a payment.
        let started = self.span.start.filter(|_| self.paid_until.is_some() || last.is_none());
        let paid_at = last.map(|one| one.created_at).max(started)?;
        if let Some(change) = self.changes().find(|change| change.seen.at > paid_at + SAME_MOMENT) {
            return Some(change.before.to_vec());
        }
        let whole = last?
            .periods
            .iter()
            .filter(|line| !line.is_proration && !line.is_credit && line.end > paid_at);
        let bought = Vec::from_iter(
            whole.map(|line| line.item.clone()).filter(|item| item.price_id.is_some()),
        );
        let is_still_held =
            |item: &Item| self.items.iter().any(|held| held.price_id == item.price_id);
        (!bought.is_empty() && !bought.iter().any(is_still_held)).then_some(bought)
    }
}
