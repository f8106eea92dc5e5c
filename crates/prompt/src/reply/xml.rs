//! Turns `<parameter=...>` elements into a JSON object as they arrive.

use serde_json::Value;

use super::{
    scan::{Match, Progress, StopMatcher, match_words},
    syntax::NAME,
};

/// The newline on each side of a value is no part of it.
const VALUE_ENDS: [&str; 2] = ["\n</parameter>", "</parameter>"];

#[derive(Debug, Clone)]
pub(super) struct XmlArguments {
    /// The schema of each parameter.
    properties: Value,
    count: usize,
    tag: String,
    value: Option<OpenValue>,
}

#[derive(Debug, Clone, Default)]
struct OpenValue {
    name: String,
    /// Text is passed on as it comes. Any other value waits until it is whole.
    is_text: bool,
    started: bool,
    end: StopMatcher,
    text: String,
}

impl XmlArguments {
    pub fn new(properties: Value) -> Self {
        Self { properties, count: 0, tag: String::new(), value: None }
    }

    /// Appends JSON to `out`, where the opening brace has already gone.
    pub fn push(&mut self, c: char, out: &mut String) -> Progress {
        let Some(value) = &mut self.value else {
            return self.push_tag(c, out);
        };
        if !std::mem::replace(&mut value.started, true) && c == '\n' {
            return Progress::More;
        }
        let ended = value.end.push(c, &VALUE_ENDS, &mut value.text).is_some();
        if value.is_text {
            let quoted = Value::from(std::mem::take(&mut value.text)).to_string();
            out.push_str(&quoted[1..quoted.len() - usize::from(!ended)]);
        } else if ended {
            out.push_str(&typed(&value.text, &self.properties[&value.name]).to_string());
        }
        if ended {
            self.value = None;
        }
        Progress::More
    }

    fn push_tag(&mut self, c: char, out: &mut String) -> Progress {
        self.tag.push(c);
        match (match_words(&self.tag, ["<parameter=", NAME, ">"]), match_words(&self.tag, ["</function>"])) {
            (Match::Whole(name), _) => {
                let is_text = is_free_text(&self.properties[name]);
                let comma = if self.count > 0 { ", " } else { "" };
                let quote = if is_text { "\"" } else { "" };
                out.push_str(&format!("{comma}{}: {quote}", Value::from(name)));
                self.value = Some(OpenValue { name: name.to_owned(), is_text, ..OpenValue::default() });
                self.count += 1;
                self.tag.clear();
                Progress::More
            }
            (_, Match::Whole(_)) => {
                out.push('}');
                Progress::Done(String::new())
            }
            (Match::No, Match::No) => {
                out.push('}');
                Progress::Broken(std::mem::take(&mut self.tag))
            }
            _ => Progress::More,
        }
    }
}

/// Whether the schema takes any string and nothing else.
pub(crate) fn is_free_text(schema: &Value) -> bool {
    let limits = ["enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "anyOf", "oneOf", "$ref"];
    schema["type"] == "string"
        && schema["nullable"] != true
        && limits.iter().all(|keyword| schema.get(keyword).is_none())
}

/// The value that `text` spells, if the schema takes one of its type, and otherwise the text itself.
fn typed(text: &str, schema: &Value) -> Value {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    serde_json::from_str(json).ok().filter(|value| takes(schema, value)).unwrap_or_else(|| text.into())
}

fn takes(schema: &Value, value: &Value) -> bool {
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
