//! The choices of a chat completion, whole and in chunks.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tailrace_prompt::Delta;

use crate::{
    Finish, Generator, Update,
    api::{custom_tools::CustomCalls, envelope::Spelling, ids::new_id, logprobs::ChatLogprobs},
};

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct ChatChoice {
    index: usize,
    message: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
pub(super) struct ChunkChoice {
    index: usize,
    delta: Value,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
struct AssistantMessage {
    role: &'static str,
    /// Null when the reply is nothing but tool calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
    /// In place of `tool_calls`, for a request with `functions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<CalledFunction>,
}

#[derive(Serialize, JsonSchema)]
struct Call {
    id: String,
    #[serde(flatten)]
    kind: CallKind,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CallKind {
    Function { function: CalledFunction },
    Custom { custom: CalledCustomTool },
}

#[derive(Serialize, JsonSchema)]
struct CalledFunction {
    name: String,
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
struct CalledCustomTool {
    name: String,
    input: String,
}

/// How the request wants its calls spelled.
#[derive(Default)]
pub(in crate::api) struct CallStyle {
    /// It used `functions`, which came before `tools`.
    pub legacy: bool,
    pub custom: CustomCalls,
    /// The choice and the index of each custom call that a stream has begun.
    begun: HashSet<(usize, usize)>,
}

pub(super) struct ChatSpelling {
    pub generator: Generator,
    /// Whether log-probabilities were asked for.
    pub has_logprobs: bool,
    pub calls: CallStyle,
}

impl Spelling for ChatSpelling {
    const ID_PREFIX: &str = "chatcmpl-";
    const WHOLE_OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Whole = ChatChoice;
    type Chunk = ChunkChoice;

    fn whole(&mut self, reply: Update) -> ChatChoice {
        let reply = self.calls.custom.unwrap(reply);
        let mut content = String::new();
        let mut reasoning_content = String::new();
        let mut functions = Vec::new();
        for delta in reply.deltas {
            match delta {
                Delta::Content(text) => content += &text,
                Delta::Reasoning(text) => reasoning_content += &text,
                Delta::ToolCall { name, .. } => functions.push(CalledFunction { name, arguments: String::new() }),
                Delta::Arguments { index, text } => functions[index].arguments += &text,
            }
        }
        let content = (!content.is_empty() || functions.is_empty()).then_some(content);
        let function_call = functions.pop_if(|_| self.calls.legacy);
        let tool_calls = functions.into_iter().map(|function| self.calls.call(function)).collect();
        ChatChoice {
            index: reply.choice,
            message: AssistantMessage { role: "assistant", content, reasoning_content, tool_calls, function_call },
            logprobs: self.has_logprobs.then(|| ChatLogprobs::new(reply.logprobs, &self.generator)),
            finish_reason: self.calls.finish_reason(reply.finish.as_ref()),
        }
    }

    fn opening(&self, index: usize) -> Option<ChunkChoice> {
        Some(ChunkChoice {
            index,
            delta: json!({"role": "assistant", "content": ""}),
            logprobs: None,
            finish_reason: None,
        })
    }

    fn chunks(&mut self, update: Update) -> Vec<ChunkChoice> {
        let Update { choice, deltas, logprobs, finish } = self.calls.custom.unwrap(update);
        let chunk = |delta, finish_reason| ChunkChoice { index: choice, delta, logprobs: None, finish_reason };
        let mut chunks: Vec<_> = deltas.into_iter().map(|delta| chunk(self.calls.delta(choice, delta), None)).collect();
        if finish.is_some() || chunks.is_empty() {
            chunks.push(chunk(json!({}), self.calls.finish_reason(finish.as_ref())));
        }
        chunks[0].logprobs = (!logprobs.is_empty()).then(|| ChatLogprobs::new(logprobs, &self.generator));
        chunks
    }
}

impl CallStyle {
    fn call(&self, function: CalledFunction) -> Call {
        let kind = match self.custom.names.contains(&function.name) {
            true => CallKind::Custom { custom: CalledCustomTool { name: function.name, input: function.arguments } },
            false => CallKind::Function { function },
        };
        Call { id: new_id("call_"), kind }
    }

    fn delta(&mut self, choice: usize, delta: Delta) -> Value {
        let (index, mut call) = match delta {
            Delta::Content(text) => return json!({"content": text}),
            Delta::Reasoning(text) => return json!({"reasoning_content": text}),
            Delta::ToolCall { index, name } => {
                self.begun.extend(self.custom.names.contains(&name).then_some((choice, index)));
                (index, json!(self.call(CalledFunction { name, arguments: String::new() })))
            }
            Delta::Arguments { index, text } if self.begun.contains(&(choice, index)) => {
                (index, json!({"custom": {"input": text}}))
            }
            Delta::Arguments { index, text } => (index, json!({"function": {"arguments": text}})),
        };
        if self.legacy {
            return json!({"function_call": call["function"]});
        }
        call["index"] = index.into();
        json!({"tool_calls": [call]})
    }

    fn finish_reason(&self, finish: Option<&Finish>) -> Option<&'static str> {
        finish.map(|finish| if self.legacy && *finish == Finish::ToolCalls { "function_call" } else { finish.reason() })
    }
}
