//! `billing::apply` against the models' truth, over many histories in random orders.

use std::collections::{BTreeMap, HashMap, HashSet};

use chrono::DateTime;

use super::{Audit, Generator, History, Processor};
use crate::billing::{self, Change, Key, Label, Mirror, Origin, Snapshot, guard};
use crate::providers::{Guide, ParsedEvent, Reader};

#[derive(Clone, Copy)]
enum Variant {
    Ours,
    /// Each payload is gone, with this chance in 100, by the time that a tie needs it.
    Pruned(u8),
    /// The usual guards, which compare timestamps and nothing else.
    Less,
    LessOrEqual,
}

/// Otherwise `check` would refuse a pattern that works.
fn assert_guide_lists(guide: Guide, event: &ParsedEvent) {
    for Snapshot { kind, state, .. } in
        event.content.snapshots.iter().filter(|one| one.derived_from.is_none())
    {
        let (status, is_listed) = (state.status.as_ref(), guide.kinds().contains(&kind.as_str()));
        let has_status = |status| guide.statuses_of(kind.as_str()).any(|(one, _)| one == status);
        let is_known = if is_listed { status.is_none_or(has_status) } else { !kind.is_typed() };
        assert!(is_known, "the guide lacks {kind} {status:?}");
    }
}

pub(super) fn reader(processor: Processor) -> Reader {
    Reader {
        source: processor.name().into(),
        provider: processor.provider(),
        options: processor.options(),
        only_livemode: None,
        default_livemode: false,
    }
}

pub(super) fn read<'a>(reader: &'a Reader, event: &super::Event) -> ParsedEvent<'a> {
    let processor = Processor::named(&reader.source);
    let payload = match processor.name() {
        "adyen" => event.stored_as(processor).payload.unwrap(),
        _ => event.body.to_string(),
    };
    let received_at = DateTime::from_timestamp(1 << 33, 0).unwrap();
    let label = Label {
        event_type: "",
        origin: Origin::Webhook,
        received_at,
        account: None,
        livemode: None,
    };
    reader.read(label, &payload).unwrap()
}

/// `HISTORIES_FACTOR` plays more.
pub(super) fn histories(usual: u64) -> u64 {
    usual * std::env::var("HISTORIES_FACTOR").map_or(1, |factor| factor.parse().unwrap())
}

/// Applies one shuffled history, checks its messages, and compares state and ledger with the truth.
fn play(variant: Variant, processor: Processor, seed: u64) -> Audit {
    let start = DateTime::from_timestamp(1_767_225_600, 0).unwrap();
    let generator = Generator { start, full_size: false, ..Generator::new(processor) };
    let History { mut events, mut truth, .. } = generator.play([seed]);
    for columns in truth.rows.values_mut().filter_map(|row| row.as_object_mut()) {
        columns.remove("invoice_id"); // The view joins it from other rows.
    }
    let mut rng = fastrand::Rng::with_seed(seed);
    rng.shuffle(&mut events);
    let reader = reader(processor);
    let parsed = Vec::from_iter(events.iter().map(|event| read(&reader, event)));
    parsed.iter().for_each(|event| assert_guide_lists(processor.provider().guide(), event));
    let kept: Vec<bool> = parsed
        .iter()
        .map(|_| !matches!(variant, Variant::Pruned(chance) if rng.u8(..100) < chance))
        .collect();
    let earlier =
        |row: i64, key: &Key| parsed[row as usize].snapshot_of(key).filter(|_| kept[row as usize]);

    let (mut mirror, mut ledger, mut listener) =
        (Mirror::default(), BTreeMap::new(), Listener::default());
    for (row, event) in parsed.iter().enumerate() {
        let mut report = event.report(row as i64, Origin::Webhook, None);
        report.snapshots.retain(|(key, snapshot)| {
            let Some(stored) =
                mirror.objects.get_mut(key).filter(|row| guard::rank(snapshot, row).is_eq())
            else {
                return true;
            };
            if let Variant::LessOrEqual = variant {
                stored.as_of = DateTime::UNIX_EPOCH;
            }
            !matches!(variant, Variant::Less)
        });
        let applied = billing::apply(&mirror, &report, &earlier);
        mirror.update(&applied.writes);
        for entry in applied.entries {
            assert_ne!(entry.amount, 0, "seed {seed}");
            *ledger.entry((entry.payment.id, entry.kind.as_str().into())).or_default() +=
                entry.amount;
        }
        for subject in applied.subjects {
            // What one object tells about another is not announced.
            if matches!(processor.name(), "stripe" | "paddle" | "adyen") {
                listener.hear(&subject.object, &subject.change, seed);
            }
        }
        assert!(applied.drift.is_empty(), "seed {seed}: a webhook is never drift");
    }
    let describe =
        |row: &billing::Object| ((row.key.kind.to_string(), row.key.id.clone()), row.describe());
    truth.compare(&mirror.objects.values().map(describe).collect(), &ledger)
}

