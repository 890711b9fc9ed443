//! What the APIs of several processors share.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::api::Listing;
use crate::billing::{Kind, Line, Snapshot, State, Timestamp};
use crate::http::api_client::{ApiClient, ApiError, ApiRequest, Dated};
use crate::payload::fields::{Fields, compact};
use crate::signature::Options;

/// Before a kind, it names the listing of only its recent objects.
pub const RECENT_PREFIX: &str = "recent ";

/// The listings of these kinds for a sweep. Payments and refunds are too many to list whole each time.
pub fn with_recent_money(kinds: &[&str]) -> Vec<Listing> {
    let listing = |&kind: &&str| match kind {
        "payment" | "refund" => format!("{RECENT_PREFIX}{kind}"),
        _ => kind.into(),
    };
    kinds.iter().map(listing).collect()
}

/// An object that does not say what kind it is, as it is stored in a `fetched` event.
pub fn labelled(kind: &str, id: Option<String>, data: Value) -> Value {
    json!({"kind": kind, "id": id, "data": data})
}

/// An error that came with the status 200 must not pass for the object that was asked for.
pub fn asked_for<'a>(
    request: &ApiRequest,
    id: &str,
    found: &'a Value,
) -> Result<&'a Value, ApiError> {
    match found.id("id").as_deref() == Some(id) {
        true => Ok(found),
        false => Err(request.failed("the reply is not the object that was asked for")),
    }
}

/// What a fetch gives if the API cannot tell an order's lines, so that they are not asked for again.
pub fn no_lines(lines_id: &str) -> Dated<Value> {
    let value = labelled(Kind::lines().as_str(), Some(lines_id.into()), Value::Null);
    let now = chrono::Utc::now();
    Dated { value, as_of: now, read_by: now }
}

/// An order's lines, as an object of their own. With `None` it tells nothing.
pub fn lines_snapshot(id: String, as_of: Timestamp, lines: Option<Vec<Line>>) -> Snapshot {
    let (more_lines, lines) = (lines.is_none(), lines.unwrap_or_default());
    let data = compact(&json!({"id": id, "lines": lines}));
    let state = State { lines, more_lines, ..State::default() };
    Snapshot { kind: Kind::lines(), id, as_of, state, data, ..Snapshot::default() }
}

/// The `Authorization` header for a client id and its secret. The key may hold both, with a colon between.
pub fn basic_authorization(client: &ApiClient, options: &Options) -> String {
    let pair = match options.get("client_id") {
        Some(id) => format!("{id}:{}", client.key()),
        None => client.key().into(),
    };
    format!("Basic {}", STANDARD.encode(pair))
}
