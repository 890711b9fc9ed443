//! The order in which a migration takes its locks.
//!
//! A reader may hold one view and wait for a second, which the migration holds while it waits for the
//! first. The migration steps aside, and beside a busy application it would do so at every try. So each
//! try begins by locking what the earlier ones waited for, which brings it round to the readers' order.

use std::sync::Mutex;
use std::time::Duration;

use sqlx::query;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::locks::Lock;
use super::{Plans, Pool};

/// Well within the time for which a migration waits.
const LOOK_EVERY: Duration = Duration::from_millis(80);
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);

/// A statement that takes the lock for which a migration is waiting. `LOCK` on a view would take its tables too.
const AWAITED: &str = r"
    SELECT CASE relkind WHEN 'v' THEN format('ALTER VIEW tallyhook.%I RESET (check_option);', relname)
        ELSE format('LOCK tallyhook.%I IN %s MODE;', relname, regexp_replace(left(awaited.mode, -4), '([A-Z])', ' \1', 'g')) END
    FROM pg_locks turn JOIN pg_locks awaited USING (pid, database) JOIN pg_class c ON c.oid = awaited.relation
    WHERE turn.locktype = 'advisory' AND turn.classid = $1::integer::oid AND turn.granted AND NOT awaited.granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND relnamespace = to_regnamespace('tallyhook') AND relkind IN ('r', 'v')";

#[derive(Default)]
pub struct LockOrder(Mutex<Learned>);

#[derive(Default)]
struct Learned {
    steps_left: usize,
    /// The latest first.
    statements: Vec<String>,
}

impl LockOrder {
    /// What to run first. The lesson of one step is of no use to the next.
    pub fn statements_for(&self, steps_left: usize) -> String {
        let mut learned = self.0.lock().unwrap();
        if learned.steps_left != steps_left {
            *learned = Learned { steps_left, statements: Vec::new() };
        }
        learned.statements.concat()
    }

    /// Watches from another connection, since a timeout's error does not name its lock.
    /// It finishes its last look, or a pooler would be left with that transaction.
    pub async fn learn(&self, pool: &Pool, until: &CancellationToken) {
        let pool = pool.share(1, LOOK_TIMEOUT, Plans::Fresh);
        while until.run_until_cancelled(sleep(LOOK_EVERY)).await.is_some() {
            let steps_left = self.0.lock().unwrap().steps_left;
            let awaited = pool.value::<String>(query(AWAITED).bind(Lock::Migrate as i32)).await;
            let mut learned = self.0.lock().unwrap();
            if let Ok(Some(statement)) = awaited
                && learned.steps_left == steps_left
            {
                learned.statements.retain(|known| *known != statement);
                learned.statements.insert(0, statement);
            }
        }
    }
}
