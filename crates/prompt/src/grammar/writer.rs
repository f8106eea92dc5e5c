//! Writes a request's rules as a grammar, in llguidance's dialect of Lark.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};
use tailrace_types::TokenId;

use super::{
    compiler::{Compiler, check_open},
    gbnf,
    lark::{self, one_of, quoted},
    refusal::{cannot_enforce, invalid},
    regex_cost::parsing_steps,
    schema::{Context, Origin, ROOT, Schema},
    unenforced::Unenforced,
    xml,
};
use crate::{
    Format, PromptError, Rules, Tool, ToolChoice,
    reply::{NAME, Toolbox, ends_name},
};

pub(crate) struct GrammarWriter<'a> {
    markers: &'a [(String, TokenId)],
    context: Context<'a>,
    rules: Vec<String>,
    /// The name of each rule by its definition, so that tools with the same schema share one.
    names: HashMap<String, String>,
    /// The client's own grammar, which is kept apart so that its names cannot clash with these.
    client: Option<GrammarWithLexer>,
}

impl<'a> GrammarWriter<'a> {
    pub fn write(
        compiler: &'a Compiler,
        toolbox: Option<&Toolbox>,
        rules: &Rules,
    ) -> Result<(TopLevelGrammar, Unenforced), PromptError> {
        let context = Context::new(compiler);
        let mut writer =
            Self { markers: &compiler.markers, context, rules: Vec::new(), names: HashMap::new(), client: None };
        let start = match toolbox {
            Some(toolbox) if rules.tool_choice != ToolChoice::None => writer.with_tools(toolbox, rules)?,
            Some(toolbox) if rules.format == Format::Text => writer.without_calls(toolbox)?,
            _ => writer.format(&rules.format)?,
        };
        let lark = format!("start: {start}\nTEXT: /(?s:.*)/\n{}\n{}\n", xml::RULES, writer.rules.join("\n"));
        let mut whole = TopLevelGrammar::from_lark(lark);
        whole.grammars.extend(writer.client);
        Ok((whole, writer.context.unenforced))
    }

    /// Defines a rule and gives its name.
    fn rule(&mut self, attributes: &str, body: &str) -> String {
        let named = self.names.entry(format!("{attributes}: {body}")).or_insert_with_key(|definition| {
            let name = format!("r{}", self.rules.len());
            self.rules.push(format!("{name}{definition}"));
            name
        });
        named.clone()
    }

    fn format(&mut self, format: &Format) -> Result<String, PromptError> {
        match format {
            Format::Text => Ok("TEXT".into()),
            Format::JsonObject => self.any_object(),
            Format::JsonSchema { schema, strict } => self.json(schema, Origin { tool: None, strict: *strict }),
            Format::Regex(regex) => {
                self.context.budget.admit("the pattern", regex.len())?;
                // The `d` keeps `\d` to ASCII digits, which is what a client will parse.
                let regex = llguidance::regex_to_lark(unanchored(regex), "d");
                self.context.budget.spend(parsing_steps(&regex).map_err(cannot_enforce)?)?;
                Ok(if regex.is_empty() { quoted("") } else { format!("/{regex}/") })
            }
            Format::Choice(choices) if choices.is_empty() => Err(invalid("the list of choices is empty")),
            Format::Choice(choices) => {
                self.context
                    .budget
                    .admit("the list of choices", choices.iter().map(|choice| choice.len() + 1).sum())?;
                // One token, since the parser would need an item for each choice.
                self.rules.push(format!("CHOICE: {}", one_of(choices.iter().map(|choice| quoted(choice)))));
                Ok("CHOICE".into())
            }
            Format::Grammar(source) => {
                self.context.budget.admit("the grammar", source.len())?;
                let translated = gbnf::is_gbnf(source).then(|| gbnf::to_lark(source)).transpose()?;
                let lark = lark::checked(translated.as_ref().unwrap_or(source), &mut self.context)?;
                self.client =
                    Some(GrammarWithLexer { name: Some("client".into()), ..GrammarWithLexer::from_lark(lark) });
                Ok("@client".into())
            }
        }
    }

    fn json(&mut self, schema: &Value, origin: Origin) -> Result<String, PromptError> {
        let body = Schema::read(schema, origin, &mut self.context)?.to_lark(ROOT, &mut self.context.budget)?;
        Ok(self.rule("", &body))
    }

    fn any_object(&mut self) -> Result<String, PromptError> {
        self.json(&json!({"type": "object"}), Origin { tool: None, strict: true })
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
    fn without_calls(&mut self, toolbox: &Toolbox) -> Result<String, PromptError> {
        let syntax = toolbox.syntax;
        // Barred only at its last character, a model writes the rest of the call around the gap.
        let stems =
            syntax.openers.iter().map(|opener| quoted(opener.split_inclusive(['_', '▁']).next().unwrap_or(opener)));
        let mut calls = vec![format!("TEXT {} TEXT", one_of(stems))];
        if syntax.bare {
            let names = one_of(toolbox.tools.iter().map(|tool| quoted(&quoted(&tool.name))));
            self.context.budget.spend(names.len())?;
            calls.push(format!(r#"/\s*\{{\s*"name"\s*:\s*/ {names} TEXT"#));
        }
        self.rules.push(format!("PROSE: TEXT & ~{}", one_of(calls.into_iter())));
        Ok("PROSE?".into())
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
            let arguments =
                self.arguments(tool, toolbox.syntax.xml, tool.strict || rules.tool_choice != ToolChoice::Auto)?;
            self.context.budget.spend(tool.name.len())?;
            let head = self.literal(&spelling.head.replace(NAME, &tool.name));
            options.push(format!("{head} {arguments} {}", self.literal(spelling.tail)));
        }
        check_open(options.len())?;
        let call = self.rule("", &options.join(" | "));
        let between = spelling.between.filter(|_| !rules.single_tool_call && named.is_none());
        let more = between.map(|between| format!("({} {call})*", self.literal(between))).unwrap_or_default();
        Ok(self.rule("", &format!("{} {call} {more} {}", self.literal(spelling.first), self.literal(spelling.last))))
    }

    fn arguments(&mut self, tool: &Tool, is_xml: bool, is_enforced: bool) -> Result<String, PromptError> {
        let no_parameters = json!({"properties": {}});
        let parameters = tool.parameters.as_ref().unwrap_or(&no_parameters);
        match (is_enforced, is_xml) {
            (false, false) => self.any_object(),
            (false, true) => Ok(self.rule("", xml::ANY_PARAMETERS)),
            (true, false) => self.json(parameters, tool.into()),
            (true, true) => {
                let schema = Schema::read(parameters, tool.into(), &mut self.context)?;
                let body = xml::parameters(tool, &schema, &mut self.context)?;
                Ok(self.rule("", &body))
            }
        }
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

/// The whole reply must match, so anchors at its ends say nothing.
fn unanchored(regex: &str) -> &str {
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    regex.strip_suffix('$').filter(|rest| (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 0).unwrap_or(regex)
}
