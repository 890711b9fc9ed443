//! What the templates may call.

use chrono::Utc;
use minijinja::{Environment, HtmlEscape, State, Value};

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
    environment.add_filter("grouped", grouped);
    environment.add_filter("interval", interval);
    environment.add_filter("prose", prose);
    environment.add_test("past", move |at: &str| time(at).is_some_and(|at| at < Utc::now()));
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
    format!("{} {}", grouped(&major_units(Some(amount), decimals)), currency.to_uppercase())
}

/// A number with commas between its thousands.
fn grouped(number: &str) -> String {
    let mut grouped = number.to_owned();
    let digits = number.split('.').next().unwrap_or_default().trim_start_matches('-');
    if digits.bytes().all(|byte| byte.is_ascii_digit()) {
        let end = number.find('.').unwrap_or(number.len());
        (3..digits.len()).step_by(3).for_each(|from_end| grouped.insert(end - from_end, ','));
    }
    grouped
}

/// Postgres's `1 mon 00:10:00` as `1 month 10 minutes`.
fn interval(text: &str) -> String {
    let words = text.split(' ').flat_map(|word| match word.contains(':') {
        false => vec![word.replace("mon", "month")],
        true => (word.split(':').zip(["hour", "minute", "second"]))
            .filter_map(|(count, unit)| {
                Some((count.parse::<f64>().ok().filter(|count| *count != 0.0)?, unit))
            })
            .map(|(count, unit)| format!("{count} {unit}{}", if count == 1.0 { "" } else { "s" }))
            .collect(),
    });
    Some(Vec::from_iter(words).join(" ")).filter(|text| !text.is_empty()).unwrap_or("none".into())
}

/// Text in which backticks mark code.
fn prose(text: &str) -> Value {
    if text.matches('`').count() % 2 == 1 {
        return text.into();
    }
    let parts = text.split('`').map(HtmlEscape).enumerate();
    Value::from_safe_string(
        parts
            .map(
                |(index, part)| {
                    if index % 2 == 1 { format!("<code>{part}</code>") } else { part.to_string() }
                },
            )
            .collect(),
    )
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
