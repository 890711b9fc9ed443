//! What these models share: the turns that a story takes, and the keeping of its events and its truth.

use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};

use super::grants::{ONE_OFFS, Sale};
use super::story::{PLANS, Story};
use super::{Event, Resource};

/// What happens next to a subscription. A model passes over a turn that cannot come now.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// A renewal is paid, or a failing one is at last.
    Pay,
    Fail,
    ChangePlan,
    Cancel,
    Pause,
    Resume,
    End,
    TakeBack,
}

/// How some of a payment goes back.
#[derive(Clone, Copy)]
pub enum Return {
    Refund { amount: i64, fails: bool },
    Dispute(Verdict),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Open,
    Won,
    Lost,
}

pub fn time(unix: i64) -> Value {
    json!(
        DateTime::from_timestamp(unix, 0)
            .map(|time| time.to_rfc3339_opts(SecondsFormat::Secs, true))
    )
}

pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

impl Story {
    pub fn unix(&self) -> i64 {
        self.now.timestamp()
    }

    pub fn id(&mut self, prefix: &str) -> String {
        format!("{prefix}{}", self.token(14))
    }

    pub fn turns(&mut self) -> Vec<Turn> {
        use Turn::{Cancel, ChangePlan, End, Fail, Pause, Pay, Resume, TakeBack};
        let all =
            [Pay, Pay, Pay, Fail, Fail, ChangePlan, Cancel, Pause, Resume, End, TakeBack, TakeBack];
        (0..self.rng.usize(..=6)).map(|_| all[self.rng.usize(..all.len())]).collect()
    }

    pub fn returns(&mut self, captured: i64) -> Vec<Return> {
        let (way, count) = (self.rng.u8(..6), self.rng.usize(1..=3));
        let verdict =
            [Verdict::Open, Verdict::Won, Verdict::Lost, Verdict::Lost][self.rng.usize(..4)];
        let mut refund = |amount| Return::Refund { amount, fails: self.chance(0.2) };
        match way {
            _ if captured == 0 => Vec::new(),
            0 => vec![Return::Dispute(verdict)],
            1 => vec![refund(captured)],
            2 | 3 => (0..count).map(|_| refund(captured / 4)).collect(),
            _ => Vec::new(),
        }
    }

    /// A name and a price.
    pub fn pick_plan(&mut self) -> (&'static str, i64) {
        PLANS[self.rng.usize(..PLANS.len())]
    }

    pub fn pick_one_off(&mut self) -> (&'static str, i64) {
        ONE_OFFS[self.rng.usize(..ONE_OFFS.len())]
    }

    /// With this chance it is the user's id, unless an earlier object has named them.
    pub fn reference(&mut self, share: f64) -> Value {
        self.metadata(share)["user_id"].take()
    }

    /// Returns its id. A second event with the same is left out, as a duplicate.
    pub fn emit(&mut self, r#type: &str, body: Value) -> String {
        let mut event = Event { id: String::new(), r#type: r#type.into(), at: self.now, body };
        event.id = (self.settings.id_of)(self.provider, &event);
        let id = event.id.clone();
        if self.history.events.iter().all(|earlier| earlier.id != id) {
            self.history.events.push(event);
        }
        id
    }

    /// Gives the API an object as it now is.
    pub fn shelve(&mut self, collection: &'static str, value: &Value) {
        self.history.resources.push(Resource {
            collection,
            created: self.now,
            value: value.clone(),
        });
    }

    /// Sets some columns of the object's row in the truth.
    pub fn is(&mut self, kind: &str, id: &Value, columns: Value) {
        self.expect(kind, &text(id), columns);
    }

    /// An order of one product, whose payment's money is all in the ledger by now.
    pub fn sold(
        &mut self,
        order: &Value,
        payment: &Value,
        product_id: &str,
        paid_at: i64,
        is_disputed: bool,
    ) {
        let total = |kind: &str| {
            self.history.truth.ledger.get(&(text(payment), kind.into())).map_or(0, |sum| *sum)
        };
        let (amount, refunded) = (total("payment"), -total("refund"));
        let (status, returned) = match is_disputed {
            true => ("disputed", amount),
            false => (if refunded == amount { "refunded" } else { "paid" }, refunded),
        };
        let (id, paid_at) = (format!("{}:1", text(order)), Some(paid_at));
        self.expect_sale(Sale { id, product_id, quantity: 1, amount, returned, status, paid_at });
        self.expect_order(&self.order_number(), &text(payment), is_disputed);
    }
}
