//! Which SQL handlers may run inside a batch. One that fails or is slow there holds up the batch's
//! other events, while isolating an event costs it two more transactions.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use super::call::Call;
use super::lane::short_name;
use super::recent::Recent;

/// For all the SQL handlers of one batch together.
pub const BATCH_TIMEOUT: Duration = Duration::from_millis(500);
/// A call that takes no longer than this costs about as much as its isolation would.
const QUICK: Duration = Duration::from_millis(20);
/// Handlers that take longer than both of these hold up the other events in the queue.
const SLOW_IN_ALL: Duration = Duration::from_millis(100);
const SLOW_PER_CALL: Duration = Duration::from_millis(1);
/// Handlers that fail or slow a batch stay out of batches for 20 times what they cost, or this.
const DISTRUST_MIN: Duration = Duration::from_secs(1);

/// Its names are as in a lane.
#[derive(Default)]
pub struct Trust {
    /// Their last call was quick, and succeeded.
    proven: Mutex<HashSet<String>>,
    distrusted: Recent<String>,
}

impl Trust {
    /// Without a backlog, a handler that we know nothing good of can afford a transaction of its own.
    pub fn may_share_batch(&self, name: &str, has_backlog: bool) -> bool {
        !self.distrusted.contains(name)
            && (has_backlog || self.proven.lock().unwrap().contains(name))
    }

    pub fn note_run(&self, calls: &[Call], took: Duration, has_failed: bool) {
        let mut proven = self.proven.lock().unwrap();
        match !has_failed && took <= QUICK * calls.len() as u32 {
            true => proven.extend(names(calls)),
            false => names(calls).for_each(|name| drop(proven.take(&name))),
        }
    }

    pub fn note_batch(&self, calls: &[Call], took: Duration, has_failed: bool) {
        self.note_run(calls, took, has_failed);
        if has_failed || took > SLOW_IN_ALL.max(SLOW_PER_CALL * calls.len() as u32) {
            self.distrusted.extend(names(calls), DISTRUST_MIN.max(took.min(BATCH_TIMEOUT) * 20));
        }
    }

    pub fn distrust(&self, handler: &str, period: Duration) {
        self.distrusted.extend([short_name(handler).into()], period);
    }
}

fn names(calls: &[Call]) -> impl Iterator<Item = String> {
    calls.iter().map(|call| short_name(call.callee.name()).into())
}
