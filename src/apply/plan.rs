//! Works out the effects of events, one after another, without touching the database.

use std::collections::HashMap;

use super::claimed::Claimed;
use super::effects::Effects;
use super::overtaken;
use super::prepare::Prepared;
use super::telling::{About, Audience, TwinTold};
use crate::billing::{
    self, Applied, Change, Key, Mirror, NoticedEvent, Object, Outcome, Subject, is_preexisting,
};
use crate::db::rows::json_text;
use crate::handlers::call::Call;
use crate::messages::routes::OwnRecipients;
use crate::providers::ParsedEvent;
use crate::sources::accounts::SeenAccount;
use crate::state::events::Finished;
use crate::state::load::Loaded;
use crate::state::record::{Changed, Record};
use crate::state::{Drift, fetches};

pub struct Plan<'a> {
    loaded: &'a Loaded,
    audience: Audience<'a>,
    /// The state after the events accepted so far.
    mirror: Mirror,
    /// By `events.id`: the events in hand, and the earlier ones that they tie with.
    parsed: HashMap<i64, &'a ParsedEvent<'a>>,
    pub accepted: Effects<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(prepared: &'a Prepared, own: &'a OwnRecipients, events: &'a [Claimed]) -> Self {
        let tied = prepared.tied.iter().map(|(event_row, parsed)| (*event_row, parsed));
        let parsed =
            events.iter().map(|claimed| (claimed.event.id, &claimed.parsed)).chain(tied).collect();
        Self {
            loaded: &prepared.loaded,
            audience: Audience { routes: &prepared.loaded.routes, own },
            mirror: prepared.loaded.mirror.clone(),
            parsed,
            accepted: Effects::default(),
        }
    }

    pub fn accept(&mut self, draft: Effects<'a>) {
        self.mirror.update(&draft.writes);
        self.accepted.append(draft);
    }

    /// What one more event would do, after those accepted so far.
    pub fn draft(&self, claimed: &'a Claimed<'a>) -> Effects<'a> {
        let Claimed { event, parsed, .. } = claimed;
        let content = &parsed.content;
        let mut draft = Effects::default();
        let mut finished = Finished {
            event,
            outcome: (!event.done).then_some(Outcome::Ignored),
            livemode: content.livemode.filter(|_| !event.done && !parsed.other_mode),
            ignored_livemode: parsed.other_mode.then_some(parsed.livemode),
            links: None,
            twin_event_id: content.twin.as_ref().and_then(|twin| twin.event_id.as_deref()),
            thin: false,
            record: None,
        };
        if event.done || parsed.other_mode {
            finished.links = (!event.done).then(|| claimed.links(None));
            draft.scrubs.extend(claimed.scrub(false));
            draft.finished.push(finished);
            return draft;
        }

        draft.is_first_live = claimed.is_live() && !self.loaded.has_been_live;
        let twin_came_first = self.twin_came_first(claimed);
        let mut abouts = self.apply(claimed, &mut draft);
        abouts.extend(self.follow_pointer(claimed, twin_came_first, &mut draft));
        abouts.iter_mut().for_each(|about| parsed.restore(&mut about.object));
        self.tell(claimed, &abouts, twin_came_first, &mut draft);
        // Whoever was erased can buy again, and the order cannot be filled without its personal parts.
        let is_news = content.snapshots.is_empty()
            || abouts.iter().any(|about| !about.change.became.is_empty());
        let is_owed = !draft.messages.is_empty() && !claimed.is_about_customer();
        draft.scrubs.extend(claimed.scrub(is_news && is_owed));

        let idle =
            draft.messages.is_empty() && (draft.fetches.is_empty() || !self.has_key(claimed));
        finished.outcome = Some(match content.snapshots.is_empty() {
            true if idle => Outcome::Ignored,
            false if abouts[0].change.stale => Outcome::Stale,
            _ => Outcome::Applied,
        });
        let row = abouts.first().map(|about| &about.object.state);
        finished.links = Some(claimed.links(row));
        finished.thin = content.pointer.is_some() && !twin_came_first;
        finished.record = Some(record(parsed, &abouts, &draft.calls));
        draft.finished.push(finished);

        draft.twins.extend(claimed.twin_id().map(|id| (event.source.as_str(), id)));
        if twin_came_first && content.pointer.is_none() {
            draft.after_thin_twin.push(event);
        }
        if !content.account.id.is_empty() {
            let (account, context) = (content.account.id.clone(), content.account.context.clone());
            draft.accounts.push(SeenAccount { source: event.source.clone(), account, context });
        }
        draft
    }

    /// Runs the billing rules on the event's snapshots.
    fn apply(
        &self,
        claimed @ Claimed { event, parsed, .. }: &'a Claimed<'a>,
        draft: &mut Effects<'a>,
    ) -> Vec<About> {
        let report =
            parsed.report(event.id, *event.origin, self.loaded.since.get(&event.source).copied());
        let earlier = |event_row, key: &Key| self.parsed.get(&event_row).copied()?.snapshot_of(key);
        let Applied { writes, entries, subjects, drift, refetches, touches, wanted_lines } =
            billing::apply(&self.mirror, &report, &earlier);
        assert!(
            writes.groups.keys().all(|key| self.mirror.groups.contains_key(key)),
            "money is booked only under a payment that was locked and loaded"
        );
        draft.writes = writes;
        draft.writes.touches.extend(touches.into_iter().map(|mut touch| {
            let (event_id, occurred_at) = (event.event_id.clone(), event.occurred_at);
            if let Some(Subject { object, .. }) =
                subjects.iter().find(|one| parsed.erased && one.object.key == touch.key)
            {
                let mut whole = object.clone();
                parsed.restore(&mut whole);
                touch.leads.follow_erased(&whole);
            }
            touch.event = Some(NoticedEvent { origin: *event.origin, event_id, occurred_at });
            touch
        }));
        draft.entries.extend(entries.into_iter().map(|entry| (entry, event.event_id.as_str())));
        draft.drift.extend(drift.into_iter().map(|drift| Drift {
            before: drift.before.map(|before| before.describe()),
            after: drift.after.describe(),
            key: drift.after.key,
        }));
        if self.has_key(claimed) {
            let requests = refetches
                .iter()
                .map(|one| fetches::Request::after(&one.key, one.after, one.if_uncertain));
            draft.fetches.extend(requests.chain(wanted_lines.iter().map(fetches::Request::now)));
        }
        subjects.into_iter().map(|Subject { object, change }| self.about(object, change)).collect()
    }

    /// Asks for a thin event's object, and returns the row that it points at.
    fn follow_pointer(
        &self,
        claimed: &Claimed,
        twin_came_first: bool,
        draft: &mut Effects,
    ) -> Option<About> {
        let Claimed { event, parsed, .. } = claimed;
        let pointer = parsed.content.pointer.as_ref()?;
        let key = parsed.key(&pointer.kind.clone().unwrap_or_default(), &pointer.id);
        // Another replica may have a key, or this one may be given one later.
        if !twin_came_first {
            let request = fetches::Request::after(&key, event.occurred_at, false);
            draft.fetches.push(fetches::Request { path: pointer.path.clone(), ..request });
        }
        Some(self.about(self.mirror.current(&key)?.clone(), Change::default()))
    }

    /// `abouts` begins with the object that the event is about.
    fn tell(
        &self,
        claimed: &Claimed<'a>,
        abouts: &[About],
        twin_came_first: bool,
        draft: &mut Effects<'a>,
    ) {
        if claimed.parsed.fetch.is_none() {
            let since =
                self.loaded.since.get(&claimed.source.name).filter(|_| self.has_key(claimed));
            let twin = match twin_came_first {
                true => Some(TwinTold::Already),
                false => claimed.twin_will_come(since.copied()).then_some(TwinTold::BySweep),
            };
            self.audience.tell_event(claimed, abouts.first(), twin, draft);
        }
        for about in abouts {
            self.audience.tell_change(claimed, about, false, draft);
            for late in overtaken::find(claimed, about, &self.loaded.owed, &self.accepted.messages)
            {
                self.audience.tell_change(claimed, &late, !claimed.event.even_if_overtaken, draft);
            }
        }
    }

    /// Whether any replica has an API key for its source.
    fn has_key(&self, Claimed { source, .. }: &Claimed) -> bool {
        source.reconciliation.is_some() || self.loaded.keyed.contains(&source.name)
    }

    fn twin_came_first(&self, claimed: &Claimed) -> bool {
        let Some(id) = claimed.twin_id() else { return false };
        let source = claimed.source.name.as_str();
        self.accepted.twins.contains(&(source, id))
            || !self.loaded.twins.is_empty()
                && self.loaded.twins.contains(&(source.into(), id.into()))
    }

    fn about(&self, object: Object, change: Change) -> About {
        let preexisting =
            is_preexisting(&object, self.loaded.since.get(&object.key.source).copied());
        About { object, change, preexisting }
    }
}

fn record(parsed: &ParsedEvent, abouts: &[About], calls: &[Call]) -> String {
    let has_news =
        |(place, about): &(usize, &About)| *place == 0 || about.change != Change::default();
    let objects = abouts.iter().enumerate().filter(has_news);
    json_text(&Record {
        livemode: parsed.livemode,
        account: &parsed.content.account.id,
        objects: objects.map(|(_, about)| Changed::new(&about.object, &about.change)).collect(),
        calls: calls.iter().map(|call| (call.callee.name(), &*call.head.r#type)).collect(),
    })
}
