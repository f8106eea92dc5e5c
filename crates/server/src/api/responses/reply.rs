//! Builds a response item by item, and tells each step as a numbered event.

use std::{sync::Arc, time::SystemTime};

use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tailrace_prompt::Delta;

use super::{
    store::{Item, ResponseStore, StoredResponse},
    tools::ToolNames,
};
use crate::{
    ApiError, Finish, Generation, Update, Usage,
    api::{
        envelope::{PromptDetails, ReasoningDetails},
        ids::{new_id, unix_time},
        respond::{Writer, named},
    },
    body::JsonBody,
};

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    /// `in_progress`, `completed`, `incomplete`, `failed`, or `cancelled` if the client left.
    status: &'static str,
    output: Vec<OutputItem>,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    usage: Option<ResponseUsage>,
    /// False if it was not asked for, or did not fit.
    store: bool,
    /// The request's settings, repeated.
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Serialize, JsonSchema)]
struct OutputItem {
    id: String,
    status: &'static str,
    #[serde(flatten)]
    kind: ItemKind,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemKind {
    Message {
        role: &'static str,
        content: Vec<Value>,
    },
    Reasoning {
        summary: [Value; 0],
        content: Vec<Value>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        input: String,
    },
}

impl ItemKind {
    /// The prefix of the item's id, the stem of its text's events, and a part that holds `text`, if it has parts.
    fn spelling(&self, text: &str) -> (&'static str, &'static str, Option<Value>) {
        match self {
            Self::Message { .. } => {
                let part = json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []});
                ("msg_", "output_text", Some(part))
            }
            Self::Reasoning { .. } => ("rs_", "reasoning_text", Some(json!({"type": "reasoning_text", "text": text}))),
            Self::FunctionCall { .. } => ("fc_", "function_call_arguments", None),
            Self::CustomToolCall { .. } => ("ctc_", "custom_tool_call_input", None),
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens_details: ReasoningDetails,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    #[serde(flatten)]
    details: PromptDetails,
    /// Always zero: caching costs nothing extra.
    cache_write_tokens: usize,
}

pub(super) struct ResponseWriter {
    response: ResponseObject,
    names: ToolNames,
    /// The item being written, which joins `output` when it ends, and its text so far.
    open: Option<(OutputItem, String)>,
    events: Vec<Event>,
    sequence_number: usize,
    /// Set while the response is in the store and has not ended.
    store: Option<ResponseStore>,
}

impl ResponseWriter {
    pub fn new(model: &str, request: &JsonBody, names: ToolNames) -> Self {
        let defaults = [
            ("instructions", Value::Null),
            ("max_output_tokens", Value::Null),
            ("metadata", json!({})),
            ("parallel_tool_calls", json!(true)),
            ("previous_response_id", Value::Null),
            ("reasoning", Value::Null),
            ("temperature", Value::Null),
            ("text", json!({"format": {"type": "text"}})),
            ("tool_choice", json!("auto")),
            ("tools", json!([])),
            ("top_p", Value::Null),
            ("truncation", json!("disabled")),
        ];
        let setting = |(field, default): (&str, Value)| (field.into(), request.get(field).cloned().unwrap_or(default));
        let response = ResponseObject {
            id: new_id("resp_"),
            object: "response",
            created_at: unix_time(SystemTime::now()),
            model: model.into(),
            status: "in_progress",
            output: Vec::new(),
            error: None,
            incomplete_details: None,
            usage: None,
            store: false,
            settings: defaults.into_iter().map(setting).collect(),
        };
        Self { response, names, open: None, events: Vec::new(), sequence_number: 0, store: None }
    }

    /// The input is stored at once, so that the store's limit bounds it while the reply is generated.
    pub fn keep_in(&mut self, store: &ResponseStore, input: Vec<Arc<Item>>) {
        self.response.store = true;
        let stored = StoredResponse { json: json!(self.response).to_string().into(), input, output: None };
        self.response.store = store.insert(&self.response.id, stored);
        self.store = self.response.store.then(|| store.clone());
    }

    /// It comes before the last event, which a client may follow at once with a request that refers to this one.
    fn store_output(&mut self) {
        let Some(store) = self.store.take() else { return };
        let item = |item: &OutputItem| Arc::new(Item { id: item.id.clone(), json: json!(item).to_string() });
        let output = self.response.output.iter().map(item).collect();
        self.response.store = store.complete(&self.response.id, json!(self.response).to_string().into(), output);
    }

