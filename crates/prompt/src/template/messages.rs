//! Writes messages and tools as the variables that a template reads.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{
    caps::{TemplateCaps, named_id},
    python::dumps,
    spelling::spell,
};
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

    pub fn put_tools_in_system(&self, tools: &[Tool], messages: &mut Vec<Value>) {
        if messages.first().is_none_or(|first| first["role"] != "system") {
            messages.insert(0, self.message(&Message::text(Role::System, "")));
        }
        messages[0]["tools"] = dumps(&self.literals.escape_json(&tools.iter().map(definition).collect())).into();
    }

    pub fn messages(&self, mut messages: Vec<Message>) -> Vec<Value> {
        if self.caps.needs_named_ids {
            name_ids(&mut messages);
        }
        let mut written = Vec::with_capacity(messages.len());
        let mut messages = messages.into_iter().peekable();
        while let Some(mut message) = messages.next() {
            if message.tool_calls.is_empty() || self.spells_calls {
                written.push(self.message(&message));
                continue;
            }
            if self.caps.refuses_text_with_reasoned_calls {
                move_text_to_reasoning(&mut message);
            }
            let mut value = self.message(&message);
            let calls = &message.tool_calls;
            for group in calls.chunks(if self.caps.takes_parallel_calls { calls.len() } else { 1 }) {
                value["tool_calls"] = group.iter().map(|call| self.call(call)).collect();
                let next = json!({"role": "assistant", "content": self.content(&[], "", None)});
                written.push(std::mem::replace(&mut value, next));
                // A template that takes one call at a time takes a result as that of the call before it.
                let result = messages.next_if(|next| next.tool_call_id.as_ref() == Some(&group[0].id));
                written.extend(result.map(|result| self.message(&result)));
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
        spell(self.syntax, calls.iter().map(|call| (self.literals.escape(&call.name), self.arguments(call))))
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

/// Calls are numbered through the whole chat.
fn name_ids(messages: &mut [Message]) {
    let mut renamed = HashMap::new();
    let mut indexes = 0..;
    for message in messages {
        for (call, index) in message.tool_calls.iter_mut().zip(&mut indexes) {
            let id = named_id(&call.name, index);
            renamed.insert(std::mem::replace(&mut call.id, id.clone()), id);
        }
        message.tool_call_id = message.tool_call_id.take().map(|id| renamed.get(&id).cloned().unwrap_or(id));
    }
}

fn move_text_to_reasoning(message: &mut Message) {
    let Some(reasoning) = &mut message.reasoning else { return };
    for text in message.content.iter().filter_map(Part::text).filter(|text| !text.is_empty()) {
        reasoning.extend([if reasoning.is_empty() { "" } else { "\n\n" }, text]);
    }
    message.content.retain(|part| part.text().is_none());
}

pub(super) fn definition(tool: &Tool) -> Value {
    // Templates concatenate the description and walk the parameters without checking for them.
    let parameters = tool.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    json!({"name": tool.name, "description": tool.description.as_deref().unwrap_or_default(), "parameters": parameters})
}
