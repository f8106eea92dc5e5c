//! The CPU work before a request is queued: template, tokens, images and grammar.

use std::sync::{Arc, atomic::AtomicBool};

use tailrace_prompt::{Chat, Dropped, Limit, MessageStarts, Prepared, PromptError, ReplyShape, Unenforced};
use tailrace_types::{Constraint, Prompt, Request, Sampling, TokenId};

use super::{
    input::{Input, RawPrompt},
    min_tokens::MinTokens,
    model::ServedModel,
    options::{Options, check_tokens},
    output::{OutputProcessor, OutputSetup},
};
use crate::{ApiError, budget::Share};

/// One request and one parser for each choice of each prompt, in the order of the choices' indexes.
pub(super) struct PreparedBatch {
    pub requests: Vec<Request>,
    pub choices: Vec<OutputProcessor>,
    pub unenforced: Unenforced,
    pub memory: Share,
    /// How many attachments became notes.
    pub notes: usize,
}

/// A prompt, with the text to repeat if it is echoed.
type Echoed = (Prepared, Option<Arc<str>>);

impl ServedModel {
    pub fn prepare(&self, input: Input, options: &Options, cancelled: &AtomicBool) -> Result<PreparedBatch, ApiError> {
        let longest = Some(self.limits()?.max_prompt_tokens()).filter(|&tokens| tokens < usize::MAX);
        let limit = Limit { tokens: longest, truncate: options.truncate, cancelled: Some(cancelled) };
        let is_chat = matches!(input, Input::Chat(_));
        let mut stop_tokens = options.stop_tokens.clone();
        let mut memory = self.requests.empty_share();
        let mut prompts = Vec::new();
        let mut add = |prompt: Echoed| {
            memory.grow(held_bytes(&prompt, options))?;
            prompts.push(prompt);
            Ok::<_, ApiError>(())
        };
        let mut notes = 0;
        match input {
            Input::Chat(mut input) => {
                input.follow(&options.rules.tool_choice);
                let prepared = input.without_bad_images(|chat| self.prepare_chat(chat, options, limit))?;
                add((prepared.map_err(|error| self.explain(error))?, None))?;
                notes = input.notes;
            }
            Input::Raw(raw) => {
                if !options.ignore_eos && raw.iter().any(|prompt| matches!(prompt, RawPrompt::Infill { .. })) {
                    stop_tokens.extend(self.processor.infill_stop_tokens());
                }
                raw.into_iter().try_for_each(|prompt| add(self.prepare_raw(prompt, options.echo, limit)?))?;
            }
        }

        // Raw prompts all have the same shape, so one grammar and one parser serve a whole batch.
        let shape = &prompts[0].0.reply;
        let grammar = self.processor.constraint(shape, &options.rules)?;
        let mut unenforced = grammar.as_ref().map(|grammar| grammar.unenforced().clone()).unwrap_or_default();
        unenforced.add_tool_grammars(shape, &options.rules);
        let parser = match is_chat {
            true => self.processor.chat_parser(shape, &options.rules, &options.text),
            false => self.processor.text_parser(&options.text),
        };
        // A grammar that has ended allows nothing but a stop token.
        if !options.ignore_eos || grammar.is_some() {
            stop_tokens.extend(self.processor.stop_tokens());
        }
        let vocab_size = self.limits()?.model().vocab_size;
        let constraint = || -> Option<Box<dyn Constraint>> {
            let inner = grammar.clone().map(|grammar| Box::new(grammar) as Box<dyn Constraint>);
            match options.text.min_tokens {
                0 => inner,
                remaining => {
                    Some(Box::new(MinTokens { remaining, stop_tokens: stop_tokens.clone(), vocab_size, inner }))
                }
            }
        };
        let sampling = options.sampling.over(self.config.sampling.over(self.processor.sampling_defaults().clone()));
        let prediction: Arc<[TokenId]> = match self.processor.encode(&options.prediction, false, limit) {
            // It is only a hint, and no reply could be that long.
            Err(error) if error.is_too_long() => Arc::default(),
            tokens => tokens?.into(),
        };
        memory.grow(size_of_val(&*prediction))?;

        let mut requests = Vec::new();
        let mut choices = Vec::new();
        for (Prepared { mut prompt, dropped, message_starts, .. }, echo) in prompts {
            salt_tiles(&mut prompt, &options.cache_salt);
            prompt.adapter = options.adapter;
            let message_starts = Arc::new(message_starts);
            let prompt = Arc::new(prompt);
            let include_stop = options.text.include_stop;
            let setup = OutputSetup {
                parser: parser.clone(),
                echo,
                dropped,
                message_starts,
                reports_stop_token: !is_chat,
                include_stop,
            };
            for index in 0..options.choices {
                let request = Request {
                    prompt: prompt.clone(),
                    sampling: Sampling {
                        seed: options.seed_for(index),
                        logit_bias: options.logit_bias.clone(),
                        ..sampling.clone()
                    },
                    max_tokens: options.max_tokens,
                    stop_tokens: stop_tokens.clone(),
                    logprobs: options.logprobs,
                    prompt_logprobs: options.logprobs.filter(|_| setup.echo.is_some()),
                    constraint: constraint(),
                    prediction: prediction.clone(),
                    drafter: None,
                    cache_salt: options.cache_salt.clone(),
                };
                choices.push(OutputProcessor::new(&request, setup.clone(), index == 0));
                requests.push(request);
            }
        }
        Ok(PreparedBatch { requests, choices, unenforced, memory, notes })
    }

