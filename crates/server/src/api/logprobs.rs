//! Log-probabilities as Chat Completions and Completions spell them.

use std::{borrow::Cow, sync::Arc};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};
use tailrace_prompt::Processor;
use tailrace_types::TokenId;

use crate::{Generator, LogprobEntry};

/// A list with an item for each token, made only as it is written. Spelled out, a token takes ten times the memory.
pub(super) struct Spelled<T> {
    logprobs: Arc<Vec<LogprobEntry>>,
    generator: Generator,
    spell: fn(&LogprobEntry, &Processor) -> T,
}

impl<T> Spelled<T> {
    fn new(
        logprobs: &Arc<Vec<LogprobEntry>>,
        generator: &Generator,
        spell: fn(&LogprobEntry, &Processor) -> T,
    ) -> Self {
        Self { logprobs: logprobs.clone(), generator: generator.clone(), spell }
    }
}

impl<T: Serialize> Serialize for Spelled<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.logprobs.iter().map(|item| (self.spell)(item, self.generator.processor())))
    }
}

impl<T: JsonSchema> JsonSchema for Spelled<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ChatLogprobs {
    pub content: Spelled<TokenLogprob>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TokenLogprob {
    token: String,
    logprob: Option<f32>,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl ChatLogprobs {
    pub fn new(logprobs: Vec<LogprobEntry>, generator: &Generator) -> Self {
        let spell = |item: &LogprobEntry, processor: &Processor| {
            let entry = |token, logprob, top_logprobs| {
                let bytes = processor.token_bytes(token).to_vec();
                TokenLogprob { token: processor.token_text(token), logprob, bytes, top_logprobs }
            };
            let top = item.top.iter().map(|&(token, logprob)| entry(token, Some(logprob), None));
            entry(item.token, item.logprob, Some(top.collect()))
        };
        Self { content: Spelled::new(&Arc::new(logprobs), generator, spell) }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TextLogprobs {
    tokens: Spelled<String>,
    token_logprobs: Spelled<Option<f64>>,
    top_logprobs: Spelled<Option<Map<String, Value>>>,
    text_offset: Spelled<usize>,
}

impl TextLogprobs {
    pub fn new(logprobs: Vec<LogprobEntry>, generator: &Generator) -> Self {
        let logprobs = Arc::new(logprobs);
        // The chosen token is always listed, likeliest or not.
        let listed = |item: &LogprobEntry, processor: &Processor| {
            let all = item.top.iter().copied().chain([(item.token, item.logprob?)]);
            Some(all.map(|(token, logprob)| (token_key(token, processor), logprob.into())).collect())
        };
        Self {
            tokens: Spelled::new(&logprobs, generator, |item, processor| token_key(item.token, processor)),
            // Widened like the listed values, because evaluation harnesses compare the two for equality.
            token_logprobs: Spelled::new(&logprobs, generator, |item, _| item.logprob.map(f64::from)),
            top_logprobs: Spelled::new(&logprobs, generator, listed),
            text_offset: Spelled::new(&logprobs, generator, |item, _| item.offset),
        }
    }
}

/// Parts of characters are spelled out as OpenAI does: U+FFFD would make the keys collide.
fn token_key(token: TokenId, processor: &Processor) -> String {
    let bytes = processor.token_bytes(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
}
