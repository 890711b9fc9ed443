//! The pure rules against the models' truth, over many histories in random orders.

use std::collections::{BTreeMap, HashMap};

use chrono::DateTime;

use super::{Audit, Generator, History, Processor};
use crate::billing::guard::{self, Candidate};
use crate::billing::{Key, Object, Snapshot, ledger};

type Rule = fn(&Key, Option<&Object>, Candidate, &[Candidate]) -> Object;

const OURS: Rule =
    |key, stored, incoming, rivals| guard::advance(key, stored, incoming, rivals).object;
const LESS: Rule = |key, stored, incoming, _| match stored {
    Some(stored) if guard::rank(incoming.snapshot, stored).is_le() => stored.clone(),
    _ => guard::advance(key, stored, incoming, &[]).object,
};
const LESS_OR_EQUAL: Rule = |key, stored, incoming, _| {
    let newer = stored.filter(|stored| guard::rank(incoming.snapshot, stored).is_ne());
    guard::advance(key, newer, incoming, &[]).object
};

fn apply(rule: Rule, processor: Processor, seed: u64) -> Audit {
    let start = DateTime::from_timestamp(1_767_225_600, 0).unwrap();
    let generator = Generator { start, full_size: false, ..Generator::new(processor) };
    let History { mut events, truth, .. } = generator.play([seed]);
    fastrand::Rng::with_seed(seed).shuffle(&mut events);
    let provider = crate::providers::named(processor.name()).unwrap();
    let snapshots: Vec<Snapshot> =
        events.into_iter().flat_map(|event| provider.read(event.body).unwrap().snapshots).collect();

    let mut objects: HashMap<Key, Object> = HashMap::new();
    let candidate = |&row: &i64| Candidate { event_row: row, snapshot: &snapshots[row as usize] };
    for (row, Snapshot { kind, id, .. }) in snapshots.iter().enumerate() {
        let (kind, id) = (kind.clone(), id.clone());
        let key = Key { source: String::new(), account: String::new(), livemode: false, kind, id };
        let stored = objects.get(&key);
        let rivals: Vec<_> =
            stored.iter().flat_map(|row| &row.memory.tied_events).map(candidate).collect();
        let object = rule(&key, stored, candidate(&(row as i64)), &rivals);
        objects.insert(key, object);
    }
    let mut families: HashMap<String, Vec<&Object>> = HashMap::new();
    for object in objects.values() {
        if let Some(family) = ledger::family(&object.key, &object.state) {
            families.entry(family.id).or_default().push(object);
        }
    }
    let mut totals = BTreeMap::new();
    for (id, members) in families {
        for ((kind, _), amount) in ledger::totals(&members) {
            totals.insert((id.clone(), serde_json::json!(kind).as_str().unwrap().into()), amount);
        }
    }
    let describe =
        |row: &Object| ((row.key.kind.clone(), row.key.id.clone()), row.describe(row.undecided));
    truth.compare(&objects.values().map(describe).collect(), &totals)
}

/// Returns how many histories left a row `uncertain`.
fn check(processor: Processor, histories: u64) -> u64 {
    let (mut rows, mut uncertain_rows, mut uncertain_histories) = (0, 0, 0);
    for seed in 0..histories {
        let audit = apply(OURS, processor, seed);
        assert!(audit.misses.is_empty(), "seed {seed}: {:#?}", audit.misses);
        (rows, uncertain_rows) = (rows + audit.rows, uncertain_rows + audit.uncertain);
        uncertain_histories += u64::from(audit.uncertain > 0);
    }
    println!(
        "uncertain: {uncertain_rows} of {rows} rows, in {uncertain_histories} of {histories} histories"
    );
    uncertain_histories
}

#[test]
fn no_stripe_history_is_silently_wrong_and_few_are_uncertain() {
    assert!(check(Processor::Stripe, 10_000) < 800);
}

#[test]
fn no_paddle_history_is_wrong_or_uncertain() {
    assert_eq!(check(Processor::Paddle, 10_000), 0);
}

#[test]
fn comparing_timestamps_alone_is_silently_wrong_either_way() {
    for (name, rule) in [("<", LESS), ("<=", LESS_OR_EQUAL)] {
        let wrong = (0..500)
            .filter(|&seed| !apply(rule, Processor::Stripe, seed).misses.is_empty())
            .count();
        println!("`{name}` leaves {wrong} of 500 histories silently wrong");
        assert!(wrong > 50);
    }
}
