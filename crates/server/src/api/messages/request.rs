//! The Messages API's request.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Chat, Ending, Format, Message, ReasoningEffort, Role, Rules, ToolChoice};

use super::{
    blocks::{self, Block, Turn},
    tools::{MessageTool, MessageToolChoice, functions},
};
use crate::{
    ApiError, ChatInput,
    api::{
        fields::{Effort, TextOr},
        format::format_of,
        history::{self, Tagged},
    },
    pipeline::Content,
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct MessageFields {
    /// If the last is the assistant's, the reply continues it.
    messages: Vec<Turn>,
    system: Option<TextOr<Vec<Tagged<Block>>>>,
    tools: Option<Vec<MessageTool>>,
    tool_choice: Option<MessageToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place for `output_config.format`.
    output_format: Option<OutputFormat>,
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

        let system = history::content(self.system, "system", blocks::into_content)?;
        if system.iter().any(|part| !matches!(part, Content::Text(text) if text.is_empty())) {
            input.push(Message { role: Role::System, ..Message::default() }, system);
        }
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "expected at least one message"));
        }
        blocks::add_turns(self.messages, &mut input)?;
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
