//! Writes a request's rules as a grammar, in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::{
    compiler::{Compiler, check_open},
    gbnf,
    lark::{self, one_of, quoted},
    literal::LiteralWriter,
    refusal::{cannot_enforce, invalid},
    regex_cost::parsing_steps,
    rules::RuleSet,
    schema::{Context, Origin, ROOT, Schema},
    unenforced::Unenforced,
    xml::XmlWriter,
};
use crate::{
    Format, PromptError, ReplyShape, Rules, Tool, ToolChoice,
    reply::{Arguments, Channels, INDEX, NAME, Toolbox},
};

pub(crate) struct GrammarWriter<'a> {
    context: Context<'a>,
    rules: RuleSet<'a>,
    /// The rule that all tools share whose schemas are not enforced.
    any_arguments: Option<String>,
    /// The client's own grammar, which is kept apart so that its names cannot clash with these.
    client: Option<GrammarWithLexer>,
}

impl<'a> GrammarWriter<'a> {
    pub fn write(
        compiler: &'a Compiler,
        reply: &ReplyShape,
        rules: &Rules,
    ) -> Result<(TopLevelGrammar, Unenforced), PromptError> {
        let mut writer = Self {
            context: Context::new(compiler),
            rules: RuleSet::new(&compiler.markers),
            any_arguments: None,
            client: None,
        };
        let start = match (reply.channels, &reply.tools) {
            (Some(channels), _) => writer.with_channels(channels, reply, rules)?,
            (_, Some(toolbox)) if rules.tool_choice != ToolChoice::None => writer.with_tools(toolbox, rules)?,
            (_, Some(toolbox)) if rules.format == Format::Text => writer.without_calls(toolbox)?,
            _ => writer.format(&rules.format)?,
        };
        let mut whole = TopLevelGrammar::from_lark(writer.rules.to_lark(&start));
        whole.grammars.extend(writer.client);
        Ok((whole, writer.context.unenforced))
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
                Ok(self.rules.terminal(&one_of(choices.iter().map(|choice| quoted(choice)))))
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
        Ok(self.rules.rule(&body))
    }

    fn any_object(&mut self) -> Result<String, PromptError> {
        self.json(&json!({"type": "object"}), Origin { tool: None, strict: true })
    }

    /// One message after the reasoning: the answer, or calls. A header does the work of an opener.
    fn with_channels(&mut self, channels: &Channels, reply: &ReplyShape, rules: &Rules) -> Result<String, PromptError> {
        let mut options = Vec::new();
        if let Some(toolbox) = reply.callable(rules) {
            let next_message = if reply.new_turn { String::new() } else { [channels.end, Channels::START].concat() };
            options.push(format!("{} {}", self.rules.literal(&next_message), self.calls(toolbox, rules)?));
        }
        if matches!(rules.tool_choice, ToolChoice::Auto | ToolChoice::None) {
            let header = self.rules.literal(if reply.new_turn { channels.answer } else { "" });
            let answer = if rules.format == Format::Text {
                let openers = reply.tools.iter().flat_map(|toolbox| toolbox.syntax.openers);
                let barred = one_of(openers.chain([&channels.end]).map(|marker| quoted(marker)));
                format!("{}?", self.rules.terminal(&format!("TEXT & ~(TEXT {barred} TEXT)")))
            } else {
                self.format(&rules.format)?
            };
            options.push(format!("{header} {answer}"));
        }
        Ok(options.join(" | "))
    }

    fn with_tools(&mut self, toolbox: &Toolbox, rules: &Rules) -> Result<String, PromptError> {
        let syntax = toolbox.syntax;
        let calls = self.calls(toolbox, rules)?;
        let opener = one_of(syntax.openers.iter().map(|opener| self.rules.literal(opener)));
        let at_once = format!("{opener}{} {calls}", if syntax.bare.is_empty() { "" } else { "?" });
        if rules.tool_choice != ToolChoice::Auto {
            return Ok(at_once);
        }
        if rules.format != Format::Text {
            return Ok(format!("{at_once} | {}", self.format(&rules.format)?));
        }
        if !syntax.bare.is_empty() {
            let start = regex_syntax::escape(syntax.bare);
            return Ok(format!(r"/\s{{1,8}}/? ({at_once} | /[^{start}\s](?s:.*)/)"));
        }
        Ok(format!("TEXT | {} {calls}", self.rules.text_until_any(syntax.openers)))
    }

