//! Turns a request body into JSON that both Postgres and serde_json accept.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

/// serde_json stops at 128 levels, and a message adds a few of its own.
pub const DEPTH_MAX: usize = 100;
/// Far inside what Postgres's `numeric` holds, for both the digits and the exponent.
const NUMBER_SIZE_MAX: usize = 400;

#[derive(Debug, PartialEq)]
pub struct Cleaned<'a> {
    pub text: Cow<'a, str>,
    pub too_deep: bool,
    /// About how many bytes it takes once it is parsed.
    pub weight: usize,
}

/// What `serde_json::Value` takes for an object that has a key, and for each further member or element.
const OBJECT_WEIGHT: usize = 640;
const VALUE_WEIGHT: usize = 96;

/// At least `Cleaned::weight`, and far quicker to find, since it does not skip strings.
pub fn rough_weight(json: &str) -> usize {
    let count = |wanted| memchr::memchr_iter(wanted, json.as_bytes()).count();
    (count(b'{') * OBJECT_WEIGHT) + (count(b',') + count(b'[')) * VALUE_WEIGHT
}

/// The same for an object that has been parsed, with its text.
pub fn weight_of(object: &Map<String, Value>) -> usize {
    fn of(value: &Value) -> usize {
        VALUE_WEIGHT
            + match value {
                Value::Object(object) => OBJECT_WEIGHT + weight_of(object),
                Value::Array(list) => list.iter().map(of).sum(),
                other => other.as_str().map_or(0, str::len),
            }
    }
    object.iter().map(|(key, value)| key.len() + of(value)).sum()
}

/// The same JSON with every list empty.
pub fn without_lists(json: &str) -> String {
    let (bytes, mut kept) = (json.as_bytes(), String::new());
    let (mut at, mut copied, mut depth) = (0, 0, 0);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => at = skip_string(bytes, at + 1, drop),
            b'[' => {
                if depth == 0 {
                    kept.push_str(&json[copied..=at]);
                }
                depth += 1;
            }
            b']' if depth > 0 => (depth, copied) = (depth - 1, at),
            _ => {}
        }
        at += 1;
    }
    kept + &json[copied..]
}

/// Replaces invalid UTF-8, `\u0000` and lone surrogates with U+FFFD, quotes numbers that are out
/// of range, and drops a byte-order mark. An ordinary body comes back unchanged.
pub fn clean(body: &[u8]) -> serde_json::Result<Cleaned<'_>> {
    let cleaned = repair(body);
    serde_json::from_str::<IgnoredAny>(&cleaned.text)?;
    Ok(cleaned)
}

/// The same, for a caller that is about to parse all of it. What is not JSON stays so.
pub fn repair(body: &[u8]) -> Cleaned<'_> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let text = match str::from_utf8(body) {
        Ok(text) => Cow::Borrowed(text),
        Err(_) => String::from_utf8_lossy(body),
    };

    let bytes = text.as_bytes();
    let (mut repaired, mut copied) = (String::new(), 0);
    let mut replace = |start: usize, end: usize, with: &str| {
        repaired.push_str(&text[copied..start]);
        repaired.push_str(with);
        copied = end;
    };
    let (mut at, mut depth, mut too_deep, mut weight) = (0, 0isize, false, 0);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => at = skip_string(bytes, at + 1, |bad| replace(bad, bad + 6, "\\ufffd")),
            b',' => weight += VALUE_WEIGHT,
            bracket @ (b'[' | b'{') => {
                weight += if bracket == b'{' { OBJECT_WEIGHT } else { VALUE_WEIGHT };
                depth += 1;
                too_deep |= depth > DEPTH_MAX as isize;
            }
            b']' | b'}' => depth -= 1,
            b'-' | b'0'..=b'9' => {
                let numeric =
                    |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
                let end = at + bytes[at..].iter().take_while(numeric).count();
                let number = &text[at..end];
                let is_value = || !text[end..].trim_start().starts_with(':');
                if !in_range(number)
                    && is_value()
                    && serde_json::from_str::<IgnoredAny>(number).is_ok()
                {
                    replace(at, end, &format!("\"{number}\""));
                }
                at = end - 1;
            }
            b' ' => at += bytes[at + 1..].iter().take_while(|byte| **byte == b' ').count(),
            _ => {}
        }
        at += 1;
    }
    let text = if copied == 0 { text } else { Cow::Owned(repaired + &text[copied..]) };
    Cleaned { text, too_deep, weight }
}

/// Returns the index of a string's closing quote, reporting each unusable `\u` escape.
fn skip_string(bytes: &[u8], mut at: usize, mut unusable: impl FnMut(usize)) -> usize {
    let escape = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        let mut code = [0; 2];
        hex::decode_to_slice(digits, &mut code).ok().map(|()| u16::from_be_bytes(code))
    };
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => return at,
            b'\\' => match escape(at) {
                Some(0xD800..=0xDBFF) if matches!(escape(at + 6), Some(0xDC00..=0xDFFF)) => {
                    at += 12
                }
                Some(0 | 0xD800..=0xDFFF) => {
                    unusable(at);
                    at += 6;
                }
                _ => at += 2,
            },
            _ => at += 1,
        }
    }
    at
}

fn in_range(number: &str) -> bool {
    let exponent = number.split_once(['e', 'E']).map(|(_, exponent)| exponent.parse::<isize>());
    match exponent {
        None if number.len() < 20 => true,
        Some(Err(_)) => false,
        Some(Ok(exponent)) if exponent.unsigned_abs() > NUMBER_SIZE_MAX => false,
        _ => number.len() <= NUMBER_SIZE_MAX && serde_json::from_str::<f64>(number).is_ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_stored_is_changed() {
        for (body, expected) in [
            (r#"{"a": "\ud83d\ude00 \\u0000 é", "n": [-1.5e3, 1e300]}"#, None),
            (r#"["a\u0000b"]"#, Some(r#"["a\ufffdb"]"#)),
            (r#"{"\ud800":"\udc00\ud800\u0041"}"#, Some(r#"{"\ufffd":"\ufffd\ufffd\u0041"}"#)),
            ("[1e400, -1E-99999, 0e131072]", Some(r#"["1e400", "-1E-99999", "0e131072"]"#)),
            ("\u{feff}{}", Some("{}")),
        ] {
            assert_eq!(clean(body.as_bytes()).unwrap().text, expected.unwrap_or(body));
        }
        assert_eq!(clean(b"[\"\xff\"]").unwrap().text, "[\"\u{fffd}\"]");
    }

    #[test]
    fn what_is_not_json_is_not_made_json() {
        for body in ["[1e]", "[1e4e4]", "[-e999]", "{1e400: 1}", r#"["\u+000"]"#, r#"["\"#, "]]"] {
            assert!(clean(body.as_bytes()).is_err(), "{body}");
        }
    }

    #[test]
    fn only_what_is_outside_strings_has_weight_or_is_a_list() {
        let json = r#"{"a": [{"b": [1, 2]}, "]"], "c": "[{,", "d": {"e": []}}"#;
        assert_eq!(without_lists(json), r#"{"a": [], "c": "[{,", "d": {"e": []}}"#);
        assert_eq!(repair(json.as_bytes()).weight, 3 * OBJECT_WEIGHT + 7 * VALUE_WEIGHT);
    }

    #[test]
    fn nesting_is_limited_exactly() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(!clean(nested(DEPTH_MAX).as_bytes()).unwrap().too_deep);
        assert!(clean(nested(DEPTH_MAX + 1).as_bytes()).unwrap().too_deep);
        assert!(clean(nested(200_000).as_bytes()).unwrap().too_deep);
    }
}
