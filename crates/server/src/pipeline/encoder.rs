//! From texts to embeddings and relevance scores, in no protocol's spelling.

use std::{sync::Arc, time::Instant};

use axum::http::StatusCode;
use tailrace_engine::EncoderEngine;
use tailrace_prompt::{EmbedInput, EncoderProcessor, Limit, PromptError};
use tailrace_types::{EncoderInfo, EncoderInput, TokenId, normalize};

use crate::{
    ApiError,
    blocking::{BlockingPool, Length},
    budget::Share,
};

/// OpenAI's limit.
const MAX_INPUTS: usize = 2048;
/// A number is held once as it is, and once in the reply's JSON.
const BYTES_PER_NUMBER: usize = 20;

/// A model that embeds or reranks. Clones share it.
#[derive(Clone)]
pub struct Encoder {
    engine: EncoderEngine,
    processor: Arc<EncoderProcessor>,
    pool: Arc<BlockingPool>,
}

/// What becomes of an input that is too long.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Truncate {
    #[default]
    Never,
    ToFit,
    /// To this many tokens, or the model's limit if that is lower.
    To(usize),
}

#[derive(Debug, Clone, Default)]
pub(crate) enum PromptChoice {
    /// The checkpoint's default, if it has one.
    #[default]
    Usual,
    /// One that the checkpoint must have.
    Named(String),
    /// The first of these that the checkpoint has, or else the usual one.
    Preferred(&'static [&'static str]),
}

#[derive(Debug, Default)]
pub(crate) struct EmbedRequest {
    pub inputs: Vec<EmbedInput>,
    pub truncate: Truncate,
    pub prompt: PromptChoice,
    /// Keeps only this many leading dimensions.
    pub dimensions: Option<usize>,
    /// Scales to length one even if the model does not.
    pub normalizes: bool,
}

#[derive(Debug)]
pub(crate) struct RerankRequest {
    pub query: String,
    pub documents: Arc<[String]>,
    pub instruction: Option<String>,
    pub truncate: Truncate,
    pub document_tokens: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Encoded {
    /// For each input an embedding, or for each document one logit.
    pub outputs: Vec<Vec<f32>>,
    pub prompt_tokens: usize,
}

impl Encoder {
    pub fn new(engine: EncoderEngine, processor: EncoderProcessor, prepare_threads: usize) -> Self {
        Self { engine, processor: Arc::new(processor), pool: Arc::new(BlockingPool::new(prepare_threads)) }
    }

    pub fn engine(&self) -> &EncoderEngine {
        &self.engine
    }

    /// `share` grows by what the inputs and the reply hold.
    pub(crate) async fn embed(&self, request: EmbedRequest, share: &mut Share) -> Result<Encoded, ApiError> {
        let EmbedRequest { inputs, truncate, prompt, dimensions, normalizes } = request;
        let EncoderInfo { dimensions: all, is_normalized, .. } = *self.engine.info();
        let kept = dimensions.unwrap_or(all);
        if !(1..=all).contains(&kept) {
            return Err(ApiError::invalid("dimensions", format!("must be from 1 to {all} for this model, not {kept}")));
        }
        if inputs.is_empty() {
            return Err(ApiError::invalid("input", "it is empty; give a text, or a list of texts"));
        }
        let prompt = self.prompt(prompt)?;
        let length = |input: &EmbedInput| match input {
            EmbedInput::Text(text) => text.len() + prompt.as_ref().map_or(0, String::len),
            EmbedInput::Tokens(tokens) => tokens.len(),
        };
        let lengths = inputs.iter().map(length).collect();
        let prepare = move |processor: &EncoderProcessor, limit: Limit<'_>| {
            Ok(processor.embed_inputs(&inputs, prompt.as_deref(), limit))
        };
        let mut encoded = self.encode("input", lengths, truncate, share, prepare).await?;
        for vector in encoded.outputs.iter_mut().filter(|_| kept < all || normalizes) {
            vector.truncate(kept);
            if is_normalized || normalizes {
                normalize(vector);
            }
        }
        Ok(encoded)
    }