    /// Text never holds a marker's own token. This also bars spelling one out, and a call that needs no marker.
    fn without_calls(&mut self, toolbox: &Toolbox) -> Result<String, PromptError> {
        let syntax = toolbox.syntax;
        // Barred only at its last character, a model writes the rest of the call around the gap.
        let stems =
            syntax.openers.iter().map(|opener| quoted(opener.split_inclusive(['_', '▁']).next().unwrap_or(opener)));
        let mut calls = vec![format!("TEXT {} TEXT", one_of(stems))];
        if !syntax.bare.is_empty() {
            let names = one_of(toolbox.tools.iter().map(|tool| quoted(&quoted(&tool.name))));
            self.context.budget.spend(names.len())?;
            calls.push(format!(r#"/\s*\{{\s*"name"\s*:\s*/ {names} TEXT"#));
        }
        if syntax.bare.contains('[') {
            let names = one_of(toolbox.tools.iter().map(|tool| quoted(&tool.name)));
            calls.push(format!(r#"/\s*\[\s*/ {names} "(" TEXT"#));
        }
        Ok(format!("{}?", self.rules.terminal(&format!("TEXT & ~{}", one_of(calls.into_iter())))))
    }

    /// Everything after the opener.
    fn calls(&mut self, toolbox: &Toolbox, rules: &Rules) -> Result<String, PromptError> {
        let spelling = &toolbox.syntax.spelling;
        let named = if let ToolChoice::Named(name) = &rules.tool_choice { Some(name) } else { None };
        let mut options = Vec::new();
        for tool in toolbox.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
            if !toolbox.syntax.can_name(&tool.name) {
                return Err(invalid(format!(
                    "the tool name {:?} is empty, or holds a space, a quote or punctuation that would end it",
                    tool.name
                )));
            }
            let arguments =
                self.arguments(tool, toolbox.syntax.arguments, tool.strict || rules.tool_choice != ToolChoice::Auto)?;
            self.context.budget.spend(tool.name.len())?;
            let head = spelling.head.split(INDEX).map(|text| self.rules.literal(&text.replace(NAME, &tool.name)));
            let head = head.collect::<Vec<_>>().join(" /[0-9]{1,6}/ ");
            options.push(format!("{head} {arguments} {}", self.rules.literal(spelling.tail)));
        }
        check_open(options.len())?;
        let call = self.rules.rule(&options.join(" | "));
        let between = spelling.between.filter(|_| !rules.single_tool_call && named.is_none());
        let more = between.map(|between| format!("({} {call})*", self.rules.literal(between))).unwrap_or_default();
        let first = self.rules.literal(spelling.first);
        let last = self.rules.literal(spelling.last);
        Ok(self.rules.rule(&format!("{first} {call} {more} {last}")))
    }

    fn arguments(&mut self, tool: &Tool, style: Arguments, is_enforced: bool) -> Result<String, PromptError> {
        let no_parameters = json!({"properties": {}});
        let any_object = json!({"type": "object"});
        let (parameters, origin) = if is_enforced {
            (tool.parameters.as_ref().unwrap_or(&no_parameters), tool.into())
        } else {
            (&any_object, Origin { tool: None, strict: true })
        };
        if let Some(shared) = self.any_arguments.as_ref().filter(|_| !is_enforced) {
            return Ok(shared.clone());
        }
        let Self { rules, context, .. } = self;
        let schema = Schema::read(parameters, origin, context)?;
        let body = match style {
            Arguments::Json => schema.to_lark(ROOT, &mut context.budget)?,
            Arguments::Xml(elements) => XmlWriter { elements, rules, context }.parameters(tool, &schema)?,
            Arguments::Python => LiteralWriter::new(&schema, rules, context).python(tool)?,
            Arguments::Gemma => LiteralWriter::new(&schema, rules, context).gemma()?,
        };
        let rule = self.rules.rule(&body);
        if !is_enforced {
            self.any_arguments = Some(rule.clone());
        }
        Ok(rule)
    }
}

/// The whole reply must match, so anchors at its ends say nothing.
fn unanchored(regex: &str) -> &str {
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    regex.strip_suffix('$').filter(|rest| (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 0).unwrap_or(regex)
}
