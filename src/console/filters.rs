//! What the templates may call.

use minijinja::{Environment, State, Value};

use crate::billing::Timestamp;
use crate::books::report::major_units;
use crate::health::durations;
use crate::providers::{self, iso_decimals};

pub fn add_to(environment: &mut Environment) {
    let time = |text: &str| text.parse::<Timestamp>().ok();
    environment
        .add_filter("span", |seconds: Option<f64>| seconds.map_or("–".into(), durations::span));
    environment.add_filter("ago", move |at: &str| time(at).map_or(at.into(), durations::ago));
    environment.add_filter("clock", move |at: &str| {
        time(at).map_or(at.into(), |at| at.format("%F %T UTC").to_string())
    });
    environment.add_filter("json", |value: Value| serde_json::to_string(&value).ok());
    environment.add_filter("money", money);
    environment.add_filter("labelled", labelled);
    environment.add_function("same_page", same_page);
}

/// Such as `75.00 USD`. How many decimals a currency has can depend on the source's processor.
fn money(state: &State, amount: Option<i128>, currency: Option<&str>, source: &str) -> String {
    let Some(amount) = amount else { return String::new() };
    let Some(currency) = currency else { return format!("{amount} minor units") };
    let name = state.lookup("providers").and_then(|providers| providers.get_attr(source).ok());
    let provider = name.and_then(|name| providers::named(name.as_str()?));
    let decimals =
        provider.map_or_else(|| iso_decimals(currency), |provider| provider.decimals(currency));
    format!("{} {}", major_units(Some(amount), decimals), currency.to_uppercase())
}

/// Gives each cell of a rendered row its column's heading, which a phone shows beside it.
fn labelled(cells: &str, headings: Vec<String>) -> Value {
    let mut cells = cells.split("<td");
    let mut row = cells.next().unwrap_or_default().to_owned();
    for (cell, heading) in cells.zip(headings) {
        row += &format!("<td data-label=\"{}\"{cell}", heading.trim_start_matches('#'));
    }
    Value::from_safe_string(row)
}

/// The query of this page's address, with one parameter changed.
fn same_page(state: &State, name: &str, value: Value) -> String {
    let given = state.lookup("parameters").and_then(|given| serde_json::to_value(given).ok());
    let given: Vec<(String, String)> =
        given.and_then(|given| serde_json::from_value(given).ok()).unwrap_or_default();
    // A page of events is named by one of its two ends.
    let is_end = |name: &str| matches!(name, "before" | "after");
    let kept = given.iter().filter(|(key, _)| key != name && !(is_end(key) && is_end(name)));
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    format!("?{}", query.extend_pairs(kept).append_pair(name, &value.to_string()).finish())
}
