//! Finds the orders whose lines nobody has asked for: imported ones, and those from before the
//! source had an API key. It asks for a few at a time, so that a new order never waits behind them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::db::Pool;
use crate::state::fetches;

const ORDERS_AT_ONCE: i64 = 2000;
const REQUESTS_AT_ONCE: i64 = 4;
const PASS_EVERY: Duration = Duration::from_secs(10);
/// A pass rests at least this many times as long as it kept the database busy.
const REST_FACTOR: u32 = 200;
const REST_AFTER_REFUSAL: Duration = Duration::from_hours(6);

pub struct MissingLines(Mutex<Pass>);

#[derive(Clone)]
struct Pass {
    after: String,
    busy: Duration,
    due_at: Instant,
}

impl Pass {
    fn due_in(wait: Duration) -> Self {
        Self { after: String::new(), busy: Duration::ZERO, due_at: Instant::now() + wait }
    }
}

impl MissingLines {
    pub fn new() -> Self {
        Self(Pass::due_in(Duration::ZERO).into())
    }

    /// Takes the next step, if one is due. Call it while no fetch is waiting or under way.
    pub async fn step(&self, pool: &Pool, source: &str) {
        let (pass, started) = (self.0.lock().unwrap().clone(), Instant::now());
        if pass.due_at > started {
            return;
        }
        let next = fetches::request_missing_lines(
            pool,
            source,
            &pass.after,
            ORDERS_AT_ONCE,
            REQUESTS_AT_ONCE,
        )
        .await;
        let busy = pass.busy + started.elapsed();
        *self.0.lock().unwrap() = match next {
            Ok(Some(after)) => Pass { after, busy, ..pass },
            Ok(None) => Pass::due_in(PASS_EVERY.max(busy * REST_FACTOR)),
            // The other stages report an outage.
            Err(_) => Pass { due_at: started + PASS_EVERY, ..pass },
        };
    }

    /// The API will not give lines, so asking for the next order's is of no use.
    pub fn note_refusal(&self) {
        *self.0.lock().unwrap() = Pass::due_in(REST_AFTER_REFUSAL);
    }
}
