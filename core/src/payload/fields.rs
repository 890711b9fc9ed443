//! Reading fields out of payloads. Anything optional that is missing or odd reads as `None`;
//! money that cannot be read is an error.

use chrono::{DateTime, Datelike, SubsecRound, Timelike};
use serde_json::{Map, Value};

use crate::billing::{Snapshot, State, Timestamp};

/// Ids and types are indexed, and Postgres limits the size of an index entry.
pub const ID_BYTES_MAX: usize = 255;
/// Thousands of these still add up within 64 bits.
const AMOUNT_MAX: u64 = 1_000_000_000_000_000;

/// Trying again cannot help. The text names the field and never quotes its value.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub String);

impl From<serde_json::Error> for Unreadable {
    fn from(error: serde_json::Error) -> Self {
        Self(match error.is_data() {
            true => "the JSON does not have the expected shape".into(),
            false => format!("not JSON: {error}"),
        })
    }
}

pub fn required<T>(value: Option<T>, path: &str) -> Result<T, Unreadable> {
    value.ok_or_else(|| Unreadable(format!("field `{path}` is missing or unreadable")))
}

/// Paths are keys joined by dots. The empty path is the value itself.
pub trait Fields {
    fn at(&self, path: &str) -> &Value;

    fn text(&self, path: &str) -> Option<String> {
        self.at(path).as_str().map(String::from)
    }

    fn flag(&self, path: &str) -> Option<bool> {
        self.at(path).as_bool()
    }

    fn list(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn map(&self, path: &str) -> Map<String, Value> {
        self.at(path).as_object().cloned().unwrap_or_default()
    }

    /// An id, whether given by itself or as an expanded object.
    fn id(&self, path: &str) -> Option<String> {
        match self.at(path) {
            Value::String(id) if !id.is_empty() => Some(id.clone()),
            Value::Number(id) => Some(id.to_string()),
            expanded => expanded["id"].as_str().map(String::from),
        }
    }

    fn currency(&self, path: &str) -> Option<String> {
        self.at(path).as_str().map(str::to_lowercase)
    }

    /// Unix seconds or RFC 3339, cut to the microseconds that Postgres keeps.
    fn time(&self, path: &str) -> Option<Timestamp> {
        let time = match self.at(path) {
            Value::String(text) => DateTime::parse_from_rfc3339(text).ok()?.to_utc(),
            seconds => DateTime::from_timestamp(seconds.as_i64()?, 0)?,
        };
        // Postgres cannot read a fraction of a leap second.
        let time = time.with_nanosecond(time.nanosecond().min(999_999_999))?;
        (1970..9999).contains(&time.year()).then(|| time.trunc_subsecs(6))
    }

    /// Minor units, as a JSON integer.
    fn amount(&self, path: &str) -> Result<Option<i64>, Unreadable> {
        checked_amount(self.at(path), self.at(path).as_i64(), path)
    }

    /// Minor units that cannot be negative.
    fn unsigned_amount(&self, path: &str) -> Result<Option<i64>, Unreadable> {
        match self.amount(path)? {
            Some(..0) => Err(Unreadable(format!("field `{path}` is negative"))),
            amount => Ok(amount),
        }
    }

    /// Minor units, from major units in quotes, such as `"10.5"`. Nothing is ever rounded.
    fn decimal_amount(&self, path: &str, decimals: u16) -> Result<Option<i64>, Unreadable> {
        let minor_units = self.at(path).as_str().and_then(|text| {
            let (whole, part) = text.split_once('.').unwrap_or((text, "0"));
            let (part, width) = (part.trim_end_matches('0'), usize::from(decimals));
            let is_exact =
                part.len() <= width && whole.ends_with(|digit: char| digit.is_ascii_digit());
            format!("{whole}{part:0<width$}").parse().ok().filter(|_| is_exact)
        });
        checked_amount(self.at(path), minor_units, path)
    }

    /// Minor units, as an integer that may be in quotes.
    fn quoted_amount(&self, path: &str) -> Result<Option<i64>, Unreadable> {
        let value = self.at(path);
        checked_amount(value, value.as_i64().or_else(|| value.as_str()?.parse().ok()), path)
    }
}

impl Fields for Value {
    fn at(&self, path: &str) -> &Value {
        path.split_terminator('.').fold(self, |value, key| &value[key])
    }
}

fn checked_amount(
    value: &Value,
    amount: Option<i64>,
    path: &str,
) -> Result<Option<i64>, Unreadable> {
    match amount {
        Some(amount) if amount.unsigned_abs() <= AMOUNT_MAX => Ok(Some(amount)),
        None if value.is_null() => Ok(None),
        _ => Err(Unreadable(format!(
            "field `{path}` is not a whole amount of minor units, up to 10^15"
        ))),
    }
}

/// Much faster than `to_string`, which goes through a formatter.
pub fn compact(object: &Value) -> String {
    serde_json::to_string(object).expect("a value's keys are strings")
}

/// An object's customer, under any of the names that processors give it.
pub fn customer_of(object: &Value) -> Option<String> {
    const PATHS: [&str; 6] = [
        "customer_id",
        "customer",
        "customer.customer_id",
        "customer.customer_code",
        "customer.id",
        "primary_recipient.customer_id",
    ];
    PATHS.iter().find_map(|path| object.id(path))
}

/// A snapshot with only the fields that processors name alike. It books no money.
pub fn plain_snapshot(kind: &str, id: String, as_of: Timestamp, object: &Value) -> Snapshot {
    let first_text = |paths: &[&str]| paths.iter().find_map(|path| object.text(path));
    let mut state = State {
        status: first_text(&["status", "state"]),
        metadata: ["metadata", "custom_data", "notes"]
            .iter()
            .flat_map(|path| object.map(path))
            .collect(),
        customer_id: customer_of(object),
        payment_id: object
            .id("payment_id")
            .or(object.id("disputed_payment.payment_id"))
            .filter(|_| kind != "payment"),
        amount: ["amount", "amount_money.amount", "total_amount"]
            .iter()
            .find_map(|path| object.at(path).as_i64()),
        currency: object.currency("currency").or_else(|| object.currency("amount_money.currency")),
        ..State::default()
    };
    if matches!(kind, "customer" | "product") {
        (state.email, state.name) = (first_text(&["email", "email_address"]), object.text("name"));
    }
    Snapshot {
        kind: kind.into(),
        id,
        as_of,
        created_at: object.time("created_at"),
        state,
        data: compact(object),
        ..Snapshot::default()
    }
}

/// The position of a status on a one-way scale. Statuses in one group rank alike.
pub fn step(status: Option<&str>, scale: &[&[&str]]) -> Option<i64> {
    let status = status?;
    scale.iter().position(|group| group.contains(&status)).map(|position| position as i64)
}
