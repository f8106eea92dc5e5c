//! Log-probabilities as Chat Completions and Completions spell them.

use std::{borrow::Cow, sync::Arc};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};
use tailrace_prompt::Processor;
use tailrace_types::TokenId;

use crate::{Generator, Scored};

/// A list with an item for each token, made only as it is written. Spelled out, a token takes ten times the memory.
struct Spelled<T> {
    scores: Arc<Vec<Scored>>,
    generator: Generator,
    spell: fn(&Scored, &Processor) -> T,
}

impl<T> Spelled<T> {
    fn new(scores: &Arc<Vec<Scored>>, generator: &Generator, spell: fn(&Scored, &Processor) -> T) -> Self {
        Self { scores: scores.clone(), generator: generator.clone(), spell }
    }
}

impl<T: Serialize> Serialize for Spelled<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.scores.iter().map(|scored| (self.spell)(scored, self.generator.processor())))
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
    content: Spelled<TokenLogprob>,
}

#[derive(Serialize, JsonSchema)]
struct TokenLogprob {
    token: String,
    logprob: Option<f32>,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl ChatLogprobs {
    pub fn new(scores: Vec<Scored>, generator: &Generator) -> Self {
        let spell = |scored: &Scored, processor: &Processor| {
            let entry = |token, logprob, top_logprobs| {
                let bytes = processor.token_bytes(token).to_vec();
                TokenLogprob { token: processor.token_text(token), logprob, bytes, top_logprobs }
            };
            let top = scored.top.iter().map(|&(token, logprob)| entry(token, Some(logprob), None));
            entry(scored.token, scored.logprob, Some(top.collect()))
        };
        Self { content: Spelled::new(&Arc::new(scores), generator, spell) }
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
    pub fn new(scores: Vec<Scored>, generator: &Generator) -> Self {
        let scores = Arc::new(scores);
        // The chosen token is always listed, likeliest or not.
        let listed = |scored: &Scored, processor: &Processor| {
            let all = scored.top.iter().copied().chain([(scored.token, scored.logprob?)]);
            Some(all.map(|(token, logprob)| (token_key(token, processor), logprob.into())).collect())
        };
        Self {
            tokens: Spelled::new(&scores, generator, |scored, processor| token_key(scored.token, processor)),
            // Widened like the listed values, because evaluation harnesses compare the two for equality.
            token_logprobs: Spelled::new(&scores, generator, |scored, _| scored.logprob.map(f64::from)),
            top_logprobs: Spelled::new(&scores, generator, listed),
            text_offset: Spelled::new(&scores, generator, |scored, _| scored.offset),
        }
    }
}

/// Parts of characters are spelled out as OpenAI does: U+FFFD would make the keys collide.
fn token_key(token: TokenId, processor: &Processor) -> String {
    let bytes = processor.token_bytes(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
}
