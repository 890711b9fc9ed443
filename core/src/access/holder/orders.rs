//! An order's rows, one for each of its lines.

use crate::access::evidence::{By, Row, Scope};
use crate::access::holding::Holding;
use crate::access::order::{Order, Purchase};
use crate::billing::{Ending, Item, Kind, Length, Line, Standing, State};

impl<'a> Scope<'a, '_> {
    pub(super) fn purchases(&self, mut standing: Standing) -> Vec<Holding> {
        let order @ Row { id, state, .. } = self.holder;
        if self.is_counted_elsewhere() {
            return Vec::new();
        }
        let (mut paid_at, invoice) =
            (order.paid_at, self.one(&Kind::Invoice, state.invoice_id.as_deref()));
        if let Some(invoice) = invoice.filter(|invoice| invoice.standing == Some(Standing::Paid)) {
            (standing, paid_at) = (Standing::Paid, paid_at.or(invoice.paid_at));
        }
        let (lines, lacks_lines) = self.lines(invoice);
        let may_recur = state.may_recur && lacks_lines;
        let watched_price =
            lines.first().filter(|_| may_recur).and_then(|line| line.price_id.clone());
        let recurring = watched_price.as_deref().and_then(|id| self.recurring(id));
        let length = recurring
            .as_ref()
            .and_then(|one| one.period)
            .and_then(|[start, end]| Length::between(start, end));
        let sale = Order {
            standing,
            paid_at: paid_at.or(order.created_at).unwrap_or(order.as_of),
            lines,
            funds: self.funds(order, state.amount.or(state.amount_paid)),
            is_revoked: state.ending == Some(Ending::Revoked),
            may_be_short: state.may_be_short && !lacks_lines,
            // Few products recur less often.
            recurs_every: recurring.map(|_| length.unwrap_or(Length::YEAR)),
        };
        let payment_ids =
            Vec::from_iter(sale.funds.payments.iter().map(|payment| payment.id.clone()));
        let row = |(purchase, place): (Purchase, usize)| Holding {
            id: format!("{}:{place}", state.invoice_id.as_ref().unwrap_or(id)),
            grant: purchase.grant,
            entitlement_ids: order.entitlement_ids(),
            payment_ids: Some(payment_ids.clone()),
            currency: state.currency.clone(),
            amount: purchase.amount,
            amount_returned: Some(purchase.returned),
            is_guess: lacks_lines && state.product_id.is_none(),
            lacks_lines,
            may_recur,
            watched_price: watched_price.clone().filter(|_| length.is_none()),
            ..Holding::default()
        };
        sale.purchases().into_iter().zip(1..).map(row).collect()
    }

    /// A sale that has a checkout and an invoice is counted under its checkout. Some processors' orders
    /// do not say that they belong to a subscription, but the subscription or its invoice does.
    fn is_counted_elsewhere(&self) -> bool {
        let (id, is_invoice) = (Some(&*self.holder.id), self.holder.kind == Kind::Invoice);
        is_invoice
            && self.all(&Kind::Checkout, By::Invoice, id).iter().any(|row| row.standing.is_some())
            || !self.all(&Kind::Subscription, By::Invoice, id).is_empty()
            || self
                .all(&Kind::Invoice, By::Intent, id)
                .iter()
                .any(|row| row.state.subscription_id.is_some())
    }

    /// The best list that is known: a whole one, else part of one, else what the checkout says of itself.
    /// Also whether it may lack some.
    fn lines(&self, invoice: Option<&'a Row>) -> (Vec<Line>, bool) {
        let order @ Row { id, state, .. } = self.holder;
        let fetched = [Some(&**id), state.invoice_id.as_deref()]
            .into_iter()
            .flat_map(|id| self.all(&Kind::lines(), By::Order, id));
        let fetched = fetched.filter(|row| !row.state.lines.is_empty() || !row.state.more_lines);
        let invoices = invoice.into_iter().chain([order]).filter(|row| row.kind == Kind::Invoice);
        let listed = fetched
            .chain(invoices.filter(|row| !row.state.lines.is_empty() || row.state.more_lines));
        match listed.map(|row| &row.state).min_by_key(|state| state.more_lines) {
            Some(State { lines, more_lines: true, .. }) if lines.is_empty() => {
                (vec![Line::default()], true)
            }
            Some(State { lines, more_lines, .. }) => (lines.clone(), *more_lines),
            None => {
                let product_id = state.product_id.clone();
                let one_unit =
                    Item { quantity: product_id.as_ref().map(|_| 1), product_id, price_id: None };
                let Item { price_id, product_id, quantity } =
                    state.items.first().cloned().unwrap_or(one_unit);
                (
                    vec![Line { product_id, price_id, quantity, amount: state.amount, id: None }],
                    true,
                )
            }
        }
    }
}
