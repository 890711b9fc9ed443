//! Reads a stored event in full, in the way that its source is set up.

use std::collections::{HashMap, HashSet};

use chrono::SubsecRound;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::content::{Account, EventContent, Lineage};
use super::provider::Provider;
use crate::billing::{
    Extent, FORMAT, Fetch, FetchReason, Identity, Key, Kind, Label, Mirror, NewEvent, Object,
    Origin, Report, Snapshot, State, Timestamp, dates, guard,
};
use crate::payload::fields::Fields;
use crate::payload::{ID_BYTES_MAX, Unreadable, hash_id, json};
use crate::signature::Options;

const METADATA_WEIGHT_MAX: usize = 4 << 20;

/// The payload of a `fetched` event. This is a stored format, and what a message's `payload` shows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fetched {
    pub reason: FetchReason,
    pub account: Option<String>,
    pub livemode: bool,
    /// The start of the request by the processor's clock, rounded down to the second.
    pub as_of: Timestamp,
    /// The object may show changes made up to this time.
    pub read_by: Timestamp,
    pub object: Value,
}

impl Fetched {
    /// The same payload always gets the same id.
    pub fn into_event(self, event_type: String, object_id: Option<String>) -> NewEvent {
        let payload = serde_json::json!(self).to_string();
        NewEvent {
            event_id: hash_id(payload.as_bytes()).replace("sha256:", "fetched_")[..40].into(),
            event_type,
            object_id,
            occurred_at: Some(self.as_of),
            payload: Some(payload),
            ..NewEvent::default()
        }
    }
}

#[derive(Clone)]
pub struct Reader {
    pub source: String,
    pub provider: &'static dyn Provider,
    pub options: Options,
    /// Events that say they are of the other mode are ignored.
    pub only_livemode: Option<bool>,
    /// The mode of events that do not say theirs.
    pub default_livemode: bool,
}

pub struct ParsedEvent<'a> {
    reader: &'a Reader,
    event_type: String,
    /// Empty for an event that is to have no effect.
    pub content: EventContent,
    lineage: Lineage,
    pub livemode: bool,
    pub other_mode: bool,
    pub fetch: Option<Fetch>,
    /// It is about somebody who was erased, and its snapshots have lost their personal fields.
    pub erased: bool,
    /// The states of its snapshots before that.
    unerased: Vec<State>,
}

impl Reader {
    pub fn takes(&self, livemode: bool) -> bool {
        self.only_livemode.is_none_or(|only| only == livemode)
    }

