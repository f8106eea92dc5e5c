//! `context`, which `/api/generate` gives a client to send back with its next prompt.
//!
//! Ollama's is the tokens so far. Ours is the characters of the turns' JSON, so that they go through the chat template
//! again, can be truncated, and suit any model.

use serde::{Deserialize, Serialize};
use tailrace_prompt::{Message, Role};

use crate::{ApiError, ChatInput};

/// A longer one would come close to the limit on the values in a body.
const MAX_BYTES: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Context {
    pub system: String,
    /// Each prompt with its reply.
    turns: Vec<(String, String)>,
}

impl Context {
    pub fn decode(numbers: &[u32]) -> Result<Self, ApiError> {
        if numbers.is_empty() {
            return Ok(Self::default());
        }
        let json: Option<String> = numbers.iter().copied().map(char::from_u32).collect();
        let context = json.and_then(|json| serde_json::from_str(&json).ok());
        context.ok_or_else(|| ApiError::invalid("context", "it is not one that this server gave; start without it"))
    }

    pub fn to_chat(&self) -> ChatInput {
        let mut input = ChatInput::default();
        if !self.system.is_empty() {
            input.push(Message::text(Role::System, &self.system), Vec::new());
        }
        for (prompt, reply) in &self.turns {
            input.push(Message::text(Role::User, prompt), Vec::new());
            input.push(Message::text(Role::Assistant, reply), Vec::new());
        }
        input
    }

    pub fn begin_turn(&mut self, prompt: String) {
        self.turns.push((prompt, String::new()));
    }

    pub fn add_to_reply(&mut self, text: &str) {
        if let Some((_, reply)) = self.turns.last_mut() {
            reply.push_str(text);
        }
    }

    /// Leaves out the oldest turns if there are too many.
    pub fn encode(mut self) -> Vec<u32> {
        let mut bytes = 0;
        let last_too_many = self.turns.iter().rposition(|(prompt, reply)| {
            bytes += prompt.len() + reply.len();
            bytes > MAX_BYTES
        });
        self.turns.drain(..last_too_many.map_or(0, |index| index + 1));
        serde_json::to_string(&self).expect("strings can be written").chars().map(u32::from).collect()
    }
}
