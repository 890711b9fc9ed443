//! Wakes the consumers of queues. A NOTIFY holds one lock of the whole cluster through its commit,
//! so it is sent from here, a few times a second at most, and never with an event.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::recipients;
use crate::db::{Pool, Result};

/// While a queue has work but nothing new, in case a consumer began to listen meanwhile.
const REMIND_EVERY: Duration = Duration::from_secs(1);

/// By queue: the last message that was due, and when its consumers were told.
#[derive(Default)]
pub struct Notified(HashMap<String, (i64, Instant)>);

impl Notified {
    pub async fn notify(&mut self, pool: &Pool) -> Result<()> {
        self.0.retain(|_, (_, at)| at.elapsed() < REMIND_EVERY);
        let mut due = recipients::due_queues(pool).await?;
        due.retain(|(queue, last)| self.0.get(queue).is_none_or(|(told, _)| told != last));
        if !due.is_empty() {
            recipients::notify(pool, &Vec::from_iter(due.iter().map(|(queue, _)| queue.clone())))
                .await?;
            self.0.extend(due.into_iter().map(|(queue, last)| (queue, (last, Instant::now()))));
        }
        Ok(())
    }
}
