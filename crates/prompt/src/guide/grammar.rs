//! Writes a request's rules as a grammar, in llguidance's dialect of Lark.

use serde_json::{Value, json};
use tailrace_types::TokenId;

use crate::{
    Format, PromptError, Rules, Tool, ToolChoice,
    reply::{NAME, Toolbox, ends_name, is_free_text},
};

const MAX_BYTES: usize = 256 * 1024;
/// One space, or one indented line break. With more, a model can pad for ever.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,32}";
/// The keywords of an arguments schema that say nothing beyond its parameters, one at a time.
const XML_KEYWORDS: &str =
    "type properties required additionalProperties $defs definitions $schema $id $comment title description examples";

pub(super) struct Grammar<'a> {
    markers: &'a [(String, TokenId)],
    rules: Vec<String>,
}

impl<'a> Grammar<'a> {
    pub fn write(
        markers: &'a [(String, TokenId)],
        toolbox: Option<&Toolbox>,
        rules: &Rules,
    ) -> Result<String, PromptError> {
        check_sizes(toolbox, &rules.format)?;
        let mut grammar = Self { markers, rules: Vec::new() };
        let start = match toolbox {
            Some(toolbox) if rules.tool_choice != ToolChoice::None => grammar.with_tools(toolbox, rules)?,
            Some(toolbox) if rules.format == Format::Text => grammar.without_calls(toolbox),
            _ => grammar.format(&rules.format)?,
        };
        Ok(format!("start: {start}\nTEXT: /(?s:.*)/\n{}\n", grammar.rules.join("\n")))
    }

    /// Defines a rule and gives its name.
    fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    fn format(&mut self, format: &Format) -> Result<String, PromptError> {
        Ok(match format {
            Format::Text => "TEXT".into(),
            Format::JsonObject => self.json(&json!({"type": "object"}))?,
            Format::JsonSchema { schema, .. } => self.json(schema)?,
            // The `d` keeps `\d` to ASCII digits, which is what a client will parse.
            Format::Regex(regex) => format!("/{}/", llguidance::regex_to_lark(unanchored(regex), "d")),
            Format::Grammar(_) => return Err(invalid("this server cannot honour a grammar")),
            Format::Choice(choices) if choices.is_empty() => return Err(invalid("the list of choices is empty")),
            Format::Choice(choices) => one_of(choices.iter().map(|choice| quoted(choice))),
        })
    }

