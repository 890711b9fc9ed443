//! A subscription with its invoices and its history, as the rules take it.

use chrono::TimeDelta;
use serde::Deserialize;

use super::money::Funds;
use crate::billing::{BillStatus, Ending, Item, Length, Period, Purpose, Standing, Timestamp};

/// Processors bill at an hour of their own, so times within this of each other are of one renewal.
pub const SAME_DAY: TimeDelta = TimeDelta::hours(20);
/// An invoice and the change that it is for are this close.
pub const SAME_MOMENT: TimeDelta = TimeDelta::minutes(5);

pub struct Subscription {
    pub standing: Standing,
    pub items: Vec<Item>,
    pub created_at: Option<Timestamp>,
    /// When the processor last described it.
    pub seen_at: Timestamp,
    /// The period that the processor says it is in.
    pub span: Span,
    /// Those of its items, where they differ.
    pub periods: Vec<Period>,
    /// Of a regular period, where its price says.
    pub length: Option<Length>,
    pub cancel_at: Option<Timestamp>,
    pub cancels_at_period_end: bool,
    pub ended_at: Option<Timestamp>,
    pub ending: Option<Ending>,
    /// These two are set where its provider knows better than its history and invoices.
    pub failing_since: Option<Timestamp>,
    pub paid_until: Option<Timestamp>,
    /// The oldest first. They may be only the latest few.
    pub invoices: Vec<Invoice>,
    /// The oldest first. It may be left empty if the subscription `is_plain`.
    pub history: Vec<Seen>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
}

pub struct Invoice {
    pub purpose: Purpose,
    pub status: BillStatus,
    pub created_at: Timestamp,
    pub due_at: Option<Timestamp>,
    pub paid_at: Option<Timestamp>,
    /// The first and the last time that its payment failed.
    pub failures: Option<[Timestamp; 2]>,
    /// Empty where the processor does not say what time it buys.
    pub periods: Vec<Period>,
    pub funds: Funds,
}

/// A subscription as one event showed it, and as that event says it was just before.
#[derive(Clone, Debug, Deserialize)]
pub struct Seen {
    pub at: Timestamp,
    pub standing: Option<Standing>,
    pub period_end: Option<Timestamp>,
    pub items: Vec<Item>,
    pub previous_standing: Option<Standing>,
    pub previous_items: Option<Vec<Item>>,
}

impl Invoice {
    pub fn is_paid(&self) -> bool {
        self.status == BillStatus::Paid
    }

    pub fn is_open(&self) -> bool {
        self.status == BillStatus::Open
    }
}

impl Subscription {
    /// Whether some invoice is unpaid, or some money has gone back.
    pub fn is_troubled(&self) -> bool {
        let is_amiss =
            |one: &Invoice| !one.is_paid() || one.funds.returned() > 0 || one.funds.is_disputed();
        self.invoices.iter().any(is_amiss)
    }

    /// Whether it has got past any trial, and its first payment has not failed.
    pub fn was_paid(&self) -> bool {
        let has_paid = |one: &Invoice| one.is_paid() && one.funds.taken() > 0;
        let mut standings =
            self.history.iter().flat_map(|seen| [seen.standing, seen.previous_standing]);
        let was_active =
            self.standing == Standing::Active || standings.any(|one| one == Some(Standing::Active));
        // A trial's end makes it active a little before its payment is tried.
        let trials = self.history.iter().filter(|seen| seen.standing == Some(Standing::Trial));
        let trial_end = trials.filter_map(|seen| seen.period_end).max();
        let has_failed_since = self.history.iter().any(|seen| {
            seen.standing == Some(Standing::Failing)
                && trial_end.is_some_and(|end| seen.at < end + SAME_DAY)
        });
        let is_unpaid =
            has_failed_since && self.standing != Standing::Active && self.recovered_at().is_none();
        self.invoices.iter().any(has_paid)
            || was_active && !is_unpaid && self.first_failure().is_none()
    }

    /// Whether its history could tell the rules nothing.
    pub fn is_plain(&self) -> bool {
        let is_quiet = |one: &Invoice| one.failures.is_none() || one.is_paid();
        matches!(self.standing, Standing::Trial | Standing::Active)
            && self.span.start.is_some()
            && self
                .invoices
                .iter()
                .all(|one| is_quiet(one) && one.funds.returned() == 0 && !one.funds.is_disputed())
    }

    /// Its history from the newest, less what neither begins nor breaks a run: a status that is not
    /// known, and an ending, from which an unpaid subscription can come back.
    pub fn running_history(&self) -> impl Iterator<Item = &Seen> {
        self.history
            .iter()
            .rev()
            .filter(|seen| !matches!(seen.standing, None | Some(Standing::Ended)))
    }

    /// The sighting with which the present run of its standing began.
    pub fn start_of_run(&self) -> Option<&Seen> {
        let mut start = None;
        for seen in self.running_history().take_while(|seen| seen.standing == Some(self.standing)) {
            start = Some(seen);
            // An event can show a break whose own event was lost.
            if seen
                .previous_standing
                .is_some_and(|one| one != self.standing && one != Standing::Ended)
            {
                break;
            }
        }
        start
    }

    /// When its status last turned from failing or pending to one in good order.
    pub fn recovered_at(&self) -> Option<Timestamp> {
        let (mut before, mut recovered_at) = (None, None);
        for seen in self.history.iter().filter(|seen| seen.standing.is_some()) {
            let was_unpaid = [before, seen.previous_standing].iter().any(|one| {
                matches!(one, Some(Standing::Failing | Standing::Pending | Standing::Ended))
            });
            if was_unpaid
                && matches!(
                    seen.standing,
                    Some(Standing::Active | Standing::Trial | Standing::Paused)
                )
            {
                recovered_at = Some(seen.at);
            }
            before = seen.standing;
        }
        recovered_at
    }
}
