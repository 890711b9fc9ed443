//! What Paddle's transactions, adjustments and payouts do to the seller's balance.
//!
//! Paddle is the merchant of record, so the seller gets neither the fee nor the tax. The ledger does
//! not use these figures, so one that cannot be read is unknown, and holds up no event.

use serde_json::Value;

use crate::billing::{BalanceEntry, Category, State, Timestamp};
use crate::payload::fields::Fields;

/// One of Paddle's objects of totals, which are all in one currency.
struct Totals<'a>(&'a Value);

impl Totals<'_> {
    fn get(&self, path: &str) -> Option<i64> {
        self.0.quoted_amount(path).ok().flatten().map(i64::abs)
    }

    /// The earnings are what is paid out, so the tax takes any rounding and any credit's share.
    fn tax(&self, gross: i64) -> Option<i64> {
        let earnings = self.0.quoted_amount("earnings").ok().flatten();
        let rest = self.get("fee").zip(earnings).map(|(fee, net)| gross - fee - net);
        rest.filter(|rest| *rest >= 0).or(self.get("grand_total_tax")).or(self.get("tax"))
    }
}

/// Until a transaction is `completed`, it has no fee, and is in the buyer's currency.
pub fn of_transaction(
    transaction: &Value,
    payment: &State,
    captured_at: Option<Timestamp>,
) -> Vec<BalanceEntry> {
    let at = captured_at.or(transaction.time("billed_at")).or(transaction.time("created_at"));
    let details = &transaction["details"];
    let entry = |entry: BalanceEntry| {
        let (entry, totals) = in_payout_currency(entry, details, "grand_total");
        let exchange_rate = (totals.0["exchange_rate"].as_str())
            .filter(|_| payment.currency.as_ref() != Some(&entry.currency))
            .and_then(|rate| rate.parse().ok())
            .filter(|rate: &f64| rate.is_normal())
            .map(|rate| rate.to_string());
        let (fee, tax) = (totals.get("fee"), totals.tax(entry.gross));
        BalanceEntry { fee, tax, at, exchange_rate, ..entry }
    };
    payment.balance_from_money().into_iter().map(entry).collect()
}

pub fn of_adjustment(adjustment: &Value, state: &State) -> Vec<BalanceEntry> {
    let entry = |entry: BalanceEntry| {
        let sign = entry.gross.signum();
        let (entry, totals) = in_payout_currency(entry, adjustment, "total");
        // Paddle does not say whether `fee` contains the part that it keeps. It cannot if it is smaller.
        let retained = totals.get("retained_fee").unwrap_or(0);
        let returned =
            totals.get("fee").map(|fee| if fee < retained { fee } else { fee - retained });
        let penalty = totals.get("chargeback_fee.amount").filter(|_| sign < 0).unwrap_or(0);
        BalanceEntry {
            fee: returned.map(|returned| sign * returned + penalty),
            tax: totals.get("tax").map(|tax| sign * tax),
            r#type: adjustment.text("action"),
            ..entry
        }
    };
    state.balance_from_money().into_iter().map(entry).collect()
}

/// Converts an entry if `holder` has payout totals, and returns the totals that it is then in.
fn in_payout_currency<'a>(
    entry: BalanceEntry,
    holder: &'a Value,
    total: &str,
) -> (BalanceEntry, Totals<'a>) {
    let totals = Totals(&holder["payout_totals"]);
    match totals.get(total).or(totals.get("total")).zip(totals.0.currency("currency_code")) {
        Some((gross, currency)) => {
            (BalanceEntry { gross: entry.gross.signum() * gross, currency, ..entry }, totals)
        }
        None => (entry, Totals(&holder["totals"])),
    }
}

/// A payout has no date of its own, so its entry has that of the event that called it paid.
pub fn payout(payout: &Value, common: State) -> State {
    let (amount, currency) = (Totals(payout).get("amount"), payout.currency("currency_code"));
    let paid = amount.zip(currency.clone()).filter(|_| payout["status"] == "paid");
    let entry = |(amount, currency): (i64, String)| BalanceEntry {
        fee: Some(0),
        tax: Some(0),
        ..BalanceEntry::new(Category::Payout, -amount, currency, None)
    };
    State { amount, currency, balance: Vec::from_iter(paid.map(entry)), ..common }
}
