//! The shared commit: requests that wait at the same moment go in one INSERT, with no timer.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{debug, warn};

use super::inbox::{self, Arrival};
use super::intake::{Intake, WRITERS};
use super::refusal::Refusal;
use crate::db;
use crate::http::body::MemoryPermit;
use crate::replica::context::Context;
use crate::signature::Rejection;

const KEEP_CONNECTION_EVERY: Duration = Duration::from_secs(1);
const WAITING_MAX: usize = 4096;
const BATCH_REQUESTS_MAX: usize = 256;
const BATCH_BYTES_MAX: usize = 4 << 20;

pub struct Committer {
    waiting: mpsc::Sender<Waiting>,
    writers: Arc<Writers>,
    timeout: Duration,
}

struct Waiting {
    arrival: Arrival,
    /// Held as long as the bytes are, even if the client has gone.
    _permit: MemoryPermit,
    stored: oneshot::Sender<usize>,
}

struct Writers {
    context: Arc<Context>,
    intake: Arc<Intake>,
    waiting: Mutex<mpsc::Receiver<Waiting>>,
}

impl Committer {
    /// The writers have connections of their own, and end when the committer is dropped.
    pub fn start(context: Arc<Context>, intake: Arc<Intake>) -> Self {
        let (sender, receiver) = mpsc::channel(WAITING_MAX);
        let timeout = context.config.timeouts.commit;
        tokio::spawn(keep_connection(context.clone(), intake.clone()));
        let writers = Arc::new(Writers { context, intake, waiting: Mutex::new(receiver) });
        for _ in 0..WRITERS {
            let writers = writers.clone();
            tokio::spawn(async move {
                while let Some(batch) = writers.next_batch().await {
                    writers.commit(batch).await;
                }
            });
        }
        Self { waiting: sender, writers, timeout }
    }

    /// Refuses a transmission id that has come with another body.
    pub async fn bind(
        &self,
        source: &str,
        transmission_id: &str,
        body: &[u8],
    ) -> Result<(), Refusal> {
        let bound =
            inbox::bind_transmission(&self.writers.intake.pool, source, transmission_id, body);
        match timeout(self.timeout, bound).await.unwrap_or(Err(db::Error::Silent)) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Refusal::Signature { rejection: Rejection::Reused, is_event: false }),
            Err(error) => {
                self.writers.report_failure(&error, 1);
                Err(Refusal::Unavailable)
            }
        }
    }

    /// Returns how many of the events were new, once they are durable.
    pub async fn commit(&self, arrival: Arrival, permit: MemoryPermit) -> Result<usize, Refusal> {
        let (stored, receipt) = oneshot::channel();
        let waiting = Waiting { arrival, _permit: permit, stored };
        self.waiting.try_send(waiting).map_err(|_| Refusal::Overloaded)?;
        timeout(self.timeout, receipt).await.ok().and_then(Result::ok).ok_or(Refusal::Unavailable)
    }
}

async fn keep_connection(context: Arc<Context>, intake: Arc<Intake>) {
    loop {
        // A webhook that finds no connection reports why.
        intake.pool.keep_one().await.ok();
        if !context.rest(KEEP_CONNECTION_EVERY).await {
            return;
        }
    }
}

impl Writers {
    async fn next_batch(&self) -> Option<Vec<Waiting>> {
        let mut waiting = self.waiting.lock().await;
        let first = waiting.recv().await?;
        // Requests that are already in the socket buffers get to join.
        tokio::task::yield_now().await;
        let (mut bytes, mut batch) = (first.arrival.bytes(), vec![first]);
        while batch.len() < BATCH_REQUESTS_MAX
            && bytes < BATCH_BYTES_MAX
            && let Ok(next) = waiting.try_recv()
        {
            bytes += next.arrival.bytes();
            batch.push(next);
        }
        Some(batch)
    }

    async fn commit(&self, batch: Vec<Waiting>) {
        let deadline = Instant::now() + self.context.config.timeouts.commit;
        let mut groups = vec![batch];
        let mut reconnected = false;
        while let Some(mut group) = groups.pop() {
            // One that has had its 503, or has hung up, will be sent again.
            group.retain(|waiting| !waiting.stored.is_closed());
            if group.is_empty() {
                continue;
            }
            let inserted = timeout_at(deadline, self.insert(&group)).await;
            match inserted.unwrap_or(Err(db::Error::Silent)) {
                Ok(counts) => group.into_iter().zip(counts).for_each(|(w, n)| self.answer(w, n)),
                // A connection may have died at rest, as it does when Postgres restarts.
                Err(error @ db::Error::Sql(_)) if error.is_outage() && !reconnected => {
                    reconnected = true;
                    groups.push(group);
                }
                Err(error) if !error.is_outage() && group.len() > 1 => {
                    // One bad row must not fail its neighbours.
                    let half = group.split_off(group.len() / 2);
                    groups.extend([half, group]);
                }
                Err(error) => self.report_failure(&error, group.len()),
            }
        }
    }

    fn report_failure(&self, error: &db::Error, requests: usize) {
        self.intake.note_failure();
        warn!(%error, requests, "Cannot commit; answering 503");
    }

    async fn insert(&self, group: &[Waiting]) -> db::Result<Vec<usize>> {
        let arrivals: Vec<&Arrival> = group.iter().map(|waiting| &waiting.arrival).collect();
        let counts = inbox::commit(&self.intake.pool, &arrivals).await?;
        self.context.events_stored.notify_one();
        Ok(counts)
    }

    fn answer(&self, waiting: Waiting, stored: usize) {
        let Arrival { source, events, .. } = &waiting.arrival;
        self.context.metrics.stored(source, stored);
        for event in events {
            debug!(source, event_id = event.event_id, new = stored > 0, "Accepted an event");
        }
        waiting.stored.send(stored).ok();
    }
}
