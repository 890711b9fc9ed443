//! The attempts to pay for a shop's orders. Each is one row, under the first of its objects in `Kind::SALES`.

use std::collections::{BTreeSet, HashSet};

use crate::access::attempt::{Attempt, Part};
use crate::access::evidence::{By, Index, Row, Scope};
use crate::access::holding::{Grant, Holder, Holding, Inference};
use crate::access::money::Payment;
use crate::billing::{EntryKind, Key, Kind, Money, Purpose, Signal, Standing};

/// `rows` must hold all the objects of each attempt, so that its money is counted once.
pub fn attempts<'a>(source: &str, index: &Index<'a>, rows: &[&'a Row]) -> Vec<Holder> {
    if rows.iter().all(|row| row.order_number.is_none()) {
        return Vec::new();
    }
    let (mut counted, mut holders) = (HashSet::new(), Vec::new());
    for kind in &Kind::SALES {
        for &row in rows.iter().filter(|row| row.kind == *kind) {
            let key = |row: &'a Row| (&row.id, &row.account, row.livemode);
            if counted.contains(&key(row)) {
                continue;
            }
            let scope = Scope::new(index, row);
            let (members, payment_ids) = scope.members();
            if *kind == Kind::Checkout && pays_for_several(&members) {
                continue;
            }
            counted.extend(members.iter().copied().map(key));
            holders.extend(scope.attempt(source, &members, &payment_ids));
        }
    }
    holders
}

