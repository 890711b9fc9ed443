//! A fault run's traffic.

use std::collections::BTreeMap;

use super::storm::Sequence;
use crate::support::*;

/// What has been generated so far, and what it should lead to.
#[derive(Default)]
pub struct Expected {
    pub history: History,
    pub events: usize,
    pub requests: usize,
    /// For objects whose events are sent in order: how often each came to have each status.
    pub entries: BTreeMap<(String, String), i32>,
}

impl Expected {
    /// Forty more customers, and five lives. Half of the customers have their events sent in order. The others' are
    /// shuffled together, and a fifth of those are sent twice.
    pub fn wave(&mut self, first_customer: u64, rng: &mut fastrand::Rng) -> Vec<Sequence> {
        let mut sequences = Vec::new();
        for customer in first_customer..first_customer + 40 {
            let one = Generator { full_size: false, ..Generator::new(Processor::STRIPE) }
                .play([customer]);
            self.events += one.events.len();
            self.history.truth.extend(one.truth);
            if customer % 2 == 0 {
                self.note_statuses(&one.events);
                sequences.push(bodies(&one.events));
            } else {
                let copies = |body| vec![vec![body]; 1 + usize::from(rng.u8(..5) == 0)];
                sequences.extend(bodies(&one.events).into_iter().flat_map(copies));
            }
        }
        rng.shuffle(&mut sequences);
        // All the events of each of these are sent at once, and so reach both replicas.
        for seed in first_customer..first_customer + 5 {
            let (_, mut life) =
                Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.life(seed);
            self.events += life.events.len();
            self.history.truth.extend(life.truth);
            rng.shuffle(&mut life.events);
            sequences.extend(bodies(&life.events).into_iter().map(|body| vec![body]));
        }
        self.requests += sequences.iter().map(Vec::len).sum::<usize>();
        sequences
    }

    fn note_statuses(&mut self, events: &[Event]) {
        let mut last = BTreeMap::new();
        for object in events.iter().map(|event| &event.body["data"]["object"]) {
            if let (Some("subscription" | "invoice" | "charge"), Some(id), Some(status)) =
                (object["object"].as_str(), object["id"].as_str(), object["status"].as_str())
                && last.insert(id, status) != Some(status)
            {
                *self.entries.entry((id.into(), status.into())).or_default() += 1;
            }
        }
    }

    /// Each status was told, or is a dead letter. One that was entered once has one of the two.
    pub async fn check_messages(&self, database: &Database) {
        database.sql("CREATE TABLE expected (object_id text, status text, entries int)").await;
        let (ids, statuses): (Vec<_>, Vec<_>) = self.entries.keys().cloned().unzip();
        let insert = sqlx::query("INSERT INTO expected SELECT * FROM unnest($1, $2, $3)")
            .bind(ids)
            .bind(statuses);
        insert
            .bind(Vec::from_iter(self.entries.values().copied()))
            .execute(&database.pool)
            .await
            .unwrap();
        let wrong = "SELECT object_id, status, entries, count, (
                SELECT jsonb_agg(jsonb_build_array(e.id, e.type, e.occurred_at, e.attempts, e.status, e.outcome) ORDER BY e.id)
                FROM events e WHERE e.object_id = expected.object_id
            ) FROM expected LEFT JOIN (
                SELECT object_id, status, count(*) FROM (
                    TABLE told UNION ALL
                    SELECT object_id, split_part(d.type, '.', 3) FROM dead_letters d JOIN events e ON e.id = event_row
                    WHERE d.overtaken AND handler = 'flaky'
                ) outcomes GROUP BY 1, 2
            ) found USING (object_id, status) WHERE count IS NULL OR entries = 1 AND count > 1";
        database.check(wrong, "").await;
    }
}
