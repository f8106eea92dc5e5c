//! The Messages API's tools, and its choice among them.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Tool, ToolChoice};

use crate::{
    ApiError,
    api::fields::{Function, indexed, required, schema_or_none, unsupported_type},
};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct MessageTool {
    /// Absent or `custom`. Anthropic's own tools are skipped.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[serde(default, deserialize_with = "schema_or_none")]
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct MessageToolChoice {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

pub(super) fn functions(tools: Vec<MessageTool>) -> Result<Vec<Tool>, ApiError> {
    let offered = tools.len();
    let own = indexed(tools, "tools").filter_map(|(tool, path)| tool.into_function(&path).transpose());
    let functions: Vec<Tool> = own.collect::<Result<_, _>>()?;
    if functions.len() < offered {
        tracing::info!(skipped = offered - functions.len(), "skipped Anthropic's own tools, which have no schema");
    }
    Ok(functions)
}

impl MessageTool {
    /// `None` for one of Anthropic's own.
    pub fn into_function(self, path: &str) -> Result<Option<Tool>, ApiError> {
        let Self { r#type, name, description, input_schema, strict } = self;
        if r#type.is_some_and(|kind| kind != "custom") {
            return Ok(None);
        }
        Ok(Some(Function { name: required(name, path, "name")?, description, parameters: input_schema, strict }.into()))
    }
}

impl MessageToolChoice {
    pub fn translate(self) -> Result<ToolChoice, ApiError> {
        match self.r#type.as_str() {
            "auto" => Ok(ToolChoice::Auto),
            "any" => Ok(ToolChoice::Required),
            "none" => Ok(ToolChoice::None),
            "tool" => required(self.name, "tool_choice", "name").map(ToolChoice::Named),
            other => Err(unsupported_type("tool_choice", other, "auto, any, tool or none")),
        }
    }
}
