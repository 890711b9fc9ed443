//! Which holders a change of an object may bear on.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::{FORMAT, Key, Kind, LedgerGroup, NoticedEvent, Object, Signal, Target};

/// An object that was just written.
#[derive(Clone, Debug)]
pub struct Touch {
    pub key: Key,
    pub leads: Leads,
    /// The objects for which it has begun or ceased to name a user.
    pub claims: Vec<Target>,
    /// It is an order that was seen to become paid.
    pub became_paid: bool,
    /// It was seen to take a status, which an edit of an old object is not.
    pub has_new_status: bool,
    /// `None` if what comes of it is only to be remembered.
    pub event: Option<NoticedEvent>,
}

/// The ids from which `tallyhook.gather` finds the holders.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Leads {
    pub holders: BTreeSet<String>,
    pub invoices: BTreeSet<String>,
    /// Those of which some money has gone back.
    pub payments: BTreeSet<String>,
    /// The others, which bear on a subscription only if it is troubled.
    pub plain_payments: BTreeSet<String>,
    /// Those whose checkout may be waiting to hear what became of its hold.
    pub intents: BTreeSet<String>,
    /// Those that others were merged into, or whose purchases have passed to another.
    pub merged_customers: BTreeSet<String>,
    /// Those whose own rows have changed, and those that a subscription shows to recur.
    pub prices: BTreeSet<String>,
    pub recurring: BTreeSet<String>,
    /// Those that may be part of an attempt at a shop's order, and the keys that may have its number.
    pub sales: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    /// By id, where an erased buyer's sales may have their numbers, which their rows do not keep.
    pub unerased: BTreeMap<String, Value>,
}

impl Touch {
    /// `None` if the row can bear on nobody's access, and on no order. `group` is its payment's.
    pub fn of(
        before: Option<&Object>,
        after: &Object,
        claims: Vec<Target>,
        group: Option<&LedgerGroup>,
    ) -> Option<Self> {
        let mut leads = Leads::default();
        for row in before.into_iter().chain([after]) {
            leads.follow(row, group);
            leads.follow_sale(row);
        }
        if after.key.kind == Kind::Price
            && before.is_none_or(|row| {
                row.state != after.state || row.guard_state.format != after.guard_state.format
            })
        {
            leads.prices.insert(after.key.id.clone());
        }
        (leads != Leads::default() || !claims.is_empty()).then(|| Self {
            key: after.key.clone(),
            leads,
            claims,
            became_paid: false,
            has_new_status: false,
            event: None,
        })
    }

    /// For a row of which it is not known what it was before. It may have been a holder, or named a user.
    pub fn afresh(row: &Object) -> Option<Self> {
        let mut touch = Self::of(None, row, Vec::from_iter(Target::own(&row.key)), None)?;
        let may_be_order = matches!(row.key.kind, Kind::Checkout | Kind::Invoice);
        touch.leads.holders.extend(may_be_order.then(|| row.key.id.clone()));
        Some(touch)
    }
}

impl Leads {
    fn follow(
        &mut self,
        Object { key, state, guard_state, .. }: &Object,
        group: Option<&LedgerGroup>,
    ) {
        let (id, is_holder) = (|| key.id.clone(), guard_state.standing.is_some());
        match &key.kind {
            Kind::Subscription => {
                // The order that started it turns out to be no purchase.
                self.holders.extend(state.invoice_id.clone().into_iter().chain([id()]));
                let prices = state.items.iter().filter(|_| state.invoice_id.is_some());
                self.recurring.extend(prices.filter_map(|item| item.price_id.clone()));
            }
            Kind::Invoice => {
                self.holders.extend(is_holder.then(id));
                self.invoices.extend(is_holder.then(id));
                let is_outdated = guard_state.format < FORMAT;
                if let Some(subscription_id) =
                    state.subscription_id.clone().filter(|_| state.bill.is_some() || is_outdated)
                {
                    self.holders.extend(
                        state.payment_intent_id.clone().into_iter().chain([subscription_id]),
                    );
                }
            }
            Kind::Checkout if is_holder => {
                self.holders.extend(state.invoice_id.clone().into_iter().chain([id()]))
            }
            Kind::Checkout => self
                .holders
                .extend(state.subscription_id.clone().filter(|_| guard_state.failures.is_some())),
            Kind::Payment => {
                let has_returns = group.is_some_and(|group| {
                    group.members > 1
                        || group.payment.as_ref().is_none_or(|payment| payment.refunded > 0)
                });
                if has_returns { &mut self.payments } else { &mut self.plain_payments }
                    .insert(id());
                self.holders.extend(state.subscription_id.clone());
            }
            Kind::PaymentIntent => self.intents.extend(
                (guard_state.was_held || guard_state.signal == Some(Signal::Cancelled)).then(id),
            ),
            Kind::Refund | Kind::Dispute => self.payments.extend(state.payment_id.clone()),
            Kind::Customer => self.merged_customers.extend(
                (!state.former_customer_ids.is_empty() || !state.facts.is_empty()).then(id),
            ),
            kind if *kind == Kind::lines() => {
                self.invoices.extend(key.id.strip_suffix(Key::LINES_SUFFIX).map(String::from))
            }
            kind if *kind == Kind::invoice_payment() => {
                self.invoices.extend(state.invoice_id.clone())
            }
            _ => self.holders.extend(is_holder.then(id)),
        }
    }

    fn follow_sale(&mut self, Object { key, state, .. }: &Object) {
        if Kind::SALES.contains(&key.kind) {
            self.keys.extend(state.reference.as_ref().map(|_| "reference".into()));
            self.keys.extend(state.metadata.keys().map(|name| format!("metadata.{name}")));
        }
        // A dispute that names no payment may have its payment's id.
        let is_part = Kind::SALES.contains(&key.kind) || key.kind == Kind::Dispute;
        let links = [&state.payment_id, &state.payment_intent_id, &state.invoice_id];
        self.sales.extend(links.into_iter().flatten().chain(is_part.then_some(&key.id)).cloned());
    }

    /// `whole` is as it was before the erasure.
    pub fn follow_erased(&mut self, whole @ Object { key, state, .. }: &Object) {
        self.follow_sale(whole);
        self.unerased.insert(
            key.id.clone(),
            json!({"reference": state.reference, "metadata": state.metadata}),
        );
    }

    pub fn extend(&mut self, other: &Self) {
        let Self {
            holders,
            invoices,
            payments,
            plain_payments,
            intents,
            merged_customers,
            prices,
            recurring,
            sales,
            keys,
            unerased,
        } = other.clone();
        self.holders.extend(holders);
        self.invoices.extend(invoices);
        self.payments.extend(payments);
        self.plain_payments.extend(plain_payments);
        self.intents.extend(intents);
        self.merged_customers.extend(merged_customers);
        self.prices.extend(prices);
        self.recurring.extend(recurring);
        self.sales.extend(sales);
        self.keys.extend(keys);
        self.unerased.extend(unerased);
    }
}
