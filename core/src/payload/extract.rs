//! Finds a few values in a body in one pass, and parses no others. It stands before every
//! acknowledgement, and a signature may be over a value's text as it came.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// A value's text, if it is there.
#[derive(Clone, Copy)]
pub struct Raw<'a>(pub Option<&'a str>);

impl<'a> Raw<'a> {
    pub fn is_nested(self) -> bool {
        self.0.is_some_and(|text| text.starts_with(['{', '[']))
    }

    /// Null unless the value is a string, a number or a boolean.
    pub fn scalar(self) -> Value {
        let text = self.0.filter(|_| !self.is_nested());
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// `None` unless the value is a list.
    pub fn elements(self) -> Option<Vec<&'a str>> {
        let elements: Vec<&RawValue> = serde_json::from_str(self.0?).ok()?;
        Some(elements.into_iter().map(RawValue::get).collect())
    }
}

/// The value at each dotted path, of which none leads through another. Fails only if `json` is not JSON.
pub fn extract_fields<'a, const N: usize>(
    json: &'a str,
    paths: [&str; N],
) -> serde_json::Result<[Raw<'a>; N]> {
    let (mut found, mut parser) = ([Raw(None); N], serde_json::Deserializer::from_str(json));
    Extractor { paths: paths.map(Some), found: &mut found }.deserialize(&mut parser)?;
    parser.end().map(|()| found)
}

struct Extractor<'a, 'de, const N: usize> {
    /// What is left of each path that leads through this value.
    paths: [Option<&'a str>; N],
    found: &'a mut [Raw<'de>; N],
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de, const N: usize> DeserializeSeed<'de> for Extractor<'_, 'de, N> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        if let Some(at) = self.paths.iter().position(|rest| *rest == Some("")) {
            self.found[at] = Raw(Some(<&RawValue>::deserialize(parser)?.get()));
            return Ok(());
        }
        match self.paths.iter().any(Option::is_some) {
            true => parser.deserialize_any(self),
            false => parser.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de, const N: usize> Visitor<'de> for Extractor<'_, 'de, N> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Name(key)) = map.next_key()? {
            let paths = self.paths.map(|path| {
                let rest = path?.strip_prefix(&*key)?;
                if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
            });
            // Of a repeated key only the last counts, as it does when the event is read in full.
            let reached = paths.iter().zip(&mut *self.found).filter(|(path, _)| path.is_some());
            reached.for_each(|(_, found)| *found = Raw(None));
            map.next_value_seed(Extractor { paths, found: self.found })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<(), A::Error> {
        IgnoredAny.visit_seq(list).map(drop)
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_whole_paths_match_whatever_shape_is_on_the_way() {
        let json = r#"{"i": 0, "\u0069d": "a", "b": {"id": 2, "idx": 3}, "c": [{"id": 4}], "d": "x", "e": {"id": {}}}"#;
        let found = extract_fields(json, ["id", "b.id", "c.id", "d.id", "e.id"]).unwrap();
        assert_eq!(json!(found.map(Raw::scalar)), json!(["a", 2, null, null, null]));
        let [repeated] = extract_fields(r#"{"a": {"id": 1}, "a": {}}"#, ["a.id"]).unwrap();
        assert_eq!(repeated.0, None);
        assert!(extract_fields(r#"{"id": 1, "skipped": [}"#, ["id"]).is_err());
        assert!(extract_fields(r#"{"id": 1} {}"#, ["id"]).is_err());
    }
}