    /// Stands for an event that has no effect but its own record.
    pub fn empty(&self) -> ParsedEvent<'_> {
        let (content, livemode) = (EventContent::default(), self.default_livemode);
        ParsedEvent {
            reader: self,
            event_type: String::new(),
            content,
            livemode,
            other_mode: false,
            fetch: None,
            erased: false,
            lineage: Lineage::default(),
            unerased: Vec::new(),
        }
    }

    /// Stands for an event that `read` refuses.
    pub fn unreadable(&self, payload: &str) -> ParsedEvent<'_> {
        let lineage = serde_json::from_str(payload).map(|event| self.lineage(&event));
        ParsedEvent { lineage: lineage.unwrap_or_default(), ..self.empty() }
    }

    fn lineage(&self, event: &Value) -> Lineage {
        let mut lineage = self.provider.lineage(event);
        lineage.parents.retain(|(_, id)| id.len() <= ID_BYTES_MAX);
        lineage.listed_customers.retain(|id| id.len() <= ID_BYTES_MAX);
        if lineage.kind.as_str().len() > ID_BYTES_MAX {
            lineage.kind = Kind::default();
        }
        lineage
    }

    pub fn read(&self, label: Label, payload: &str) -> Result<ParsedEvent<'_>, Unreadable> {
        let Label { event_type, origin, received_at, account, livemode } = label;
        let mut parsed = ParsedEvent { event_type: event_type.into(), ..self.empty() };
        let mut content = match origin {
            Origin::Fetched => {
                // The event's column has the account too, and is corrected if the object is refiled.
                let Fetched { reason, account: _, livemode, mut as_of, mut read_by, object } =
                    serde_json::from_str(payload)?;
                if dates::is_too_late(as_of, received_at) {
                    (as_of, read_by) =
                        ((received_at - (read_by - as_of)).trunc_subsecs(0), received_at);
                }
                parsed.fetch = Some(Fetch { reason, read_by });
                EventContent {
                    livemode: Some(livemode),
                    snapshots: match reason {
                        FetchReason::Inferred | FetchReason::InferredOfPast => {
                            vec![read_inferred(&object, as_of)]
                        }
                        _ => self.read_fetched(object, as_of)?,
                    },
                    ..EventContent::default()
                }
            }
            _ => {
                let event = serde_json::from_str(payload)?;
                parsed.lineage = self.lineage(&event);
                self.provider.read(event, &self.options)?
            }
        };
        content.livemode = content.livemode.or(livemode);
        parsed.livemode = content.livemode.unwrap_or(self.default_livemode);
        parsed.other_mode = !self.takes(parsed.livemode);
        if parsed.other_mode {
            return Ok(parsed);
        }
        if content.account.id.is_empty() {
            content.account.id = account.unwrap_or_default().into();
        }
        let mut seen = HashSet::new();
        content.snapshots.retain(|one| seen.insert((one.kind.clone(), one.id.clone())));
        content.snapshots.iter_mut().for_each(|one| dates::bound(one, received_at));
        self.fold(&mut content.snapshots);
        parsed.content = content;
        if parsed.metadata_weight() > METADATA_WEIGHT_MAX {
            return Err(Unreadable("its metadata takes over 4 MiB once it is parsed".into()));
        }
        match parsed.has_long_name() {
            true => Err(Unreadable(format!("an id or a kind is over {ID_BYTES_MAX} bytes"))),
            false => Ok(parsed),
        }
    }

    /// Reads an object that came from the API.
    pub fn read_fetched(
        &self,
        object: Value,
        as_of: Timestamp,
    ) -> Result<Vec<Snapshot>, Unreadable> {
        let mut snapshots = self.provider.read_object(object, as_of)?;
        snapshots.iter_mut().for_each(|one| one.is_fetched = true);
        Ok(snapshots)
    }

    /// A stored row's `data`, as today's release reads it. The row's own snapshot comes first.
    pub fn reread(&self, stored: &Object, data: Option<&str>) -> Vec<Snapshot> {
        let data = data.filter(|_| stored.guard_state.derived_from.is_none());
        let data = data.and_then(|data| serde_json::from_str(data).ok());
        let mut snapshots =
            data.and_then(|data| self.provider.reread(stored, data)).unwrap_or_default();
        self.fold(&mut snapshots);
        snapshots
    }

    fn fold(&self, snapshots: &mut [Snapshot]) {
        snapshots.iter_mut().for_each(|one| self.provider.rules().fold(&one.kind, &mut one.state));
        let guide = self.provider.guide();
        let own = snapshots.iter().filter(|one| one.derived_from.is_none());
        let unknown = own.filter(|one| {
            one.state.status.as_ref().is_some_and(|status| !guide.knows(&one.kind, status))
        });
        let unknown: Vec<(Kind, String)> =
            unknown.map(|one| (one.kind.clone(), one.id.clone())).collect();
        for one in snapshots {
            one.has_unknown_status = unknown.iter().any(|(kind, id)| match &one.derived_from {
                Some(from) => from == kind && one.state.status.is_some(),
                None => (kind, id) == (&one.kind, &one.id),
            });
        }
    }

    /// Reads again each of this source's rows in `mirror` that is of an older format.
    pub fn refresh(&self, mirror: &mut Mirror, data: &HashMap<Key, String>) {
        for (key, stored) in &mirror.objects {
            if stored.guard_state.format < FORMAT && key.source == self.source {
                let reread = self.reread(stored, data.get(key).map(String::as_str));
                mirror.refreshed.insert(
                    key.clone(),
                    guard::refreshed(self.provider.rules(), stored, reread.first()),
                );
            }
        }
    }
}

/// It tells only the status, and leaves the row's `data` as the processor last showed it.
fn read_inferred(object: &Value, as_of: Timestamp) -> Snapshot {
    Snapshot {
        kind: object.text("kind").unwrap_or_default().into(),
        id: object.id("id").unwrap_or_default(),
        as_of,
        captured_at: Some(as_of),
        state: State { status: object.text("status"), ..State::default() },
        extent: Extent::Partial,
        ..Snapshot::default()
    }
}

