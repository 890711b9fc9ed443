//! What happens to one sale in an app store, and what it should leave behind. Each store's model tells of it in its own way.

use serde_json::json;

use super::History;
use super::grants;
use super::story::{MONTH, Story};

const GRACE: i64 = 16 * 86_400;

#[derive(Clone, Copy, PartialEq)]
pub enum Beat {
    Buy,
    Renew,
    Upgrade,
    Cancel,
    Resume,
    Fail,
    Expire,
    Refund,
    Reverse,
    /// It passes from the user who bought it to the story's own.
    Move,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Running,
    InGrace,
    Expired,
    Refunded,
}

/// Times are Unix.
pub struct Charge {
    pub id: String,
    pub product_id: String,
    pub price: i64,
    pub is_trial: bool,
    pub purchased_at: i64,
    pub expires_at: Option<i64>,
    pub refunded_at: Option<i64>,
}

pub struct Sale {
    /// That of its first charge.
    pub id: String,
    pub started_at: i64,
    pub first_user_id: String,
    pub user_id: String,
    /// The latest.
    pub charge: Charge,
    pub status: Status,
    pub renews: bool,
    pub grace_until: Option<i64>,
}

pub fn play(mut story: Story, tell: fn(&mut Story, Beat, &Sale)) -> History {
    let recurs = story.chance(0.75);
    let (offer, is_trial) =
        if recurs { (story.pick_plan(), story.chance(0.3)) } else { (story.pick_one_off(), false) };
    let charge = charge(&mut story, offer, recurs, is_trial);
    let user_id = if story.chance(0.25) {
        format!("{}_former_{}", story.provider, story.seed)
    } else {
        story.user_id.clone()
    };
    let (id, started_at, first_user_id) = (charge.id.clone(), charge.purchased_at, user_id.clone());
    let mut sale = Sale {
        id,
        started_at,
        first_user_id,
        user_id,
        charge,
        status: Status::Running,
        renews: true,
        grace_until: None,
    };
    let (mut beat, mut beats_left) = (Some(Beat::Buy), story.rng.usize(..=7));
    while let Some(now) = beat {
        sale.take(&mut story, now);
        tell(&mut story, now, &sale);
        story.pause();
        let mut choices = if beats_left > 0 { sale.choices() } else { Vec::new() };
        choices.extend((sale.user_id != story.user_id).then_some(Beat::Move));
        (beat, beats_left) = (story.rng.choice(choices), beats_left.saturating_sub(1));
    }
    sale.expect(&mut story);
    story.history
}

fn charge(story: &mut Story, (name, price): (&str, i64), recurs: bool, is_trial: bool) -> Charge {
    let (id, now, price) = (
        story.rng.u64(1 << 50..1 << 51).to_string(),
        story.unix(),
        if is_trial { 0 } else { price },
    );
    story.book(&id, "payment", price);
    story.is("payment", &json!(id), json!({"amount_captured": price}));
    Charge {
        id,
        product_id: format!("prod_{name}"),
        price,
        is_trial,
        purchased_at: now,
        expires_at: recurs.then_some(now + MONTH),
        refunded_at: None,
    }
}

impl Sale {
    fn choices(&self) -> Vec<Beat> {
        use Beat::{Cancel, Expire, Fail, Refund, Renew, Resume, Reverse, Upgrade};
        let refund = (!self.charge.is_trial).then_some(Refund);
        match self.status {
            Status::Refunded => vec![Reverse],
            _ if self.charge.expires_at.is_none() => vec![Refund],
            Status::Running if self.renews => {
                [Renew, Upgrade, Cancel, Cancel, Fail, Fail].into_iter().chain(refund).collect()
            }
            Status::Running => [Resume, Resume, Expire].into_iter().chain(refund).collect(),
            Status::InGrace => vec![Renew, Expire],
            Status::Expired => vec![Renew],
        }
    }

    fn take(&mut self, story: &mut Story, beat: Beat) {
        let now = story.unix();
        match beat {
            Beat::Buy => {}
            Beat::Renew | Beat::Upgrade => {
                let offer = story.pick_plan();
                (self.charge, self.status, self.renews, self.grace_until) =
                    (charge(story, offer, true, false), Status::Running, true, None);
            }
            Beat::Cancel | Beat::Resume => self.renews = beat == Beat::Resume,
            // A story takes seconds for a month, so the period ends when its renewal fails or does not come.
            Beat::Fail => {
                (self.status, self.charge.expires_at, self.grace_until) =
                    (Status::InGrace, Some(now), Some(now + GRACE))
            }
            Beat::Expire => {
                (self.status, self.charge.expires_at, self.grace_until) =
                    (Status::Expired, self.charge.expires_at.min(Some(now)), None)
            }
            Beat::Refund | Beat::Reverse => {
                let is_refund = beat == Beat::Refund;
                (self.status, self.charge.refunded_at) =
                    if is_refund { (Status::Refunded, Some(now)) } else { (Status::Running, None) };
                story.book(
                    &self.charge.id,
                    "refund",
                    if is_refund { -self.charge.price } else { self.charge.price },
                );
            }
            Beat::Move => self.user_id.clone_from(&story.user_id),
        }
    }

    fn expect(&self, story: &mut Story) {
        let Charge { id, product_id, price, expires_at, .. } = &self.charge;
        story.is_claimed = true;
        if expires_at.is_none() {
            let (status, returned) =
                if self.status == Status::Refunded { ("refunded", *price) } else { ("paid", 0) };
            let (id, paid_at) = (format!("{id}:1"), Some(self.started_at));
            return story.expect_sale(grants::Sale {
                id,
                product_id,
                quantity: 1,
                amount: *price,
                returned,
                status,
                paid_at,
            });
        }
        let (state, until) = match self.status {
            Status::Running if !self.renews => ("leaving", *expires_at),
            Status::Running => (if self.charge.is_trial { "trial" } else { "active" }, None),
            Status::InGrace => ("grace", self.grace_until),
            Status::Expired => ("ended", None),
            Status::Refunded => ("refunded", None),
        };
        let grant = json!({"user_id": story.user_id, "plan": grants::plan_of(product_id), "quantity": 1, "state": state, "until": until});
        story.history.truth.access.grants.insert(self.id.clone(), grant);
    }
}
