//! The Responses API's request, and its list of items as a chat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Format, Message, Part, Role, ToolCall};

use super::tools::{ResponseTool, flat_name};
use crate::{
    ApiError, ChatInput,
    api::{
        fields::{self, Effort, ImageDetail, Speaker, TextOr, Truncation, indexed, required, unsupported_type},
        format::format_of,
        tool_choice::ToolSelection,
    },
    pipeline::{Content, ImageSource},
};

pub(super) const NOTHING_IS_STORED: &str =
    "this server stores nothing; send the whole conversation in `input`, with `store: false`";

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct ResponseFields {
    pub input: TextOr<Vec<InputItem>>,
    /// The system prompt.
    pub instructions: Option<String>,
    pub stream: Option<bool>,
    pub max_output_tokens: Option<i64>,
    pub seed: Option<i128>,
    pub tools: Option<Vec<ResponseTool>>,
    pub tool_choice: Option<TextOr<ToolSelection>>,
    pub parallel_tool_calls: Option<bool>,
    pub text: Option<TextOptions>,
    pub reasoning: Option<ReasoningOptions>,
    /// Reasoning is closed after this many tokens.
    pub thinking_budget: Option<i64>,
    pub truncation: Option<Truncation>,
    /// Extra variables for the chat template.
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(in crate::api) struct ReasoningOptions {
    pub effort: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(in crate::api) struct TextOptions {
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
    pub fn into_format(self) -> Result<Format, ApiError> {
        self.format.map_or(Ok(Format::Text), |format| {
            format_of("text.format", &format.r#type, format.schema, "schema", format.strict)
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(in crate::api) struct InputItem {
    /// `message` (the default), `function_call`, `function_call_output` or `reasoning`.
    r#type: Option<String>,
    role: Option<Speaker>,
    content: Option<TextOr<Vec<InputPart>>>,
    summary: Option<Vec<InputPart>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<Value>,
    output: Option<TextOr<Vec<InputPart>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct InputPart {
    /// `input_text`, `output_text`, `reasoning_text`, `summary_text`, `refusal` or `input_image`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<String>,
    detail: Option<ImageDetail>,
}

pub(super) fn conversation(instructions: Option<String>, items: TextOr<Vec<InputItem>>) -> Result<ChatInput, ApiError> {
    let mut input = ChatInput::default();
    input
        .chat
        .messages
        .extend(instructions.filter(|text| !text.is_empty()).map(|text| Message::text(Role::System, text)));
    match items {
        TextOr::Text(text) => input.chat.messages.push(Message::text(Role::User, text)),
        TextOr::Other(items) if items.is_empty() => {
            return Err(ApiError::invalid("input", "expected at least one item"));
        }
        TextOr::Other(items) => indexed(items, "input").try_for_each(|(item, path)| item.add_to(&mut input, &path))?,
    }
    Ok(input)
}

impl InputItem {
    fn add_to(self, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
        let parts = |parts, field| fields::content(parts, &format!("{path}.{field}"), InputPart::into_content);
        match self.r#type.as_deref().unwrap_or("message") {
            "message" => {
                let role = required(self.role, path, "role")?.into();
                let content = parts(Some(required(self.content, path, "content")?), "content")?;
                match role {
                    Role::Assistant => assistant_turn(input).content.push(Part::Text(text_of(content, path)?)),
                    role => input.push(Message { role, ..Message::default() }, content),
                }
            }
            "reasoning" => {
                let mut content = parts(self.content, "content")?;
                if content.is_empty() {
                    content = parts(self.summary.map(TextOr::Other), "summary")?;
                }
                if !content.is_empty() {
                    assistant_turn(input).reasoning.get_or_insert_default().push_str(&text_of(content, path)?);
                }
            }
            "function_call" => assistant_turn(input).tool_calls.push(ToolCall {
                id: required(self.call_id, path, "call_id")?,
                name: flat_name(self.namespace.as_deref(), &required(self.name, path, "name")?),
                arguments: fields::arguments_text(self.arguments),
            }),
            "function_call_output" => {
                let tool_call_id = Some(required(self.call_id, path, "call_id")?);
                input.push(
                    Message { role: Role::Tool, tool_call_id, ..Message::default() },
                    parts(self.output, "output")?,
                );
            }
            "item_reference" => return Err(ApiError::unsupported(path, NOTHING_IS_STORED)),
            other => {
                return Err(unsupported_type(path, other, "message, function_call, function_call_output or reasoning"));
            }
        }
        Ok(())
    }
}

/// One turn of the assistant's arrives as several items in a row: reasoning, text and calls.
fn assistant_turn(input: &mut ChatInput) -> &mut Message {
    let messages = &mut input.chat.messages;
    let open = messages.pop_if(|message| message.role == Role::Assistant);
    messages.push_mut(open.unwrap_or(Message { role: Role::Assistant, ..Message::default() }))
}

fn text_of(content: Vec<Content>, path: &str) -> Result<String, ApiError> {
    let text = |content| match content {
        Content::Text(text) => Ok(text),
        Content::Image { .. } => Err(ApiError::invalid(path, "the assistant's items hold only text")),
    };
    content.into_iter().map(text).collect()
}

impl InputPart {
    fn into_content(self, path: String) -> Result<Content, ApiError> {
        match self.r#type.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
                required(self.text, &path, "text").map(Content::Text)
            }
            "refusal" => required(self.refusal, &path, "refusal").map(Content::Text),
            "input_image" => Ok(Content::Image {
                source: ImageSource::Url(required(self.image_url, &path, "image_url")?),
                detail: fields::detail(self.detail),
                field: format!("{path}.image_url"),
            }),
            other => Err(unsupported_type(&path, other, "input_text, output_text or input_image")),
        }
    }
}
