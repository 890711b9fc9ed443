//! All that some events are to do, and the writing of it.

use std::collections::{HashMap, HashSet};

use serde_json::json;
use tracing::{debug, error, instrument};

use crate::access;
use crate::access::holdings::{self, Occasion};
use crate::billing::message::Message;
use crate::billing::{Entry, Outcome, Timestamp, Writes};
use crate::db::{Answer, Merged, Result, Tx};
use crate::erasure::{self, Scrub};
use crate::handlers::call::Call;
use crate::messages::{self, Addressed, recipients};
use crate::replica::context::{Backlog, Context};
use crate::sources::accounts::{self, SeenAccount};
use crate::state::events::{self, Event, Finished};
use crate::state::load::Loaded;
use crate::state::{self, Drift, fetches, joined};

#[derive(Default)]
pub struct Effects<'a> {
    pub writes: Writes,
    /// Each with the id of the event that led to it.
    pub entries: Vec<(Entry, &'a str)>,
    pub drift: Vec<Drift>,
    pub fetches: Vec<fetches::Request>,
    pub accounts: Vec<SeenAccount>,
    pub messages: Vec<Addressed>,
    pub calls: Vec<Call<'a>>,
    pub scrubs: Vec<Scrub<'a>>,
    pub finished: Vec<Finished<'a>>,
    /// Source, and the id that a finished event shares with its twin.
    pub twins: Vec<(&'a str, &'a str)>,
    /// Events that describe what a thin twin had only pointed at.
    pub after_thin_twin: Vec<&'a Event>,
    /// The database has had no live event before.
    pub is_first_live: bool,
    /// Its handlers have been shown drafts of `holdings`.
    pub has_drafts: bool,
}

