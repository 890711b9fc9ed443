//! A subscription's rows, from its own state and its invoices.

use crate::access::evidence::{By, Row, Scope};
use crate::access::holding::{Grant, GrantState, Holding};
use crate::access::money::Funds;
use crate::access::subscription::{Invoice, Span, Subscription};
use crate::billing::{BillStatus, Ending, Kind, Purpose, Standing, State};

impl<'a> Scope<'a, '_> {
    pub(super) fn items(&self, standing: Standing) -> Vec<Holding> {
        let Row { id, state, .. } = self.holder;
        // A subscription that names only its price takes its product, and its interval, from the price's row.
        let first = state.items.first();
        let price_id = first
            .filter(|item| item.product_id.is_none())
            .and_then(|item| item.price_id.as_deref());
        let price = price_id.and_then(|id| self.wanted(&Kind::Price, id)).map(|row| &row.state);
        let (mut subscription, is_guess) = subscription(self.holder, standing, price);
        subscription.invoices = self.invoices();
        let (is_troubled, is_provisional) = (subscription.is_troubled(), self.is_provisional());
        if is_provisional {
            (subscription.invoices, subscription.ending) = (Vec::new(), Some(Ending::Chosen));
        }
        if !subscription.is_plain() {
            subscription.history = self.history();
        }
        // A subscription that begins with an order shows that its price recurs.
        let watched_price = first
            .filter(|_| price_id.is_some() || state.invoice_id.is_some())
            .and_then(|item| item.price_id.clone());
        let was_paid = subscription.was_paid();
        let row = |mut grant: Grant| {
            let Grant { item, .. } = &mut grant;
            if item.product_id.is_none() {
                let price = item.price_id.as_deref().and_then(|id| self.wanted(&Kind::Price, id));
                item.product_id = price.and_then(|row| row.state.product_id.clone());
            }
            if is_provisional {
                (grant.silent_since, grant.cut_off_at) = (None, None);
            }
            Holding {
                id: id.clone(),
                was_paid: was_paid && grant.state != GrantState::Pending,
                grant,
                is_guess,
                is_troubled,
                watched_price: watched_price.clone(),
                ..Holding::default()
            }
        };
        subscription.grants().into_iter().map(row).collect()
    }

    fn invoices(&self) -> Vec<Invoice> {
        let Row { id, state, .. } = self.holder;
        let mut rows = self.all(&Kind::Invoice, By::Subscription, Some(id));
        rows.extend(self.one(&Kind::Invoice, state.invoice_id.as_deref()));
        rows.sort_by_key(|row| &row.id);
        let mut invoices = Vec::from_iter(rows.iter().filter_map(|row| self.invoice(row)));

        // A sale that has no invoice stands for one.
        let mut sales = self.all(&Kind::Payment, By::Subscription, Some(id));
        sales.retain(|sale| {
            sale.state.amount_captured > Some(0)
                && !rows.iter().any(|row| Some(&row.id) == sale.state.invoice_id.as_ref())
        });
        sales.sort_by_key(|row| &row.id);
        invoices.extend(sales.into_iter().map(|sale| {
            let payments = Vec::from_iter(self.payment(&sale.id, sale.state.currency.as_deref()));
            let funds = Funds { charged: sale.state.amount_captured, credited: 0, payments };
            Invoice {
                funds,
                paid_at: sale.created_at,
                ..bare_invoice(sale, Purpose::Renewal, BillStatus::Paid)
            }
        }));

        // A checkout can be all that tells of a first payment's failure.
        let mut checkouts = self.all(&Kind::Checkout, By::Subscription, Some(id)).into_iter();
        if let Some(failed) = checkouts.find(|row| row.failures.is_some()) {
            match invoices.iter_mut().find(|one| one.purpose == Purpose::First) {
                Some(first) => first.failures = first.failures.or(failed.failures),
                None => invoices.push(bare_invoice(failed, Purpose::First, BillStatus::Open)),
            }
        }
        invoices.sort_by_key(|invoice| invoice.created_at);
        invoices
    }

    fn invoice(&self, row: &'a Row) -> Option<Invoice> {
        let state = &row.state;
        let (purpose, status) = match &state.bill {
            Some(bill) => (bill.purpose, bill.status),
            // The order that started the subscription.
            None if self.holder.state.invoice_id.as_ref() == Some(&row.id)
                && row.standing == Some(Standing::Paid) =>
            {
                (Purpose::First, Some(BillStatus::Paid))
            }
            None => return None,
        };
        let funds = self.funds(row, state.amount_due.max(state.amount_paid));
        let is_covered =
            funds.charged.is_some_and(|charged| charged > 0 && funds.captured() >= charged.into());
        let status = match status {
            Some(BillStatus::Open) if is_covered => BillStatus::Paid,
            Some(status) => status,
            // A status that is not known undoes neither a payment nor a failure.
            None if row.paid_at.is_some() => BillStatus::Paid,
            None => BillStatus::Open,
        };
        let due_at = state.bill.as_ref().and_then(|bill| bill.due_at);
        let was_given_up =
            status == BillStatus::Void && state.attempt_count > Some(0) && due_at.is_none();
        let failures = row.failures.or(was_given_up.then_some([row.as_of; 2]));
        Some(Invoice {
            due_at,
            failures,
            periods: state.periods.clone(),
            funds,
            ..bare_invoice(row, purpose, status)
        })
    }
}