/// An application that knows only what messages tell it.
#[derive(Default)]
struct Listener {
    rows: HashMap<Key, serde_json::Value>,
    statuses: HashSet<(Key, String)>,
}

impl Listener {
    fn hear(&mut self, object: &billing::Object, change: &Change, seed: u64) {
        let (key, mut described) = (&object.key, object.describe());
        described["as_of"].take();
        let known = self.rows.get(key).cloned().unwrap_or_default();
        assert_eq!(
            change.changed,
            known != described,
            "seed {seed}: `changed` is sent for each change, and no other time"
        );
        assert_eq!(change.previous_status.as_deref(), known["status"].as_str(), "seed {seed}");
        let new_status = object
            .state
            .status
            .as_ref()
            .filter(|status| known["status"] != **status && !object.state.deleted);
        assert_eq!(
            change.became.last(),
            new_status,
            "seed {seed}: `became` is sent for each new status"
        );
        for status in &change.became {
            let first_time = self.statuses.insert((key.clone(), status.clone()));
            let is_implied = Some(status) != new_status;
            assert_eq!(first_time, change.first_time || is_implied, "seed {seed}: {status}");
        }
        if described["status"] == "completed" {
            assert!(
                self.statuses.contains(&(key.clone(), "paid".into())),
                "seed {seed}: completed, and never paid"
            );
        }
        self.rows.insert(key.clone(), described);
    }
}

/// Returns the percentage of histories that left a row `uncertain`.
fn check(variant: Variant, processor: Processor, usual: u64) -> f64 {
    let histories = histories(usual);
    let (mut rows, mut uncertain_rows, mut uncertain_histories) = (0, 0, 0);
    for seed in 0..histories {
        let audit = play(variant, processor, seed);
        assert!(audit.misses.is_empty(), "seed {seed}: {:#?}", audit.misses);
        (rows, uncertain_rows) = (rows + audit.rows, uncertain_rows + audit.uncertain);
        uncertain_histories += u64::from(audit.uncertain > 0);
    }
    println!(
        "uncertain: {uncertain_rows} of {rows} rows, in {uncertain_histories} of {histories} histories"
    );
    100.0 * uncertain_histories as f64 / histories as f64
}

/// The manual says 1.6%.
#[test]
fn no_stripe_history_is_silently_wrong_and_few_are_uncertain() {
    assert!(check(Variant::Ours, Processor::STRIPE, 2000) < 1.65);
}

#[test]
fn no_paddle_history_is_wrong_or_uncertain() {
    assert_eq!(check(Variant::Ours, Processor::PADDLE, 1000), 0.0);
}

#[test]
fn no_history_of_the_other_processors_is_silently_wrong_and_few_are_uncertain() {
    let is_other = |one: &&Processor| !matches!(**one, Processor::STRIPE | Processor::PADDLE);
    for &processor in Processor::all().iter().filter(is_other) {
        print!("{processor:?} ");
        assert!(check(Variant::Ours, processor, 400) < 15.0);
        check(Variant::Pruned(100), processor, 60);
    }
}

#[test]
fn no_history_is_silently_wrong_when_tied_payloads_are_gone() {
    for chance in [30, 100] {
        check(Variant::Pruned(chance), Processor::STRIPE, 400);
        assert_eq!(check(Variant::Pruned(chance), Processor::PADDLE, 100), 0.0);
    }
}

#[test]
fn comparing_timestamps_alone_is_silently_wrong_either_way() {
    for (name, variant) in [("<", Variant::Less), ("<=", Variant::LessOrEqual)] {
        let wrong = (0..500)
            .filter(|&seed| !play(variant, Processor::STRIPE, seed).misses.is_empty())
            .count();
        println!("`{name}` leaves {wrong} of 500 histories silently wrong");
        assert!(wrong > 50);
    }
}
