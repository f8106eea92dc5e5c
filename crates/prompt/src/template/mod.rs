//! Chat templates, rendered as transformers renders them.

mod caps;
mod jinja;
mod messages;
mod python;
mod reply_shape;
mod spelling;
mod tekken;
mod turns;

use serde_json::{Map, Value, json};

use crate::{Chat, Ending, Message, Part, PromptError, Role, ToolFormat, reply::Syntax, text::Literals};
pub(crate) use caps::PROBE;
use caps::{TemplateCaps, TurnCaps};
use jinja::Jinja;
use messages::VariableWriter;
pub(crate) use tekken::tekken_template;

/// Marks the end of a message that is to be continued. Whether the space survives shows if the template trims.
const CONTINUE: &str = "\u{fdd1}continue\u{fdd1} ";
/// Holds the place of a sample call, whose control tokens must not be escaped as a message's are.
const SAMPLE_CALL: &str = "\u{fdd1}call\u{fdd1}";

pub(crate) struct Template {
    jinja: Jinja,
    caps: TemplateCaps,
    pub syntax: &'static Syntax,
    /// Whether it shows tools to the model, or at least has a way to write calls.
    pub takes_tools: bool,
}

impl Template {
    pub fn new(
        source: String,
        named_tokens: &Map<String, Value>,
        tool_format: Option<ToolFormat>,
    ) -> Result<Self, minijinja::Error> {
        let jinja = Jinja::compile(source, named_tokens)?;
        let mut caps = TemplateCaps::of(&jinja);
        // A template may put its markers together from pieces, so that they show only in what it writes.
        let signs = [&jinja.source, caps.own_call.as_deref().unwrap_or_default()].concat();
        let tool_format = tool_format.or_else(|| ToolFormat::detect(&signs));
        let syntax = tool_format.unwrap_or_default().syntax(&signs);
        if let Some(known) = syntax.channels.and_then(|channels| channels.efforts) {
            caps.keep_efforts(known);
        }
        Ok(Self { takes_tools: caps.shows_tools || tool_format.is_some(), jinja, caps, syntax })
    }

    pub fn source(&self) -> &str {
        &self.jinja.source
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source().contains(text)
    }

    /// What follows an assistant's text.
    pub fn turn_end(&self) -> &str {
        &self.caps.turn_end
    }

    /// How it writes a call to the function [`PROBE`] with the arguments `{"a": "b"}`, if it writes calls.
    pub fn own_call(&self) -> Option<&str> {
        self.caps.own_call.as_deref()
    }

    /// Escaped text for `messages` and `ending`, which stand in for the chat's own.
    pub fn render(
        &self,
        literals: &Literals,
        chat: &Chat,
        messages: &[&Message],
        ending: Ending,
    ) -> Result<String, PromptError> {
        if messages.is_empty() {
            return Err(PromptError::Chat("`messages` is empty".into()));
        }
        let description = (chat.shows_tools() && !self.caps.shows_tools).then(|| describe_tools(chat));
        let opening = messages.iter().take_while(|message| message.role.instructs()).count();
        let open = messages.last().filter(|_| ending == Ending::Continue).map(|last| left_open(last));
        let closed = &messages[..messages.len() - usize::from(open.is_some())];
        let (instructions, rest) = closed.split_at(opening.min(closed.len()));
        let all = || instructions.iter().copied().chain(&description).chain(rest.iter().copied()).chain(&open);

        let render = |caps: &TurnCaps| {
            let writer =
                VariableWriter { caps: &self.caps, literals, syntax: self.syntax, spells_calls: !caps.shows_calls };
            self.jinja.render(&self.variables(&writer, chat, turns::reshape(all(), caps), ending))
        };
        // No set of probes finds every rule, so a chat that is still refused is tried in its plainest form.
        let mut text = render(&self.caps.turns).or_else(|error| render(&TurnCaps::default()).or(Err(error)))?;
        if description.is_some() {
            let sample = ("function_name".into(), json!({"parameter": "value"}));
            text = text.replacen(SAMPLE_CALL, &spelling::spell(self.syntax, std::iter::once(sample)), 1);
        }
        if open.is_some() {
            let end = text.rfind(CONTINUE.trim_end()).ok_or_else(|| {
                PromptError::Chat("cannot continue the final message: the model's chat template leaves it out".into())
            })?;
            text.truncate(if text[end..].starts_with(CONTINUE) { end } else { text[..end].trim_end().len() });
        }
        Ok(text)
    }

    fn variables(&self, writer: &VariableWriter, chat: &Chat, messages: Vec<Message>, ending: Ending) -> Value {
        let mut variables = json!({});
        if let Some(effort) = chat.reasoning_effort {
            variables["enable_thinking"] = effort.thinks().into();
            variables["thinking"] = effort.thinks().into();
            if let Some(name) = self.caps.effort_name(effort) {
                variables["reasoning_effort"] = name.into();
            }
        }
        for (name, value) in &chat.template_kwargs {
            variables[name] = writer.literals.escape_json(value);
        }
        let mut messages = writer.messages(messages);
        if chat.shows_tools() {
            variables["tools"] = chat.tools.iter().map(|tool| writer.tool(tool)).collect();
            if self.caps.needs_system_tools {
                writer.put_tools_in_system(&chat.tools, &mut messages);
            }
        }
        variables["messages"] = messages.into();
        variables["add_generation_prompt"] = (ending == Ending::NewTurn).into();
        variables
    }
}

/// For a template that would leave the tools out.
fn describe_tools(chat: &Chat) -> Message {
    let tools: Vec<_> = chat.tools.iter().map(|tool| python::dumps(&messages::definition(tool))).collect();
    let text = format!("You can call these functions:\n{}\n\nWrite a call like this:\n{SAMPLE_CALL}", tools.join("\n"));
    Message::text(Role::System, text)
}

fn left_open(message: &Message) -> Message {
    let mut open = message.clone();
    match open.content.last_mut() {
        Some(Part::Text(text)) => text.push_str(CONTINUE),
        _ => open.content.push(Part::Text(CONTINUE.into())),
    }
    open
}
