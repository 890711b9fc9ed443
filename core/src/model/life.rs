//! The life of one monthly subscription, with true dates. It is the same at every processor: each
//! vendor's model turns its scenes into events, and `days.rs` says what it gives.

use chrono::{Datelike, Days, Months, NaiveDate, NaiveTime};

use super::History;
use super::story::Story;
use crate::billing::{Purpose, Timestamp};

pub const FIRST_PLAN: (&str, i64) = ("pro", 2900);
pub const BETTER_PLAN: (&str, i64) = ("team", 9900);
/// Within a month, nothing happens later than this. So a life's last month is still running.
const LAST_DAY: u64 = 20;

/// How a vendor tells of lives.
pub struct Teller {
    pub tell: fn(Story, &[Scene]) -> History,
    /// Whether it has such a thing, and tells of it by webhook.
    pub has: fn(Step) -> bool,
}

/// What happens on one day. Payments are numbered as they succeed, from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Start {
        on_trial: bool,
    },
    Renew {
        pays: bool,
    },
    Upgrade {
        pays: bool,
    },
    PayLate,
    GiveUp,
    PayAfterEnd,
    /// The buyer cancels for the end of the month.
    Cancel,
    Expire,
    /// The seller ends it at once.
    End,
    Refund {
        payment: usize,
        whole: bool,
    },
    Dispute {
        payment: usize,
    },
    Win {
        payment: usize,
    },
}

/// One of the things that a processor does in a step. `Collect` and `Decline` are of the last bill.
#[derive(Clone, Copy)]
pub enum Act {
    /// The subscription now has the scene's terms.
    Update,
    Bill(Purpose, i64),
    Collect,
    Decline,
    Refund {
        payment: usize,
        amount: i64,
    },
    Dispute {
        payment: usize,
    },
    Win {
        payment: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Trial,
    Active,
    Failing,
    GivenUp,
    Expired,
    Ended,
}

/// Times are Unix.
#[derive(Clone, Copy)]
pub struct Terms {
    pub status: Status,
    pub plan: &'static str,
    pub price: i64,
    pub start: i64,
    pub end: i64,
    /// The end of the trial, or of the last month that was paid.
    pub paid_through: i64,
    pub is_cancelled: bool,
}

impl Terms {
    pub fn has_ended(&self) -> bool {
        matches!(self.status, Status::GivenUp | Status::Expired | Status::Ended)
    }
}

pub struct Scene {
    pub at: Timestamp,
    pub act: Act,
    pub terms: Terms,
}

#[derive(Debug)]
pub struct Life {
    pub steps: Vec<(NaiveDate, Step)>,
}

/// A step is early in its day, so that by noon it is over.
fn morning(day: NaiveDate) -> Timestamp {
    day.and_time(NaiveTime::MIN).and_utc()
}

impl Life {
    /// Its last step is within the four days before `today`.
    pub fn new(rng: &mut fastrand::Rng, has: fn(Step) -> bool, today: NaiveDate) -> Self {
        let start =
            Step::Start { on_trial: rng.u8(..4) == 0 && has(Step::Start { on_trial: true }) };
        let (mut month, mut day, mut steps) = (0, 0, vec![(0, 0, start)]);
        for _ in 0..rng.usize(..9) {
            let later = day + rng.u64(1..=5);
            let is_new_month = |step: &Step| matches!(step, Step::Renew { .. } | Step::Expire);
            let mut choices = choices(&Vec::from_iter(steps.iter().map(|(.., step)| *step)), rng);
            choices.retain(|step| has(*step) && (later <= LAST_DAY || is_new_month(step)));
            let Some(step) = rng.choice(choices) else { break };
            (month, day) = if is_new_month(&step) { (month + 1, 0) } else { (month, later) };
            steps.push((month, day, step));
        }
        let latest = today - Days::new(day + 1);
        let first =
            latest.with_day(latest.day().min(28)).expect("every month has it") - Months::new(month);
        let dated = |(month, day, step)| (first + Months::new(month) + Days::new(day), step);
        Self { steps: steps.into_iter().map(dated).collect() }
    }

