//! What became of the money that paid for something.

use crate::billing::{Line, Signal, Timestamp};

#[derive(Clone, Debug, Default)]
pub struct Payment {
    pub id: String,
    pub created_at: Option<Timestamp>,
    pub is_pending: bool,
    /// It was a hold, and was never captured.
    pub has_expired: bool,
    pub signal: Option<Signal>,
    pub captured: i64,
    /// The part of a hold that its capture left over.
    pub uncaptured: i64,
    pub refunded: i64,
    /// The amount of each dispute that has taken money, where it says.
    pub disputes: Vec<Option<i64>>,
    /// The lines that its refunds and disputes name, each with whether a dispute does.
    pub named_lines: Vec<(Line, bool)>,
}

/// All that paid for an invoice or an order.
#[derive(Clone, Debug, Default)]
pub struct Funds {
    /// What the processor asked the buyer for.
    pub charged: Option<i64>,
    /// What a balance or a credit note paid beside that.
    pub credited: i64,
    pub payments: Vec<Payment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    Refunded,
    Disputed,
}

impl Funds {
    fn sum(&self, part: impl Fn(&Payment) -> i64) -> i128 {
        self.payments.iter().map(|payment| i128::from(part(payment))).sum()
    }

    pub fn captured(&self) -> i128 {
        self.sum(|payment| payment.captured)
    }

    /// What was taken from the buyer. A double charge takes more than was asked for.
    pub fn taken(&self) -> i128 {
        let asked = i128::from(self.charged.unwrap_or(0)) - self.sum(|payment| payment.uncaptured);
        asked.max(self.captured())
    }

    pub fn is_disputed(&self) -> bool {
        self.payments.iter().any(|payment| !payment.disputes.is_empty())
    }

    /// A dispute that states no amount is of its whole payment.
    pub fn returned(&self) -> i128 {
        let whole = |payment: &Payment| match payment.captured {
            0 => self.charged.unwrap_or(0),
            captured => captured,
        };
        let disputed = self.payments.iter().flat_map(|payment| {
            payment.disputes.iter().map(|amount| i128::from(amount.unwrap_or(whole(payment))).abs())
        });
        self.sum(|payment| payment.refunded) + disputed.sum::<i128>()
    }
}

/// Money has gone back only when all of it has. What cost nothing never goes back.
pub fn fate<'a>(all: impl IntoIterator<Item = &'a Funds>) -> Fate {
    let (mut paid, mut returned, mut is_disputed) = (0, 0, false);
    for funds in all {
        // Where no amount is known, a dispute is taken to be of the whole.
        let is_unknown = funds.charged.is_none() && funds.taken() == 0 && funds.is_disputed();
        let taken = if is_unknown { 1 } else { funds.taken().max(0) };
        paid += taken + i128::from(funds.credited);
        returned += if is_unknown { 1 } else { funds.returned().min(taken) };
        is_disputed |= funds.is_disputed();
    }
    match (paid > 0 && returned >= paid, is_disputed) {
        (false, _) => Fate::Kept,
        (true, true) => Fate::Disputed,
        (true, false) => Fate::Refunded,
    }
}
