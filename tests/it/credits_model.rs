//! Seeded lives of users, whose balances must equal those of a plain model at every step.

use std::collections::HashMap;

use chrono::{DateTime, Datelike, Months, TimeDelta, Utc};

use crate::support::*;

type Time = DateTime<Utc>;

const STARTS: [&str; 5] = ["2023-12-31", "2024-01-29", "2024-01-31", "2024-02-29", "2023-08-15"];
const GRACE: TimeDelta = TimeDelta::days(7);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pot {
    Cycle(Time),
    Calendar(i32, u32),
    Pack(usize),
    Overdraft,
}

#[derive(Default)]
struct Pack {
    refunded: i64,
    is_disputed: bool,
    disputes: u32,
}

struct Life {
    rng: fastrand::Rng,
    now: Time,
    began: Time,
    /// Of one period.
    months: u32,
    paid_periods: u32,
    is_failing: bool,
    has_ended: bool,
    plan: &'static str,
    packs: Vec<Pack>,
    used: HashMap<Pot, i64>,
    spends: Vec<Vec<(Pot, i64)>>,
    events: Vec<Value>,
}

impl Life {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let began = format!("{}T12:00:00Z", STARTS[rng.usize(..STARTS.len())]).parse().unwrap();
        let months = if rng.u8(..3) == 0 { 12 } else { 1 };
        let (packs, used, spends, events) = Default::default();
        let mut life = Self {
            rng,
            now: began,
            began,
            months,
            paid_periods: 1,
            is_failing: false,
            has_ended: false,
            plan: "pro",
            packs,
            used,
            spends,
            events,
        };
        life.report_subscription(began);
        life
    }

    fn period_start(&self, number: u32) -> Time {
        self.began + Months::new(number * self.months)
    }

    fn report(&mut self, at: Time, event_type: &str, object: Value) {
        self.events.push(dated(
            at.timestamp(),
            event(&format!("evt_{}", self.rng.u64(..)), event_type, 0, object),
        ));
    }

    fn report_subscription(&mut self, at: Time) {
        let status = if self.has_ended {
            "canceled"
        } else if self.is_failing {
            "past_due"
        } else {
            "active"
        };
        let period = self.paid_periods + u32::from(self.is_failing);
        let [start, end] = [period - 1, period].map(|number| self.period_start(number).timestamp());
        let times = json!({"created": self.began.timestamp(), "current_period_start": start, "current_period_end": end, "ended_at": self.has_ended.then(|| at.timestamp())});
        let object = standing(0, status, self.plan, 0, times)["data"]["object"].take();
        self.report(at, "customer.subscription.updated", object);
    }

    /// What is left in each, in the order in which they are spent.
    fn pots(&self) -> Vec<(Pot, i64)> {
        let (start, end) =
            (self.period_start(self.paid_periods - 1), self.period_start(self.paid_periods));
        let (allowance, amount) = if self.has_ended || self.is_failing && self.now >= end + GRACE {
            (Pot::Calendar(self.now.year(), self.now.month()), 100)
        } else {
            let cycles = (0..self.months).map(|month| start + Months::new(month));
            (
                Pot::Cycle(cycles.filter(|at| *at <= self.now).max().unwrap()),
                if self.plan == "pro" { 1000 } else { 400 },
            )
        };
        let left = |pot, amount: i64| (pot, amount - self.used.get(&pot).unwrap_or(&0));
        let held = |pack: &Pack| if pack.is_disputed { 0 } else { (1000 - pack.refunded) / 2 };
        let mut pots = vec![(allowance, left(allowance, amount).1.max(0))];
        pots.extend(
            self.packs.iter().enumerate().map(|(number, pack)| left(Pot::Pack(number), held(pack))),
        );
        pots.push(left(Pot::Overdraft, 0));
        pots
    }

    fn balance(&self) -> i64 {
        self.pots().iter().map(|(_, left)| left).sum()
    }

    /// One credit at a time: first the spend, and then any debts.
    fn take(&mut self, amount: i64) -> Vec<(Pot, i64)> {
        let mut pots = self.pots();
        let mut shift = |by: i64| {
            let (pot, left) = pots.iter_mut().find(|(_, left)| left.signum() == by)?;
            *left -= by;
            Some((*pot, by))
        };
        let draws = Vec::from_iter((0..amount).map(|_| shift(1).unwrap_or((Pot::Overdraft, 1))));
        let mut moves = draws.clone();
        while let Some((debt, credit)) = shift(-1).zip(shift(1)) {
            moves.extend([debt, credit]);
        }
        moves.iter().for_each(|(pot, by)| *self.used.entry(*pot).or_default() += by);
        draws
    }

    /// Lets some days pass, and has something happen at the processor.
    fn step(&mut self) {
        self.now +=
            TimeDelta::days(self.rng.choice([1, 1, 2, 3, 9, 27]).unwrap()) + TimeDelta::seconds(1);
        while !self.is_failing
            && !self.has_ended
            && self.period_start(self.paid_periods) <= self.now
        {
            let at = self.period_start(self.paid_periods);
            self.is_failing = self.rng.u8(..3) == 0;
            self.paid_periods += u32::from(!self.is_failing);
            self.report_subscription(at);
        }
        let is_too_late = self.is_failing
            && self.now > self.period_start(self.paid_periods) + TimeDelta::days(20);
        let (pack, now) = (self.rng.usize(..=self.packs.len()), self.now);
        let tied = |object: Value| {
            with(
                object,
                json!({"payment_intent": format!("pi_{pack}"), "charge": format!("ch_{pack}"), "created": now.timestamp()}),
            )
        };
        match (self.rng.u8(..6), self.packs.get_mut(pack)) {
            (0..3, _) if self.is_failing && !self.has_ended && !is_too_late => {
                (self.is_failing, self.paid_periods) = (false, self.paid_periods + 1);
                self.report_subscription(now);
            }
            _ if is_too_late && !self.has_ended => {
                self.has_ended = true;
                self.report_subscription(now);
            }
            (0, _) if !self.has_ended => {
                self.plan = if self.plan == "pro" { "lite" } else { "pro" };
                self.report_subscription(now);
            }
            (1..4, None) => {
                self.packs.push(Pack::default());
                self.report(
                    now,
                    "checkout.session.completed",
                    tied(adas_order(json!({"id": format!("cs_{pack}")}))["data"]["object"].take()),
                );
                self.report(
                    now,
                    "charge.succeeded",
                    tied(charge(json!({"id": format!("ch_{pack}")}))),
                );
            }
            (1, Some(bought)) if bought.refunded < 1000 => {
                let amount = self.rng.i64(1..1500).min(1000 - bought.refunded);
                bought.refunded += amount;
                self.report(
                    now,
                    "refund.created",
                    tied(refund(now.timestamp(), amount)["data"]["object"].take()),
                );
            }
            (2, Some(bought)) => {
                bought.is_disputed = !bought.is_disputed;
                let status = if bought.is_disputed { "needs_response" } else { "won" };
                bought.disputes += u32::from(bought.is_disputed);
                let dispute = with(
                    order_dispute(0, status)["data"]["object"].take(),
                    json!({"id": format!("dp_{pack}_{}", bought.disputes)}),
                );
                self.report(now, "charge.dispute.updated", tied(dispute));
            }
            _ => {}
        }
    }

    /// A spend or an adjustment, as SQL, and what that should give.
    fn act(&mut self, user: &str) -> (String, &'static str) {
        let (amount, at, earlier) =
            (self.rng.i64(1..500), self.now, self.rng.usize(..4 * self.spends.len() + 1));
        if earlier < self.spends.len() {
            let cost = amount * self.rng.i64(0..3);
            let more = if cost > self.spends[earlier].len() as i64 {
                self.take(cost - self.spends[earlier].len() as i64)
            } else {
                Vec::new()
            };
            self.spends[earlier].extend(more);
            self.spends[earlier]
                .drain(cost as usize..)
                .for_each(|(pot, _)| *self.used.entry(pot).or_default() -= 1);
            return (format!("SELECT adjust_spend_at('{user}', '{earlier}', {cost}, '{at}')"), "");
        }
        let (sql, is_covered) = (
            format!(
                "SELECT spend_at('{user}', 'tokens', {amount}, '{}', '{at}')",
                self.spends.len()
            ),
            self.balance() >= amount,
        );
        let draws = is_covered.then(|| self.take(amount));
        self.spends.extend(draws);
        (sql, if is_covered { "t" } else { "f" })
    }
}

