//! Runs work that would stall the async threads.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::Semaphore;

use crate::ApiError;

/// Blocking threads, of which only a few work at once: they share cores and memory with the model.
pub(crate) struct BlockingPool {
    any: Arc<Semaphore>,
    /// One more thread, so that long jobs cannot keep a short one waiting.
    short: Arc<Semaphore>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    Long,
}

impl Length {
    pub fn of_text(bytes: usize) -> Self {
        if bytes <= 256 << 10 { Self::Short } else { Self::Long }
    }
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl BlockingPool {
    pub fn new(threads: usize) -> Self {
        Self { any: Arc::new(Semaphore::new(threads.max(1))), short: Arc::new(Semaphore::new(1)) }
    }

    /// `work` is given a flag that is set if the client leaves. A panic in it fails this request alone.
    pub async fn run<T: Send + 'static>(
        &self,
        length: Length,
        work: impl FnOnce(&AtomicBool) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = tokio::select! {
            permit = self.any.clone().acquire_owned() => permit,
            permit = self.short.clone().acquire_owned(), if length == Length::Short => permit,
        };
        let span = tracing::Span::current();
        let cancelled = Arc::new(AtomicBool::new(false));
        let _waiting = SetOnDrop(cancelled.clone());
        // The thread keeps the permit, because the work takes a moment to notice the flag.
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&cancelled))
        });
        task.await.map_err(|_| ApiError::internal("the server failed while preparing this request"))?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_long_job_delays_no_short_one_and_ends_when_it_is_dropped() {
        let pool = BlockingPool::new(1);
        let endless = pool.run(Length::Long, |cancelled| {
            while !cancelled.load(Relaxed) {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(0)
        });
        let first = tokio::select! {
            biased;
            result = endless => result,
            result = pool.run(Length::Short, |_| Ok(1)) => result,
        };
        assert_eq!(first, Ok(1));
        assert_eq!(pool.run(Length::Long, |_| Ok(2)).await, Ok(2));
    }
}
