//! Reads request bodies within a size, a deadline and a memory budget that all requests share.
//!
//! When the budget is used up, the unfinished body that began first is dropped. A real webhook
//! arrives in a moment, so slow senders cannot keep it out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout};

const BUDGET_BYTES: usize = 20 << 20;
/// For a body that is dropped to give back its part.
const DROPPING_TAKES: Duration = Duration::from_millis(5);
/// For bodies that are being committed to give back theirs.
const WAIT_MAX: Duration = Duration::from_secs(1);

pub enum BodyError {
    TooLarge,
    TooSlow,
    Broken,
    OverBudget,
}

pub struct Budget {
    bytes: Arc<Semaphore>,
    bytes_max: usize,
    timeout: Duration,
    /// The bodies that are being read, in the order in which they began. To remove one ends it.
    unfinished: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    begun: AtomicU64,
}

/// A request's part of the budget, given back on drop.
#[derive(Default)]
pub struct MemoryPermit(Option<OwnedSemaphorePermit>);

/// A place among the unfinished bodies, given up on drop.
struct Reading<'a>(&'a Budget, u64);

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.unfinished.lock().unwrap().remove(&self.1);
    }
}

impl Budget {
    /// `bytes_max` and `timeout` are for one body.
    pub fn new(bytes_max: usize, timeout: Duration) -> Self {
        let bytes = Arc::new(Semaphore::new(BUDGET_BYTES.max(2 * bytes_max)));
        Self { bytes, bytes_max, timeout, unfinished: Mutex::default(), begun: AtomicU64::new(0) }
    }

    pub async fn read(&self, mut body: Body) -> Result<(Vec<u8>, MemoryPermit), BodyError> {
        if body.size_hint().lower() > self.bytes_max as u64 {
            return Err(BodyError::TooLarge);
        }
        let (reading, (keep, dropped)) =
            (Reading(self, self.begun.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
        self.unfinished.lock().unwrap().insert(reading.1, keep);
        let (mut bytes, mut permit) = (Vec::new(), MemoryPermit::default());
        let read = async {
            while let Some(frame) = body.frame().await {
                let Ok(chunk) = frame.map_err(|_| BodyError::Broken)?.into_data() else { continue };
                let size = bytes.len() + chunk.len();
                if size > self.bytes_max {
                    return Err(BodyError::TooLarge);
                }
                if size > bytes.capacity() {
                    let announced = body
                        .size_hint()
                        .upper()
                        .map_or(self.bytes_max, |left| size + left as usize);
                    let capacity = size.max(2 * bytes.capacity()).min(announced);
                    let mut more = self.take(capacity - bytes.capacity(), &reading).await?;
                    permit.0.take().into_iter().for_each(|held| more.merge(held));
                    permit.0 = Some(more);
                    bytes.reserve_exact(capacity - bytes.len());
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        tokio::select! {
            biased;
            read = timeout(self.timeout, read) => read.map_err(|_| BodyError::TooSlow)??,
            _ = dropped => return Err(BodyError::OverBudget),
        }
        Ok((bytes, permit))
    }

    async fn take(
        &self,
        bytes: usize,
        reading: &Reading<'_>,
    ) -> Result<OwnedSemaphorePermit, BodyError> {
        let deadline = Instant::now() + WAIT_MAX;
        loop {
            if let Ok(permit) = self.bytes.clone().try_acquire_many_owned(bytes as u32) {
                return Ok(permit);
            } else if Instant::now() > deadline {
                return Err(BodyError::OverBudget);
            }
            if let Some(oldest) = self.unfinished.lock().unwrap().first_entry()
                && *oldest.key() < reading.1
            {
                oldest.remove();
            }
            tokio::time::sleep(DROPPING_TAKES).await;
        }
    }
}