fn bare_invoice(row: &Row, purpose: Purpose, status: BillStatus) -> Invoice {
    let Row { created_at, as_of, paid_at, failures, .. } = *row;
    let (periods, funds) = Default::default();
    Invoice {
        purpose,
        status,
        created_at: created_at.unwrap_or(as_of),
        due_at: None,
        paid_at,
        failures,
        periods,
        funds,
    }
}

/// Without its invoices and its history. Also whether the time that it keeps is a guess.
fn subscription(row: &Row, standing: Standing, price: Option<&State>) -> (Subscription, bool) {
    let state = &row.state;
    let length = state.length().or(price.and_then(State::length));
    let has_stopped = matches!(standing, Standing::Ended | Standing::Suspended);
    let (mut span, mut paid_until) = (
        Span { start: state.current_period_start, end: state.current_period_end },
        state.paid_until,
    );
    let trial_end = state
        .trial_from
        .zip(price.and_then(|price| price.trial))
        .map(|(start, trial)| trial.after(start));
    // Of a trial that is paid for in parts, one who leaves keeps only the part that they paid.
    let is_on_whole_trial =
        trial_end.is_some() && !(has_stopped && span.start.is_some() && span.end.is_some());
    let by_price = span
        .start
        .zip(length)
        .filter(|_| state.lacks_interval)
        .map(|(start, length)| length.after(start));
    if is_on_whole_trial {
        span = Span { start: state.trial_from, end: span.end.max(trial_end) };
    }
    span.end = by_price.or(span.end);
    if has_stopped && (is_on_whole_trial || by_price.is_some()) {
        paid_until = span.end;
    }
    let is_guess =
        has_stopped && span.end.is_none() && (state.lacks_interval || state.trial_from.is_some());
    let cancels_at_period_end = state.cancel_at_period_end == Some(true);
    let subscription = Subscription {
        standing,
        items: state.items.clone(),
        created_at: row.created_at,
        seen_at: row.as_of,
        span,
        periods: state.periods.clone(),
        // While it is not known how long a trial is, nor is it known when the second renewal is.
        length: length.filter(|_| state.trial_from.is_none() || trial_end.is_some()),
        cancel_at: state.cancel_at.or(span.end.filter(|_| cancels_at_period_end)),
        cancels_at_period_end,
        ended_at: state.ended_at,
        // A status that is not known ends no time that was paid for.
        ending: state.ending.or(row.has_unknown_status.then_some(Ending::Early)),
        failing_since: state.failing_since,
        paid_until,
        invoices: Vec::new(),
        history: Vec::new(),
    };
    (subscription, is_guess)
}
