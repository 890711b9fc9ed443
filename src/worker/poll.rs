//! The one question that an idle replica asks. Stages poll only for the kinds of work that it finds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::shared::Shared;
use crate::server::context::POLL_EVERY;
use crate::store::pending::{self, Pending};

/// An old snapshot can make the question slow, and each stage knows a cheaper way to ask its own
/// part. So after one that is slow or fails, they do that for a while, and report what is wrong.
const SLOW: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_secs(10);

pub async fn run(shared: Arc<Shared>) {
    let (context, mut paused_until) = (&shared.context, Instant::now());
    while context.rest(POLL_EVERY).await {
        let mut pending = Pending::UNKNOWN;
        if Instant::now() >= paused_until {
            match timeout(SLOW, pending::look(&shared.pool)).await {
                Ok(Ok(found)) => pending = found,
                _ => paused_until = Instant::now() + PAUSE,
            }
        }
        context.pending.send_replace(pending);
        // What it saw is most likely in the hands of a batch that has just begun.
        if pending.new_events && shared.last_batch_began.lock().unwrap().elapsed() > POLL_EVERY / 2
        {
            context.events_stored.notify_one();
        }
    }
}
