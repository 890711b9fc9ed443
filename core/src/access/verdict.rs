//! What each item of a subscription gives: what its status says, less what its money shows.

use chrono::TimeDelta;

use super::changes::Undone;
use super::holding::{Grant, GrantState, Reason};
use super::money::Fate;
use super::periods::{Held, Paid};
use super::subscription::{Invoice, SAME_DAY, SAME_MOMENT, Span, Subscription};
use crate::billing::{BillStatus, Ending, Item, Length, Purpose, Standing, Timestamp};

/// How late a renewal's news may be. The alert `overdue` waits as long.
const NEWS_MAY_TAKE: TimeDelta = TimeDelta::days(3);

impl Subscription {
    pub fn grants(mut self) -> Vec<Grant> {
        if self.has_paid_up() {
            self.standing = Standing::Active;
        }
        let is_running = matches!(self.standing, Standing::Active | Standing::Failing);
        if let Some(undone) = self.unpaid_change().filter(|_| is_running) {
            return self.without_change(&undone);
        }
        if let Some(items) = self.items_before_returns(self.renews(self.span)) {
            let mut grants = self.grants_of(&items);
            grants.extend(self.withheld(&items, Reason::ChangeReturned));
            return grants;
        }
        let kept = self
            .items_last_paid()
            .filter(|_| matches!(self.standing, Standing::Ended | Standing::Suspended));
        let kept = kept
            .map(|items| self.grants_of(&items))
            .filter(|grants| grants.iter().any(|one| one.ends_at.is_some()));
        kept.unwrap_or_else(|| self.grants_of(&self.items))
    }

    /// Whether all that it owed has been paid since its status was last heard.
    fn has_paid_up(&self) -> bool {
        let is_news = |one: &Invoice| {
            let is_the_failed_one = |since| one.created_at + SAME_MOMENT >= since;
            let is_later =
                self.failing_since.map_or(one.paid_at > Some(self.seen_at), is_the_failed_one);
            one.purpose != Purpose::Other && one.is_paid() && is_later
        };
        matches!(self.standing, Standing::Pending | Standing::Failing)
            && self.invoices.last().is_some_and(is_news)
            && !self.invoices.iter().any(Invoice::is_open)
    }

    fn renews(&self, period: Span) -> bool {
        let is_later = |at: Timestamp| period.end.is_some_and(|end| at > end + SAME_DAY);
        !matches!(self.standing, Standing::Ended | Standing::Suspended)
            && self.cancel_at.is_none_or(is_later)
    }

    fn grants_of(&self, all: &[Item]) -> Vec<Grant> {
        all.iter().map(|item| Held { subscription: self, item, all }.grant()).collect()
    }

    /// A row for each of its prices that is not among `given`, to say why.
    fn withheld(&self, given: &[Item], reason: Reason) -> impl Iterator<Item = Grant> {
        let new =
            self.items.iter().filter(|item| given.iter().all(|one| one.price_id != item.price_id));
        new.map(move |item| Grant { item: item.clone(), reason, ..Grant::default() })
    }

    /// What was paid for before a change that failed, until its period ends.
    fn without_change(&self, undone: &Undone) -> Vec<Grant> {
        let all = &undone.items;
        let keep = |item| {
            let held = Held { subscription: self, item, all };
            let grant = held.grant();
            let paid_end = held.paid_periods().next().and_then(|paid| paid.span.end);
            // A change of interval begins a new period, which is not paid for.
            let unbroken = self
                .span
                .end
                .filter(|_| self.span.start.is_some_and(|start| start + SAME_DAY < undone.at));
            let is_ahead = |end: &Timestamp| *end > undone.at + SAME_MOMENT;
            match paid_end.filter(is_ahead).or(undone.period_end).or(unbroken).filter(is_ahead) {
                _ if !matches!(
                    grant.state,
                    GrantState::Active | GrantState::Leaving | GrantState::Grace
                ) =>
                {
                    grant
                }
                Some(end) if grant.reason != Reason::FirstPaymentFailed => {
                    let ends_at = grant.ends_at.map_or(end, |at| at.min(end));
                    Grant {
                        period_end: Some(end),
                        ..grant.with(GrantState::Grace, Reason::ChangeUnpaid, Some(ends_at))
                    }
                }
                _ => Grant {
                    failing_since: grant.failing_since.or(Some(undone.at)),
                    state: GrantState::Grace,
                    ..grant
                },
            }
        };
        all.iter().map(keep).chain(self.withheld(all, Reason::ChangeUnpaid)).collect()
    }
}

