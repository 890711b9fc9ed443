//! All that some events are to do, and the writing of it.

use std::collections::BTreeMap;

use super::handlers::Call;
use crate::billing::{Key, Object, Timestamp};
use crate::server::context::Context;
use crate::store::effects::{self, Addressed};
use crate::store::queue::{self, Finished};
use crate::store::state::{self, Drift, Entry};
use crate::store::sweeps::{self, SeenAccount};
use crate::store::{Result, Tx, fetches};

#[derive(Default)]
pub struct Effects<'a> {
    /// Each with its new `data`, if that changes.
    pub rows: BTreeMap<Key, (Object, Option<String>)>,
    pub entries: Vec<Entry>,
    pub drift: Vec<Drift>,
    pub fetches: Vec<fetches::Request>,
    pub accounts: Vec<SeenAccount>,
    pub messages: Vec<Addressed>,
    pub calls: Vec<Call<'a>>,
    /// Source and id.
    pub scrubs: Vec<(&'a str, &'a str)>,
    pub finished: Vec<Finished<'a>>,
    /// Source, and the id that a finished event shares with its twin.
    pub twins: Vec<(&'a str, &'a str)>,
}

impl Effects<'_> {
    pub fn append(&mut self, later: Self) {
        for (key, (object, data)) in later.rows {
            let earlier_data = self.rows.remove(&key).and_then(|(_, data)| data);
            self.rows.insert(key, (object, data.or(earlier_data)));
        }
        self.entries.extend(later.entries);
        self.drift.extend(later.drift);
        self.fetches.extend(later.fetches);
        self.accounts.extend(later.accounts);
        self.messages.extend(later.messages);
        self.calls.extend(later.calls);
        self.scrubs.extend(later.scrubs);
        self.finished.extend(later.finished);
        self.twins.extend(later.twins);
    }

    /// Writes all that the handlers, which come next, are to see.
    pub async fn write(&self, tx: &mut Tx<'_>) -> Result<()> {
        let rows: Vec<_> = self.rows.values().map(|(row, data)| (row, data.as_deref())).collect();
        state::save(tx, &rows).await?;
        state::post(tx, &self.entries).await?;
        state::record_drift(tx, &self.drift).await?;
        queue::finish(tx, &self.finished).await?;
        effects::record(tx, &self.messages).await?;
        for (source, id) in &self.scrubs {
            state::scrub(tx, source, id).await?;
        }
        Ok(())
    }

    /// These rows are not under the objects' locks, so a slow handler must not hold them.
    pub async fn write_last(&self, tx: &mut Tx<'_>) -> Result<()> {
        sweeps::note_accounts(tx, &self.accounts).await?;
        fetches::request(tx, &self.fetches).await
    }

    pub fn receipt(&self) -> Receipt {
        let line = |Finished { event, outcome, .. }: &Finished| {
            Some((event.source.clone(), event.event_id.clone(), (*outcome)?, event.occurred_at))
        };
        Receipt {
            events: self.finished.iter().filter_map(line).collect(),
            deliveries: self.messages.iter().any(|message| !message.destinations.is_empty()),
        }
    }
}

/// What to report once the effects have been committed.
pub struct Receipt {
    /// Source, id, outcome and time.
    events: Vec<(String, String, &'static str, Timestamp)>,
    deliveries: bool,
}

impl Receipt {
    pub fn report(self, context: &Context) {
        for (source, event_id, outcome, occurred_at) in self.events {
            context.metrics.processed(&source, outcome, occurred_at);
            tracing::debug!(source, event_id, outcome, "Processed an event");
        }
        if self.deliveries {
            context.deliveries_queued.notify_waiters();
        }
    }
}
