//! Turns one sequence's events into updates.

use std::sync::Arc;

use tailrace_prompt::{Delta, Dropped, MessageStarts, OutputParser, Processor};
use tailrace_types::{EngineError, Event, FinishReason, Logprobs, Prompt, Request, Sampled, TokenId};

use super::reply::{CacheMiss, Finish, LogprobEntry, Update, Usage};

/// JSON has no minus infinity. This is what OpenAI sends for it.
const LEAST_LOGPROB: f32 = -9999.0;

/// What the choices of one prompt have in common.
#[derive(Clone)]
pub(super) struct OutputSetup {
    pub parser: OutputParser,
    /// The text to start the reply with.
    pub echo: Option<Arc<str>>,
    pub dropped: Dropped,
    pub message_starts: Arc<MessageStarts>,
    /// Whether the token that ends the reply has a log-probability too. Evaluation harnesses count on that.
    pub reports_stop_token: bool,
    /// Whether a stop token that the request named is part of the text.
    pub include_stop: bool,
}

pub(super) struct OutputProcessor {
    parser: OutputParser,
    stop_tokens: Vec<TokenId>,
    reports_stop_token: bool,
    include_stop: bool,
    /// Taken when the prompt has been read.
    echo: Option<Echo>,
    /// Characters so far, by the tokens' own lengths.
    offset: usize,
    usage: tailrace_types::Usage,
    dropped: Dropped,
    message_starts: Arc<MessageStarts>,
    /// Whether this is the choice that counts its prompt's tokens.
    owns_prompt: bool,
    /// Prompt tokens read, and their total.
    pub progress: (usize, usize),
}

struct Echo {
    text: Arc<str>,
    prompt: Arc<Prompt>,
    /// `None` if they were not asked for.
    logprobs: Option<Vec<Logprobs>>,
}

impl OutputProcessor {
    pub fn new(request: &Request, setup: OutputSetup, owns_prompt: bool) -> Self {
        let OutputSetup { parser, echo, dropped, message_starts, reports_stop_token, include_stop } = setup;
        let prompt_tokens = request.prompt.tokens.len();
        let logprobs = request.prompt_logprobs.map(|_| Vec::new());
        Self {
            parser,
            stop_tokens: request.stop_tokens.clone(),
            reports_stop_token,
            include_stop,
            echo: echo.map(|text| Echo { text, prompt: request.prompt.clone(), logprobs }),
            offset: 0,
            usage: tailrace_types::Usage { prompt_tokens, ..Default::default() },
            dropped,
            message_starts,
            owns_prompt,
            progress: (0, prompt_tokens),
        }
    }

    pub fn read(&mut self, event: Event, processor: &Processor) -> Result<Update, EngineError> {
        let mut update = Update::default();
        match event {
            Event::Failed(error) => return Err(error),
            Event::Progress { computed, total } => self.progress = (computed, total),
            Event::PromptLogprobs(more) => {
                if let Some(Echo { logprobs: Some(logprobs), .. }) = &mut self.echo {
                    logprobs.extend(more);
                }
            }
            Event::Token(sampled, usage) => {
                self.begin_reply(usage, processor, &mut update);
                self.push(sampled, processor, &mut update);
                if self.parser.stopped_by().is_some() {
                    self.finish(FinishReason::Stop, &mut update);
                }
            }
            Event::Finished(reason, usage) => {
                self.begin_reply(usage, processor, &mut update);
                self.finish(reason, &mut update);
            }
        }
        Ok(update)
    }

    pub fn add_usage_to(&self, total: &mut Usage) {
        total.completion_tokens += self.usage.completion_tokens;
        total.accepted_draft_tokens += self.usage.accepted_draft_tokens;
        total.rejected_draft_tokens += self.usage.rejected_draft_tokens;
        total.reasoning_tokens += self.parser.reasoning_tokens();
        if self.owns_prompt {
            total.prompt_tokens += self.usage.prompt_tokens;
            total.cached_tokens += self.usage.cached_tokens;
            total.trimmed_tokens += self.usage.trimmed_tokens + self.dropped.tokens;
            total.cache_miss = total.cache_miss.or(self.usage.cache_miss.map(|miss| CacheMiss {
                reason: miss.reason.label(),
                at_token: miss.at_token,
                message_index: self.message_starts.source_index(miss.at_token),
            }));
            total.dropped_messages += self.dropped.messages;
        }
    }

    /// Notes that the prompt has been read, and echoes it the first time.
    fn begin_reply(&mut self, usage: tailrace_types::Usage, processor: &Processor, update: &mut Update) {
        self.usage = usage;
        self.progress.0 = self.progress.1;
        let Some(Echo { text, prompt, logprobs }) = self.echo.take() else { return };
        let length = text.chars().count();
        if let Some(logprobs) = logprobs {
            let logprobs = std::iter::once(None).chain(logprobs.into_iter().map(Some));
            update.logprobs.extend(
                prompt.tokens.iter().zip(logprobs).map(|(&id, logprobs)| self.token_logprob(id, logprobs, processor)),
            );
            // The tokenizer may have put a start token or a space before the text.
            let added = self.offset.saturating_sub(length);
            update.logprobs.iter_mut().for_each(|item| item.offset = item.offset.saturating_sub(added));
        }
        self.offset = length;
        update.deltas.push(Delta::Content(text.to_string()));
    }

    fn push(&mut self, Sampled { token, logprobs }: Sampled, processor: &Processor, update: &mut Update) {
        let stops = self.stop_tokens.contains(&token);
        // The parser hides the model's own stop tokens, but knows nothing of the request's.
        if !stops || self.include_stop || processor.stop_tokens().contains(&token) {
            update.deltas.extend(self.parser.push(token));
        }
        if (!stops || self.reports_stop_token) && logprobs.is_some() {
            update.logprobs.push(self.token_logprob(token, logprobs, processor));
        }
    }

    fn finish(&mut self, reason: FinishReason, update: &mut Update) {
        update.deltas.extend(self.parser.finish());
        update.finish = Some(match (self.parser.stopped_by(), reason) {
            (Some(stop), _) => Finish::StopString(stop.into()),
            (None, FinishReason::Length) => Finish::Length,
            (None, FinishReason::Stop) if self.parser.tool_calls() > 0 => Finish::ToolCalls,
            (None, FinishReason::Stop) => Finish::Stop,
        });
    }

    fn token_logprob(&mut self, token: TokenId, logprobs: Option<Logprobs>, processor: &Processor) -> LogprobEntry {
        let offset = self.offset;
        self.offset += processor.token_bytes(token).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        let logprob = logprobs.as_ref().map(|logprobs| logprobs.chosen.max(LEAST_LOGPROB));
        let mut top = logprobs.map(|logprobs| logprobs.top).unwrap_or_default();
        top.iter_mut().for_each(|(_, logprob)| *logprob = logprob.max(LEAST_LOGPROB));
        LogprobEntry { token, logprob, top, offset }
    }
}
