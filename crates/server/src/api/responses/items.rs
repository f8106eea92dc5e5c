//! The Responses API's items, as a chat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tailrace_prompt::{Message, Role, ToolCall};

use super::tools::{ResponseTool, ToolNames, flat_name};
use crate::{
    ApiError, ChatInput,
    api::{
        custom_tools,
        fields::{self, ImageDetail, Speaker, TextOr, required},
        history::{self, Tagged},
    },
    pipeline::{Content, ImageSource},
};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct InputItem {
    role: Option<Speaker>,
    content: Option<TextOr<Vec<InputPart>>>,
    summary: Option<Vec<InputPart>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<Value>,
    /// A custom tool's text.
    input: Option<String>,
    output: Option<TextOr<Vec<InputPart>>>,
    tools: Option<Vec<Tagged<ResponseTool>>>,
    /// `message` by default.
    r#type: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct InputPart {
    /// Such as `input_text`, `output_text`, `refusal`, `input_image` or `input_file`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<String>,
    detail: Option<ImageDetail>,
    filename: Option<String>,
    file_data: Option<String>,
}

pub(super) fn add(
    mut item: Tagged<InputItem>,
    input: &mut ChatInput,
    names: &mut ToolNames,
    path: &str,
) -> Result<(), ApiError> {
    let kind = item.kind().to_owned();
    let call_id = item.text("call_id").map(str::to_owned);
    match kind.as_str() {
        ""
        | "message"
        | "reasoning"
        | "function_call"
        | "custom_tool_call"
        | "function_call_output"
        | "custom_tool_call_output"
        | "additional_tools"
        | "tool_search_output" => item.parse(path)?.add_to(input, names, path)?,
        "compaction_trigger" | "reasoning_deadline" => {}
        "compaction" => {
            add_note(input, "[Earlier turns were compacted into a form that this model cannot read.]".into())
        }
        "current_time_reminder" | "mcp_approval_response" => add_note(input, item.into_note()),
        "computer_call_output" => {
            let screenshot = item.fields.remove("output").map(|part| Value::Array(vec![part]));
            item.fields.extend(screenshot.map(|parts| ("output".into(), parts)));
            item.parse(path)?.add_to(input, names, path)?;
        }
        // A tool with a type of its own, such as `shell`, which the client ran.
        kind if kind.ends_with("_output") => {
            let id = call_id.or(item.text("id").map(str::to_owned));
            let text = item.text("output").map(str::to_owned).unwrap_or_else(|| item.into_readable());
            add_result(input, id, vec![Content::Text(text)]);
        }
        kind if call_id.is_some() => {
            item.fields.remove("status");
            let name = kind.trim_end_matches("_call").to_owned();
            add_call(input, ToolCall { id: call_id.unwrap_or_default(), name, arguments: item.into_readable() });
        }
        // What a hosted tool did, which the model must not take for a call that it can make.
        kind => {
            if kind == "image_generation_call" {
                item.fields.remove("result");
            }
            let turn = input.reopen_assistant_turn();
            input.push(turn, vec![Content::Text(item.into_note())]);
        }
    }
    Ok(())
}

impl InputItem {
    fn add_to(self, input: &mut ChatInput, names: &mut ToolNames, path: &str) -> Result<(), ApiError> {
        let parts = |parts, field| history::content(parts, &format!("{path}.{field}"), InputPart::into_content);
        match self.r#type.as_deref().unwrap_or("message") {
            "" | "message" => {
                let role = required(self.role, path, "role")?.into();
                let content = parts(Some(required(self.content, path, "content")?), "content")?;
                let message = match role {
                    Role::Assistant => input.reopen_assistant_turn(),
                    role => Message { role, ..Message::default() },
                };
                input.push(message, content);
            }
            "reasoning" => {
                let mut content = parts(self.content, "content")?;
                if content.is_empty() {
                    content = parts(self.summary.map(TextOr::Other), "summary")?;
                }
                if !content.is_empty() {
                    let mut turn = input.reopen_assistant_turn();
                    let texts = content
                        .into_iter()
                        .filter_map(|part| if let Content::Text(text) = part { Some(text) } else { None });
                    turn.reasoning = turn.reasoning.into_iter().chain(texts).reduce(|a, b| a + "\n" + &b);
                    input.push(turn, Vec::new());
                }
            }
            "function_call" | "custom_tool_call" => {
                let custom = self.input.as_deref().map(custom_tools::arguments);
                let call = ToolCall {
                    id: required(self.call_id, path, "call_id")?,
                    name: flat_name(self.namespace.as_deref(), &required(self.name, path, "name")?),
                    arguments: custom.unwrap_or_else(|| history::arguments_text(self.arguments)),
                };
                add_call(input, call);
            }
            kind @ ("additional_tools" | "tool_search_output") => {
                let tools = names.flatten(self.tools.unwrap_or_default(), &format!("{path}.tools"))?;
                if kind == "tool_search_output" {
                    let found: Vec<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
                    add_result(
                        input,
                        self.call_id,
                        vec![Content::Text(format!("Tools found: [{}]", found.join(", ")))],
                    );
                }
                tools.into_iter().for_each(|tool| history::offer(&mut input.chat.tools, tool));
            }
            _ => add_result(input, self.call_id, parts(self.output, "output")?),
        }
        Ok(())
    }
}

/// One turn of the assistant's arrives as several items in a row: reasoning, text and calls.
fn add_call(input: &mut ChatInput, call: ToolCall) {
    let mut turn = input.reopen_assistant_turn();
    turn.tool_calls.push(call);
    input.push(turn, Vec::new());
}

fn add_result(input: &mut ChatInput, call_id: Option<String>, content: Vec<Content>) {
    let tool_call_id = Some(call_id.unwrap_or_default());
    input.push(Message { role: Role::Tool, tool_call_id, ..Message::default() }, content);
}

fn add_note(input: &mut ChatInput, note: String) {
    input.push(Message::text(Role::Developer, note), Vec::new());
}

impl InputPart {
    fn into_content(self, path: String) -> Result<Content, ApiError> {
        match self.r#type.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
                required(self.text, &path, "text").map(Content::Text)
            }
            "refusal" => required(self.refusal, &path, "refusal").map(Content::Text),
            "input_image" | "computer_screenshot" => {
                let field = format!("{path}.image_url");
                Ok(match self.image_url {
                    Some(url) => {
                        Content::Image { source: ImageSource::Url(url), detail: fields::detail(self.detail), field }
                    }
                    None => Content::Unreadable { what: "an image that has no URL".into(), field },
                })
            }
            "input_file" => Ok(history::file(self.filename, self.file_data, &path)),
            other => Ok(history::unreadable(other, &path)),
        }
    }
}
