//! Reads request bodies within a size, a deadline and a memory budget that all requests share.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// Ordinary events fit in this, so they get in even while large bodies have used up the budget.
const FREE_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 64 << 20;

pub enum BodyError {
    TooLarge,
    TooSlow,
    Broken,
    OverBudget,
}

pub struct Budget(Arc<Semaphore>);

/// A request's share of the budget, given back on drop.
#[derive(Default)]
pub struct Share(Option<OwnedSemaphorePermit>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }
}

impl Budget {
    pub async fn read(
        &self,
        mut body: Body,
        bytes_max: usize,
    ) -> Result<(Vec<u8>, Share), BodyError> {
        let announced = body.size_hint().lower();
        if announced > bytes_max as u64 {
            return Err(BodyError::TooLarge);
        }
        let (mut bytes, mut share) =
            (Vec::with_capacity(FREE_BYTES.min(announced as usize)), Share::default());
        let read = async {
            while let Some(frame) = body.frame().await {
                let Ok(chunk) = frame.map_err(|_| BodyError::Broken)?.into_data() else { continue };
                let size = bytes.len() + chunk.len();
                if size > bytes_max {
                    return Err(BodyError::TooLarge);
                }
                self.grow(&mut share, size.saturating_sub(FREE_BYTES).min(chunk.len()))?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| BodyError::TooSlow)??;
        Ok((bytes, share))
    }

    fn grow(&self, share: &mut Share, bytes: usize) -> Result<(), BodyError> {
        if bytes > 0 {
            let mut more = self
                .0
                .clone()
                .try_acquire_many_owned(bytes as u32)
                .map_err(|_| BodyError::OverBudget)?;
            share.0.take().into_iter().for_each(|held| more.merge(held));
            share.0 = Some(more);
        }
        Ok(())
    }
}