    pub(crate) async fn rerank(&self, request: RerankRequest, share: &mut Share) -> Result<Encoded, ApiError> {
        let RerankRequest { query, documents, instruction, truncate, document_tokens } = request;
        let beside = query.len() + instruction.as_ref().map_or(0, String::len);
        let lengths = documents.iter().map(|document| beside + document.len()).collect();
        let prepare = move |processor: &EncoderProcessor, limit: Limit<'_>| {
            processor.rerank_inputs(&query, &documents, instruction.as_deref(), document_tokens, limit)
        };
        self.encode("documents", lengths, truncate, share, prepare).await
    }

    fn prompt(&self, choice: PromptChoice) -> Result<Option<String>, ApiError> {
        let prompts = self.processor.prompts();
        match choice {
            PromptChoice::Usual => Ok(None),
            PromptChoice::Preferred(names) => {
                Ok(names.iter().filter_map(|&name| prompts.get(name)).find(|prompt| !prompt.is_empty()).cloned())
            }
            PromptChoice::Named(name) => prompts.get(&name).cloned().map(Some).ok_or_else(|| {
                ApiError::invalid("prompt_name", format!("the model's prompts are {:?}, not {name:?}", prompts.keys()))
            }),
        }
    }

    /// `lengths` has each input's bytes, which are about the most tokens that it can have.
    async fn encode(
        &self,
        field: &str,
        lengths: Vec<usize>,
        truncate: Truncate,
        share: &mut Share,
        prepare: impl FnOnce(&EncoderProcessor, Limit<'_>) -> Result<Vec<Prepared>, PromptError> + Send + 'static,
    ) -> Result<Encoded, ApiError> {
        let arrived = Instant::now();
        let count = lengths.len();
        if count > MAX_INPUTS {
            return Err(ApiError::invalid(field, format!("expected up to {MAX_INPUTS} items, not {count}")));
        }
        let EncoderInfo { max_tokens, dimensions, .. } = *self.engine.info();
        let most_tokens: usize = lengths.iter().map(|&length| length.min(max_tokens)).sum();
        share.grow(most_tokens * size_of::<TokenId>() + count * dimensions * BYTES_PER_NUMBER)?;

        let tokens = Some(if let Truncate::To(asked) = truncate { asked.min(max_tokens) } else { max_tokens });
        let processor = self.processor.clone();
        let prepared = self.pool.run(Length::of_text(lengths.iter().sum()), move |cancelled| {
            Ok(prepare(
                &processor,
                Limit { tokens, truncate: truncate != Truncate::Never, cancelled: Some(cancelled) },
            )?)
        });
        let checked = |(index, input)| self.checked(input, truncate).map_err(|error| about(error, field, index));
        let inputs = prepared.await?.into_iter().enumerate().map(checked).collect::<Result<Vec<_>, _>>()?;
        let prompt_tokens = inputs.iter().map(|input| input.tokens.len()).sum();
        let outputs = self.engine.encode(inputs).await?;
        tracing::info!(inputs = count, prompt_tokens, ms = arrived.elapsed().as_millis() as u64, "encoded");
        Ok(Encoded { outputs, prompt_tokens })
    }

    fn checked(&self, input: Prepared, truncate: Truncate) -> Result<EncoderInput, ApiError> {
        let input = input.map_err(|error| match error {
            PromptError::TooLong { tokens, limit, exact } => {
                let about = if exact { "" } else { "about " };
                let advice = match truncate {
                    Truncate::Never => "Shorten it, or send \"truncate\": true to have its end cut off",
                    _ => "That leaves no room for any text beside the special tokens",
                };
                let message =
                    format!("it makes {about}{tokens} tokens, but the maximum context length is {limit}. {advice}");
                ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
            }
            other => other.into(),
        })?;
        self.engine.check(&input)?;
        Ok(input)
    }
}

type Prepared = Result<EncoderInput, PromptError>;

fn about(error: ApiError, field: &str, index: usize) -> ApiError {
    ApiError::invalid(format!("{field}[{index}]"), &error.message).with_code(error.code)
}
