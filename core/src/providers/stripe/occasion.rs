//! Where a Stripe object was found, which decides how some of its fields are read.

use crate::billing::Timestamp;

pub struct Occasion<'a> {
    /// Empty unless the object is what an event is about.
    pub event_type: &'a str,
    /// `None` for a fetch, which shows old data in our own version.
    pub api_version: Option<&'a str>,
    pub as_of: Timestamp,
}