    /// Truncation leaves room for the reply, unless the last turn needs that room itself.
    fn prepare_chat(&self, chat: &Chat, options: &Options, limit: Limit<'_>) -> Result<Prepared, PromptError> {
        if let Some(longest) = limit.tokens.filter(|_| limit.truncate) {
            let room = options.max_tokens.unwrap_or(longest / 8).min(longest / 4);
            match self.processor.prepare(chat, Limit { tokens: Some(longest - room), ..limit }) {
                Err(error) if error.is_too_long() => {}
                prepared => return prepared,
            }
        }
        self.processor.prepare(chat, limit)
    }

    fn prepare_raw(&self, prompt: RawPrompt, echo: bool, limit: Limit<'_>) -> Result<Echoed, ApiError> {
        let (tokens, echoed) = match prompt {
            RawPrompt::Text { text, add_special } => {
                let tokens = self.processor.encode(&text, add_special, limit);
                (tokens.map_err(|error| self.explain(error))?, echo.then_some(text))
            }
            RawPrompt::Tokens(tokens) => {
                check_tokens("prompt", tokens.iter().copied(), self.limits()?.model().vocab_size)?;
                let text = echo.then(|| self.processor.decode(&tokens, false)).transpose()?;
                (tokens, text)
            }
            RawPrompt::Infill { prefix, suffix } => {
                let tokens =
                    self.processor.encode_infill(&prefix, &suffix, limit).map_err(|error| self.explain(error))?;
                let untrained = || ApiError::unsupported("suffix", "this model has no fill-in-the-middle tokens");
                (tokens.ok_or_else(untrained)?, None)
            }
        };
        let prepared = Prepared {
            prompt: Prompt::from(tokens),
            dropped: Dropped::default(),
            message_starts: MessageStarts::default(),
            reply: ReplyShape::default(),
        };
        Ok((prepared, echoed.map(Into::into)))
    }
}

/// Encodings are cached by their tiles' keys, and a quick answer would tell that someone else had sent the same image.
fn salt_tiles(prompt: &mut Prompt, salt: &str) {
    for tile in prompt.tiles.iter_mut().filter(|_| !salt.is_empty()) {
        tile.key.0 = blake3::keyed_hash(&tile.key.0, salt.as_bytes()).into();
    }
}

/// Each choice has its own bias, and its own record of the tokens that its KV cache holds.
fn held_bytes((prepared, echo): &Echoed, options: &Options) -> usize {
    let each = prepared.prompt.tokens.len() * size_of::<TokenId>() + size_of_val(options.logit_bias.as_slice());
    each * (options.choices + 1) + echo.as_ref().map_or(0, |text| text.len())
}
