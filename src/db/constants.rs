//! What both Rust and SQL must know. It is written in Rust, and installed as functions.

use serde_json::{Value, json};

use crate::billing::message::{ANNOUNCEMENTS, Message};
use crate::billing::{FORMAT, Key, Kind, State};
use crate::providers::PROVIDERS;

pub fn functions() -> String {
    let list = |words: &[&str]| format!("'{{{}}}'::text[]", words.join(","));
    let payment_urls =
        PROVIDERS.iter().filter_map(|(name, provider)| Some((*name, provider.payment_url()?)));
    let stores = Vec::from_iter(
        PROVIDERS.iter().filter(|(_, provider)| provider.is_app_store()).map(|(name, _)| *name),
    );
    let functions = [
        ("app_stores() RETURNS text[]", list(&stores)),
        ("current_format() RETURNS integer", FORMAT.to_string()),
        ("personal_fields() RETURNS text[]", list(&State::PERSONAL_FIELDS)),
        ("kinds_of_sale() RETURNS text[]", list(&Kind::SALES.each_ref().map(Kind::as_str))),
        ("announcement_types() RETURNS text[]", list(&ANNOUNCEMENTS)),
        (
            "payment_url_paths() RETURNS jsonb",
            format!("'{}'::jsonb", Value::from_iter(payment_urls)),
        ),
        ("blank_message() RETURNS jsonb", format!("'{}'::jsonb", json!(Message::blank()))),
        ("lines_id(order_id text) RETURNS text", format!("order_id || '{}'", Key::LINES_SUFFIX)),
    ];
    String::from_iter(functions.map(|(signature, value)| {
        format!("CREATE OR REPLACE FUNCTION tallyhook.{signature} LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN {value};\n")
    }))
}
