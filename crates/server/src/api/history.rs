//! What the protocols share in reading a conversation's past.

use std::{borrow::Cow, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tailrace_prompt::Tool;

use super::fields::{TextOr, indexed};
use crate::{ApiError, json, pipeline::Content};

/// Fields that only keep the books, or that only their provider can read.
const OPAQUE_FIELDS: [&str; 11] = [
    "type",
    "id",
    "call_id",
    "tool_use_id",
    "approval_request_id",
    "caller",
    "execution",
    "signature",
    "fingerprint",
    "cache_control",
    "prompt_cache_breakpoint",
];

/// An object with a `type`, which is read as a `T` only if that type is one that we know. Providers keep adding types,
/// whose fields have the same names and other shapes.
#[derive(Deserialize)]
#[serde(transparent, bound = "")]
pub(super) struct Tagged<T> {
    pub fields: Map<String, Value>,
    #[serde(skip)]
    known: PhantomData<T>,
}

impl<T: DeserializeOwned> Tagged<T> {
    /// Empty if it has none.
    pub fn kind(&self) -> &str {
        self.text("type").unwrap_or_default()
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str()
    }

    pub fn parse(self, path: &str) -> Result<T, ApiError> {
        json::typed(self.fields, path)
    }

    /// What a model could read of it, as JSON text.
    pub fn into_readable(mut self) -> String {
        self.fields.retain(|name, _| !OPAQUE_FIELDS.contains(&name.as_str()));
        let mut value = Value::Object(self.fields);
        remove_binary(&mut value);
        value.to_string()
    }

    /// Its type and its readable fields, as a line of text.
    pub fn into_note(self) -> String {
        let kind = self.kind().to_owned();
        format!("[{kind}: {}]", self.into_readable())
    }
}

impl<T: JsonSchema> JsonSchema for Tagged<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

fn remove_binary(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            let is_base64 = fields.get("type").is_some_and(|kind| kind == "base64");
            fields.retain(|name, value| {
                !(value.is_null() || name.starts_with("encrypted_") || is_base64 && name == "data")
            });
            fields.values_mut().for_each(remove_binary);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_binary),
        Value::String(text) if text.starts_with("data:") && text.contains(";base64,") => *text = "(a file)".into(),
        _ => {}
    }
}

/// Translates a message's content: nothing, a string, or parts. `part` is given each one's path.
pub(super) fn content<P, C: Into<Vec<Content>>>(
    content: Option<TextOr<Vec<P>>>,
    field: &str,
    part: impl Fn(P, String) -> Result<C, ApiError>,
) -> Result<Vec<Content>, ApiError> {
    let mut all = Vec::new();
    match content {
        None => {}
        Some(TextOr::Text(text)) => all.push(Content::Text(text)),
        Some(TextOr::Other(parts)) => {
            for (each, path) in indexed(parts, field) {
                all.extend(part(each, path)?.into());
            }
        }
    }
    Ok(all)
}

impl From<Content> for Vec<Content> {
    fn from(content: Content) -> Self {
        vec![content]
    }
}

/// A past call's arguments as JSON text, whether they came as text or as an object.
pub(super) fn arguments_text(arguments: Option<Value>) -> String {
    match arguments {
        None => String::new(),
        Some(Value::String(text)) => json::mend_surrogates(&text).into_owned(),
        Some(value) => value.to_string(),
    }
}

/// For a protocol whose arguments must be an object. Those that are cut short or broken are wrapped in one.
pub(super) fn arguments_object(text: String) -> Map<String, Value> {
    serde_json::from_str(&text).unwrap_or_else(|_| Map::from_iter([("INVALID_JSON".into(), text.into())]))
}

/// A part of a kind that no model here reads, such as `input_audio`.
pub(super) fn unreadable(kind: &str, path: &str) -> Content {
    Content::Unreadable { what: format!("a part of type {kind:?}"), field: format!("{path}.type") }
}

/// A file's text, if it came with the request and is plain text.
pub(super) fn file(name: Option<String>, data: Option<String>, path: &str) -> Content {
    let bytes = data.and_then(|data| {
        tailrace_prompt::parse_data_url(&data).or_else(|_| tailrace_prompt::decode_base64(&data)).ok()
    });
    let text = bytes.and_then(|bytes| {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        (!malformed && !text.starts_with("%PDF-") && !text.contains('\0')).then(|| text.into_owned())
    });
    let name = name.map_or_else(|| "a file".into(), |name| format!("the file {name:?}"));
    match text {
        Some(text) => Content::Text(format!("[The text of {name}]\n{text}")),
        None => Content::Unreadable { what: name, field: format!("{path}.type") },
    }
}

/// Adds a tool that the history brings in. It replaces one of the same name.
pub(super) fn offer(tools: &mut Vec<Tool>, tool: Tool) {
    match tools.iter_mut().find(|known| known.name == tool.name) {
        Some(known) => *known = tool,
        None => tools.push(tool),
    }
}
