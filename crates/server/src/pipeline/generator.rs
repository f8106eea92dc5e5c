//! The way into the pipeline.

use std::sync::{Arc, atomic::AtomicBool};

use tailrace_engine::{Engine, Limits};
use tailrace_prompt::{Limit, Processor};
use tailrace_types::{AdapterId, TokenId};

use super::{
    chat_input::ChatInput,
    generation::Generation,
    input::Input,
    model::ServedModel,
    options::Options,
    request_log::{RequestLog, UNREADABLE_CALLS},
    ticket::Ticket,
};
use crate::{ApiError, GeneratorConfig, blocking::Length, budget::Share, latencies::Latencies};

/// Clients count tokens to learn how much to cut, so counting goes at least this far, whatever the context.
const COUNTED_TOKENS: usize = 1 << 18;

/// A model with everything needed to talk to it. Clones share it.
#[derive(Clone)]
pub struct Generator(Arc<ServedModel>, Arc<Ticket>);

/// A chat's shares of the budgets for images.
#[derive(Default)]
struct ImageShares {
    /// Held until the prompt has been made.
    preparing: Vec<Share>,
    tiles: Option<Share>,
}

impl Generator {
    /// The engine may still be loading. Fails if a sampling default is out of range.
    pub fn new(engine: Engine, processor: Processor, config: GeneratorConfig) -> Result<Self, ApiError> {
        config.sampling.check()?;
        let ticket = Ticket::new(config.model_name.clone(), None, Arc::new(Latencies::new()));
        Ok(Self(Arc::new(ServedModel::new(engine, processor, config)), Arc::new(ticket)))
    }

    /// The same model, with an adapter that it has loaded.
    pub fn with_adapter(self, name: String, adapter: AdapterId) -> Self {
        let latencies = self.1.latencies.clone();
        self.with_ticket(Ticket::new(name, Some(adapter), latencies))
    }

    /// The same model, for one request.
    pub(crate) fn with_ticket(self, ticket: Ticket) -> Self {
        Self(self.0, Arc::new(ticket))
    }

    /// Validates, prepares and queues a request. Everything that can be refused is refused here.
    pub async fn start(&self, mut input: Input, mut options: Options) -> Result<Generation, ApiError> {
        options.adapter = options.adapter.or(self.1.adapter);
        let mut log = RequestLog::new(self.0.config.progress_interval);
        options.check(self.limits()?.model().vocab_size)?;
        input.check(&options)?;
        let mut images = ImageShares::default();
        if let Input::Chat(chat) = &mut input {
            images = self.load_images(chat, options.truncate).await?;
            log.unreadable_calls = self.0.has_unreadable_calls && !chat.chat.tools.is_empty();
        }
        let model = self.0.clone();
        let length = input.length(&options);
        let prepare = move |cancelled: &AtomicBool| {
            let ImageShares { preparing: _preparing, tiles } = images;
            Ok((model.prepare(input, &options, cancelled)?, tiles))
        };
        let (mut batch, tiles) = self.0.pool.run(length, prepare).await?;
        let streams = self.0.engine.submit(std::mem::take(&mut batch.requests))?;
        Ok(Generation::new(self.0.clone(), self.1.clone(), batch, streams, tiles, log))
    }

    /// Waits until there is room for the images to be decoded.
    async fn load_images(&self, input: &mut ChatInput, truncate: bool) -> Result<ImageShares, ApiError> {
        let takes_images = self.limits()?.model().takes_images && self.0.processor.takes_images();
        input.select_images(takes_images, self.0.config.max_images, truncate)?;
        if input.attachments.is_empty() {
            return Ok(ImageShares::default());
        }
        let mut preparing = input.download_images(&self.0.fetcher).await?;
        let model = self.0.clone();
        let mut moved = std::mem::take(input);
        let measure = move |_: &AtomicBool| {
            moved.unpack_images()?;
            let memory = moved.without_bad_images(|chat| model.processor.image_memory(chat))??;
            Ok((moved, memory))
        };
        let memory;
        (*input, memory) = self.0.pool.run(Length::Short, measure).await?;
        let budgets = self.0.image_budgets()?;
        let tiles = budgets.tiles.take(memory.tiles).await;
        preparing.push(budgets.decoding.take(memory.decoding).await);
        Ok(ImageShares { preparing, tiles: Some(tiles) })
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn name(&self) -> &str {
        self.1.name()
    }

    /// Fails unless the engine is ready.
    pub(crate) fn limits(&self) -> Result<&Limits, ApiError> {
        self.0.limits()
    }

    pub(crate) fn processor(&self) -> &Processor {
        &self.0.processor
    }

    pub(crate) fn warn_of_limits(&self) {
        if self.0.has_unreadable_calls {
            tracing::warn!("{UNREADABLE_CALLS}");
        }
    }

    /// The tokens that the model would be given for a chat, which may be longer than its context.
    pub(crate) async fn tokenize_chat(&self, mut input: ChatInput) -> Result<Vec<TokenId>, ApiError> {
        let images = self.load_images(&mut input, false).await?;
        self.count(input.length(), move |model, limit| {
            let _images = images;
            let prepared = input.without_bad_images(|chat| model.processor.prepare(chat, limit))?;
            Ok(prepared?.prompt.tokens)
        })
        .await
    }

    pub(crate) async fn tokenize_text(&self, text: String, add_special: bool) -> Result<Vec<TokenId>, ApiError> {
        self.count(Length::of_text(text.len()), move |model, limit| {
            Ok(model.processor.encode(&text, add_special, limit)?)
        })
        .await
    }

    pub(crate) async fn detokenize(&self, tokens: Vec<TokenId>, skip_special: bool) -> Result<String, ApiError> {
        let model = self.0.clone();
        self.0
            .pool
            .run(Length::of_text(tokens.len()), move |_| Ok(model.processor.decode(&tokens, skip_special)?))
            .await
    }

    async fn count(
        &self,
        length: Length,
        encode: impl FnOnce(&ServedModel, Limit<'_>) -> Result<Vec<TokenId>, ApiError> + Send + 'static,
    ) -> Result<Vec<TokenId>, ApiError> {
        let tokens = Some(self.limits()?.model().context_length.max(COUNTED_TOKENS));
        let model = self.0.clone();
        let work =
            move |cancelled: &AtomicBool| encode(&model, Limit { tokens, truncate: false, cancelled: Some(cancelled) });
        self.0.pool.run(length, work).await
    }
}