impl<'a> Scope<'a, '_> {
    /// The holder and the objects that it stands for, and the ids of their payments.
    fn members(&self) -> (Vec<&'a Row>, BTreeSet<&'a str>) {
        let top @ Row { kind, state, .. } = self.holder;
        if *kind == Kind::Payment {
            return (vec![top], [&*top.id].into());
        }
        let (mut members, links) = (vec![top], self.links(top));
        if *kind == Kind::Checkout {
            members.extend(self.one(&Kind::Invoice, state.invoice_id.as_deref()));
            members.extend(self.all(
                &Kind::Invoice,
                By::Intent,
                state.payment_intent_id.as_deref(),
            ));
        }
        members
            .extend(links.intents.iter().filter_map(|id| self.one(&Kind::PaymentIntent, Some(id))));
        members.extend(links.payments.iter().filter_map(|id| self.one(&Kind::Payment, Some(id))));
        (members, links.payments)
    }

    fn attempt(
        &self,
        source: &str,
        members: &[&'a Row],
        payment_ids: &BTreeSet<&'a str>,
    ) -> Option<Holder> {
        let top @ Row { id, account, .. } = self.holder;
        let numbers = members.iter().filter_map(|row| row.order_number.as_ref());
        let (_, number) = numbers.min_by_key(|(place, _)| place)?;
        if top.state.mode.as_deref() == Some("setup")
            || members.iter().any(|row| is_renewal(top, row))
        {
            return None;
        }
        let currency = members.iter().find_map(|row| row.state.currency.as_deref());
        let latest = |kind| {
            members
                .iter()
                .filter(|row| row.kind == kind)
                .max_by_key(|row| (row.created_at, &row.id))
        };
        let attempt = Attempt {
            sale: matches!(top.kind, Kind::Checkout | Kind::Invoice).then(|| part(top)),
            intent: latest(Kind::PaymentIntent).map(|row| part(row)),
            payments: payment_ids.iter().map(|id| self.tried_payment(id, currency)).collect(),
        };
        let outcome = attempt.outcome();
        let is_warning = |row: &Row| row.signal == Some(Signal::FraudWarning);
        let intents = members.iter().filter_map(|row| row.state.payment_intent_id.as_deref());
        let mut links = payment_ids
            .iter()
            .map(|id| (By::Payment, *id))
            .chain(intents.map(|id| (By::Intent, id)));
        let mut evidence = Vec::from_iter(links.clone().map(|(_, id)| id.into()));
        let holding = Holding {
            holder_id: id.clone(),
            source: source.into(),
            holder_kind: Kind::attempt(),
            account: account.clone(),
            livemode: top.livemode,
            place: 1,
            // A connected account chooses its own numbers, and must not pay for the platform's orders.
            id: if account.is_empty() { number.clone() } else { format!("{account}:{number}") },
            created_at: top.created_at,
            grant: Grant { state: outcome.state, ..Grant::default() },
            payment_ids: Some(outcome.payment_ids),
            currency: currency.map(String::from),
            amount: Some(outcome.captured),
            amount_returned: Some(outcome.refunded),
            attempt_kind: Some(top.kind.clone()),
            amount_disputed: Some(outcome.disputed),
            has_fraud_warning: links
                .any(|(by, id)| !self.matching(by, Some(id), is_warning).is_empty()),
            is_troubled: outcome.is_paid_twice,
            ..Holding::default()
        };
        evidence.extend(self.ids_read());
        Some(Holder { id: id.clone(), holdings: vec![holding], evidence, inference: None })
    }

    /// Unlike the rules of access, these need a payment that failed too.
    fn tried_payment(&self, id: &'a str, currency: Option<&str>) -> Payment {
        let failed =
            || Payment { id: id.into(), signal: Some(Signal::Declined), ..Payment::default() };
        let mut payment = self.payment(id, currency).unwrap_or_else(failed);
        if payment.signal == Some(Signal::Refunded) {
            payment.refunded = payment.refunded.max(payment.captured);
        }
        let moves_money = |row: &Row| row.signal == Some(Signal::MovesMoney);
        let mut disputes = self.matching(By::Payment, Some(id), moves_money);
        disputes.extend(
            self.matching(By::Id, Some(id), |row| {
                moves_money(row) && row.state.payment_id.is_none()
            }),
        );
        let movements = disputes.iter().flat_map(|row| match &row.state.money {
            Some(Money::Movements(movements)) => &movements[..],
            _ => &[],
        });
        let taken: i64 =
            movements.filter(|one| one.kind == EntryKind::Dispute).map(|one| -one.amount).sum();
        payment.disputes.extend((taken > 0).then_some(Some(taken)));
        payment
    }

    /// The processor reports neither the capture of a checkout's hold nor its end.
    pub(super) fn inference(&self, source: &str) -> Option<Inference> {
        let Row { kind, id, account, livemode, signal, .. } = self.holder;
        signal.filter(|signal| *signal == Signal::AwaitsPayment)?;
        let (members, _) = self.members();
        let was_held = members.iter().any(|row| row.was_held);
        let is_captured = |row: &&&Row| {
            let has_money = row.state.amount_captured > Some(0) && row.signal.is_none();
            was_held && (has_money || row.signal == Some(Signal::Paid))
        };
        let is_cancelled = |row: &&&Row| row.signal == Some(Signal::Cancelled);
        let captured = members.iter().find(is_captured).map(|row| ("paid", row.as_of));
        let (status, at) =
            captured.or(members.iter().find(is_cancelled).map(|row| ("failed", row.as_of)))?;
        let key = Key {
            source: source.into(),
            account: account.clone(),
            livemode: *livemode,
            kind: kind.clone(),
            id: id.clone(),
        };
        Some(Inference { key, status, at })
    }
}

fn part(Row { signal, standing, state, .. }: &Row) -> Part {
    let by_standing = match standing {
        Some(Standing::Paid) => Some(Signal::Paid),
        Some(Standing::Failed) => Some(Signal::Cancelled),
        _ => None,
    };
    Part {
        signal: by_standing.or(*signal),
        amount: state.amount_captured.or(state.amount).or(state.amount_paid),
    }
}

/// Some processors copy a subscription's metadata to each of its payments, and only the first is its order's.
fn is_renewal(top: &Row, member: &Row) -> bool {
    let is_first = member.state.bill.as_ref().is_some_and(|bill| bill.purpose == Purpose::First);
    let can_tell = member.kind == Kind::Invoice || top.kind == Kind::Payment;
    can_tell
        && member.state.subscription_id.is_some()
        && !is_first
        && top.state.mode.as_deref() != Some("subscription")
}

/// One PayPal order can have a payment for each of several numbers. Each is then an attempt of its own.
fn pays_for_several(members: &[&Row]) -> bool {
    let Some((place, number)) = &members[0].order_number else { return false };
    let payments = members.iter().filter(|row| row.kind == Kind::Payment);
    payments
        .filter_map(|row| row.order_number.as_ref())
        .any(|other| other.0 == *place && other.1 != *number)
}
