//! Writes calls as the model would, for a template that cannot.

use serde_json::{Map, Value};

use super::python::dumps;
use crate::reply::{Arguments, Elements, GEMMA_QUOTE, INDEX, NAME, Spelling, Syntax};

/// Each call is a name and its arguments.
pub(super) fn spell(syntax: &Syntax, calls: impl Iterator<Item = (String, Value)>) -> String {
    let Spelling { first, head, tail, between, last } = syntax.spelling;
    let call = |(index, (name, values)): (usize, (String, Value))| {
        head.replace(INDEX, &index.to_string()).replace(NAME, &name) + &arguments(syntax.arguments, &values) + tail
    };
    let calls: Vec<_> = calls.enumerate().map(call).collect();
    if calls.is_empty() {
        return String::new();
    }
    let opener = syntax.openers.first().filter(|_| syntax.bare.is_empty() && syntax.channels.is_none());
    [opener.copied().unwrap_or_default(), first, &calls.join(between.unwrap_or("; ")), last].concat()
}

fn arguments(style: Arguments, values: &Value) -> String {
    let members = values.as_object().into_iter().flat_map(Map::iter);
    match style {
        Arguments::Json => dumps(values),
        Arguments::Gemma => gemma(values),
        Arguments::Xml(elements) => members.map(|(name, value)| element(elements, name, value)).collect(),
        Arguments::Python => {
            members.map(|(name, value)| format!("{name}={}", dumps(value))).collect::<Vec<_>>().join(", ")
        }
    }
}

fn element(elements: &Elements, name: &str, value: &Value) -> String {
    let (_, tag) = elements.json_tag.filter(|_| !value.is_string()).unwrap_or(elements.tag);
    let (before, after) = elements.around_close;
    let text = value.as_str().map_or_else(|| dumps(value), str::to_owned);
    [&tag.replace(NAME, name), &text, before, elements.close, after].concat()
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            let members: Vec<_> = members.iter().map(|(name, value)| format!("{name}:{}", gemma(value))).collect();
            format!("{{{}}}", members.join(","))
        }
        scalar => scalar.to_string(),
    }
}
