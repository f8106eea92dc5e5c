//! The CPU work before a request is queued: template, tokens, images and grammar.

use std::sync::Arc;

use axum::http::StatusCode;
use tailrace_prompt::{Chat, Dropped, Limit, Prepared, PromptError, ReplyShape, ToolChoice, Unenforced};
use tailrace_types::{Constraint, Prompt, Request, Sampling};

use super::{Input, Model, Options, RawPrompt, choice::Choice, options::check_tokens};
use crate::ApiError;

/// A prompt, with the text to repeat if it is echoed.
type Echoed = (Prepared, Option<String>);

impl Model {
    /// One request and one reader for each choice of each prompt, in the order of the choices' indexes.
    pub(super) fn prepare(
        &self,
        input: Input,
        options: &Options,
    ) -> Result<(Vec<Request>, Vec<Choice>, Unenforced), ApiError> {
        let is_chat = matches!(input, Input::Chat(_));
        let prompts = match input {
            Input::Chat(input) => {
                let chat = Chat { hide_tools: options.rules.tool_choice == ToolChoice::None, ..input.into_chat()? };
                vec![(self.prepare_chat(&chat, options)?, None)]
            }
            Input::Raw(prompts) => {
                prompts.into_iter().map(|prompt| self.prepare_raw(prompt, options.echo)).collect::<Result<_, _>>()?
            }
        };
        // Raw prompts all have the same shape, so one grammar and one reader serve a whole batch.
        let shape = &prompts[0].0.reply;
        let grammar = self.processor.constraint(shape, &options.rules)?;
        let reader = match is_chat {
            true => self.processor.chat_reader(shape, &options.rules, &options.stop),
            false => self.processor.text_reader(&options.stop),
        };
        let mut stop_tokens = options.stop_tokens.clone();
        // A grammar that has ended allows nothing but a stop token.
        if !options.ignore_eos || grammar.is_some() {
            stop_tokens.extend(self.processor.stop_tokens());
        }
        let sampling = options.sampling.over(self.config.sampling.over(self.processor.sampling_defaults().clone()));

        let (mut requests, mut choices) = (Vec::new(), Vec::new());
        for (Prepared { prompt, dropped, .. }, echo) in prompts {
            let prompt = Arc::new(prompt);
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
                    prompt_logprobs: options.logprobs.filter(|_| echo.is_some()),
                    constraint: grammar.clone().map(|grammar| Box::new(grammar) as Box<dyn Constraint>),
                };
                choices.push(Choice::new(&request, reader.clone(), echo.clone(), dropped, index == 0));
                requests.push(request);
            }
        }
        Ok((requests, choices, grammar.map(|grammar| grammar.unenforced().clone()).unwrap_or_default()))
    }

    fn prepare_chat(&self, chat: &Chat, options: &Options) -> Result<Prepared, ApiError> {
        let prepared = match self.engine.max_prompt_tokens() {
            Some(longest) if options.truncate && longest < usize::MAX => {
                let truncated = |tokens| self.processor.prepare(chat, Limit { tokens: Some(tokens), truncate: true });
                // Leave room for the reply, unless the last turn needs that room itself.
                let room = options.max_tokens.unwrap_or(longest / 8).min(longest / 4);
                match truncated(longest - room) {
                    Err(error) if error.is_too_long() => truncated(longest),
                    prepared => prepared,
                }
            }
            _ => self.processor.prepare(chat, Limit { tokens: self.context(), truncate: false }),
        };
        prepared.map_err(|error| self.explain(error))
    }

    fn prepare_raw(&self, prompt: RawPrompt, echo: bool) -> Result<Echoed, ApiError> {
        let (tokens, echoed) = match prompt {
            RawPrompt::Text { text, add_special } => {
                let tokens = self.processor.encode(&text, add_special, self.context());
                (tokens.map_err(|error| self.explain(error))?, echo.then_some(text))
            }
            RawPrompt::Tokens(tokens) => {
                check_tokens("prompt", tokens.iter().copied(), self.info()?.vocab_size)?;
                let text = echo.then(|| self.processor.decode(&tokens, false)).transpose()?;
                (tokens, text)
            }
        };
        let prepared =
            Prepared { prompt: Prompt::from(tokens), dropped: Dropped::default(), reply: ReplyShape::default() };
        Ok((prepared, echoed))
    }

    /// Where tokenising may give up. Shorter prompts are left to the engine, which can also say what memory they need.
    fn context(&self) -> Option<usize> {
        let bounded = self.engine.max_prompt_tokens()? < usize::MAX;
        self.engine.info().map(|info| info.context_length).filter(|_| bounded)
    }

    fn explain(&self, error: PromptError) -> ApiError {
        match error {
            PromptError::TooLong { tokens, limit, exact } if Some(limit) == self.context() => {
                let at_least = if exact { "" } else { "at least " };
                let message = format!(
                    "the prompt has {at_least}{tokens} tokens, but the model's context holds {limit} tokens, reply included"
                );
                ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
            }
            error => error.into(),
        }
    }
}
