//! The Messages API's request, and its blocks as a chat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{
    Chat, Detail, Ending, Format, Message, ReasoningEffort, Role, Rules, Tool, ToolCall, ToolChoice,
};

use crate::{
    ApiError, ChatInput,
    api::{
        fields::{self, Effort, Function, Speaker, TextOr, indexed, required, unsupported_type},
        format::format_of,
    },
    pipeline::{Content, ImageSource},
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct MessageFields {
    /// If the last is the assistant's, the reply continues it.
    messages: Vec<Turn>,
    system: Option<TextOr<Vec<Block>>>,
    tools: Option<Vec<MessageTool>>,
    tool_choice: Option<MessageToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place for `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Turn {
    role: Speaker,
    content: TextOr<Vec<Block>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Block {
    /// `text`, `image`, `document`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`.
    r#type: String,
    text: Option<String>,
    source: Option<Source>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    content: Option<TextOr<Vec<Block>>>,
    is_error: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Source {
    /// `base64` or `url` for an image, and `text` for a document.
    r#type: String,
    data: Option<String>,
    url: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct MessageTool {
    /// Absent or `custom`. Anthropic's own tools are skipped.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct MessageToolChoice {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Thinking {
    /// Anything but `disabled` turns it on.
    r#type: String,
    budget_tokens: Option<usize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputFormat {
    /// `json_schema`.
    r#type: String,
    schema: Option<Map<String, Value>>,
}

impl MessageFields {
    pub fn translate(self) -> Result<(ChatInput, Rules), ApiError> {
        let output = self.output_config.unwrap_or_default();
        // Thinking is off unless asked for: clients that did not ask read the first block as text.
        let thinking = self.thinking.filter(|thinking| thinking.r#type != "disabled");
        let effort =
            thinking.as_ref().map_or(ReasoningEffort::None, |_| output.effort.unwrap_or(Effort::Medium).into());
        let tools = functions(self.tools.unwrap_or_default())?;
        let mut input = ChatInput::from(Chat { tools, reasoning_effort: Some(effort), ..Chat::default() });

        let system = fields::content(self.system, "system", Block::into_content)?;
        if system.iter().any(|part| !matches!(part, Content::Text(text) if text.is_empty())) {
            input.push(Message { role: Role::System, ..Message::default() }, system);
        }
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "expected at least one message"));
        }
        indexed(self.messages, "messages").try_for_each(|(turn, path)| turn.add_to(&mut input, &path))?;
        if input.chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty()) {
            input.chat.ending = Ending::Continue;
        }

        let format = match output.format.or(self.output_format) {
            Some(format) => format_of("output_config.format", &format.r#type, format.schema, "schema", None)?,
            None => Format::Text,
        };
        let rules = Rules {
            format,
            single_tool_call: self
                .tool_choice
                .as_ref()
                .is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
            tool_choice: self.tool_choice.map_or(Ok(ToolChoice::Auto), MessageToolChoice::translate)?,
            thinking_budget: thinking.and_then(|thinking| thinking.budget_tokens),
        };
        Ok((input, rules))
    }
}

fn functions(tools: Vec<MessageTool>) -> Result<Vec<Tool>, ApiError> {
    let offered = tools.len();
    let is_own = |(tool, _): &(MessageTool, _)| matches!(tool.r#type.as_deref(), None | Some("custom"));
    let function = |(MessageTool { name, description, input_schema, strict, .. }, path): (_, String)| {
        Ok(Function { name: required(name, &path, "name")?, description, parameters: input_schema, strict }.into())
    };
    let functions: Vec<Tool> = indexed(tools, "tools").filter(is_own).map(function).collect::<Result<_, ApiError>>()?;
    if functions.len() < offered {
        tracing::info!(skipped = offered - functions.len(), "skipped Anthropic's own tools, which have no schema");
    }
    Ok(functions)
}

impl MessageToolChoice {
    fn translate(self) -> Result<ToolChoice, ApiError> {
        match self.r#type.as_str() {
            "auto" => Ok(ToolChoice::Auto),
            "any" => Ok(ToolChoice::Required),
            "none" => Ok(ToolChoice::None),
            "tool" => required(self.name, "tool_choice", "name").map(ToolChoice::Named),
            other => Err(unsupported_type("tool_choice", other, "auto, any, tool or none")),
        }
    }
}

impl Turn {
    /// Tool results become messages of their own, ahead of whatever else the turn holds.
    fn add_to(self, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
        let mut message = Message { role: self.role.into(), ..Message::default() };
        let (mut content, blocks) = match self.content {
            TextOr::Text(text) => (vec![Content::Text(text)], Vec::new()),
            TextOr::Other(blocks) => (Vec::new(), blocks),
        };
        let only_results = !blocks.is_empty() && blocks.iter().all(|block| block.r#type == "tool_result");
        for (block, path) in indexed(blocks, &format!("{path}.content")) {
            match block.r#type.as_str() {
                "thinking" => {
                    *message.reasoning.get_or_insert_default() += &required(block.thinking, &path, "thinking")?
                }
                "redacted_thinking" => {}
                "tool_use" => message.tool_calls.push(ToolCall {
                    id: required(block.id, &path, "id")?,
                    name: required(block.name, &path, "name")?,
                    arguments: fields::arguments_text(block.input),
                }),
                "tool_result" => block.add_result_to(input, &path)?,
                _ => content.push(block.into_content(path)?),
            }
        }
        if !only_results {
            input.push(message, content);
        }
        Ok(())
    }
}

impl Block {
    fn add_result_to(self, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
        let tool_call_id = Some(required(self.tool_use_id, path, "tool_use_id")?);
        let mut result = fields::content(self.content, &format!("{path}.content"), Self::into_content)?;
        // Templates have no flag for a failed call, so the model has to be told in words.
        if self.is_error == Some(true) {
            result.insert(0, Content::Text("Error: ".into()));
        }
        input.push(Message { role: Role::Tool, tool_call_id, ..Message::default() }, result);
        Ok(())
    }

    fn into_content(self, path: String) -> Result<Content, ApiError> {
        match self.r#type.as_str() {
            "text" => return required(self.text, &path, "text").map(Content::Text),
            "image" | "document" => {}
            other => return Err(unsupported_type(&path, other, "text, image or document")),
        }
        let (Source { r#type, data, url }, field) = (required(self.source, &path, "source")?, format!("{path}.source"));
        let source = match (self.r#type.as_str(), r#type.as_str()) {
            ("document", "text") => return required(data, &field, "data").map(Content::Text),
            ("image", "base64") => ImageSource::Base64(required(data, &field, "data")?),
            ("image", "url") => ImageSource::Url(required(url, &field, "url")?),
            (_, other) => {
                return Err(unsupported_type(&field, other, "base64 or url for an image, text for a document"));
            }
        };
        Ok(Content::Image { source, detail: Detail::High, field })
    }
}
