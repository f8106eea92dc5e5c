//! The fields that only Chat Completions has.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Chat, Ending, Message, Role, Tool, ToolCall};

use super::reply::CallStyle;
use crate::{
    ApiError, ChatInput,
    api::{
        custom_tools,
        fields::{
            self, Effort, Function, ImageDetail, Speaker, TextOr, Truncation, indexed, required, unsupported_type,
        },
        history,
        tool_choice::ToolSelection,
    },
    pipeline::{Content, ImageSource},
};

/// Everything that decides the prompt.
#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct ChatFields {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    /// The older form of `tools`. The reply then has `function_call`.
    functions: Option<Vec<Function>>,
    reasoning_effort: Option<Effort>,
    /// Extra variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    /// Go on with the last message, in place of starting a new one.
    continue_final_message: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct ChatOptions {
    pub logprobs: Option<bool>,
    /// 0 to 20.
    pub top_logprobs: Option<usize>,
    pub tool_choice: Option<TextOr<ToolSelection>>,
    /// The older form of `tool_choice`.
    pub function_call: Option<TextOr<ToolSelection>>,
    pub parallel_tool_calls: Option<bool>,
    /// Reasoning is closed after this many tokens.
    #[serde(alias = "thinking_token_budget")]
    pub thinking_budget: Option<i64>,
    pub truncation: Option<Truncation>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ChatMessage {
    role: Speaker,
    content: Option<TextOr<Vec<ChatPart>>>,
    name: Option<String>,
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`.
    reasoning: Option<String>,
    refusal: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    function_call: Option<PastFunction>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ChatPart {
    /// `text`, `image_url`, `refusal`, `thinking` or `file`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<TextOr<ImageUrl>>,
    /// Text, or a list of text parts.
    thinking: Option<TextOr<Vec<ChatPart>>>,
    file: Option<File>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct File {
    filename: Option<String>,
    file_data: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ImageUrl {
    /// A `data:` or http(s) URL.
    url: String,
    detail: Option<ImageDetail>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct PastCall {
    id: Option<String>,
    function: Option<PastFunction>,
    /// In place of `function`, for a custom tool.
    custom: Option<PastFunction>,
}

/// A client may keep a call of which its stream gave only a part.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct PastFunction {
    name: Option<String>,
    arguments: Option<Value>,
    /// A custom tool's text.
    input: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ChatTool {
    /// `function` or `custom`.
    r#type: Option<String>,
    function: Option<Function>,
    custom: Option<CustomTool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct CustomTool {
    name: String,
    description: Option<String>,
    format: Option<Value>,
}

impl ChatFields {
    pub fn translate(self) -> Result<(ChatInput, CallStyle), ApiError> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "expected at least one message"));
        }
        let ending = match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                return Err(ApiError::invalid("continue_final_message", "conflicts with add_generation_prompt"));
            }
            (Some(true), _) => Ending::Continue,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::NewTurn,
        };
        let mut calls = CallStyle::default();
        calls.legacy = self.tools.is_none() && self.functions.is_some();
        let tools =
            indexed(self.tools.unwrap_or_default(), "tools").map(|(tool, path)| tool.into_tool(&path, &mut calls));
        let functions = self.functions.into_iter().flatten().map(|function| Ok(function.into()));
        let mut input = ChatInput::from(Chat {
            messages: Vec::new(),
            tools: tools.chain(functions).collect::<Result<_, _>>()?,
            hide_tools: false,
            template_kwargs: self.chat_template_kwargs.unwrap_or_default(),
            reasoning_effort: self.reasoning_effort.map(Into::into),
            ending,
        });
        for (index, (message, path)) in indexed(self.messages, "messages").enumerate() {
            input.source_index = Some(index);
            message.add_to(&mut input, &path)?;
        }
        Ok((input, calls))
    }
}

impl ChatMessage {
    fn add_to(self, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
        let role = self.role.into();
        if !matches!(role, Role::Assistant | Role::Tool) {
            required(self.content.as_ref(), path, "content")?;
        }
        let mut content = self.content.or(self.refusal.map(TextOr::Text));
        let mut reasoning = self.reasoning_content.or(self.reasoning);
        if let Some(TextOr::Other(parts)) = &mut content {
            let thoughts = parts.extract_if(.., |part| matches!(part.r#type.as_str(), "thinking" | "reasoning"));
            let thoughts: Vec<_> = thoughts.map(ChatPart::into_thought).collect();
            reasoning = reasoning.or((!thoughts.is_empty()).then(|| thoughts.join("\n")));
        }
        // The older form has no ids, and pairs a call with its result by name.
        let legacy_call = self.function_call.map(|function| function.into_call(None));
        let calls = self.tool_calls.into_iter().flatten().map(|PastCall { id, function, custom }| {
            function.or(custom).unwrap_or_default().into_call(Some(id.unwrap_or_default()))
        });
        let message = Message {
            source_index: None,
            role,
            content: Vec::new(),
            tool_call_id: self.tool_call_id.or_else(|| self.name.clone().filter(|_| role == Role::Tool)),
            name: self.name,
            reasoning,
            tool_calls: calls.chain(legacy_call).filter(|call| !call.name.is_empty()).collect(),
        };
        input.push(message, history::content(content, &format!("{path}.content"), ChatPart::into_content)?);
        Ok(())
    }
}

impl PastFunction {
    fn into_call(self, id: Option<String>) -> ToolCall {
        let custom = self.input.as_deref().map(custom_tools::arguments);
        let arguments = custom.unwrap_or_else(|| history::arguments_text(self.arguments));
        let name = self.name.unwrap_or_default();
        ToolCall { id: id.unwrap_or_else(|| name.clone()), name, arguments }
    }
}

impl ChatPart {
    fn into_content(self, path: String) -> Result<Content, ApiError> {
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" => required(self.text, &path, "text").map(Content::Text),
            "refusal" => required(self.refusal, &path, "refusal").map(Content::Text),
            "image_url" => {
                let (url, detail) = match required(self.image_url, &path, "image_url")? {
                    TextOr::Text(url) => (url, None),
                    TextOr::Other(image) => (image.url, image.detail),
                };
                let field = format!("{path}.image_url.url");
                Ok(Content::Image { source: ImageSource::Url(url), detail: fields::detail(detail), field })
            }
            "file" => {
                let File { filename, file_data } = self.file.unwrap_or_default();
                Ok(history::file(filename, file_data, &path))
            }
            other => Ok(history::unreadable(other, &path)),
        }
    }

    fn into_thought(self) -> String {
        match self.thinking {
            None => self.text.unwrap_or_default(),
            Some(TextOr::Text(text)) => text,
            Some(TextOr::Other(parts)) => parts.into_iter().map(Self::into_thought).collect::<Vec<_>>().join("\n"),
        }
    }
}

impl ChatTool {
    fn into_tool(self, path: &str, calls: &mut CallStyle) -> Result<Tool, ApiError> {
        match self.r#type.as_deref() {
            None | Some("function") => required(self.function, path, "function").map(Into::into),
            Some("custom") => {
                let CustomTool { name, description, format } = required(self.custom, path, "custom")?;
                calls.custom.names.insert(name.clone());
                Ok(custom_tools::as_function(name, description, format.as_ref()))
            }
            Some(other) => Err(unsupported_type(path, other, "function or custom")),
        }
    }
}
