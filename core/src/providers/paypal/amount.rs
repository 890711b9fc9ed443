//! PayPal's amounts, which are decimal text in major units.

use serde_json::Value;

use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::providers::provider::iso_decimals;

/// In minor units, with no sign, since PayPal's signs vary. The first API version has other names.
pub fn read(holder: &Value, path: &str) -> Result<Option<(i64, String)>, Unreadable> {
    let money = holder.at(path);
    let Some(field) = ["value", "total"].into_iter().find(|field| !money[field].is_null()) else {
        return Ok(None);
    };
    let currency = money.currency("currency_code").or(money.currency("currency"));
    let currency = required(currency, &format!("{path}.currency_code"))?;
    let amount = holder.decimal_amount(&format!("{path}.{field}"), iso_decimals(&currency))?;
    Ok(amount.map(|amount| (amount.abs(), currency)))
}