    pub fn scenes(&self) -> Vec<Scene> {
        let ((plan, price), mut scenes, mut amounts) = (FIRST_PLAN, Vec::new(), Vec::new());
        let mut terms = Terms {
            status: Status::Active,
            plan,
            price,
            start: 0,
            end: 0,
            paid_through: 0,
            is_cancelled: false,
        };
        let mut owed = 0;
        for &(day, step) in &self.steps {
            let at = morning(day);
            let mut play = |act, terms: &Terms| scenes.push(Scene { at, act, terms: *terms });
            if let Step::Start { .. } | Step::Renew { .. } = step {
                (terms.start, terms.end) = (at.timestamp(), (at + Months::new(1)).timestamp());
                terms.status = Status::Active;
            }
            let mut bill = None;
            match step {
                Step::Start { on_trial: true } => {
                    (terms.status, terms.paid_through) = (Status::Trial, terms.end)
                }
                Step::Start { .. } => {
                    (bill, terms.paid_through) = (Some((Purpose::First, price)), terms.end)
                }
                Step::Renew { .. } => bill = Some((Purpose::Renewal, terms.price)),
                Step::Upgrade { .. } => {
                    (terms.plan, terms.price) = BETTER_PLAN;
                    bill = Some((Purpose::Change, (terms.price - price) / 2));
                }
                Step::Cancel => terms.is_cancelled = true,
                Step::Refund { payment, whole } => {
                    play(
                        Act::Refund {
                            payment,
                            amount: amounts[payment] / if whole { 1 } else { 4 },
                        },
                        &terms,
                    );
                    continue;
                }
                Step::Dispute { payment } | Step::Win { payment } => {
                    let is_won = matches!(step, Step::Win { .. });
                    play(
                        if is_won { Act::Win { payment } } else { Act::Dispute { payment } },
                        &terms,
                    );
                    continue;
                }
                _ => {}
            }
            if let Some((purpose, amount)) = bill {
                play(Act::Update, &terms);
                play(Act::Bill(purpose, amount), &terms);
                owed = amount;
            }
            match step {
                Step::Renew { pays: false } | Step::Upgrade { pays: false } => {
                    play(Act::Decline, &terms);
                    terms.status = Status::Failing;
                }
                Step::GiveUp => terms.status = Status::GivenUp,
                Step::Expire => terms.status = Status::Expired,
                Step::End => terms.status = Status::Ended,
                Step::Cancel | Step::Start { on_trial: true } => {}
                _ => {
                    amounts.push(owed);
                    terms.paid_through = terms.end;
                    play(Act::Collect, &terms);
                    if step == Step::PayAfterEnd {
                        continue;
                    }
                    terms.status = Status::Active;
                }
            }
            play(Act::Update, &terms);
        }
        scenes
    }
}

impl Step {
    pub fn is_payment(self) -> bool {
        use Step::{PayAfterEnd, PayLate, Renew, Start, Upgrade};
        matches!(
            self,
            Start { on_trial: false }
                | Renew { pays: true }
                | Upgrade { pays: true }
                | PayLate
                | PayAfterEnd
        )
    }

    pub fn is_return(self) -> bool {
        matches!(self, Self::Refund { .. } | Self::Dispute { .. } | Self::Win { .. })
    }
}

/// What may come after these steps.
fn choices(past: &[Step], rng: &mut fastrand::Rng) -> Vec<Step> {
    use Step::{
        Cancel, Dispute, End, Expire, GiveUp, PayAfterEnd, PayLate, Refund, Renew, Start, Upgrade,
        Win,
    };
    let last = past.iter().rfind(|step| !step.is_return()).expect("it has started");
    let mut choices = match last {
        Renew { pays: false } => vec![PayLate, GiveUp, GiveUp],
        Upgrade { pays: false } => vec![PayLate],
        GiveUp => vec![PayAfterEnd],
        Cancel => vec![Expire, End],
        Expire | End | PayAfterEnd => Vec::new(),
        _ => vec![Renew { pays: true }, Renew { pays: true }, Renew { pays: false }, Cancel, End],
    };
    if choices.contains(&Cancel)
        && *last != (Start { on_trial: true })
        && !past.iter().any(|step| matches!(step, Upgrade { .. }))
    {
        choices.extend([Upgrade { pays: true }, Upgrade { pays: false }]);
    }
    // One of the last two payments.
    let count = past.iter().filter(|step| step.is_payment()).count();
    if let Some(payment) = count.checked_sub(rng.usize(1..=2)).or(count.checked_sub(1)) {
        let is_of_it = |step: &&Step| matches!(**step, Refund { payment: of, .. } | Dispute { payment: of } | Win { payment: of } if of == payment);
        choices.extend(match past.iter().rfind(is_of_it) {
            None => vec![Refund { payment, whole: rng.u8(..3) > 0 }, Dispute { payment }],
            Some(Dispute { .. }) => vec![Win { payment }],
            Some(_) => Vec::new(),
        });
    }
    choices
}

impl Story {
    /// Moves the clock to a scene. Each has a second of its own.
    pub fn enter(&mut self, scene: &Scene) -> (Act, Terms) {
        self.now = self.now.max(scene.at);
        self.pause();
        (scene.act, scene.terms)
    }
}