    fn json(&mut self, schema: &Value) -> Result<String, PromptError> {
        let mut schema = match schema {
            Value::Bool(true) => json!({}),
            Value::Object(_) => schema.clone(),
            _ => return Err(invalid("a JSON schema must be an object")),
        };
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE});
        Ok(self.rule("", &format!("%json {schema}")))
    }

    fn with_tools(&mut self, toolbox: &Toolbox, rules: &Rules) -> Result<String, PromptError> {
        let syntax = toolbox.syntax;
        let calls = self.calls(toolbox, rules)?;
        let opener = one_of(syntax.openers.iter().map(|opener| self.literal(opener)));
        let at_once = format!("{opener}{} {calls}", if syntax.bare { "?" } else { "" });
        if rules.tool_choice != ToolChoice::Auto {
            return Ok(at_once);
        }
        if rules.format != Format::Text {
            return Ok(format!("{at_once} | {}", self.format(&rules.format)?));
        }
        if syntax.bare {
            return Ok(format!(r"/\s{{1,8}}/? ({at_once} | /[^{{\s](?s:.*)/)"));
        }
        // Text is free until it opens a call, whether with the marker's own token or by spelling it out.
        let spelled =
            self.rule("[lazy]", &format!("TEXT {}", one_of(syntax.openers.iter().map(|opener| quoted(opener)))));
        let tokens =
            syntax.openers.iter().filter_map(|opener| self.marker(opener)).map(|token| format!("TEXT {token}"));
        Ok(format!("TEXT | {} {calls}", one_of(tokens.chain([spelled]))))
    }

    /// Text never holds a marker's own token. This also bars spelling one out, and a call that needs no marker.
    fn without_calls(&mut self, toolbox: &Toolbox) -> String {
        let syntax = toolbox.syntax;
        // Barred only at its last character, a model writes the rest of the call around the gap.
        let stems =
            syntax.openers.iter().map(|opener| quoted(opener.split_inclusive(['_', '▁']).next().unwrap_or(opener)));
        let mut calls = vec![format!("TEXT {} TEXT", one_of(stems))];
        if syntax.bare {
            let names = one_of(toolbox.tools.iter().map(|tool| quoted(&quoted(&tool.name))));
            calls.push(format!(r#"/\s*\{{\s*"name"\s*:\s*/ {names} TEXT"#));
        }
        self.rules.push(format!("PROSE: TEXT & ~{}", one_of(calls.into_iter())));
        "PROSE?".into()
    }

    /// Everything after the opener.
    fn calls(&mut self, toolbox: &Toolbox, rules: &Rules) -> Result<String, PromptError> {
        let spelling = &toolbox.syntax.spelling;
        let named = if let ToolChoice::Named(name) = &rules.tool_choice { Some(name) } else { None };
        let mut options = Vec::new();
        for tool in toolbox.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
            if tool.name.is_empty() || tool.name.contains(ends_name) {
                return Err(invalid(format!(
                    "the tool name {:?} is empty, or holds a space, quote or bracket",
                    tool.name
                )));
            }
            let enforced = tool.strict || rules.tool_choice != ToolChoice::Auto;
            let schema = if enforced { arguments_schema(tool)? } else { json!({"type": "object"}) };
            let arguments = if toolbox.syntax.xml { self.xml(&schema)? } else { self.json(&schema)? };
            let head = self.literal(&spelling.head.replace(NAME, &tool.name));
            options.push(format!("{head} {arguments} {}", self.literal(spelling.tail)));
        }
        let call = self.rule("", &options.join(" | "));
        let between = spelling.between.filter(|_| !rules.single_tool_call && named.is_none());
        let more = between.map(|between| format!("({} {call})*", self.literal(between))).unwrap_or_default();
        Ok(self.rule("", &format!("{} {call} {more} {}", self.literal(spelling.first), self.literal(spelling.last))))
    }

    /// Parameters in the schema's order. A string with limits is written as JSON, which the parser reads back.
    fn xml(&mut self, schema: &Value) -> Result<String, PromptError> {
        const END: &str = r#""\n</parameter>\n""#;
        let mut keywords = schema.as_object().into_iter().flat_map(|schema| schema.keys());
        if let Some(keyword) = keywords.find(|keyword| XML_KEYWORDS.split(' ').all(|known| known != *keyword)) {
            return Err(invalid(format!("this model's tool format cannot enforce `{keyword}` on a tool's parameters")));
        }
        // The parser ends a value at the first closing tag, so the grammar must too.
        let text = self.rule("[lazy]", r#"TEXT "</parameter>""#) + r#" "\n""#;
        let Some(properties) = schema["properties"].as_object() else {
            return Ok(format!(r#"("<parameter=" /[\w.-]+/ ">\n" {text})*"#));
        };
        let mut parameters = Vec::new();
        for (name, property) in properties {
            let words =
                property["enum"].as_array().and_then(|all| all.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
            let value = match words.filter(|words| !words.is_empty()) {
                Some(words) => format!("{} {END}", one_of(words.into_iter().map(quoted))),
                None if is_free_text(property) => text.clone(),
                None => format!("{} {END}", self.json(&with_definitions(property, schema))?),
            };
            let required = schema["required"].as_array().is_some_and(|names| names.iter().any(|other| other == name));
            let tag = quoted(&format!("<parameter={name}>\n"));
            parameters.push(format!("({tag} {value}){}", if required { "" } else { "?" }));
        }
        Ok(parameters.join(" "))
    }

    fn marker(&self, text: &str) -> Option<String> {
        self.markers.iter().find(|(marker, _)| marker == text).map(|(_, id)| format!("<[{id}]>"))
    }

    /// Fixed text, in which markers are their own tokens and the model may leave out spaces.
    fn literal(&self, text: &str) -> String {
        let found = self.markers.iter().filter_map(|(marker, id)| Some((text.find(marker)?, marker.len(), id)));
        match found.min() {
            Some((at, len, id)) => {
                format!("{} <[{id}]> {}", self.literal(&text[..at]), self.literal(&text[at + len..]))
            }
            None => {
                let words = text.split(' ').map(|word| if word.is_empty() { String::new() } else { quoted(word) });
                words.collect::<Vec<_>>().join(r#" " "? "#)
            }
        }
    }
}

/// Refuses by size what would take long to compile.
fn check_sizes(toolbox: Option<&Toolbox>, format: &Format) -> Result<(), PromptError> {
    let bytes = match format {
        Format::Text | Format::JsonObject => 0,
        Format::JsonSchema { schema, .. } => schema.to_string().len(),
        Format::Regex(text) | Format::Grammar(text) => text.len(),
        Format::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
    };
    let schemas = toolbox.iter().flat_map(|toolbox| toolbox.tools.iter()).filter_map(|tool| tool.parameters.as_ref());
    match schemas.map(|schema| schema.to_string().len()).fold(bytes, usize::max) {
        bytes if bytes > MAX_BYTES => Err(invalid(format!("a schema has {bytes} bytes, but the limit is {MAX_BYTES}"))),
        _ => Ok(()),
    }
}

/// Arguments are always an object, and hold only the parameters that are listed unless the schema says otherwise.
fn arguments_schema(tool: &Tool) -> Result<Value, PromptError> {
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    let keywords = schema.as_object_mut();
    let keywords =
        keywords.ok_or_else(|| invalid(format!("the parameters of `{}` are not a JSON schema", tool.name)))?;
    keywords.insert("type".into(), "object".into());
    if keywords.contains_key("properties") && !keywords.contains_key("allOf") {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
    Ok(schema)
}

fn with_definitions(property: &Value, root: &Value) -> Value {
    let mut property = property.clone();
    for keyword in ["$defs", "definitions"] {
        if let (Some(keywords), Some(definitions)) = (property.as_object_mut(), root.get(keyword)) {
            keywords.insert(keyword.into(), definitions.clone());
        }
    }
    property
}

/// The whole reply must match, so anchors at its ends say nothing.
fn unanchored(regex: &str) -> &str {
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    regex.strip_suffix('$').filter(|rest| (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 0).unwrap_or(regex)
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn one_of(options: impl Iterator<Item = String>) -> String {
    format!("({})", options.collect::<Vec<_>>().join(" | "))
}

pub(super) fn invalid(message: impl Into<String>) -> PromptError {
    PromptError::Grammar(message.into())
}
