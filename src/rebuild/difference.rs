//! What a rebuild found to be wrong with a row.

use serde_json::{Map, Value, json};

use crate::billing::{Key, Object};

/// A row that was wrong or missing.
pub struct Difference {
    pub key: Key,
    /// The fields that differ, each with its old and its new value.
    pub fields: Map<String, Value>,
    pub missing: bool,
}

impl Difference {
    /// `None` if users could not tell the two apart.
    pub fn between(before: Option<&Object>, after: &Object) -> Option<Self> {
        let fields = |row: &Object| {
            let Value::Object(mut fields) = json!(row.state) else {
                unreachable!("a state is a map")
            };
            fields.extend([
                ("as_of".into(), json!(row.as_of)),
                ("ambiguous".into(), json!(row.ambiguous)),
            ]);
            fields
        };
        let mut difference =
            Self { key: after.key.clone(), fields: Map::new(), missing: before.is_none() };
        let Some(before) = before else { return Some(difference) };
        if (&before.state, before.as_of, before.ambiguous)
            == (&after.state, after.as_of, after.ambiguous)
        {
            return None;
        }
        let (old, new) = (fields(before), fields(after));
        let differing =
            old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name));
        difference.fields =
            differing.map(|name| (name.clone(), json!([old.get(name), new.get(name)]))).collect();
        Some(difference)
    }
}
