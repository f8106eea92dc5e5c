//! The engine and the processor of one model, and what its requests share.

use std::sync::OnceLock;

use tailrace_engine::{Engine, Limits};
use tailrace_prompt::{Processor, PromptError};
use tailrace_types::Overflow;

use super::fetch::Fetcher;
use crate::{ApiError, GeneratorConfig, blocking::BlockingPool, budget::Budget};

/// For downloaded files, tokenised prompts and replies that are being collected.
const REQUEST_BUDGET: usize = 512 << 20;
/// The budget for decoding images is this share of the memory limit, within these bounds.
const DECODING_SHARE: usize = 8;
const DECODING_BUDGET: (usize, usize) = (64 << 20, 2 << 30);

pub(super) struct ServedModel {
    pub engine: Engine,
    pub processor: Processor,
    pub config: GeneratorConfig,
    pub pool: BlockingPool,
    pub fetcher: Fetcher,
    pub requests: Budget,
    pub has_unreadable_calls: bool,
    images: OnceLock<ImageBudgets>,
}

pub(super) struct ImageBudgets {
    /// For the tiles of queued and running requests.
    pub tiles: Budget,
    pub decoding: Budget,
}

impl ServedModel {
    pub fn new(engine: Engine, processor: Processor, config: GeneratorConfig) -> Self {
        let requests = Budget::new(REQUEST_BUDGET);
        let GeneratorConfig { allow_private_image_urls, max_image_bytes, image_timeout, .. } = config;
        Self {
            pool: BlockingPool::new(config.prepare_threads),
            fetcher: Fetcher::new(allow_private_image_urls, max_image_bytes, image_timeout, requests.clone()),
            has_unreadable_calls: processor.has_unreadable_calls(),
            images: OnceLock::new(),
            engine,
            processor,
            config,
            requests,
        }
    }

    /// Fails unless the engine is ready.
    pub fn limits(&self) -> Result<&Limits, ApiError> {
        Ok(self.engine.limits()?)
    }

    /// They follow the memory plan, which is known only once the model has loaded.
    pub fn image_budgets(&self) -> Result<&ImageBudgets, ApiError> {
        let limits = self.limits()?;
        Ok(self.images.get_or_init(|| {
            let pool_bytes = limits.model().kv_cache.pool_bytes(&limits.model().pool);
            self.processor.keep_tiles_within(tailrace_types::recent_tile_bytes(pool_bytes));
            let decoding =
                (self.engine.stats().memory.limit / DECODING_SHARE).clamp(DECODING_BUDGET.0, DECODING_BUDGET.1);
            ImageBudgets {
                tiles: Budget::new(tailrace_types::open_tile_bytes(pool_bytes)),
                decoding: Budget::new(decoding),
            }
        }))
    }

    /// Gives a prompt that is too long the words that clients match, and the reason for the limit.
    pub fn explain(&self, error: PromptError) -> ApiError {
        match (error, self.limits()) {
            (PromptError::TooLong { tokens, exact, .. }, Ok(limits)) => {
                Overflow { exact, ..limits.overflow(tokens) }.into()
            }
            (error, _) => error.into(),
        }
    }
}
