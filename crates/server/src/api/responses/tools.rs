//! The Responses API's tools, flattened to the plain functions that a chat template knows.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::Tool;

use crate::{
    ApiError,
    api::{
        custom_tools::{self, CustomCalls},
        fields::{Function, indexed, required, schema_or_none},
        history::{self, Tagged},
    },
};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct ResponseTool {
    /// `function`, `custom` or `namespace`. Hosted tools are skipped.
    r#type: String,
    name: String,
    description: Option<String>,
    #[serde(default, deserialize_with = "schema_or_none")]
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
    /// A custom tool's grammar.
    format: Option<Value>,
    /// A namespace's members.
    tools: Option<Vec<Tagged<ResponseTool>>>,
}

/// The `tools` of a `configuration_update` item.
#[derive(Deserialize)]
pub(super) struct ToolUpdate {
    replace: Option<Vec<ToolEntry>>,
    add: Option<Vec<ToolEntry>>,
    remove: Option<Vec<ToolReference>>,
}

#[derive(Deserialize)]
struct ToolEntry {
    definition: Option<Tagged<ResponseTool>>,
    reference: Option<ToolReference>,
}

#[derive(Deserialize)]
struct ToolReference {
    name: Option<String>,
    namespace: Option<String>,
}

/// The name under which the model sees a function.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

/// What the client calls each function that the model sees.
#[derive(Default)]
pub(super) struct ToolNames {
    /// From the flat name to the namespace and the function's own name.
    by_flat_name: BTreeMap<String, (Option<String>, String)>,
    pub custom: CustomCalls,
    /// Those that an update has taken away, and a later one may bring back.
    removed: Vec<Tool>,
}

impl ToolNames {
    pub fn flatten(&mut self, tools: Vec<Tagged<ResponseTool>>, field: &str) -> Result<Vec<Tool>, ApiError> {
        let mut functions = Vec::new();
        let mut skipped = 0;
        let mut add = |tool, path: &str| self.add(None, tool, path, &mut functions);
        for (tool, path) in indexed(tools, field) {
            skipped += usize::from(!add(tool, &path)?);
        }
        if skipped > 0 {
            tracing::info!(skipped, "skipped hosted tools, which this server cannot run");
        }
        Ok(functions)
    }

    /// False for a hosted tool.
    fn add(
        &mut self,
        namespace: Option<&str>,
        tool: Tagged<ResponseTool>,
        path: &str,
        functions: &mut Vec<Tool>,
    ) -> Result<bool, ApiError> {
        if !matches!(required(tool.text("type"), path, "type")?, "function" | "custom" | "namespace") {
            return Ok(false);
        }
        let ResponseTool { r#type, name: own_name, description, parameters, strict, format, tools } =
            tool.parse(path)?;
        let name = flat_name(namespace, &own_name);
        if r#type == "namespace" {
            for (member, path) in indexed(tools.unwrap_or_default(), &format!("{path}.tools")) {
                self.add(Some(&name), member, &path, functions)?;
            }
            return Ok(true);
        }
        self.by_flat_name.insert(name.clone(), (namespace.map(Into::into), own_name));
        if r#type == "custom" {
            self.custom.names.insert(name.clone());
            functions.push(custom_tools::as_function(name, description, format.as_ref()));
        } else {
            self.custom.names.remove(&name);
            functions.push(Function { name, description, parameters, strict }.into());
        }
        Ok(true)
    }

    pub fn update(&mut self, update: ToolUpdate, tools: &mut Vec<Tool>, path: &str) -> Result<(), ApiError> {
        if update.replace.is_some() {
            self.removed.append(tools);
        }
        for reference in update.remove.iter().flatten() {
            self.removed.extend(tools.extract_if(.., |tool| reference.names(tool)));
        }
        for ToolEntry { definition, reference } in update.replace.into_iter().chain(update.add).flatten() {
            let mut added = self.flatten(definition.into_iter().collect(), path)?;
            added.extend(self.removed.extract_if(.., |tool| reference.as_ref().is_some_and(|it| it.names(tool))));
            added.into_iter().for_each(|tool| history::offer(tools, tool));
        }
        Ok(())
    }

    /// The flat name for one that may lack its namespace.
    pub fn known_as(&self, name: &str) -> String {
        let exact = self.by_flat_name.get_key_value(name);
        let by_own_name = || self.by_flat_name.iter().find(|(_, (_, own))| own == name);
        exact.or_else(by_own_name).map_or(name, |(flat, _)| flat).into()
    }

    pub fn split(&self, flat_name: String) -> (Option<String>, String) {
        self.by_flat_name.get(&flat_name).cloned().unwrap_or((None, flat_name))
    }
}

impl ToolReference {
    /// A reference to a namespace names all of its members.
    fn names(&self, tool: &Tool) -> bool {
        let Some(name) = &self.name else { return false };
        let rest = tool.name.strip_prefix(&flat_name(self.namespace.as_deref(), name));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
    }
}
