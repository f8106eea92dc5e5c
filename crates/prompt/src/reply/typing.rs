//! What a parameter's schema says about the type of its value.

use serde_json::Value;

/// Whether the schema takes any string and nothing else.
pub(crate) fn is_free_text(schema: &Value) -> bool {
    let limits = ["enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "anyOf", "oneOf", "$ref"];
    schema["type"] == "string"
        && schema["nullable"] != true
        && limits.iter().all(|keyword| schema.get(keyword).is_none())
}

/// The JSON value that `text` spells, where Python's three constants count too.
pub(super) fn spelled(text: &str) -> Option<Value> {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    serde_json::from_str(json).ok()
}

/// Whether the schema takes a value of this type.
pub(super) fn takes(schema: &Value, value: &Value) -> bool {
    let named = |name: &Value| match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || name == "integer",
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    };
    if value.is_null() && schema["nullable"] == true {
        return true;
    }
    if let Some(options) = schema["enum"].as_array() {
        return options.contains(value);
    }
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
        (Value::Array(names), _) => names.iter().any(named),
        (Value::Null, Some(options)) => options.iter().any(|option| takes(option, value)),
        (Value::Null, None) => true,
        (name, _) => named(name),
    }
}
