//! The keywords that limit a value. Any other key changes nothing.

use std::{collections::HashSet, sync::LazyLock};

use serde_json::Value;

/// A JSON type. Integers are numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// `additionalItems`, `then`, `else` and the bounds of `contains` count only beside one of these.
const LIMITS: &str = "type const enum not if $dynamicRef $recursiveRef \
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format \
    items prefixItems minItems maxItems uniqueItems contains unevaluatedItems \
    properties required additionalProperties patternProperties minProperties maxProperties propertyNames \
    dependencies dependentRequired dependentSchemas unevaluatedProperties";
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

impl Kind {
    pub const ALL: [Self; 6] = [Self::Null, Self::Boolean, Self::Number, Self::String, Self::Array, Self::Object];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    pub fn name(self) -> &'static str {
        ["null", "boolean", "number", "string", "array", "object"][self as usize]
    }
}

/// Generators write null for a keyword that is not set.
pub(super) fn get<'a>(schema: &'a Value, keyword: &str) -> Option<&'a Value> {
    schema.get(keyword).filter(|value| keyword == "const" || !value.is_null())
}

fn set_keywords(schema: &Value) -> impl Iterator<Item = &str> {
    let keys = schema.as_object().into_iter().flat_map(|keywords| keywords.keys().map(String::as_str));
    keys.filter(|key| get(schema, key).is_some())
}

fn is_limit(key: &str) -> bool {
    static SET: LazyLock<HashSet<&str>> = LazyLock::new(|| LIMITS.split(' ').collect());
    SET.contains(key)
}

/// Whether `schema` limits a value itself, and not only through other schemas.
pub(super) fn has_limits(schema: &Value) -> bool {
    set_keywords(schema).any(is_limit)
}

/// The keywords that limit a value or combine schemas, in the schema's order.
pub(super) fn effective(schema: &Value) -> impl Iterator<Item = &str> {
    set_keywords(schema).filter(|key| is_limit(key) || COMBINERS.contains(key))
}

/// How many keywords `schema` has, with the members of each: the steps that reading it takes.
pub(super) fn weight(schema: &Value) -> usize {
    let size = |value: &Value| value.as_object().map(|members| members.len()).or(value.as_array().map(Vec::len));
    schema
        .as_object()
        .into_iter()
        .flat_map(|keywords| keywords.values())
        .map(|value| 1 + size(value).unwrap_or(0))
        .sum()
}

pub(super) fn allows_all(schema: &Value) -> bool {
    *schema == true || schema.is_object() && effective(schema).next().is_none()
}

/// The keywords of `schema` that limit a value of this kind in a way that no grammar here can.
pub(super) fn unenforceable(schema: &Value, kind: Kind) -> impl Iterator<Item = &str> {
    let limits = |keyword| get(schema, keyword).is_some_and(|inner| !allows_all(inner));
    let is_idle = |rule: &Value| allows_all(rule) || rule.as_array().is_some_and(Vec::is_empty);
    set_keywords(schema).filter(move |&keyword| {
        let value = &schema[keyword];
        match (keyword, kind) {
            ("$dynamicRef" | "$recursiveRef", _) => true,
            ("not", _) => *value != false,
            ("if", _) => limits("then") || limits("else"),
            ("then" | "else", _) => limits(keyword) && get(schema, "if").is_some(),
            ("uniqueItems", Kind::Array) => *value != false && schema["maxItems"].as_u64().is_none_or(|max| max > 1),
            ("contains", Kind::Array) => schema["minContains"] != 0 || get(schema, "maxContains").is_some(),
            ("minContains", Kind::Array) => *value != 0 && get(schema, "contains").is_some(),
            ("maxContains", Kind::Array) => get(schema, "contains").is_some(),
            ("unevaluatedItems", Kind::Array) => limits(keyword) && get(schema, "items").is_none_or(Value::is_array),
            ("unevaluatedProperties", Kind::Object) => limits(keyword) && get(schema, "additionalProperties").is_none(),
            ("propertyNames", Kind::Object) => {
                *value == false || effective(value).any(|inner| inner != "type" || value[inner] != "string")
            }
            ("dependencies" | "dependentRequired" | "dependentSchemas", Kind::Object) => {
                value.as_object().is_none_or(|rules| !rules.values().all(is_idle))
            }
            _ => false,
        }
    })
}