impl ParsedEvent<'_> {
    pub fn key(&self, kind: &Kind, id: &str) -> Key {
        Key {
            source: self.reader.source.clone(),
            account: self.content.account.id.clone(),
            livemode: self.livemode,
            kind: kind.clone(),
            id: id.into(),
        }
    }

    pub fn report(&self, event_row: i64, origin: Origin, since: Option<Timestamp>) -> Report<'_> {
        let snapshots =
            self.content.snapshots.iter().map(|one| (self.key(&one.kind, &one.id), one)).collect();
        let (fetch, erased, rules) = (self.fetch, self.erased, self.reader.provider.rules());
        Report {
            event_row,
            event_type: &self.event_type,
            snapshots,
            origin,
            fetch,
            erased,
            since,
            rules,
        }
    }

    /// Its own snapshot of an object.
    pub fn snapshot_of(&self, key: &Key) -> Option<&Snapshot> {
        self.content.snapshots.iter().find(|one| one.id == key.id && one.kind == key.kind)
    }

    /// The objects that it describes or points at.
    pub fn object_ids(&self) -> impl Iterator<Item = &str> {
        let described = self.content.snapshots.iter().map(|snapshot| snapshot.id.as_str());
        described.chain(self.content.pointer.iter().map(|pointer| pointer.id.as_str()))
    }

    /// The object with the id that its envelope gave.
    pub fn subject<'a>(&'a self, id: &'a str) -> Identity<'a> {
        let described = self.content.snapshots.iter().find(|one| one.id == id).map(|one| &one.kind);
        let pointed_at = self.content.pointer.as_ref().and_then(|pointer| pointer.kind.as_ref());
        Identity::new(described.or(pointed_at).unwrap_or(&self.lineage.kind), id)
    }

    /// The objects that it describes or points at, with their kinds.
    pub fn objects(&self) -> impl Iterator<Item = Identity<'_>> {
        let described = self.content.snapshots.iter().map(|one| Identity::new(&one.kind, &one.id));
        described.chain(self.content.pointer.iter().map(|pointer| self.subject(&pointer.id)))
    }

    /// What its own object hangs from. Some are named twice.
    pub fn parents(&self) -> impl Iterator<Item = Identity<'_>> {
        let named = self.lineage.parents.iter().map(|(kind, id)| Identity::new(kind, id));
        named.chain(self.content.snapshots.iter().take(1).flat_map(|one| one.state.parents()))
    }

    /// The customers in an event that is about several, and is none of theirs.
    pub fn listed_customers(&self) -> impl Iterator<Item = Identity<'_>> {
        self.lineage.listed_customers.iter().map(|id| Identity::new(&Kind::Customer, id))
    }

    /// Every object through which it may belong to somebody who was erased.
    pub fn mentioned(&self) -> impl Iterator<Item = Identity<'_>> {
        let of_others = self.content.snapshots.iter().skip(1).flat_map(|one| one.state.parents());
        self.objects().chain(self.parents()).chain(of_others).chain(self.listed_customers())
    }

    /// An organization's events name their account even if it is the source's own.
    pub fn note_own_account(&mut self, id: &str) {
        if self.content.account.id == id {
            self.content.account = Account::default();
        }
    }

    /// Takes out the personal fields if it mentions anything that `has_mark` of erasure.
    pub fn erase_if(&mut self, has_mark: impl Fn(Identity) -> bool) {
        if !self.mentioned().any(|object| self.can_be_erased(&object) && has_mark(object)) {
            return;
        }
        self.erased = true;
        self.unerased = self.content.snapshots.iter().map(|one| one.state.clone()).collect();
        for Snapshot { kind, id, state, .. } in &mut self.content.snapshots {
            // The user to whom an erased one's purchases pass is not erased.
            if state.user_id.is_none() || has_mark(Identity::new(kind, id)) {
                state.erase();
            }
        }
    }

    /// At an app store only a customer can be, since somebody else may come to have their purchases.
    fn can_be_erased(&self, object: &Identity) -> bool {
        !self.reader.provider.is_app_store() || object.kind == Kind::Customer.as_str()
    }

    /// The erased customer and their user, if this tells of a purchase that they chose to make, and when.
    pub fn erased_buyer(&self) -> Option<(&str, &str, Timestamp)> {
        let mut states = self.content.snapshots.iter().zip(&self.unerased);
        let (customer, whole) = states.find(|(_, whole)| whole.user_id.is_some())?;
        Some((&customer.id, whole.user_id.as_deref()?, self.content.bought_at?))
    }

    /// Puts back what `erase` kept out of the object's row, for this event's messages.
    pub fn restore(&self, object: &mut Object) {
        let mut states = self.content.snapshots.iter().zip(&self.unerased);
        let key = object.key.identity();
        if let Some((_, whole)) = states.find(|(one, _)| Identity::new(&one.kind, &one.id) == key) {
            object.state.restore(whole);
        }
    }

    /// Metadata is copied into each row and message, so about ten times as much memory is needed.
    pub fn metadata_weight(&self) -> usize {
        self.content.snapshots.iter().map(|one| json::weight_of(&one.state.metadata)).sum()
    }

    fn has_long_name(&self) -> bool {
        let names = self.mentioned().flat_map(|one| [one.kind, one.id]);
        let entries = self.content.snapshots.iter().flat_map(|one| &one.state.balance);
        let names = names.chain(entries.filter_map(|entry| Some(entry.about.as_ref()?.1.as_str())));
        names.chain([&*self.content.account.id]).any(|name| name.len() > ID_BYTES_MAX)
    }
}
