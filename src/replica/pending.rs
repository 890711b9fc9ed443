//! The one question that an idle replica asks. Stages look only for the work that it finds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;
use tracing::warn;

use super::context::{Backlog, Context, POLL_EVERY, Pending};
use crate::db::{Pool, Result};

/// An old snapshot can make the question slow. After such an answer the stages look for
/// themselves, from their bookmarks, for ten times as long as it took.
const SLOW: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);

pub const LOOK: &str = "SELECT tallyhook.pending_work()";

#[derive(Deserialize)]
struct Found {
    new_events: bool,
    jobs: Vec<Backlog>,
    #[serde(flatten)]
    others: Pending,
}

async fn look(pool: &Pool) -> Result<Found> {
    let mut rows: Vec<(Json<Found>,)> = pool.call(query(LOOK)).await?;
    Ok(rows.pop().ok_or(sqlx::Error::RowNotFound)?.0.0)
}

pub async fn poll(context: Arc<Context>, pool: Pool) {
    let (mut jobs, mut paused_until, mut is_failing) = (Vec::new(), Instant::now(), false);
    loop {
        let (mut pending, mut new_events, started) = (Pending::UNKNOWN, true, Instant::now());
        if started >= paused_until {
            match look(&pool).await {
                Ok(found) => {
                    pending = Pending { jobs: !found.jobs.is_empty(), ..found.others };
                    (new_events, jobs, is_failing) = (found.new_events, found.jobs, false);
                    if started.elapsed() > SLOW {
                        paused_until = Instant::now() + PAUSE_MAX.min(started.elapsed() * 10);
                    }
                }
                // The applier reports an outage.
                Err(error) if is_failing || error.is_transient() => {}
                Err(error) => {
                    is_failing = true;
                    warn!(%error, "Cannot look for work; retries wait until it can");
                }
            }
        }
        context.pending.send_replace(pending);
        context.wake(jobs.iter().cloned());
        if new_events {
            context.events_stored.notify_one();
        }
        if !context.rest(POLL_EVERY).await {
            return;
        }
    }
}