#[tokio::test]
async fn balances_equal_the_models_over_month_ends_changes_grace_and_returns() {
    let app = App::start("").await;
    app.sql(crate::credits::PLANS).await;
    let mut lives = Vec::from_iter((0..30).map(Life::new));
    let (mut debts, mut graces) = (0, 0);
    for step in 0..70 {
        let mut events = Vec::new();
        for (number, life) in lives.iter_mut().enumerate() {
            life.step();
            events.extend(renamed(number, &std::mem::take(&mut life.events)));
        }
        events.extend_from_within(..events.len() / 3);
        fastrand::Rng::with_seed(step).shuffle(&mut events);
        send_all(&app.server, "stripe", encode(events)).await;
        app.drain().await;
        for (number, life) in lives.iter_mut().enumerate() {
            let (user, before) = (format!("ada{number}"), life.balance());
            let ((act, gives), ask) =
                (life.act(&user), format!("SELECT credits('{user}', 'tokens', '{}')", life.now));
            app.check(
                &format!("{ask}; {act}; {ask}"),
                &format!("{before}\n{gives}\n{}", life.balance()),
            )
            .await;
            debts += usize::from(before < 0);
            graces += usize::from(life.is_failing && !life.has_ended);
        }
    }
    assert!(debts > 20 && graces > 20, "{debts} debts and {graces} days of grace test too little");
}
