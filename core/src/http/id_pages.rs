//! Lists that come as `{"data": […]}` and continue after the id of their last item, as those of
//! several processors do.

use super::api_client::escaped;
use crate::payload::fields::required;
use crate::payload::{Unreadable, extract_fields};

/// Why a page can be taken neither for the last of its list nor for one before it.
pub const EMPTY_WITH_MORE: &str = "the page is empty, and says that more follows";
pub const END_UNSTATED: &str = "the page does not say whether more follows";

pub struct IdPages {
    /// The query parameter that takes the id to continue after.
    pub after_parameter: &'static str,
    /// The path of an item's id.
    pub id_path: &'static str,
    /// The path of the flag that says whether another page follows.
    pub has_more: &'static str,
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
        let [items, has_more] = extract_fields(json, ["data", self.has_more])?;
        let items = items.elements().ok_or(Unreadable("the reply has no list `data`".into()))?;
        let last = match (has_more.scalar().as_bool(), items.last()) {
            (Some(true), Some(last)) => last,
            (Some(true), None) => return Err(Unreadable(EMPTY_WITH_MORE.into())),
            (None, Some(_)) => return Err(Unreadable(END_UNSTATED.into())),
            (Some(false), _) | (None, None) => return Ok((items, None)),
        };
        let [id] = extract_fields(last, [self.id_path])?;
        let next = required(id.scalar().as_str(), self.id_path)?.into();
        Ok((items, Some(next)))
    }
}
