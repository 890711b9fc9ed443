//! Reads a few values out of a body in one pass, since this stands before every acknowledgement.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// The string or number at each dotted path, or null. Fails only if `json` is not JSON.
pub fn extract_fields<const N: usize>(
    json: &str,
    paths: [&str; N],
) -> serde_json::Result<[Value; N]> {
    let (mut found, mut parser) =
        ([const { Value::Null }; N], serde_json::Deserializer::from_str(json));
    Extractor { paths: paths.map(Some), found: &mut found }.deserialize(&mut parser)?;
    parser.end().map(|()| found)
}

struct Extractor<'a, const N: usize> {
    /// What is left of each path that leads through this value.
    paths: [Option<&'a str>; N],
    found: &'a mut [Value; N],
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<const N: usize> Extractor<'_, N> {
    fn keep<E>(self, value: impl Into<Value>) -> Result<(), E> {
        if let Some(at) = self.paths.iter().position(|rest| *rest == Some("")) {
            self.found[at] = value.into();
        }
        Ok(())
    }
}

impl<'de, const N: usize> DeserializeSeed<'de> for Extractor<'_, N> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        match self.paths.iter().any(Option::is_some) {
            true => parser.deserialize_any(self),
            false => parser.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de, const N: usize> Visitor<'de> for Extractor<'_, N> {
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
            map.next_value_seed(Extractor { paths, found: self.found })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<(), A::Error> {
        IgnoredAny.visit_seq(list).map(drop)
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.keep(text)
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.keep(number)
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.keep(number)
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.keep(number)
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
        assert_eq!(json!(found), json!(["a", 2, null, null, null]));
        assert!(extract_fields(r#"{"id": 1, "skipped": [}"#, ["id"]).is_err());
        assert!(extract_fields(r#"{"id": 1} {}"#, ["id"]).is_err());
    }
}
