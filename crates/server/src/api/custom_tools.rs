//! OpenAI's custom tools, which take free text. A model sees each as a function of one string.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};
use tailrace_prompt::{Delta, Tool};

use crate::Update;

const PARAMETER: &str = "input";

/// `format` may hold a grammar for the text, which is shown to the model.
pub(super) fn as_function(name: String, mut description: Option<String>, format: Option<&Value>) -> Tool {
    let grammar = format.map(|format| format.get("grammar").unwrap_or(format));
    let definition = grammar.and_then(|grammar| grammar["definition"].as_str());
    if let Some(definition) = definition {
        *description.get_or_insert_default() += &format!("\n\n`{PARAMETER}` must match this grammar:\n{definition}");
    }
    let parameters = json!({"type": "object", "properties": {PARAMETER: {"type": "string"}}, "required": [PARAMETER]});
    Tool { name, description, parameters: Some(parameters), strict: false, has_grammar: definition.is_some() }
}

pub(super) fn arguments(input: &str) -> String {
    json!({PARAMETER: input}).to_string()
}

/// Turns the arguments of custom calls back into their text, which then comes in one piece.
#[derive(Default)]
pub(super) struct CustomCalls {
    pub names: HashSet<String>,
    /// For each choice, the index and the arguments of the custom call that it is writing.
    open: HashMap<usize, (usize, String)>,
}

impl CustomCalls {
    pub fn unwrap(&mut self, mut update: Update) -> Update {
        let mut open = self.open.remove(&update.choice);
        let close = |(index, json): (usize, String)| Delta::Arguments { index, text: input_of(json) };
        for delta in std::mem::take(&mut update.deltas) {
            if let (Delta::Arguments { text, .. }, Some((_, json))) = (&delta, &mut open) {
                json.push_str(text);
                continue;
            }
            update.deltas.extend(open.take().map(close));
            if let Delta::ToolCall { index, name } = &delta {
                open = self.names.contains(name).then(|| (*index, String::new()));
            }
            update.deltas.push(delta);
        }
        match update.finish {
            Some(_) => update.deltas.extend(open.map(close)),
            None => self.open.extend(open.map(|open| (update.choice, open))),
        }
        update
    }
}

/// The one string in the arguments, even if they were cut short or it has another name. Otherwise all of them.
fn input_of(json: String) -> String {
    let parsed = ["", "}", "\"}"].iter().find_map(|end| serde_json::from_str::<Map<_, _>>(&(json.clone() + end)).ok());
    let input = parsed.as_ref().and_then(|map| map.get(PARAMETER).or(map.values().next().filter(|_| map.len() == 1)));
    input.and_then(Value::as_str).map_or(json, str::to_owned)
}
