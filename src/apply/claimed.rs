//! A claimed event, read in full.

use crate::billing::{Identity, Key, State, Timestamp, group_key};
use crate::config::{Config, Source};
use crate::db::locks::lock_key;
use crate::erasure::Scrub;
use crate::payload::Unreadable;
use crate::providers::{PAYMENT_REFERENCE, ParsedEvent};
use crate::state::events::Event;
use crate::state::links::Links;
use crate::state::load::Loaded;

pub struct Claimed<'a> {
    pub event: &'a Event,
    pub source: &'a Source,
    pub parsed: ParsedEvent<'a>,
    /// Its own object is an erased customer's, and not only another that it describes.
    subject_erased: bool,
}

impl<'a> Claimed<'a> {
    /// An event with no effect but its own record.
    pub fn unread(config: &'a Config, event: &'a Event) -> Self {
        let source = &config.sources[&event.source];
        Self { event, source, parsed: source.reader.empty(), subject_erased: false }
    }

    pub fn read(config: &'a Config, event: &'a Event) -> Result<Self, Unreadable> {
        let mut claimed = Self::unread(config, event);
        if !event.done {
            let gone =
                || Unreadable(event.last_error.clone().unwrap_or("the payload is gone".into()));
            let payload = event.payload.as_deref().ok_or_else(gone)?;
            claimed.parsed = claimed.source.reader.read(event.label(), payload)?;
        }
        Ok(claimed)
    }

    /// Whether it is about to take effect as a live event.
    pub fn is_live(&self) -> bool {
        self.parsed.livemode && !self.parsed.other_mode && !self.event.done
    }

    /// The objects that it describes.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.parsed.content.snapshots.iter().map(|one| self.parsed.key(&one.kind, &one.id))
    }

    /// The payments under which its snapshots book their money.
    pub fn group_keys(&self) -> impl Iterator<Item = Key> {
        self.keys()
            .zip(&self.parsed.content.snapshots)
            .filter_map(|(key, one)| group_key(&key, &one.state))
    }

    fn subject(&self) -> Option<Identity<'_>> {
        self.event.object_id.as_deref().map(|id| self.parsed.subject(id))
    }

    pub fn mentioned(&self) -> impl Iterator<Item = Identity<'_>> {
        self.parsed.mentioned().chain(self.subject())
    }

    /// How timelines and erasure are to find it. `row` is its object's stored state, if it has one.
    pub fn links(&self, row: Option<&State>) -> Links<'_> {
        let mut parents: Vec<Identity> = self.parsed.parents().collect();
        let customer_id =
            parents.iter().find(|parent| parent.is_customer()).map(|customer| customer.id);
        parents.sort_unstable();
        parents.dedup();
        let has_aliases = parents.iter().filter(|parent| parent.is_customer()).count() > 1;
        parents.retain(|parent| match parent.is_customer() {
            true => has_aliases,
            false => row.is_none_or(|row| row.parents().all(|stored| stored != *parent)),
        });
        // The others of an object with a customer are found through that customer or their own events.
        let others = self.parsed.objects().skip(1).filter(|other| !parents.contains(other));
        let described = others
            .filter(|_| customer_id.is_none())
            .chain(self.parsed.listed_customers())
            .collect();
        Links {
            event_row: self.event.id,
            source: &self.source.name,
            object_kind: self.subject().map_or("", |subject| subject.kind),
            customer_id: customer_id
                .or(self.subject().filter(Identity::is_customer).map(|own| own.id)),
            described,
            parents,
        }
    }

    /// It is about a customer's own record, and not about something that they bought.
    pub fn is_about_customer(&self) -> bool {
        self.subject().is_some_and(|subject| subject.is_customer())
    }

    /// The id that it shares with its twin, should it have one.
    pub fn twin_id(&self) -> Option<&str> {
        let twin = self.parsed.content.twin.as_ref()?;
        Some(twin.event_id.as_deref().unwrap_or(&self.event.event_id))
    }

    /// Whether the event sweep will bring its twin if no webhook does. `since` is given if
    /// the source has a key, which reads only one mode.
    pub fn twin_will_come(&self, since: Option<Timestamp>) -> bool {
        self.parsed.content.twin.as_ref().is_some_and(|twin| twin.is_listed)
            && since.is_some_and(|since| since <= self.event.occurred_at)
            && self.parsed.livemode == self.source.reader.default_livemode
    }

    /// A payment shares a lock with its refunds and disputes.
    pub fn lock_keys(&self) -> Vec<i32> {
        let key = |id: &str| lock_key(&self.source.name, id);
        let payments = self.group_keys().map(|payment| key(&payment.id));
        let mut keys: Vec<i32> = self.parsed.object_ids().map(key).chain(payments).collect();
        // Twins that are about an object already share its lock.
        keys.extend(self.twin_id().filter(|_| keys.is_empty()).map(key));
        keys
    }

    pub fn note_erasure(&mut self, loaded: &Loaded) {
        let is_erased = |object: Identity| loaded.is_erased(&self.source.name, object);
        let first = self.parsed.objects().take(1);
        let subject_erased =
            first.chain(self.subject()).chain(self.parsed.parents()).any(is_erased);
        self.subject_erased = subject_erased;
        self.parsed.erase_if(is_erased);
    }

    fn erased_objects(&self) -> Vec<Identity<'_>> {
        if self.source.provider().is_app_store() {
            return Vec::new();
        } else if !self.subject_erased {
            return self.parsed.objects().skip(1).collect();
        }
        let references = self.parsed.parents().filter(|parent| parent.kind == PAYMENT_REFERENCE);
        self.parsed.objects().chain(self.subject()).chain(references).collect()
    }

    /// What to scrub, if it is about somebody who was erased.
    pub fn scrub(&self, spared: bool) -> Option<Scrub<'_>> {
        self.parsed.erased.then(|| Scrub {
            event_row: self.event.id,
            source: &self.source.name,
            objects: self.erased_objects(),
            spared,
            buyer: self.parsed.erased_buyer(),
        })
    }
}
