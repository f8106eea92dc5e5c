//! Kinds of field that several protocols have.

use std::{borrow::Cow, fmt, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{
        Error, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::{Map, Value};
use tailrace_prompt::{Detail, ReasoningEffort, Role, Tool};

use crate::ApiError;

/// A field that is either a string or something longer. Unlike an untagged enum, it keeps the path of an inner error.
pub(super) enum TextOr<T> {
    Text(String),
    Other(T),
}

impl TextOr<Vec<String>> {
    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::Text(text) => vec![text],
            Self::Other(texts) => texts,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a list or an object")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text.into()))
    }

    fn visit_string<E: Error>(self, text: String) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(fields)).map(TextOr::Other)
    }
}

impl<T: JsonSchema> JsonSchema for TextOr<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("TextOr{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<T>()]})
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub(super) enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

/// Each item with its path, such as `messages[2]`.
pub(super) fn indexed<T>(items: Vec<T>, field: &str) -> impl Iterator<Item = (T, String)> {
    items.into_iter().enumerate().map(move |(index, item)| (item, format!("{field}[{index}]")))
}

/// For a field that only some kinds of object need.
pub(super) fn required<T>(value: Option<T>, parent: &str, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::invalid(format!("{parent}.{field}"), "this field is required"))
}

pub(super) fn unsupported_type(parent: &str, kind: &str, supported: &str) -> ApiError {
    ApiError::unsupported(format!("{parent}.type"), format!("{kind:?} is not supported; expected {supported}"))
}

/// A limit on tokens, where -1 means none.
pub(super) fn token_limit(field: &str, value: Option<i64>, least: i64) -> Result<Option<usize>, ApiError> {
    match value {
        None | Some(-1) => Ok(None),
        Some(limit) if limit >= least => Ok(Some(limit.min(u32::MAX.into()) as usize)),
        Some(limit) => {
            Err(ApiError::invalid(field, format!("must be {least} or more, or -1 for no limit, not {limit}")))
        }
    }
}

/// Clients send seeds both signed and unsigned, and -1 for a random one.
pub(super) fn seed(seed: Option<i128>) -> Option<u64> {
    seed.filter(|&seed| seed != -1).map(|seed| seed as u64)
}

/// A function that the model may call.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct Function {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    #[serde(default, deserialize_with = "schema_or_none")]
    pub parameters: Option<Map<String, Value>>,
    /// Whether the arguments are made to fit the schema, even when the call is not forced.
    pub strict: Option<bool>,
}

/// PHP and Lua write an empty object as `[]`.
pub(super) fn schema_or_none<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Map<String, Value>>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Object(schema) => Ok(Some(schema)),
        Value::Null => Ok(None),
        Value::Array(items) if items.is_empty() => Ok(None),
        _ => Err(Error::custom("expected a JSON schema, which is an object")),
    }
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        let parameters = parameters.map(Value::Object);
        Self { name, description, parameters, strict: strict.unwrap_or(false), has_grammar: false }
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Speaker {
    System,
    Developer,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

impl From<Speaker> for Role {
    fn from(speaker: Speaker) -> Self {
        match speaker {
            Speaker::System => Self::System,
            Speaker::Developer => Self::Developer,
            Speaker::User => Self::User,
            Speaker::Assistant => Self::Assistant,
            Speaker::Tool => Self::Tool,
        }
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl From<Effort> for ReasoningEffort {
    fn from(effort: Effort) -> Self {
        match effort {
            Effort::None => Self::None,
            Effort::Minimal => Self::Minimal,
            Effort::Low => Self::Low,
            Effort::Medium => Self::Medium,
            Effort::High | Effort::Xhigh | Effort::Max => Self::High,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ImageDetail {
    #[serde(alias = "", alias = "medium")]
    Auto,
    Low,
    High,
    Original,
}

pub(super) fn detail(detail: Option<ImageDetail>) -> Detail {
    if detail == Some(ImageDetail::Low) { Detail::Low } else { Detail::High }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Truncation {
    /// Drop the oldest whole turns of a chat that is too long.
    Auto,
    Disabled,
}
