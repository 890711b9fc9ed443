//! Lists that come as `{"data": […]}` and continue after the id of their last item, as those of
//! several processors do.

use serde_json::Value;

use super::api_client::escaped;
use crate::payload::fields::{Shallow, required};
use crate::payload::{Unreadable, extract_fields};

pub struct IdPages {
    /// The query parameter that takes the id to continue after.
    pub after_parameter: &'static str,
    /// The path of an item's id.
    pub id_path: &'static str,
    /// Reads whether a page says that another follows.
    pub has_more: fn(&Shallow) -> bool,
}

impl IdPages {
    /// `listing` is a path that already has a query.
    pub fn path(&self, listing: &str, after: Option<&str>) -> String {
        match after.and_then(escaped) {
            Some(after) => format!("{listing}&{}={after}", self.after_parameter),
            None => listing.into(),
        }
    }

    /// The text of each item, and the id after which the next page begins.
    pub fn read<'a>(&self, json: &'a str) -> Result<(Vec<&'a str>, Option<String>), Unreadable> {
        let page = Shallow::parse(json)?;
        let items: Vec<&str> = page.elements("data")?.into_iter().map(|item| item.get()).collect();
        let Some(last) = items.last().filter(|_| (self.has_more)(&page)) else {
            return Ok((items, None));
        };
        let [id] = extract_fields(last, [self.id_path])?;
        let next = required(Value::as_str(&id), self.id_path)?.into();
        Ok((items, Some(next)))
    }
}
