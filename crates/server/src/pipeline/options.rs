//! How to generate, and the range of each setting.

use std::ops::RangeInclusive;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_prompt::{Rules, TextOptions};
use tailrace_types::{AdapterId, Sampling, TokenId};

use crate::ApiError;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Sampling settings, any of which may be left to the next layer of defaults.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
pub struct SamplingOptions {
    /// 0 to 2. Zero is greedy.
    pub temperature: Option<f32>,
    /// 0 to 1.
    pub top_p: Option<f32>,
    /// 0 and -1 are off.
    pub top_k: Option<i64>,
    /// 0 to 1.
    pub min_p: Option<f32>,
    /// -2 to 2.
    pub presence_penalty: Option<f32>,
    /// -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// 0.01 to 10. One is off.
    pub repetition_penalty: Option<f32>,
    /// llama.cpp's name for `repetition_penalty`, which wins over it.
    pub repeat_penalty: Option<f32>,
}

impl SamplingOptions {
    pub(super) fn check(&self) -> Result<(), ApiError> {
        check_range("temperature", self.temperature, 0.0..=2.0)?;
        check_range("top_p", self.top_p, 0.0..=1.0)?;
        check_range("min_p", self.min_p, 0.0..=1.0)?;
        check_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        check_range("repetition_penalty", self.repetition_penalty, 0.01..=10.0)?;
        check_range("repeat_penalty", self.repeat_penalty, 0.01..=10.0)?;
        match self.top_k {
            Some(top_k @ ..-1) => Err(ApiError::invalid("top_k", format!("must be -1 or more, not {top_k}"))),
            _ => Ok(()),
        }
    }

    pub(super) fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            top_k: self.top_k.map_or(defaults.top_k, |top_k| top_k.try_into().unwrap_or(0)),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(self.repeat_penalty).unwrap_or(defaults.repetition_penalty),
            ..defaults
        }
    }
}

/// The default is one unconstrained choice, sampled as the server and the checkpoint say, until the model stops.
#[derive(Debug, Clone)]
pub struct Options {
    pub sampling: SamplingOptions,
    /// `None` picks one at random.
    pub seed: Option<u64>,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// How many replies each prompt gets.
    pub choices: usize,
    pub max_tokens: Option<usize>,
    pub text: TextOptions,
    /// Besides the model's own.
    pub stop_tokens: Vec<TokenId>,
    pub ignore_eos: bool,
    /// Report each token's log-probability, with this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Start a raw prompt's reply with the prompt.
    pub echo: bool,
    /// Drop a chat's oldest turns if it is too long.
    pub truncate: bool,
    pub rules: Rules,
    /// Text that the reply is expected to repeat, to draft from.
    pub prediction: String,
    /// Only requests with the same salt share cached prefixes and image encodings.
    pub cache_salt: Arc<str>,
    pub adapter: Option<AdapterId>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sampling: SamplingOptions::default(),
            seed: None,
            logit_bias: Vec::new(),
            choices: 1,
            max_tokens: None,
            text: TextOptions::default(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            echo: false,
            truncate: false,
            rules: Rules::default(),
            prediction: String::new(),
            cache_salt: Arc::default(),
            adapter: None,
        }
    }
}

impl Options {
    pub(super) fn check(&self, vocab_size: usize) -> Result<(), ApiError> {
        self.sampling.check()?;
        check_tokens("stop_token_ids", self.stop_tokens.iter().copied(), vocab_size)?;
        check_tokens("logit_bias", self.logit_bias.iter().map(|&(token, _)| token), vocab_size)?;
        self.logit_bias.iter().try_for_each(|&(_, bias)| check_range("logit_bias", Some(bias), -100.0..=100.0))?;
        if self.text.stop.len() + self.stop_tokens.len() > MAX_STOP_STRINGS
            || self.text.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES)
        {
            let problem = format!("the limit is {MAX_STOP_STRINGS} strings or ids, of {MAX_STOP_BYTES} bytes each");
            return Err(ApiError::invalid("stop", problem));
        }
        match self.max_tokens {
            Some(most) if self.text.min_tokens > most => {
                Err(ApiError::invalid("min_tokens", format!("must not be more than the limit of {most} tokens")))
            }
            _ => Ok(()),
        }
    }

    /// Choices get seeds far apart, so that neighbouring seeds share none of them.
    pub(super) fn seed_for(&self, choice: usize) -> u64 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.seed.map_or_else(|| fastrand::u64(..), |seed| seed.wrapping_add(GOLDEN_RATIO.wrapping_mul(choice as u64)))
    }
}

fn check_range(field: &str, value: Option<f32>, range: RangeInclusive<f32>) -> Result<(), ApiError> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(field, format!("must be from {} to {}, not {value}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_tokens(
    field: &str,
    mut tokens: impl Iterator<Item = TokenId>,
    vocab_size: usize,
) -> Result<(), ApiError> {
    match tokens.find(|&token| token as usize >= vocab_size) {
        Some(id) => Err(ApiError::invalid(field, format!("token id {id} is outside the vocabulary of {vocab_size}"))),
        None => Ok(()),
    }
}