impl Effects<'_> {
    pub fn append(&mut self, later: Self) {
        self.writes.append(later.writes);
        self.entries.extend(later.entries);
        self.drift.extend(later.drift);
        self.fetches.extend(later.fetches);
        self.accounts.extend(later.accounts);
        self.messages.extend(later.messages);
        self.calls.extend(later.calls);
        self.scrubs.extend(later.scrubs);
        self.finished.extend(later.finished);
        self.twins.extend(later.twins);
        self.after_thin_twin.extend(later.after_thin_twin);
        self.is_first_live |= later.is_first_live;
    }

    /// Writes all that the handlers, which come next, are to see. Returns the messages, which are still
    /// to be written, in the round trip that makes way for the handlers.
    #[instrument(level = "debug", skip_all)]
    pub async fn write(&mut self, tx: &mut Tx<'_>, loaded: &Loaded) -> Result<Merged> {
        let mut merged = Merged::default();
        state::save(&mut merged, &self.writes, &loaded.summarised);
        access::save(&mut merged, &self.writes);
        state::post(&mut merged, &self.entries);
        state::record_drift(&mut merged, &self.drift);
        events::finish(&mut merged, &self.finished);
        if !self.after_thin_twin.is_empty() {
            // That is rare, and may change a row that this statement writes.
            self.follow(&std::mem::take(&mut merged).run(tx).await?)?.run(tx).await?;
            events::clear_thin_twins(tx, &self.after_thin_twin).await?;
        }
        let stand_ins = self.let_customers_stand_in();
        let described = Vec::from_iter(
            self.heads().filter_map(|head| Some((head.object_key()?, &mut head.object))),
        );
        joined::ask(&mut merged, &described);
        let answer = merged.run(tx).await?;
        joined::fill(&answer, described)?;
        for (head, is_stand_in) in self.heads().zip(stand_ins) {
            head.user_id = head.object["user_id"].as_str().map(String::from);
            if is_stand_in {
                head.object.take();
            }
        }
        let mut messages = match self.after_thin_twin.is_empty() {
            true => self.follow(&answer)?,
            false => Merged::default(),
        };

        let retried = self.finished.iter().filter(|finished| finished.event.has_failed);
        messages::clear_owed(tx, &Vec::from_iter(retried.map(|finished| finished.event.id)))
            .await?;
        messages::record(&mut messages, &self.messages);
        if !self.scrubs.is_empty() {
            std::mem::take(&mut messages).run(tx).await?;
            erasure::scrub(tx, &self.scrubs).await?;
        }
        if !self.calls.is_empty() {
            std::mem::take(&mut messages).run(tx).await?;
            self.has_drafts = holdings::draft(tx, &self.writes.touches, &mut messages).await?;
        }
        Ok(messages)
    }

    /// What is left to write once the rows are.
    fn follow(&self, answer: &Answer) -> Result<Merged> {
        events::confirm_finished(answer, &self.finished)?;
        access::history::put_in_order(answer)
    }

    /// A message that has no object, such as `invoice.upcoming`, names its customer's user. Says which
    /// of the heads now have that customer for their object.
    fn let_customers_stand_in(&mut self) -> Vec<bool> {
        let customers: HashMap<(&str, &str), &str> = (self.finished.iter())
            .filter_map(|one| {
                Some(((&*one.event.source, &*one.event.event_id), one.links.as_ref()?.customer_id?))
            })
            .collect();
        let stand_in = |head: &mut Message| {
            let id = *customers
                .get(&(&head.source, &head.event_id))
                .filter(|_| head.object.is_null())?;
            head.object = json!({"kind": "customer", "id": id});
            Some(())
        };
        self.heads().map(stand_in).map(|done| done.is_some()).collect()
    }

    fn heads(&mut self) -> impl Iterator<Item = &mut Message> {
        (self.messages.iter_mut().map(|message| &mut message.head))
            .chain(self.calls.iter_mut().map(|call| &mut call.head))
    }

    /// These rows are not under the objects' locks, so a slow handler must not hold them.
    pub async fn write_last(&self, tx: &mut Tx<'_>) -> Result<()> {
        if self.is_first_live {
            recipients::note_live_event(tx).await?;
        }
        accounts::note(tx, &self.accounts).await?;
        fetches::request(tx, &self.fetches).await?;
        if self.has_drafts {
            holdings::drop_drafts(tx).await?;
        }
        holdings::refresh(tx, &self.writes.touches, Occasion::Events).await
    }

    pub fn receipt(&self) -> Receipt {
        let processed = |Finished { event, outcome, livemode, .. }: &Finished| {
            let (source, event_id) = (event.source.clone(), event.event_id.clone());
            Some(Processed {
                source,
                event_id,
                outcome: (*outcome)?,
                livemode: *livemode,
                occurred_at: event.occurred_at,
            })
        };
        let overtaken = self.messages.iter().filter(|message| message.overtaken);
        Receipt {
            events: self.finished.iter().filter_map(processed).collect(),
            overtaken: overtaken.map(|message| message.head.clone()).collect(),
            backlogs: messages::backlogs(&self.messages),
        }
    }
}

/// What to report once the effects have been committed.
#[derive(Default)]
pub struct Receipt {
    events: Vec<Processed>,
    overtaken: Vec<Message>,
    backlogs: HashSet<Backlog>,
}

struct Processed {
    source: String,
    event_id: String,
    outcome: Outcome,
    livemode: Option<bool>,
    occurred_at: Timestamp,
}

impl Receipt {
    pub fn report(self, context: &Context) {
        for Processed { source, event_id, outcome, livemode, occurred_at } in self.events {
            if let Some(livemode) = livemode {
                context.metrics.applied_in_mode(&source, livemode);
            }
            context.metrics.processed(&source, outcome, occurred_at);
            debug!(source, event_id, outcome = outcome.as_str(), "Processed an event");
        }
        for Message { source, event_id, .. } in self.overtaken {
            error!(source, event_id, "A message was overtaken; see `dead_letters`");
        }
        context.wake(self.backlogs);
    }
}
