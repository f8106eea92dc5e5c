//! From a chat or a raw prompt to a stream of updates, in no protocol's spelling.

mod choice;
mod fetch;
mod generation;
mod input;
mod options;
mod prepare;
mod reply;

use std::{sync::Arc, time::Instant};

use tailrace_engine::{Engine, Health};
use tailrace_prompt::Processor;
use tailrace_types::ModelInfo;

pub use generation::Generation;
pub use input::{ChatInput, Input, RawPrompt};
pub(crate) use input::{Content, ImageSource};
pub use options::{Options, SamplingOptions};
pub use reply::{Finish, Scored, Update, Usage};

use crate::{ApiError, GeneratorConfig, blocking::BlockingPool, metrics::Latencies};
use fetch::Fetcher;

/// A model with everything needed to talk to it. Clones share it.
#[derive(Clone)]
pub struct Generator(Arc<Model>);

struct Model {
    engine: Engine,
    processor: Processor,
    config: GeneratorConfig,
    pool: BlockingPool,
    fetcher: Fetcher,
    latencies: Latencies,
}

impl Generator {
    /// The engine may still be loading. Fails if a sampling default is out of range.
    pub fn new(engine: Engine, processor: Processor, config: GeneratorConfig) -> Result<Self, ApiError> {
        config.sampling.check()?;
        let pool = BlockingPool::new(config.prepare_threads);
        let fetcher = Fetcher::new(config.allow_private_image_urls, config.max_image_bytes, config.image_timeout);
        Ok(Self(Arc::new(Model { engine, processor, config, pool, fetcher, latencies: Latencies::new() })))
    }

    /// Validates, prepares and queues a request. Everything that can be refused is refused here.
    pub async fn start(&self, mut input: Input, options: Options) -> Result<Generation, ApiError> {
        let arrived = Instant::now();
        options.check(self.0.info()?.vocab_size)?;
        input.check(&options)?;
        if let Input::Chat(chat) = &mut input {
            self.0.download_images(chat).await?;
        }
        let model = self.0.clone();
        let (requests, choices, unenforced) = self.0.pool.run(move || model.prepare(input, &options)).await?;
        let streams = self.0.engine.submit(requests)?;
        Ok(Generation::new(self.0.clone(), choices, streams, unenforced, arrived))
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.config.model_name
    }

    /// Fails unless the engine is ready.
    pub(crate) fn info(&self) -> Result<&ModelInfo, ApiError> {
        self.0.info()
    }

    pub(crate) fn latencies(&self) -> &Latencies {
        &self.0.latencies
    }

    /// Runs `work` on a blocking thread.
    pub(crate) async fn with_processor<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Processor) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let model = self.0.clone();
        self.0.pool.run(move || work(&model.processor)).await
    }

    /// The tokens that the model would be given for a chat, which may be longer than its context.
    pub(crate) async fn tokenize_chat(&self, mut input: ChatInput) -> Result<Vec<u32>, ApiError> {
        let limit = tailrace_prompt::Limit { tokens: Some(self.tokenize_limit()?), truncate: false };
        self.0.download_images(&mut input).await?;
        self.with_processor(move |processor| Ok(processor.prepare(&input.into_chat()?, limit)?.prompt.tokens)).await
    }

    /// Clients count tokens to learn how much to cut, so counting goes past the context, though not without end.
    pub(crate) fn tokenize_limit(&self) -> Result<usize, ApiError> {
        Ok(self.info()?.context_length.max(1 << 18))
    }
}

impl Model {
    fn info(&self) -> Result<&ModelInfo, ApiError> {
        match (self.engine.health(), self.engine.info()) {
            (Health::Ready, Some(info)) => Ok(info),
            (health, _) => Err(ApiError::unavailable(health.to_string())),
        }
    }
}
