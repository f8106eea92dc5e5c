//! Turns an element for each parameter into a JSON object as they arrive.

use std::mem::take;

use serde_json::Value;

use super::{
    literal,
    scan::{Match, Progress, StopMatcher, match_words, push_escaped},
    syntax::Elements,
    typing::{is_free_text, spelled, takes},
};

#[derive(Debug, Clone)]
pub(super) struct XmlArguments {
    elements: &'static Elements,
    /// The closing tag, with the padding before it and without.
    value_ends: [String; 2],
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
    /// The first characters, while they could be padding.
    start: Option<String>,
    end: StopMatcher,
    text: String,
}

impl XmlArguments {
    pub fn new(elements: &'static Elements, properties: Value) -> Self {
        let value_ends = [[elements.padding.1, elements.close].concat(), elements.close.into()];
        Self { elements, value_ends, properties, count: 0, tag: String::new(), value: None }
    }

    /// Appends JSON to `out`, where the opening brace has already gone.
    pub fn push(&mut self, c: char, out: &mut String) -> Progress {
        let Some(value) = &mut self.value else {
            return self.push_tag(c, out);
        };
        if let Some(mut start) = value.start.take() {
            start.push(c);
            match self.elements.padding.0.strip_prefix(&start) {
                Some("") => {}
                Some(_) => value.start = Some(start),
                None => return start.chars().map(|c| self.push(c, out)).last().unwrap_or(Progress::More),
            }
            return Progress::More;
        }
        let ended = value.end.push(c, &self.value_ends, &mut value.text).is_some();
        if value.is_text {
            push_escaped(&take(&mut value.text), out);
            out.extend(ended.then_some('"'));
        } else if ended {
            let schema = if self.elements.json_tag.is_some() { &Value::Null } else { &self.properties[&value.name] };
            out.push_str(&typed(&value.text, schema).to_string());
        }
        if ended {
            self.value = None;
        }
        Progress::More
    }

    fn push_tag(&mut self, c: char, out: &mut String) -> Progress {
        self.tag.push(c);
        let matched = |pattern: &'static str| match_words(&self.tag, pattern.split(' '));
        let json_tag = self.elements.json_tag.map(|(pattern, _)| matched(pattern));
        match (matched(self.elements.tag.0).max(json_tag.unwrap_or(Match::No)), matched(self.elements.end)) {
            (Match::Whole(name), _) => {
                let is_text = json_tag.map_or_else(|| is_free_text(&self.properties[name]), |tag| tag == Match::No);
                let comma = if self.count > 0 { ", " } else { "" };
                let quote = if is_text { "\"" } else { "" };
                out.push_str(&format!("{comma}{}: {quote}", Value::from(name)));
                let start = Some(String::new());
                self.value = Some(OpenValue { name: name.to_owned(), is_text, start, ..OpenValue::default() });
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
                Progress::Broken(take(&mut self.tag))
            }
            _ => Progress::More,
        }
    }
}

/// The value that `text` spells, if the schema takes one of its type, and otherwise the text itself.
fn typed(text: &str, schema: &Value) -> Value {
    // Some templates print a list or an object as Python does.
    let value = spelled(text).or_else(|| literal::python_collection(text));
    value.filter(|value| takes(schema, value)).unwrap_or_else(|| text.into())
}
