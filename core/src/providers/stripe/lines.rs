//! What a Stripe checkout or invoice sells once, and what time it buys.

use serde_json::Value;

use crate::billing::{Item, Line, Period};
use crate::payload::fields::Fields;

/// The one-off lines of a list, in an order that a checkout and its invoice share. A line that does
/// not say what made it is judged by whether its invoice is a subscription's.
pub fn one_off(list: &Value, of_subscription: bool) -> Vec<Line> {
    let listed = list.list("data").iter().filter(|line| is_one_off(line, of_subscription));
    // A negative line is a credit, and sells nothing.
    let mut lines = Vec::from_iter(listed.map(read).filter(|line| line.amount.unwrap_or(0) >= 0));
    lines.sort();
    lines
}

/// The periods of the other lines of a subscription's invoice. The invoice's own dates look back.
pub fn periods(list: &Value, of_subscription: bool) -> Vec<Period> {
    let period = |line: &Value| {
        let Line { price_id, product_id, quantity, .. } = read(line);
        let item = Item {
            price_id: price_id.or(line.id("plan")),
            product_id: product_id.or(line.id("plan.product")),
            quantity,
        };
        let period = Period::new(item, line.time("period.start"), line.time("period.end"))?;
        Some(Period {
            is_proration: is_proration(line),
            is_credit: amount(line, "amount").is_some_and(|amount| amount < 0),
            ..period
        })
    };
    let listed = list.list("data").iter().filter(|line| of_subscription && !is_one_off(line, true));
    let mut periods = Vec::from_iter(listed.filter_map(period));
    periods.sort();
    periods
}

fn is_proration(line: &Value) -> bool {
    let paths = [
        "proration",
        "parent.invoice_item_details.proration",
        "parent.subscription_item_details.proration",
    ];
    paths.iter().any(|path| line.at(path) == true)
}

fn is_one_off(line: &Value, of_subscription: bool) -> bool {
    let is_recurring =
        line.at("price.recurring").is_object() || line["plan"].is_object() || is_proration(line);
    let made_by = line["type"].as_str().or(line.at("parent.type").as_str());
    !is_recurring && made_by.map_or(!of_subscription, |maker| maker.starts_with("invoice"))
}

fn read(line: &Value) -> Line {
    Line {
        product_id: line.id("price.product").or_else(|| line.id("pricing.price_details.product")),
        price_id: line.id("price").or_else(|| line.id("pricing.price_details.price")),
        quantity: line["quantity"].as_i64(),
        amount: amount(line, "amount_total").or_else(|| invoiced_amount(line)),
        id: None,
    }
}

/// An invoice line's `amount` is before discounts, and before the tax that is added on top.
fn invoiced_amount(line: &Value) -> Option<i64> {
    let taxes = line.list("tax_amounts").iter().chain(line.list("taxes"));
    let added = taxes.filter(|tax| tax["inclusive"] == false || tax["tax_behavior"] == "exclusive");
    let discounts = line.list("discount_amounts").iter().filter_map(|one| amount(one, "amount"));
    let parts = added.filter_map(|tax| amount(tax, "amount")).chain(discounts.map(|one| -one));
    Some(parts.fold(amount(line, "amount")?, i64::saturating_add))
}

/// The ledger does not use lines, so an odd one is no reason to hold up its event.
fn amount(object: &Value, field: &str) -> Option<i64> {
    object.amount(field).ok().flatten()
}
