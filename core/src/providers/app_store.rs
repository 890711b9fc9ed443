//! What the app stores share. A store reports transactions: each is a payment and an invoice, and the
//! latest one of a subscription says which period that is in.

use serde_json::Value;

use super::guide::Guide;
use crate::billing::{
    Bill, BillStatus, Books, Ending, Entries, Facts, Item, Kind, Line, Money, Period, Purpose,
    Rules, Snapshot, Standing, State, Timestamp,
};
use crate::payload::fields::{Fields, compact};

/// A store keeps its commission and the tax, and states neither.
pub const BOOKS: Books = Books { entries: Entries::Ledger, keeps_tax: true, has_payouts: false };

/// These are facts, since not every report of a transaction states them. The first two end with a currency.
const PRICE: &str = "price:";
const REFUND: &str = "refund:";
const IS_FREE: &str = "is_free";
const QUANTITY: &str = "quantity";

pub struct Transaction<'a> {
    pub store: String,
    pub id: String,
    /// That of its subscription's first transaction.
    pub original_id: String,
    pub customer_id: String,
    pub product_id: String,
    pub entitlement_ids: Vec<String>,
    pub quantity: Option<i64>,
    pub purchased_at: Timestamp,
    /// `None` unless it is for a period of a subscription.
    pub expires_at: Option<Timestamp>,
    pub price: Option<Amount>,
    /// It is a trial, a gift, or shared by a relative who paid.
    pub is_free: bool,
    pub taken_back: Option<TakenBack>,
    pub as_of: Timestamp,
    /// As the store wrote it.
    pub data: &'a Value,
}

#[derive(Clone)]
pub struct Amount {
    pub currency: String,
    pub minor_units: i64,
}

pub enum TakenBack {
    /// With no amount, it is whole.
    Refunded { at: Timestamp, amount: Option<Amount> },
    /// It is no longer shared, and no money moved.
    Revoked,
}

/// A time in Unix milliseconds.
pub fn time_at(object: &Value, path: &str) -> Option<Timestamp> {
    let time = Timestamp::from_timestamp_millis(object.at(path).as_f64()? as i64)?;
    Value::from(time.timestamp()).time("").and(Some(time))
}

impl Transaction<'_> {
    /// A store bills a renewal up to a day before its period begins.
    fn charged_at(&self) -> Timestamp {
        self.purchased_at.min(self.as_of)
    }

    fn item(&self) -> Item {
        Item { product_id: Some(self.product_id.clone()), price_id: None, quantity: Some(1) }
    }

    fn subscription_id(&self) -> Option<String> {
        self.expires_at.map(|_| self.original_id.clone())
    }

    fn snapshot(&self, kind: Kind, id: &str, state: State) -> Snapshot {
        let state = State {
            customer_id: Some(self.customer_id.clone()),
            store: Some(self.store.clone()),
            ..state
        };
        let (as_of, data) = (self.as_of, compact(self.data));
        Snapshot {
            kind,
            id: id.into(),
            as_of,
            updated_at: Some(as_of),
            state,
            data,
            ..Snapshot::default()
        }
    }

    /// Of two reports, that of the later transaction wins.
    pub fn sequence(&self) -> i64 {
        self.charged_at().timestamp()
    }

    /// Its subscription, if this is that one's latest transaction.
    pub fn subscription(&self, guide: &Guide, status: &str) -> Snapshot {
        let standing = guide.standing("subscription", status);
        let mut state = State {
            status: Some(status.into()),
            items: vec![self.item()],
            features: self.entitlement_ids.clone(),
            invoice_id: Some(self.id.clone()),
            current_period_start: Some(self.purchased_at),
            current_period_end: self.expires_at,
            trial_end: self.expires_at.filter(|_| standing == Some(Standing::Trial)),
            paused: Some(standing == Some(Standing::Suspended)),
            ending: matches!(self.taken_back, Some(TakenBack::Refunded { .. }))
                .then_some(Ending::Revoked),
            ..State::default()
        };
        if standing == Some(Standing::Active) {
            state.facts.note(Facts::WAS_PAID, [1]);
        }
        Snapshot {
            sequence: Some(self.sequence()),
            created_at: (self.id == self.original_id).then(|| self.charged_at()),
            in_progress: standing != Some(Standing::Ended),
            ..self.snapshot(Kind::Subscription, &self.original_id, state)
        }
    }

    fn facts(&self) -> Facts {
        let mut facts = Facts::default();
        if self.is_free || self.price.as_ref().is_some_and(|price| price.minor_units == 0) {
            facts.note(IS_FREE, [1]);
        }
        if let Some(Amount { currency, minor_units }) = &self.price {
            facts.note(format!("{PRICE}{currency}"), [*minor_units]);
        }
        if let Some(TakenBack::Refunded { at, amount: Some(Amount { currency, minor_units }) }) =
            &self.taken_back
        {
            facts.note(format!("{REFUND}{currency}"), [at.timestamp(), *minor_units]);
        }
        self.quantity
            .into_iter()
            .filter(|count| *count > 1)
            .for_each(|count| facts.note(QUANTITY, [count]));
        facts
    }

    pub fn payment_and_invoice(&self) -> [Snapshot; 2] {
        let (status, refunded_at) = match self.taken_back {
            Some(TakenBack::Refunded { at, .. }) => ("refunded", at),
            Some(TakenBack::Revoked) => ("revoked", self.as_of),
            None => ("succeeded", self.as_of),
        };
        let common = State {
            status: Some(status.into()),
            subscription_id: self.subscription_id(),
            facts: self.facts(),
            ..State::default()
        };
        let payment = Snapshot {
            created_at: Some(self.charged_at()),
            captured_at: Some(self.charged_at()),
            refunded_at: Some(refunded_at),
            ..self.snapshot(
                Kind::Payment,
                &self.id,
                State { invoice_id: Some(self.id.clone()), ..common },
            )
        };
        let purpose = if self.id == self.original_id { Purpose::First } else { Purpose::Renewal };
        let line = Line { product_id: Some(self.product_id.clone()), ..Line::default() };
        let invoice = State {
            invoice_id: None,
            features: self.entitlement_ids.clone(),
            bill: self.expires_at.map(|_| Bill::new(purpose, Some(BillStatus::Paid))),
            periods: Vec::from_iter(Period::new(
                self.item(),
                Some(self.purchased_at),
                self.expires_at,
            )),
            lines: Vec::from_iter(self.expires_at.is_none().then_some(line)),
            ..payment.state.clone()
        };
        let invoice = payment.as_kind(Kind::Invoice, self.id.clone(), invoice);
        [payment, invoice]
    }

    /// For a report that names the transaction and says nothing of its money. The books say that it is missing.
    pub fn mention(&self, subscription: &Snapshot) -> Snapshot {
        let state = State {
            subscription_id: self.subscription_id(),
            facts: self.facts(),
            ..State::default()
        };
        Snapshot {
            created_at: Some(self.charged_at()),
            ..subscription.about_other(Kind::Payment, self.id.clone(), state)
        }
    }
}

