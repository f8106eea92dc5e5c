//! An Anthropic message, whole or block by block.

use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tailrace_prompt::Delta;

use crate::{
    ApiError, CacheMiss, Finish, Generation, Update, Usage,
    api::{
        history::arguments_object,
        ids::new_id,
        respond::{Writer, named},
    },
};

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct MessageObject {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<OutputBlock>,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputBlock {
    Text { text: String },
    Thinking { thinking: String, signature: &'static str },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

#[derive(Serialize, JsonSchema)]
struct MessageUsage {
    /// Not counting those read from the cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    /// Lost to the cap on the cache, or to truncation.
    trimmed_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_miss: Option<CacheMiss>,
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            trimmed_tokens: usage.trimmed_tokens,
            cache_miss: usage.cache_miss,
        }
    }
}

pub(super) struct MessageWriter {
    /// While streaming, its blocks stay empty: only their kinds matter.
    message: MessageObject,
}

impl MessageWriter {
    pub fn new(model: &str) -> Self {
        let message = MessageObject {
            id: new_id("msg_"),
            r#type: "message",
            role: "assistant",
            model: model.into(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Usage::default().into(),
        };
        Self { message }
    }

    /// The empty block that `delta` starts, unless it belongs to the last one.
    fn block_for(&self, delta: &Delta) -> Option<OutputBlock> {
        match (delta, self.message.content.last()) {
            (Delta::Content(_), Some(OutputBlock::Text { .. }))
            | (Delta::Reasoning(_), Some(OutputBlock::Thinking { .. }))
            | (Delta::Arguments { .. }, _) => None,
            (Delta::Content(_), _) => Some(OutputBlock::Text { text: String::new() }),
            (Delta::Reasoning(_), _) => Some(OutputBlock::Thinking { thinking: String::new(), signature: "" }),
            (Delta::ToolCall { name, .. }, _) => {
                Some(OutputBlock::ToolUse { id: new_id("toolu_"), name: name.clone(), input: Map::new() })
            }
        }
    }

    fn stop_last_block(&self) -> Option<Value> {
        self.message.content.len().checked_sub(1).map(|index| json!({"type": "content_block_stop", "index": index}))
    }

    fn note(&mut self, finish: Option<Finish>) {
        (self.message.stop_reason, self.message.stop_sequence) = match finish {
            None => (None, None),
            Some(Finish::Stop) => (Some("end_turn"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Finish::ToolCalls) => (Some("tool_use"), None),
            Some(Finish::Length) => (Some("max_tokens"), None),
        };
    }
}

impl Writer for MessageWriter {
    type Whole = MessageObject;

    fn whole(mut self, replies: Vec<Update>, usage: Usage) -> MessageObject {
        for reply in replies {
            for delta in reply.deltas {
                self.message.content.extend(self.block_for(&delta));
                match (self.message.content.last_mut(), delta) {
                    (Some(OutputBlock::Text { text }), Delta::Content(more))
                    | (Some(OutputBlock::Thinking { thinking: text, .. }), Delta::Reasoning(more)) => *text += &more,
                    (Some(OutputBlock::ToolUse { input, .. }), Delta::Arguments { text, .. }) => {
                        *input = arguments_object(text);
                    }
                    _ => {}
                }
            }
            self.note(reply.finish);
        }
        MessageObject { usage: usage.into(), ..self.message }
    }

    fn open(&mut self, generation: &Generation) -> Vec<Event> {
        self.message.usage = generation.usage().into();
        vec![named(&json!({"type": "message_start", "message": self.message}))]
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        let mut events = Vec::new();
        for delta in update.deltas {
            if let Some(block) = self.block_for(&delta) {
                events.extend(self.stop_last_block());
                let index = self.message.content.len();
                events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
                self.message.content.push(block);
            }
            let delta = match delta {
                Delta::Content(text) => json!({"type": "text_delta", "text": text}),
                Delta::Reasoning(text) => json!({"type": "thinking_delta", "thinking": text}),
                Delta::Arguments { text, .. } => json!({"type": "input_json_delta", "partial_json": text}),
                Delta::ToolCall { .. } => continue,
            };
            events
                .push(json!({"type": "content_block_delta", "index": self.message.content.len() - 1, "delta": delta}));
        }
        self.note(update.finish);
        events.iter().map(named).collect()
    }

    fn close(&mut self, usage: Usage) -> Vec<Event> {
        let delta = json!({"stop_reason": self.message.stop_reason, "stop_sequence": self.message.stop_sequence});
        let ending = json!({"type": "message_delta", "delta": delta, "usage": MessageUsage::from(usage)});
        self.stop_last_block().iter().chain([&ending, &json!({"type": "message_stop"})]).map(named).collect()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![named(&json!(error.anthropic_body()))]
    }
}
