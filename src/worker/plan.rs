//! Works out the effects of events, one after another, without touching the database.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use super::effects::Effects;
use super::input::Input;
use super::messages::{Audience, Subject};
use crate::billing::guard::{self, Candidate};
use crate::billing::ledger::{self, Cause, Totals};
use crate::billing::message::{News, announce};
use crate::billing::{Extent, Key, Object, Snapshot};
use crate::providers::Reason;
use crate::store::fetches::{self, seconds_to_outrank};
use crate::store::queue::Finished;
use crate::store::state::{Drift, Entry, Known};
use crate::store::sweeps::SeenAccount;

pub struct Plan<'a> {
    known: &'a Known,
    audience: Audience<'a>,
    stored: HashMap<&'a Key, &'a Object>,
    /// By `events.id`: the events in hand, and the earlier ones that they tie with.
    candidates: HashMap<i64, &'a Input<'a>>,
    pub accepted: Effects<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(
        known: &'a Known,
        audience: Audience<'a>,
        candidates: impl Iterator<Item = &'a Input<'a>>,
    ) -> Self {
        Self {
            known,
            audience,
            stored: known.objects.iter().map(|object| (&object.key, object)).collect(),
            candidates: candidates.map(|input| (input.event.id, input)).collect(),
            accepted: Effects::default(),
        }
    }

    /// What one more event would do, after those accepted so far.
    pub fn draft(&self, input: &'a Input<'a>) -> Effects<'a> {
        let (event, reading) = (input.event, &input.reading);
        let mut draft = Effects::default();
        if !input.erased.is_empty() {
            let roots = input.erased.iter().map(String::as_str).chain(event.object_id.as_deref());
            draft.scrubs.extend(roots.map(|id| (event.source.as_str(), id)));
        }
        if event.done || input.other_mode {
            let outcome = (!event.done).then_some("ignored");
            draft.finished.push(Finished {
                event,
                outcome,
                customer_id: reading.customer_id.as_deref(),
                twin_event_id: None,
            });
            return draft;
        }
        // Embedded refunds go first: they know better than their payment when their money moved.
        let mut subjects: Vec<Subject> =
            reading.snapshots.iter().rev().map(|one| self.apply(input, one, &mut draft)).collect();
        subjects.reverse();

        let twin_came_first = self.twin_came_first(input);
        if let Some(pointer) = &reading.pointer {
            let key = input.key(pointer.kind.as_deref().unwrap_or_default(), &pointer.id);
            let stored = self.current(&key, &draft);
            subjects.extend(stored.map(|object| self.subject(object, News::default())));
            if !twin_came_first && input.source.reconciliation.is_some() {
                draft.fetches.push(fetches::Request {
                    kind: pointer.kind.clone(),
                    path: pointer.path.clone(),
                    ..fetch_of(&key, seconds_to_outrank(event.occurred_at), false)
                });
            }
        }
        self.audience.tell(input, &subjects, twin_came_first, &mut draft);

        let idle = draft.fetches.is_empty() && draft.messages.is_empty();
        let outcome = match reading.snapshots.is_empty() {
            true if idle => "ignored",
            false if subjects[0].news.stale => "stale",
            _ => "applied",
        };
        let linked =
            subjects.first().and_then(|subject| subject.object.state.customer_id.as_deref());
        draft.finished.push(Finished {
            event,
            outcome: Some(outcome),
            customer_id: reading.customer_id.as_deref().filter(|id| Some(*id) != linked),
            twin_event_id: reading.twin.as_ref().and_then(|twin| twin.event_id.as_deref()),
        });
        draft.twins.extend(input.twin_id().map(|id| (event.source.as_str(), id)));
        if !reading.account.id.is_empty() {
            let (account, context) = (reading.account.id.clone(), reading.account.context.clone());
            draft.accounts.push(SeenAccount { source: event.source.clone(), account, context });
        }
        draft
    }

    fn twin_came_first(&self, input: &Input) -> bool {
        let Some(id) = input.twin_id() else { return false };
        let pair = (input.source.name.as_str(), id);
        self.known.twins.iter().any(|(source, id)| (source.as_str(), id.as_str()) == pair)
            || self.accepted.twins.contains(&pair)
    }

    fn current<'s>(&'s self, key: &Key, draft: &'s Effects) -> Option<&'s Object> {
        let written = draft.rows.get(key).or_else(|| self.accepted.rows.get(key));
        written.map(|(object, _)| object).or_else(|| self.stored.get(key).copied())
    }

    fn subject(&self, object: &Object, news: News) -> Subject {
        let Object { key, as_of, .. } = object;
        let overtaken_by_dead = (self.known.unapplied.iter())
            .any(|(source, id, at)| *id == key.id && *source == key.source && at >= as_of);
        let ages = object.memory.created_at.zip(self.known.since.get(&key.source));
        Subject {
            object: object.clone(),
            news,
            uncertain: object.undecided || overtaken_by_dead,
            preexisting: ages.is_some_and(|(created_at, since)| created_at < *since),
        }
    }

    fn apply(&self, input: &Input, snapshot: &Snapshot, draft: &mut Effects) -> Subject {
        let key = input.key(&snapshot.kind, &snapshot.id);
        let before = self.current(&key, draft).cloned();
        let before = before.as_ref();
        let rank = before.map_or(Ordering::Greater, |before| guard::rank(snapshot, before));
        let tied = before.filter(|_| rank.is_eq()).map_or(&[][..], |row| &row.memory.tied_events);
        let rival = |&event_row: &i64| {
            let snapshot = self.candidates.get(&event_row)?.snapshot_of(&key)?;
            Some(Candidate { event_row, snapshot })
        };
        let rivals: Vec<Candidate> = tied.iter().filter_map(rival).collect();
        let incoming = Candidate { event_row: input.event.id, snapshot };
        let mut step = guard::advance(&key, before, incoming, &rivals);

        let keeps_data = |winner: &&Snapshot| {
            input.erased.is_empty() && (winner.extent != Extent::Tombstone || before.is_none())
        };
        let mut data = step.winner.filter(keeps_data).map(|winner| winner.data.clone());
        let hash = data.as_ref().map(|data| crc32fast::hash(data.as_bytes()));
        data.take_if(|_| hash == step.object.memory.data_hash);
        step.object.memory.data_hash = hash.or(step.object.memory.data_hash);
        // Another API version's shape is not a change, nor is a token minted for one event.
        let other_data = data.is_some()
            && input.fetched.is_none()
            && (rank.is_gt() || snapshot.evidence.previous.is_some());
        let news = announce(before, &mut step, snapshot, other_data, input.event.origin);
        let mut subject = self.subject(&step.object, news);

        let after = &mut step.object;
        if let Some((Reason::Sweep | Reason::Backfill, read_by)) = input.fetched {
            if before.is_none() && subject.preexisting {
                after.memory.silent_until = Some(read_by);
                subject.news = News::default();
            } else if before.is_none_or(|before| before.state != after.state) {
                draft.drift.push(Drift {
                    key: key.clone(),
                    before: before.map(|before| before.describe(before.undecided)),
                    after: after.describe(subject.uncertain),
                });
            }
        }
        if input.source.reconciliation.is_some() {
            draft.fetches.extend(follow_up(input, snapshot, rank, after));
        }
        let mut families = [before, Some(&*after)].map(|row| ledger::family(&key, &row?.state));
        if families[0] == families[1] {
            families[0] = None;
        }
        if before != Some(after) || data.is_some() {
            draft.rows.insert(key, (step.object, data));
        }
        let cause = Cause { snapshot, before, fetched: input.fetched.is_some() };
        for family in families.into_iter().flatten() {
            self.book(family, input, &cause, draft);
        }
        subject
    }

    /// Posts the difference between what a payment's entries should total and what they do.
    fn book(&self, payment: Key, input: &Input, cause: &Cause, draft: &mut Effects) {
        let written = self.accepted.rows.values().chain(draft.rows.values()).map(|(row, _)| row);
        let named = |row: &&Object| {
            row.key.id == payment.id || row.state.payment_id.as_ref() == Some(&payment.id)
        };
        let members: BTreeMap<&Key, &Object> = (self.known.objects.iter().chain(written))
            .filter(named)
            .filter_map(|row| Some((&row.key, self.current(&row.key, draft)?)))
            .filter(|(key, row)| ledger::family(key, &row.state).as_ref() == Some(&payment))
            .collect();
        let wanted = ledger::totals(&members.into_values().collect::<Vec<_>>());

        let earlier = self.known.posted.iter().map(|e| (&e.payment, e.kind, &e.currency, e.amount));
        let planned = (self.accepted.entries.iter().chain(&draft.entries))
            .map(|e| (&e.payment, e.entry_kind, &e.currency, e.amount));
        let mut posted = Totals::new();
        for (_, kind, currency, amount) in earlier.chain(planned).filter(|e| *e.0 == payment) {
            *posted.entry((kind, currency.clone())).or_default() += amount;
        }
        draft.entries.extend(ledger::entries(&posted, &wanted, cause).into_iter().map(
            |movement| Entry {
                payment: payment.clone(),
                entry_kind: movement.kind,
                amount: movement.amount,
                currency: movement.currency,
                event_id: input.event.event_id.clone(),
                effective_at: movement.at,
            },
        ));
    }
}

/// The fetch that would settle what this snapshot left open.
fn follow_up(
    input: &Input,
    snapshot: &Snapshot,
    rank: Ordering,
    row: &Object,
) -> Option<fetches::Request> {
    let (needed, if_uncertain) = match input.fetched {
        // It lost, but was still being read when the winner was made, and may be the newer.
        Some((_, read_by)) if rank.is_lt() => {
            let differs = guard::state_after(Some(row), snapshot) != row.state;
            (row.as_of <= read_by && differs && !row.state.deleted, false)
        }
        // Fetching again would give the same truncated list.
        Some(_) => (row.undecided && snapshot.extent != Extent::Truncated, true),
        None => (row.undecided && rank.is_ge(), true),
    };
    needed.then(|| fetch_of(&row.key, seconds_to_outrank(row.as_of), if_uncertain))
}

pub fn fetch_of(key: &Key, wait_seconds: f64, if_uncertain: bool) -> fetches::Request {
    fetches::Request {
        source: key.source.clone(),
        account: key.account.clone(),
        id: key.id.clone(),
        kind: Some(key.kind.clone()).filter(|kind| !kind.is_empty()),
        path: None,
        livemode: Some(key.livemode),
        wait_seconds,
        if_uncertain,
    }
}
