//! The payments that are tied to an order or an invoice, each with what has gone back of it.

use std::collections::BTreeSet;

use crate::access::evidence::{By, Row, Scope};
use crate::access::money::{Funds, Payment};
use crate::billing::{Kind, Standing};

pub struct Links<'a> {
    pub intents: BTreeSet<&'a str>,
    pub payments: BTreeSet<&'a str>,
}

impl<'a> Scope<'a, '_> {
    /// All that leads from an order, an invoice or an intent to its payments. A refund can name one that has not arrived.
    pub(super) fn links(&self, row: &'a Row) -> Links<'a> {
        let invoice_id = if row.kind == Kind::Invoice {
            Some(&*row.id)
        } else {
            row.state.invoice_id.as_deref()
        };
        let mut linked = self.all(&Kind::Payment, By::Invoice, invoice_id);
        linked.extend(self.all(&Kind::invoice_payment(), By::Invoice, invoice_id));
        linked.retain(|link| link.state.status.as_deref() != Some("detached"));
        let named =
            linked.iter().chain([&row]).filter_map(|one| one.state.payment_intent_id.as_deref());
        let intents =
            BTreeSet::from_iter(named.chain((row.kind == Kind::PaymentIntent).then_some(&*row.id)));
        for intent in &intents {
            linked.extend(
                [Kind::Payment, Kind::Refund, Kind::Dispute]
                    .iter()
                    .flat_map(|kind| self.all(kind, By::Intent, Some(intent))),
            );
        }
        let id_of = |one: &'a Row| {
            if one.kind == Kind::Payment { Some(&*one.id) } else { one.state.payment_id.as_deref() }
        };
        Links { intents, payments: linked.into_iter().filter_map(id_of).collect() }
    }

    pub(super) fn funds(&self, row: &'a Row, charged: Option<i64>) -> Funds {
        let ids = self.links(row).payments;
        let mut payments = Vec::from_iter(
            ids.into_iter().filter_map(|id| self.payment(id, row.state.currency.as_deref())),
        );
        payments.sort_by_key(|payment| std::cmp::Reverse(payment.created_at));
        Funds { charged, credited: row.state.credited.unwrap_or(0), payments }
    }

    /// `None` if it failed.
    pub(super) fn payment(&self, id: &'a str, currency: Option<&str>) -> Option<Payment> {
        let row = self.one(&Kind::Payment, Some(id));
        let status = row.and_then(|row| row.state.status.as_deref());
        let captured = row.and_then(|row| row.state.amount_captured).unwrap_or(0).max(0);
        let all = self.all(&Kind::Dispute, By::Payment, Some(id));
        // A reversal can be an object of its own, and may arrive before the chargeback is marked as reversed.
        let reinstated_at = all
            .iter()
            .filter(|one| one.standing == Some(Standing::Reinstated))
            .filter_map(|one| one.created_at)
            .max();
        let is_reinstated = |one: &Row| {
            reinstated_at
                .zip(one.created_at)
                .is_some_and(|(reinstated_at, made_at)| reinstated_at >= made_at)
        };
        let disputes = Vec::from_iter(
            all.into_iter()
                .filter(|one| one.standing == Some(Standing::Disputed) && !is_reinstated(one)),
        );
        let returns = self
            .all(&Kind::Refund, By::Payment, Some(id))
            .into_iter()
            .chain(disputes.iter().copied());
        let lines = |one: &'a Row| {
            one.state.lines.iter().map(|line| (line.clone(), one.kind == Kind::Dispute))
        };
        (status != Some("failed")).then(|| Payment {
            id: id.into(),
            created_at: row.and_then(|row| row.created_at),
            is_pending: status == Some("pending"),
            has_expired: status == Some("expired"),
            signal: row.and_then(|row| row.signal),
            captured,
            uncaptured: row
                .and_then(|row| row.state.amount)
                .filter(|_| captured > 0)
                .map_or(0, |amount| (amount - captured).max(0)),
            refunded: self
                .refunded(id, currency.or(row.and_then(|row| row.state.currency.as_deref()))),
            disputes: disputes.iter().map(|one| one.state.amount).collect(),
            named_lines: returns.flat_map(lines).collect(),
        })
    }
}