    fn emit(&mut self, kind: &str, mut event: Value) {
        event["type"] = format!("response.{kind}").into();
        event["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        self.events.push(named(&event));
    }

    fn emit_response(&mut self, kind: &str) {
        self.emit(kind, json!({"response": self.response}));
    }

    /// An event about the text of the open item.
    fn emit_within(&mut self, item: &OutputItem, kind: &str, mut event: Value) {
        event["item_id"] = item.id.as_str().into();
        event["output_index"] = self.response.output.len().into();
        if matches!(item.kind, ItemKind::Message { .. } | ItemKind::Reasoning { .. }) {
            event["content_index"] = 0.into();
        }
        if kind.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.emit(kind, event);
    }

    fn begin_item(&mut self, kind: ItemKind) {
        self.end_item("completed");
        let (prefix, _, part) = kind.spelling("");
        let item = OutputItem { id: new_id(prefix), status: "in_progress", kind };
        self.emit("output_item.added", json!({"output_index": self.response.output.len(), "item": item}));
        if let Some(part) = part {
            self.emit_within(&item, "content_part.added", json!({"part": part}));
        }
        self.open = Some((item, String::new()));
    }

    fn write(&mut self, delta: &str) {
        let Some((item, text)) = self.open.take() else { return };
        let (_, stem, _) = item.kind.spelling("");
        self.emit_within(&item, &format!("{stem}.delta"), json!({"delta": delta}));
        self.open = Some((item, text + delta));
    }

    fn end_item(&mut self, status: &'static str) {
        let Some((mut item, text)) = self.open.take() else { return };
        let (_, stem, part) = item.kind.spelling(&text);
        let done = match &mut item.kind {
            ItemKind::Message { content, .. } | ItemKind::Reasoning { content, .. } => {
                content.extend(part.clone());
                json!({"text": text})
            }
            ItemKind::FunctionCall { name, arguments, .. } => {
                *arguments = text;
                json!({"name": name, "arguments": arguments})
            }
            ItemKind::CustomToolCall { input, .. } => {
                *input = text;
                json!({"input": input})
            }
        };
        self.emit_within(&item, &format!("{stem}.done"), done);
        if let Some(part) = part {
            self.emit_within(&item, "content_part.done", json!({"part": part}));
        }
        item.status = status;
        self.emit("output_item.done", json!({"output_index": self.response.output.len(), "item": item}));
        self.response.output.push(item);
    }

    fn add(&mut self, delta: Delta) {
        match (&delta, self.open.as_ref().map(|(item, _)| &item.kind)) {
            (Delta::Content(_), Some(ItemKind::Message { .. }))
            | (Delta::Reasoning(_), Some(ItemKind::Reasoning { .. }))
            | (Delta::Arguments { .. }, _) => {}
            (Delta::Content(_), _) => self.begin_item(ItemKind::Message { role: "assistant", content: Vec::new() }),
            (Delta::Reasoning(_), _) => self.begin_item(ItemKind::Reasoning { summary: [], content: Vec::new() }),
            (Delta::ToolCall { name, .. }, _) => {
                let is_custom = self.names.custom.names.contains(name);
                let (namespace, name) = self.names.split(name.clone());
                let call_id = new_id("call_");
                self.begin_item(match is_custom {
                    true => ItemKind::CustomToolCall { call_id, name, namespace, input: String::new() },
                    false => ItemKind::FunctionCall { call_id, name, namespace, arguments: String::new() },
                });
            }
        }
        if let Delta::Content(text) | Delta::Reasoning(text) | Delta::Arguments { text, .. } = delta {
            self.write(&text);
        }
    }
}

/// A client that stops a reply keeps what it has read, and may refer to it in its next request.
impl Drop for ResponseWriter {
    fn drop(&mut self) {
        if self.store.is_some() {
            self.end_item("incomplete");
            self.response.status = "cancelled";
            self.store_output();
        }
    }
}

impl Writer for ResponseWriter {
    type Whole = Value;

    fn whole(mut self, replies: Vec<Update>, usage: Usage) -> Value {
        for reply in replies {
            self.update(reply);
        }
        self.close(usage);
        json!(self.response)
    }

    fn open(&mut self, _: &Generation) -> Vec<Event> {
        self.emit_response("created");
        self.emit_response("in_progress");
        std::mem::take(&mut self.events)
    }

    fn update(&mut self, mut update: Update) -> Vec<Event> {
        // A tool's description may name it without its namespace, and the model then does the same.
        for delta in &mut update.deltas {
            if let Delta::ToolCall { name, .. } = delta {
                *name = self.names.known_as(name);
            }
        }
        let update = self.names.custom.unwrap(update);
        update.deltas.into_iter().for_each(|delta| self.add(delta));
        if let Some(finish) = update.finish {
            let cut_short = finish == Finish::Length;
            self.response.status = if cut_short { "incomplete" } else { "completed" };
            self.response.incomplete_details = cut_short.then(|| json!({"reason": "max_output_tokens"}));
            self.end_item(self.response.status);
        }
        std::mem::take(&mut self.events)
    }

    fn close(&mut self, usage: Usage) -> Vec<Event> {
        self.response.usage = Some(ResponseUsage {
            input_tokens: usage.prompt_tokens,
            output_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            input_tokens_details: InputDetails { details: usage.into(), cache_write_tokens: 0 },
            output_tokens_details: ReasoningDetails { reasoning_tokens: usage.reasoning_tokens },
        });
        self.store_output();
        self.emit_response(self.response.status);
        std::mem::take(&mut self.events)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        self.end_item("incomplete");
        self.response.status = "failed";
        self.response.error = Some(json!({"code": "server_error", "message": error.message}));
        self.store_output();
        // The official client raises only on an `error` at the top of an event.
        self.emit("failed", json!({"response": self.response, "error": self.response.error}));
        std::mem::take(&mut self.events)
    }
}
