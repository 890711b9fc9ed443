//! Where an app store's customer's purchases have gone. These are among that customer's facts, and a stored format.

use super::{Facts, Timestamp, digest};

const TRANSFER: &str = "transfer:";
const ALIAS: &str = "alias:";

/// All that was bought at a store before `at` passes to another customer.
pub struct Move<'a> {
    pub to: &'a str,
    /// Empty for all stores.
    pub store: &'a str,
    pub at: Timestamp,
}

impl<'a> Move<'a> {
    pub fn note(&self, facts: &mut Facts, event_id: &str) {
        let name = format!(
            "{TRANSFER}{}:{}:{}",
            &digest(event_id)[..8],
            self.store.replace(':', ""),
            self.to
        );
        facts.note(name, [self.at.timestamp(), self.at.timestamp_subsec_millis().into()]);
    }

    /// The first one that takes what the customer had at this store and time.
    pub fn after(facts: &'a Facts, store: &str, time: Timestamp) -> Option<Self> {
        let read = |(name, [seconds, millis]): (&'a str, [i64; 2])| {
            let (store, to) = name.split_once(':')?.1.split_once(':')?;
            Some(Self { to, store, at: Timestamp::from_timestamp_millis(seconds * 1000 + millis)? })
        };
        facts
            .under(TRANSFER)
            .filter_map(read)
            .filter(|one| one.at > time && [store, ""].contains(&one.store))
            .min_by_key(|one| one.at)
    }

    /// Notes that the customer has always been this other one.
    pub fn note_alias(facts: &mut Facts, of: &str, names_a_user: bool) {
        facts.note(format!("{ALIAS}{of}"), [names_a_user.into()]);
    }

    pub fn alias(facts: &Facts) -> Option<&str> {
        facts.under::<1>(ALIAS).max_by_key(|(_, names_a_user)| *names_a_user).map(|(of, _)| of)
    }
}