/// Sets what a payment's or an invoice's facts come to.
fn fold_money(kind: &Kind, state: &mut State) {
    if !matches!(kind, Kind::Payment | Kind::Invoice) {
        return;
    }
    let (facts, status) = (&state.facts, state.status.clone());
    let refund = facts
        .under(REFUND)
        .max_by_key(|(_, [at, _])| *at)
        .map(|(currency, [_, amount])| (currency, amount));
    // Until its sale is heard of, a refund is all that tells the price.
    let price = facts.under(PRICE).next().map(|(currency, [amount])| (currency, amount)).or(refund);
    let is_free = facts.get::<1>(IS_FREE).is_some();
    let captured = if is_free { Some(0) } else { price.map(|(_, amount)| amount) };
    let stated = refund
        .filter(|(currency, _)| price.is_some_and(|(own, _)| own == *currency))
        .map(|(_, amount)| amount);
    let is_refunded = status.as_deref() == Some("refunded");
    let refunded = captured
        .filter(|_| is_refunded)
        .map_or(0, |captured| stated.map_or(captured, |amount| amount.min(captured)));
    let quantity = facts.get(QUANTITY).map_or(1, |[count]| count);
    state.currency = price.map(|(currency, _)| currency.into());
    let is_kept = matches!(status.as_deref(), Some("succeeded" | "free" | "paid"));
    if *kind == Kind::Payment {
        (state.amount, state.amount_captured) = (captured, captured);
        state.money = captured
            .filter(|_| state.currency.is_some())
            .map(|captured| Money::payment(captured, refunded));
        state.status =
            if is_kept { Some(if is_free { "free" } else { "succeeded" }.into()) } else { status };
    } else {
        (state.amount_due, state.amount_paid) = (captured, captured);
        state
            .lines
            .iter_mut()
            .for_each(|line| (line.amount, line.quantity) = (captured, Some(quantity)));
        let is_partly_kept = is_refunded && captured.is_some_and(|captured| refunded < captured);
        state.ending = (!is_kept && !is_partly_kept).then_some(Ending::Revoked);
        state.status = if is_kept { Some("paid".into()) } else { status };
    }
}

/// The rules of a store with this guide. `fold` adds to `fold_money`.
pub struct StoreRules {
    pub guide: Guide,
    pub fold: fn(&Kind, &mut State),
}

impl Rules for StoreRules {
    fn fold(&self, kind: &Kind, state: &mut State) {
        fold_money(kind, state);
        (self.fold)(kind, state);
        if *kind == Kind::Subscription {
            state.cancel_at =
                state.current_period_end.filter(|_| state.cancel_at_period_end == Some(true));
        }
    }

    fn standing(&self, kind: &Kind, state: &State) -> Option<Standing> {
        match kind {
            Kind::Invoice if !state.lines.is_empty() => Some(Standing::Paid),
            Kind::Subscription => self.guide.standing(kind.as_str(), state.status.as_deref()?),
            _ => None,
        }
    }
}
