//! Reads request bodies within a size, a deadline and a memory budget that all requests share.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Ordinary events fit in this, so they get in even while large bodies have used up the budget.
const FREE_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 64 << 20;

pub enum BodyError {
    TooLarge,
    TooSlow,
    Broken,
    OverBudget,
}

pub struct Budget {
    bytes: Arc<Semaphore>,
    timeout: Duration,
}

/// A request's part of the budget, given back on drop.
#[derive(Default)]
pub struct MemoryPermit(Option<OwnedSemaphorePermit>);

impl Budget {
    pub fn new(timeout: Duration) -> Self {
        Self { bytes: Arc::new(Semaphore::new(BUDGET_BYTES)), timeout }
    }

    pub async fn read(
        &self,
        mut body: Body,
        bytes_max: usize,
    ) -> Result<(Vec<u8>, MemoryPermit), BodyError> {
        let announced = body.size_hint().lower();
        if announced > bytes_max as u64 {
            return Err(BodyError::TooLarge);
        }
        let (mut bytes, mut permit) =
            (Vec::with_capacity(FREE_BYTES.min(announced as usize)), MemoryPermit::default());
        let read = async {
            while let Some(frame) = body.frame().await {
                let Ok(chunk) = frame.map_err(|_| BodyError::Broken)?.into_data() else { continue };
                let size = bytes.len() + chunk.len();
                if size > bytes_max {
                    return Err(BodyError::TooLarge);
                }
                self.grow(&mut permit, size.saturating_sub(FREE_BYTES).min(chunk.len()))?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        tokio::time::timeout(self.timeout, read).await.map_err(|_| BodyError::TooSlow)??;
        Ok((bytes, permit))
    }

    fn grow(&self, permit: &mut MemoryPermit, bytes: usize) -> Result<(), BodyError> {
        if bytes > 0 {
            let mut more = self
                .bytes
                .clone()
                .try_acquire_many_owned(bytes as u32)
                .map_err(|_| BodyError::OverBudget)?;
            permit.0.take().into_iter().for_each(|held| more.merge(held));
            permit.0 = Some(more);
        }
        Ok(())
    }
}
