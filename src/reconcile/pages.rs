//! Checks that the pages of a list lead to its end.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::http::api_client::ApiError;
use crate::providers::Page;

/// What one reading of one list has been given so far.
pub struct Pages {
    list: String,
    allows_empty: bool,
    seen: HashSet<u64>,
}

impl Pages {
    /// Some lists are read by periods, or filtered after paging, and so have empty pages in the middle.
    pub fn of(list: &str, allows_empty: bool) -> Self {
        let list = format!("the list {}", list.split('?').next().unwrap_or_default());
        Self { list, allows_empty, seen: HashSet::new() }
    }

    /// `identify` tells one item from another.
    pub fn check<T, I: Hash>(
        &mut self,
        page: Page<T>,
        identify: impl Fn(&T) -> I,
    ) -> Result<Page<T>, ApiError> {
        let Some(next) = &page.next else { return Ok(page) };
        let is_empty = page.items.is_empty() && page.skipped.is_empty();
        let cause = if is_empty && !self.allows_empty {
            "an empty page says that more follow"
        } else if !self.is_new(next) {
            "it gives the same cursor twice, and so would never end"
        } else if !page.items.is_empty()
            && !self.is_new(Vec::from_iter(page.items.iter().map(identify)))
        {
            "it gives the same page twice, and so would never end"
        } else {
            return Ok(page);
        };
        Err(ApiError::Failed { request: self.list.clone(), cause: cause.into() })
    }

    fn is_new(&mut self, value: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        self.seen.insert(hasher.finish())
    }
}
