//! Writes messages and tools as the variables that a template reads.

use serde_json::{Map, Value, json};

use super::{caps::TemplateCaps, python::dumps};
use crate::{Message, Part, Role, Tool, ToolCall, reply::Syntax, text::Literals};

pub(super) struct VariableWriter<'a> {
    pub caps: &'a TemplateCaps,
    pub literals: &'a Literals,
    pub syntax: &'a Syntax,
    /// Whether past calls go in the assistant's text, because the template would leave them out.
    pub spells_calls: bool,
}

impl VariableWriter<'_> {
    pub fn tool(&self, tool: &Tool) -> Value {
        self.literals.escape_json(&json!({"type": "function", "function": definition(tool)}))
    }

    pub fn messages(&self, messages: Vec<Message>) -> Vec<Value> {
        let mut written = Vec::with_capacity(messages.len());
        for message in messages {
            let mut value = self.message(&message);
            let calls = &message.tool_calls;
            if calls.is_empty() || self.spells_calls {
                written.push(value);
                continue;
            }
            for group in calls.chunks(if self.caps.takes_parallel_calls { calls.len() } else { 1 }) {
                value["tool_calls"] = group.iter().map(|call| self.call(call)).collect();
                let next = json!({"role": "assistant", "content": self.content(&[], "", None)});
                written.push(std::mem::replace(&mut value, next));
            }
        }
        written
    }

    fn message(&self, message: &Message) -> Value {
        let role = match message.role {
            Role::System => "system",
            Role::Developer => "developer",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let calls = if self.spells_calls { self.spelled_calls(&message.tool_calls) } else { String::new() };
        let mut reasoning = message.reasoning.as_deref().map(|text| self.literals.escape(text));
        let thinking_part = reasoning.take_if(|text| self.caps.needs_thinking_parts && !text.is_empty());
        let mut value = json!({"role": role});
        value["content"] = self.content(&message.content, &calls, thinking_part);
        if let Some(name) = &message.name {
            value["name"] = self.literals.escape(name).into();
        }
        if let Some(id) = &message.tool_call_id {
            value["tool_call_id"] = self.call_id(id).into();
        }
        if let Some(reasoning) = reasoning {
            value["reasoning_content"] = reasoning.into();
            value["thinking"] = value["reasoning_content"].clone();
        }
        value
    }

    /// Neighbouring texts are joined by a line break.
    fn content(&self, parts: &[Part], calls: &str, thinking: Option<String>) -> Value {
        let joined = |run: &[Part]| {
            let texts = run.iter().filter_map(Part::text).filter(|text| !text.is_empty());
            texts.map(|text| self.literals.escape(text)).reduce(|a, b| a + "\n" + &b).unwrap_or_default()
        };
        let text_part = |text: String| json!({"type": "text", "text": text});
        let thinking = thinking.map(|text| json!({"type": "thinking", "thinking": text}));
        if parts.iter().all(|part| part.text().is_some()) {
            let text = joined(parts) + calls;
            let as_parts = self.caps.needs_parts || thinking.is_some();
            return if as_parts { thinking.into_iter().chain([text_part(text)]).collect() } else { text.into() };
        }
        let runs = parts.chunk_by(|a, b| a.text().is_some() && b.text().is_some());
        let parts = runs.map(|run| run[0].text().map_or_else(|| json!({"type": "image"}), |_| text_part(joined(run))));
        thinking.into_iter().chain(parts).chain((!calls.is_empty()).then(|| text_part(calls.to_owned()))).collect()
    }

    fn call(&self, call: &ToolCall) -> Value {
        let mut arguments = self.arguments(call);
        if self.caps.needs_text_arguments {
            arguments = dumps(&arguments).into();
        }
        let function = json!({"name": self.literals.escape(&call.name), "arguments": arguments});
        json!({"id": self.call_id(&call.id), "type": "function", "function": function})
    }

    fn spelled_calls(&self, calls: &[ToolCall]) -> String {
        self.syntax.spell(calls.iter().map(|call| (self.literals.escape(&call.name), dumps(&self.arguments(call)))))
    }

    fn arguments(&self, call: &ToolCall) -> Value {
        let map: Map<_, _> = serde_json::from_str(&call.arguments).unwrap_or_default();
        self.literals.escape_json(&map.into())
    }

    fn call_id(&self, id: &str) -> String {
        if self.caps.needs_short_ids && !(id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            return blake3::hash(id.as_bytes()).to_hex()[..9].to_owned();
        }
        self.literals.escape(id)
    }
}

pub(super) fn definition(tool: &Tool) -> Value {
    // Templates concatenate the description and walk the parameters without checking for them.
    let parameters = tool.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    json!({"name": tool.name, "description": tool.description.as_deref().unwrap_or_default(), "parameters": parameters})
}
