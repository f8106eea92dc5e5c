//! The Messages API's turns and blocks, as a chat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tailrace_prompt::{Detail, Message, Role, ToolCall};

use super::tools::MessageTool;
use crate::{
    ApiError, ChatInput,
    api::{
        fields::{Speaker, TextOr, indexed, required},
        history::{self, Tagged},
    },
    json,
    pipeline::{Content, ImageSource},
};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct Turn {
    role: Speaker,
    /// Only a system turn may have none.
    content: Option<TextOr<Vec<Tagged<Block>>>>,
    /// `next_user_message` hides a system turn once the user has spoken again.
    clear_at: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct Block {
    /// Such as `text`, `image`, `document`, `thinking`, `tool_use` or `tool_result`.
    r#type: String,
    text: Option<String>,
    /// A search result's is its address.
    source: Option<TextOr<Source>>,
    title: Option<String>,
    context: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    tool_name: Option<String>,
    content: Option<TextOr<Vec<Tagged<Block>>>>,
    is_error: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Source {
    /// `base64` or `url` for an image, and `text` or `content` for a document.
    r#type: String,
    data: Option<String>,
    url: Option<String>,
    content: Option<TextOr<Vec<Tagged<Block>>>>,
}

pub(super) fn add_turns(turns: Vec<Turn>, input: &mut ChatInput) -> Result<(), ApiError> {
    let last_user = turns.iter().rposition(|turn| matches!(turn.role, Speaker::User));
    for (index, (turn, path)) in indexed(turns, "messages").enumerate() {
        if !(turn.clear_at.as_deref() == Some("next_user_message") && last_user > Some(index)) {
            input.source_index = Some(index);
            turn.add_to(input, &path)?;
        }
    }
    Ok(())
}

impl Turn {
    /// Tool results become messages of their own, ahead of whatever else the turn holds.
    fn add_to(self, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
        let mut message = Message { role: self.role.into(), ..Message::default() };
        let blocks = match self.content {
            None if message.role.instructs() => return Ok(()),
            content => match required(content, path, "content")? {
                TextOr::Text(text) => {
                    input.push(message, vec![Content::Text(text)]);
                    return Ok(());
                }
                TextOr::Other(blocks) => blocks,
            },
        };
        let mut content = Vec::new();
        let was_empty = blocks.is_empty();
        for (block, path) in indexed(blocks, &format!("{path}.content")) {
            match block.kind() {
                "thinking" => {
                    let thought = required(block.parse(&path)?.thinking, &path, "thinking")?;
                    message.reasoning =
                        Some(message.reasoning.map_or(thought.clone(), |before| before + "\n" + &thought));
                }
                "tool_use" => {
                    let Block { id, name, input, .. } = block.parse(&path)?;
                    message.tool_calls.push(ToolCall {
                        id: required(id, &path, "id")?,
                        name: required(name, &path, "name")?,
                        arguments: history::arguments_text(input),
                    });
                }
                "tool_result" => add_result(block.parse(&path)?, input, &path)?,
                "tool_addition" | "tool_removal" => change_tools(&block.fields.into(), input, &path)?,
                // Its summary stands for everything before it.
                "compaction" => {
                    if let Some(summary) = block.text("content") {
                        input.forget_turns();
                        input.push(
                            Message::text(Role::User, format!("[The conversation so far]\n{summary}")),
                            Vec::new(),
                        );
                        message = Message { role: message.role, ..Message::default() };
                        content.clear();
                    }
                    for change in block.fields.get("tool_changes").and_then(Value::as_array).into_iter().flatten() {
                        change_tools(change, input, &path)?;
                    }
                }
                _ => content.extend(into_content(block, path)?),
            }
        }
        if was_empty || !content.is_empty() || !message.tool_calls.is_empty() || message.reasoning.is_some() {
            input.push(message, content);
        }
        Ok(())
    }
}

fn add_result(block: Block, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
    let tool_call_id = Some(required(block.tool_use_id, path, "tool_use_id")?);
    let mut result = history::content(block.content, &format!("{path}.content"), into_content)?;
    // Templates have no flag for a failed call, so the model has to be told in words.
    match result.first_mut() {
        _ if block.is_error != Some(true) => {}
        Some(Content::Text(text)) => text.insert_str(0, "Error: "),
        _ => result.insert(0, Content::Text("Error: ".into())),
    }
    input.push(Message { role: Role::Tool, tool_call_id, ..Message::default() }, result);
    Ok(())
}

/// A reference needs no adding, since every tool of the request is offered from the start.
fn change_tools(change: &Value, input: &mut ChatInput, path: &str) -> Result<(), ApiError> {
    let tool = &change["tool"];
    if change["type"] == "tool_removal" && tool["type"] == "tool_reference" {
        input.chat.tools.retain(|known| tool["name"] != known.name);
    } else if let Some(definition) = tool.get("definition") {
        let path = format!("{path}.tool.definition");
        let function = json::typed::<MessageTool>(definition, &path)?.into_function(&path)?;
        function.into_iter().for_each(|function| history::offer(&mut input.chat.tools, function));
    }
    Ok(())
}

pub(super) fn into_content(block: Tagged<Block>, path: String) -> Result<Vec<Content>, ApiError> {
    let text = match block.kind() {
        "image" | "document" | "search_result" => return sourced(block.parse(&path)?, &path),
        "text" => required(block.parse(&path)?.text, &path, "text")?,
        "tool_reference" => {
            format!("[The tool {} is available.]", required(block.parse(&path)?.tool_name, &path, "tool_name")?)
        }
        "redacted_thinking" | "fallback" => return Ok(Vec::new()),
        // What Anthropic's own tools did, which the model must not take for calls that it can make.
        "browser_state" | "mcp_tool_listing" => block.into_note(),
        kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => block.into_note(),
        "" => return required(None, &path, "type"),
        kind => return Ok(vec![history::unreadable(kind, &path)]),
    };
    Ok(vec![Content::Text(text)])
}

fn sourced(block: Block, path: &str) -> Result<Vec<Content>, ApiError> {
    let field = format!("{path}.source");
    let mut content: Vec<_> = block.title.into_iter().chain(block.context).map(Content::Text).collect();
    let Source { r#type, data, url, content: inner } = match required(block.source, path, "source")? {
        TextOr::Text(address) => {
            content.push(Content::Text(address));
            content.extend(history::content(block.content, &format!("{path}.content"), into_content)?);
            return Ok(content);
        }
        TextOr::Other(source) => source,
    };
    let image = |source| Content::Image { source, detail: Detail::High, field: field.clone() };
    match (block.r#type.as_str(), r#type.as_str()) {
        ("image", "base64") => content.push(image(ImageSource::Base64(required(data, &field, "data")?))),
        ("image", "url") => content.push(image(ImageSource::Url(required(url, &field, "url")?))),
        (_, "text") => content.push(Content::Text(required(data, &field, "data")?)),
        (_, "content") => content.extend(history::content(inner, &format!("{field}.content"), into_content)?),
        (_, other) => {
            let what = if matches!(other, "base64" | "url") { "a PDF" } else { "a stored file" };
            content.push(Content::Unreadable { what: what.into(), field: format!("{field}.type") });
        }
    }
    Ok(content)
}
