//! Bounds the host memory that open requests hold together.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::ApiError;

#[derive(Debug, Clone)]
pub(crate) struct Budget {
    free: Arc<Semaphore>,
    total: usize,
}

/// Bytes of a budget, which go back to it when this is dropped.
#[derive(Debug)]
pub(crate) struct Share {
    permit: OwnedSemaphorePermit,
    total: usize,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let total = bytes.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(total)), total }
    }

    pub fn empty_share(&self) -> Share {
        let permit = self.free.clone().try_acquire_many_owned(0).expect("the semaphore is never closed");
        Share { permit, total: self.total }
    }

    /// Waits its turn. More than the whole budget is given once nothing else holds any.
    pub async fn take(&self, bytes: usize) -> Share {
        let permits = bytes.min(self.total).try_into().unwrap_or(u32::MAX);
        let permit = self.free.clone().acquire_many_owned(permits).await.expect("the semaphore is never closed");
        Share { permit, total: self.total }
    }
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.permit.num_permits()
    }

    /// Never waits: two shares that each waited to grow could wait for ever.
    pub fn grow(&mut self, bytes: usize) -> Result<(), ApiError> {
        if self.bytes().saturating_add(bytes) > self.total {
            let message = format!(
                "this request would hold over {} MiB of the server's memory; send fewer prompts or choices, \
                 ask for fewer log-probabilities, or stream the reply",
                self.total >> 20
            );
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "memory_limit_exceeded", message));
        }
        let more = self.permit.semaphore().clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        let busy = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "too many large requests are open");
        self.permit.merge(more.map_err(busy)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn shares_grow_until_the_budget_is_spent() {
        let budget = Budget::new(10);
        let [mut first, mut second] = [(); 2].map(|()| budget.empty_share());
        first.grow(6).unwrap();
        assert_eq!(second.grow(6).unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(first.grow(5).unwrap_err().status, StatusCode::BAD_REQUEST);
        assert!(budget.take(99).now_or_never().is_none());
        drop(first);
        assert_eq!(budget.take(99).now_or_never().unwrap().bytes(), 10);
    }
}
