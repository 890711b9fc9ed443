//! The rules of access a second time, as plainly as they can be put: which plan a life gives on each
//! day. It knows what really happened, and shares nothing with `access`, which has only the events.

use chrono::{Days, Months, NaiveDate};

use super::life::{BETTER_PLAN, FIRST_PLAN, Life, Step};

const GRACE: Days = Days::new(7);
const DAYS_ASKED: usize = 75;

#[derive(Clone, Copy, PartialEq)]
enum Money {
    Kept,
    Refunded,
    Disputed,
}

struct Month {
    start: NaiveDate,
    is_trial: bool,
    /// The one that it began with.
    plan: &'static str,
    payment: Option<usize>,
    /// Set once it is upgraded, and the payment once that is paid for.
    upgrade: Option<Option<usize>>,
}

#[derive(Default)]
struct Account {
    months: Vec<Month>,
    payments: Vec<Money>,
    is_cancelled: bool,
    has_ended: bool,
    was_ended_by_seller: bool,
    ends_in_silence: bool,
    /// The most days by which a renewal was paid late.
    days_late: u64,
}

impl Life {
    /// The plan on each day from its last step on, as those days come and nothing more is heard.
    pub fn plans_by_day(&self) -> Vec<(NaiveDate, Option<&'static str>)> {
        self.plans(Account { ends_in_silence: true, ..Account::default() })
    }

    /// The same, asked today. A subscription that renews is expected to.
    pub fn plans_foreseen(&self) -> Vec<(NaiveDate, Option<&'static str>)> {
        self.plans(Account::default())
    }

    fn plans(&self, mut account: Account) -> Vec<(NaiveDate, Option<&'static str>)> {
        self.steps.iter().for_each(|&(day, step)| account.take(day, step));
        let (month, (today, _)) =
            (&account.months[account.months.len() - 1], self.steps[self.steps.len() - 1]);
        // Not every processor says how long the period after a trial is.
        let is_known = |day: &NaiveDate| {
            !month.is_trial || account.is_cancelled || *day < month.start + Months::new(1)
        };
        // Nor does each say which month a late payment is for, so that it may count from its own day.
        let slack = Days::new(if account.days_late > 0 { account.days_late + 3 } else { 0 });
        let is_clear = |day: &NaiveDate| {
            account.plan_on(*day).is_some() || account.plan_on(*day - slack).is_none()
        };
        let days = today.iter_days().take(DAYS_ASKED).take_while(is_known).filter(is_clear);
        days.map(|day| (day, account.plan_on(day))).collect()
    }
}

impl Account {
    fn take(&mut self, day: NaiveDate, step: Step) {
        let is_upgraded = self.months.iter().any(|month| month.upgrade.is_some());
        let (plan, _) = if is_upgraded { BETTER_PLAN } else { FIRST_PLAN };
        if let Step::Start { .. } | Step::Renew { .. } = step {
            let is_trial = step == Step::Start { on_trial: true };
            self.months.push(Month { start: day, is_trial, plan, payment: None, upgrade: None });
        }
        let month = self.months.last_mut().expect("it has started");
        match step {
            Step::Upgrade { .. } => month.upgrade = Some(None),
            Step::PayLate if month.payment.is_none() => {
                self.days_late = self.days_late.max((day - month.start).num_days().unsigned_abs())
            }
            Step::Cancel => self.is_cancelled = true,
            Step::GiveUp | Step::Expire => self.has_ended = true,
            Step::End => self.was_ended_by_seller = true,
            Step::Refund { payment, whole: true } => self.payments[payment] = Money::Refunded,
            Step::Dispute { payment } => self.payments[payment] = Money::Disputed,
            Step::Win { payment } => self.payments[payment] = Money::Kept,
            _ => {}
        }
        if step.is_payment() {
            *month.upgrade.as_mut().unwrap_or(&mut month.payment) = Some(self.payments.len());
            self.payments.push(Money::Kept);
        }
    }

    /// A refund is a courtesy while the subscription renews.
    fn takes_access(&self, money: Money) -> bool {
        money == Money::Disputed
            || money == Money::Refunded && (self.is_cancelled || self.has_ended)
    }

    /// Whether all that paid for it has gone back, in a way that takes it away.
    fn is_lost(&self, month: &Month) -> bool {
        let all = Vec::from_iter(
            month.payment.iter().chain(month.upgrade.iter().flatten()).map(|at| self.payments[*at]),
        );
        !all.contains(&Money::Kept) && all.iter().any(|money| self.takes_access(*money))
    }

    fn plan_on(&self, day: NaiveDate) -> Option<&'static str> {
        let month = &self.months[self.months.len() - 1];
        let last_paid = self.months.iter().rfind(|month| month.payment.is_some());
        if self.was_ended_by_seller || last_paid.is_some_and(|month| self.is_lost(month)) {
            return None;
        }
        let is_unpaid = month.payment.is_none() && !month.is_trial;
        let until = match month.upgrade {
            _ if is_unpaid && self.has_ended => month.start,
            _ if is_unpaid => month.start + GRACE,
            _ if self.is_cancelled || self.has_ended => month.start + Months::new(1),
            Some(None) => month.start + Months::new(1),
            // One lost renewal locks nobody out.
            _ if self.ends_in_silence => month.start + Months::new(2) + Days::new(3),
            _ => NaiveDate::MAX,
        };
        let is_upgraded =
            month.upgrade.flatten().is_some_and(|at| !self.takes_access(self.payments[at]));
        (day < until).then_some(if is_upgraded { BETTER_PLAN.0 } else { month.plan })
    }
}