impl Held<'_> {
    fn grant(self) -> Grant {
        let (span, length) = self.running();
        let paid = self.paid_periods().next();
        let grant = self.by_status(span, length, paid.as_ref());
        let grant = self.after_first_failure(grant);
        match paid {
            Some(paid) if self.subscription.standing != Standing::Pending => {
                self.after_returns(grant, &paid)
            }
            _ => grant,
        }
    }

    fn by_status(self, span: Span, length: Option<Length>, paid: Option<&Paid>) -> Grant {
        let subscription = self.subscription;
        let grant = Grant {
            item: self.item.clone(),
            period_start: span.start,
            period_end: span.end,
            ..Grant::default()
        };
        // "At the period's end" is the earliest item's, and takes no time from the others.
        let own_end = self
            .own_period()
            .map(|period| period.end)
            .filter(|_| subscription.cancels_at_period_end);
        let cancel_at = subscription.cancel_at.max(own_end);
        match subscription.standing {
            Standing::Trial | Standing::Active => {
                let (state, reason) = match (cancel_at, subscription.standing) {
                    (Some(_), _) => (GrantState::Leaving, Reason::Cancelled),
                    (None, Standing::Trial) => (GrantState::Trial, Reason::Trial),
                    (None, _) => (GrantState::Active, Reason::Renews),
                };
                let paid_invoices = subscription.invoices.iter().filter(|one| one.is_paid());
                let heard_at = paid_invoices
                    .map(|one| one.created_at)
                    .fold(subscription.seen_at, Timestamp::max);
                let silent_since =
                    span.end.filter(|_| subscription.renews(span)).map(|end| end.max(heard_at));
                // One lost renewal locks nobody out.
                let cut_off_at = silent_since
                    .zip(length)
                    .map(|(since, length)| length.after(since) + NEWS_MAY_TAKE);
                Grant { silent_since, cut_off_at, ..grant.with(state, reason, cancel_at) }
            }
            Standing::Failing => {
                let since = subscription.failing_since();
                // It may be another item, or usage, that failed.
                let in_advance = paid.filter(|paid| paid.fate == Fate::Kept);
                let paid_until =
                    in_advance.and_then(|paid| paid.span.end).filter(|end| *end > since);
                Grant {
                    failing_since: Some(since),
                    paid_until,
                    ..grant.with(GrantState::Grace, Reason::PaymentFailed, cancel_at)
                }
            }
            Standing::Paused => {
                let end = subscription
                    .start_of_run()
                    .and_then(|seen| seen.period_end)
                    .or(subscription.span.end);
                let end = end.max(paid.and_then(|paid| paid.span.end));
                grant.with(
                    GrantState::Paused,
                    Reason::Paused,
                    end.into_iter().chain(cancel_at).min(),
                )
            }
            Standing::Suspended => {
                grant.with(GrantState::Paused, Reason::Paused, subscription.paid_until)
            }
            Standing::Pending => grant,
            _ => match self.kept_until(paid) {
                Some(end) => {
                    let period_start = paid
                        .filter(|paid| paid.span.end == Some(end))
                        .map_or(span.start, |paid| paid.span.start);
                    Grant {
                        period_start,
                        period_end: Some(end),
                        ..grant.with(GrantState::Leaving, Reason::PaidPeriod, Some(end))
                    }
                }
                None => grant.with(GrantState::Ended, Reason::Ended, None),
            },
        }
    }

    /// What is left of the paid period of a subscription that has ended.
    fn kept_until(self, paid: Option<&Paid>) -> Option<Timestamp> {
        let Subscription { ending, ended_at, seen_at, paid_until, span, .. } = *self.subscription;
        let last = self.subscription.running_history().next();
        let ran_out = span.end.zip(ended_at).is_some_and(|(end, ended_at)| end <= ended_at);
        let was_for_failure = last.is_some_and(|seen| seen.standing == Some(Standing::Failing))
            || paid
                .and_then(|paid| paid.invoice.paid_at)
                .zip(ended_at)
                .is_some_and(|(paid_at, ended_at)| paid_at > ended_at);
        let was_cut_short = match ending {
            Some(Ending::Chosen | Ending::Revoked) => !ran_out,
            Some(Ending::Unpaid | Ending::Early) => false,
            None => !ran_out && !was_for_failure,
        };
        let by_invoice = paid.filter(|_| !was_cut_short).and_then(|paid| paid.span.end);
        let owes = self.openers().next().is_some_and(|invoice| !invoice.is_paid());
        let is_in_good_order =
            last.is_none_or(|seen| seen.standing == Some(Standing::Active)) && !owes;
        let by_status = span.end.max(last.and_then(|seen| seen.period_end));
        let known =
            by_invoice.max(by_status.filter(|_| is_in_good_order && ending == Some(Ending::Early)));
        let stated = paid_until.filter(|until| Some(*until) > ended_at);
        stated.or(known.filter(|end| *end > ended_at.unwrap_or(seen_at)))
    }

    /// Some processors call a subscription active while its first debit is pending, and after that has bounced.
    fn after_first_failure(self, grant: Grant) -> Grant {
        let is_running = matches!(self.subscription.standing, Standing::Active | Standing::Failing);
        match self.subscription.first_failure().filter(|_| is_running) {
            Some((invoice, _)) if invoice.status == BillStatus::Void => {
                grant.with(GrantState::Ended, Reason::FirstPaymentFailed, None)
            }
            Some((_, failed_at)) => {
                let (failing_since, ends_at) =
                    (grant.failing_since.into_iter().chain([failed_at]).min(), grant.ends_at);
                Grant {
                    failing_since,
                    ..grant.with(GrantState::Grace, Reason::FirstPaymentFailed, ends_at)
                }
            }
            None => grant,
        }
    }

    fn after_returns(self, grant: Grant, paid: &Paid) -> Grant {
        let (subscription, running) =
            (self.subscription, Span { start: grant.period_start, end: grant.period_end });
        let owed = self
            .openers()
            .next()
            .filter(|one| one.is_open() && subscription.standing != Standing::Ended);
        let failing_since =
            (subscription.standing == Standing::Failing).then(|| subscription.failing_since());
        let is_unpaid_since = failing_since
            .or(owed.map(|one| one.created_at))
            .is_some_and(|at| paid.is_last_before(at));
        let (state, reason) = match paid.fate {
            Fate::Disputed if paid.covers(running) || is_unpaid_since => {
                (GrantState::Disputed, Reason::ChargedBack)
            }
            Fate::Refunded if paid.covers(running) && !subscription.renews(running) => {
                (GrantState::Refunded, Reason::Refunded)
            }
            _ => return grant,
        };
        // After a double charge, the first payment still counts.
        let overlaps = |other: &Paid| {
            other.span.end.zip(paid.span.start).is_none_or(|(end, start)| end > start + SAME_DAY)
        };
        match self.paid_periods().skip(1).find(|other| other.fate == Fate::Kept).filter(overlaps) {
            Some(other) if other.covers(running) || grant.state == GrantState::Ended => grant,
            Some(other) => {
                let ends_at = other.span.end.into_iter().chain(grant.ends_at).min();
                grant.with(GrantState::Leaving, Reason::PaidPeriod, ends_at)
            }
            None => grant.with(state, reason, None),
        }
    }
}
