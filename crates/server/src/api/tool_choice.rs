//! `tool_choice`, as Chat Completions and the Responses API spell it. They differ only in how deep they nest.

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_prompt::{Tool, ToolChoice};

use super::fields::{TextOr, required, unsupported_type};
use crate::ApiError;

const FIELD: &str = "tool_choice";

/// One function to call, or a subset of the tools to choose among.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct ToolSelection {
    /// `function`, `custom` or `allowed_tools`.
    r#type: Option<String>,
    name: Option<String>,
    function: Option<Box<ToolSelection>>,
    custom: Option<Box<ToolSelection>>,
    /// `auto` or `required`.
    mode: Option<String>,
    tools: Option<Vec<ToolSelection>>,
    allowed_tools: Option<Box<ToolSelection>>,
}

impl ToolSelection {
    fn function_name(&self) -> Option<&str> {
        self.function.as_deref().or(self.custom.as_deref()).unwrap_or(self).name.as_deref()
    }
}

/// Removes the tools that the choice rules out. `known_as` gives the model's name for the client's.
pub(super) fn resolve(
    choice: Option<TextOr<ToolSelection>>,
    tools: &mut Vec<Tool>,
    known_as: impl Fn(&str) -> String,
) -> Result<ToolChoice, ApiError> {
    let selection = match choice {
        None => return Ok(ToolChoice::Auto),
        Some(TextOr::Text(text)) => return mode(&text),
        Some(TextOr::Other(selection)) => selection,
    };
    match selection.r#type.as_deref().unwrap_or("function") {
        "function" | "custom" => {
            Ok(ToolChoice::Named(known_as(required(selection.function_name(), FIELD, "function.name")?)))
        }
        "allowed_tools" => {
            let subset = selection.allowed_tools.as_deref().unwrap_or(&selection);
            let listed = required(subset.tools.as_ref(), FIELD, "tools")?.iter();
            let names: std::collections::HashSet<_> =
                listed.filter_map(ToolSelection::function_name).map(known_as).collect();
            tools.retain(|tool| names.contains(&tool.name));
            if tools.len() < names.len() {
                return Err(ApiError::invalid(FIELD, "it allows a tool that is not in `tools`"));
            }
            mode(subset.mode.as_deref().unwrap_or("auto"))
        }
        other => Err(unsupported_type(FIELD, other, "function, custom or allowed_tools")),
    }
}

fn mode(mode: &str) -> Result<ToolChoice, ApiError> {
    match mode {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        // The second is Mistral's word.
        "required" | "any" => Ok(ToolChoice::Required),
        other => Err(ApiError::invalid(FIELD, format!("expected auto, none, required or an object, not {other:?}"))),
    }
}
