//! The Responses API's request.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailrace_prompt::{Format, Message, Role, Rules};

use super::{
    conversation::{Conversation, Entry},
    items::{self, InputItem},
    store::ResponseStore,
    tools::{ResponseTool, ToolNames, ToolUpdate},
};
use crate::{
    ApiError, ChatInput, Options,
    api::{
        fields::{Effort, TextOr, Truncation, seed, token_limit},
        format::format_of,
        history::Tagged,
        tool_choice::{self, ToolSelection},
    },
    budget::Share,
    json,
    pipeline::Content,
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct ResponseFields {
    /// Required, unless there is a previous response.
    input: Option<TextOr<Vec<Tagged<InputItem>>>>,
    /// That response's input and output come before `input`. Its instructions and tools do not carry over.
    previous_response_id: Option<String>,
    /// Whether later requests may refer to this response and its items. They may by default.
    store: Option<bool>,
    /// The system prompt.
    instructions: Option<String>,
    pub stream: Option<bool>,
    max_output_tokens: Option<i64>,
    seed: Option<i128>,
    tools: Option<Vec<Tagged<ResponseTool>>>,
    tool_choice: Option<TextOr<ToolSelection>>,
    parallel_tool_calls: Option<bool>,
    text: Option<TextOptions>,
    reasoning: Option<ReasoningOptions>,
    /// Reasoning is closed after this many tokens.
    thinking_budget: Option<i64>,
    truncation: Option<Truncation>,
    /// Keeps this request's cached prefixes apart from those with another salt, or none.
    cache_salt: Option<String>,
    /// Extra variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

/// An item that changes the request's own settings.
#[derive(Deserialize)]
struct ConfigurationUpdate {
    reasoning: Option<ReasoningOptions>,
    text: Option<TextOptions>,
    tools: Option<ToolUpdate>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ReasoningOptions {
    effort: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct TextOptions {
    format: Option<TextFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct TextFormat {
    /// `text`, `json_object` or `json_schema`.
    r#type: String,
    schema: Option<Map<String, Value>>,
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
}

impl TextOptions {
    fn into_format(self) -> Result<Format, ApiError> {
        self.format.map_or(Ok(Format::Text), |format| {
            format_of("text.format", &format.r#type, format.schema, "schema", format.strict)
        })
    }
}

impl ResponseFields {
    /// Takes `input` out.
    pub(super) fn gather(&mut self, store: &ResponseStore, share: &mut Share) -> Result<Conversation, ApiError> {
        let previous = self.previous_response_id.as_deref();
        let input = match self.input.take() {
            Some(TextOr::Text(text)) => vec![json::typed(json!({"role": "user", "content": text}), "input")?],
            Some(TextOr::Other(items)) if !items.is_empty() => items,
            _ if previous.is_some() => Vec::new(),
            Some(_) => return Err(ApiError::invalid("input", "expected at least one item")),
            None => return Err(ApiError::invalid("input", "this field is required")),
        };
        if input.last().is_some_and(|item| item.kind() == "compaction_trigger") {
            return Err(ApiError::unsupported("input", "this server does not compact; ask the model for a summary"));
        }
        Conversation::gather(previous, input, self.store != Some(false) && store.capacity() > 0, store, share)
    }

    /// The options have no sampling settings yet.
    pub(super) fn translate(mut self, entries: Vec<Entry>) -> Result<(ChatInput, Options, ToolNames), ApiError> {
        let mut input = ChatInput::default();
        let mut names = ToolNames::default();
        input.chat.tools = names.flatten(self.tools.unwrap_or_default(), "tools")?;
        input.chat.template_kwargs = self.chat_template_kwargs.unwrap_or_default();
        if let Some(text) = self.instructions {
            input.push(Message { role: Role::System, ..Message::default() }, vec![Content::Text(text)]);
        }
        for entry in entries {
            let path = entry.path();
            let Entry { item, index } = entry;
            input.source_index = index;
            if item.kind() != "configuration_update" {
                items::add(item, &mut input, &mut names, &path)?;
                continue;
            }
            let update: ConfigurationUpdate = json::typed(item.fields, &path)?;
            self.reasoning = update.reasoning.filter(|reasoning| reasoning.effort.is_some()).or(self.reasoning);
            self.text = update.text.or(self.text);
            if let Some(tools) = update.tools {
                names.update(tools, &mut input.chat.tools, &format!("{path}.tools"))?;
            }
        }
        input.chat.reasoning_effort = self.reasoning.and_then(|reasoning| reasoning.effort).map(Into::into);

        let rules = Rules {
            format: self.text.map(TextOptions::into_format).transpose()?.unwrap_or_default(),
            tool_choice: tool_choice::resolve(self.tool_choice, &mut input.chat.tools, |name| names.known_as(name))?,
            single_tool_call: self.parallel_tool_calls == Some(false),
            thinking_budget: token_limit("thinking_budget", self.thinking_budget, 0)?,
        };
        let options = Options {
            seed: seed(self.seed),
            max_tokens: token_limit("max_output_tokens", self.max_output_tokens, 1)?,
            truncate: self.truncation == Some(Truncation::Auto),
            rules,
            cache_salt: self.cache_salt.unwrap_or_default().into(),
            ..Options::default()
        };
        Ok((input, options, names))
    }
}
