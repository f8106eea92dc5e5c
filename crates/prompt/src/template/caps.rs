//! What a template accepts, learnt by rendering small chats with it.

use serde_json::{Value, json};

use super::jinja::Jinja;
use crate::{ReasoningEffort, Role};

/// Text that no template holds of itself.
pub(crate) const PROBE: &str = "Xq7probe";
const EFFORTS: [&str; 6] = ["none", "minimal", "low", "medium", "high", "xhigh"];
const PRINTED_PARTS: [&str; 4] =
    ["'type': 'text'", "\"type\": \"text\"", "'type': 'thinking'", "\"type\": \"thinking\""];
const SHORT_ID: &str = "a23456789";

#[derive(Debug, Default)]
pub(super) struct TemplateCaps {
    pub turns: TurnCaps,
    /// Even plain text must come as a list of parts.
    pub needs_parts: bool,
    /// It reads past reasoning only from a part of type `thinking`.
    pub needs_thinking_parts: bool,
    pub shows_tools: bool,
    /// It reads the tools only as JSON text, from the system message.
    pub needs_system_tools: bool,
    pub needs_text_arguments: bool,
    /// It writes a call's id in place of its name, so ids must be `functions.name:index`.
    pub needs_named_ids: bool,
    /// It refuses a message that has calls, reasoning and text.
    pub refuses_text_with_reasoned_calls: bool,
    /// Call ids must be nine letters or digits.
    pub needs_short_ids: bool,
    pub takes_parallel_calls: bool,
    /// What follows an assistant's text.
    pub turn_end: String,
    /// How it writes a call to the function [`PROBE`] with the arguments `{"a": "b"}`, if it writes calls.
    pub own_call: Option<String>,
    /// Indexes into `EFFORTS` of the values that `reasoning_effort` may take.
    efforts: Vec<usize>,
}

/// Which turns a template shows, and in what order. The default is the least that any template takes: the user and
/// the assistant in strict alternation.
#[derive(Debug, Default)]
pub(super) struct TurnCaps {
    pub shows_system: bool,
    /// It shows a system message that nothing follows.
    pub shows_lone_system: bool,
    pub knows_developer: bool,
    /// It shows a system message anywhere in the chat, and the first one still.
    pub takes_late_system: bool,
    pub takes_opening_assistant: bool,
    /// The same for a message with calls, in a chat with tools.
    pub takes_opening_call: bool,
    /// Two turns of the user's in a row, or of the assistant's.
    pub takes_repeated_roles: bool,
    pub takes_empty_reply: bool,
    pub shows_calls: bool,
    pub takes_unanswered_calls: bool,
    pub shows_results: bool,
    /// Results whose call is no longer in the chat.
    pub shows_stray_results: bool,
    pub takes_user_after_result: bool,
    /// The roles besides the user's whose images it gives a place to.
    pub image_roles: Vec<Role>,
}

/// Writes small chats in the spelling that a template needs, and renders them.
#[derive(Clone, Copy)]
struct Prober<'a> {
    jinja: &'a Jinja,
    needs_parts: bool,
    needs_text_arguments: bool,
    needs_named_ids: bool,
}

impl TemplateCaps {
    pub fn of(jinja: &Jinja) -> Self {
        let probe = Prober::new(jinja);
        let user = || probe.say("user", "a");
        let with = |name: &str, value: Value| {
            jinja.render(&json!({"messages": [user()], "add_generation_prompt": true, name: value}))
        };

        let mut thought = probe.say("assistant", "b");
        thought["reasoning_content"] = PROBE.into();
        thought["thinking"] = PROBE.into();
        let thinking_parts = json!([{"type": "thinking", "thinking": PROBE}, {"type": "text", "text": "b"}]);

        let mut reasoned_call = probe.calls(&[PROBE], SHORT_ID);
        reasoned_call["thinking"] = "a".into();
        reasoned_call["content"] = probe.content("b");
        let mut system = probe.say("system", "a");
        system["tools"] = PROBE.into();
        let shows_tools = with("tools", json!([sample_tool(PROBE)])).is_ok_and(|text| text.contains(PROBE));
        let needs_system_tools = !shows_tools && probe.shows(&[system, user()]);

        let turns = probe.turns();
        let answered = probe.render(&[user(), probe.say("assistant", PROBE)]).unwrap_or_default();
        Self {
            needs_parts: probe.needs_parts,
            needs_thinking_parts: !probe.shows(&[user(), thought])
                && probe.shows(&[user(), json!({"role": "assistant", "content": thinking_parts})]),
            shows_tools: shows_tools || needs_system_tools,
            needs_system_tools,
            needs_named_ids: probe.needs_named_ids,
            refuses_text_with_reasoned_calls: turns.shows_calls && probe.render(&[user(), reasoned_call]).is_none(),
            needs_text_arguments: probe.needs_text_arguments,
            needs_short_ids: turns.shows_calls && !probe.shows(&[user(), probe.calls(&[PROBE], "call_0123456789")]),
            takes_parallel_calls: probe.shows(&[user(), probe.calls(&["f", PROBE], SHORT_ID)]),
            turn_end: answered.rsplit_once(PROBE).map_or("", |(_, end)| end).to_owned(),
            own_call: probe.own_call(),
            efforts: (0..EFFORTS.len()).filter(|&i| with("reasoning_effort", EFFORTS[i].into()).is_ok()).collect(),
            turns,
        }
    }

    pub fn keep_efforts(&mut self, known: &[&str]) {
        self.efforts.retain(|&index| known.contains(&EFFORTS[index]));
    }

    /// The nearest value that the template accepts. A wish for some thinking is never rounded down to none.
    pub fn effort_name(&self, effort: ReasoningEffort) -> Option<&'static str> {
        let wanted = effort as usize;
        let allowed = self.efforts.iter().filter(|&&index| index > 0 || !effort.thinks());
        allowed.min_by_key(|&&index| (index.abs_diff(wanted), index < wanted)).map(|&index| EFFORTS[index])
    }
}

impl<'a> Prober<'a> {
    fn new(jinja: &'a Jinja) -> Self {
        let plain = Self { jinja, needs_parts: false, needs_text_arguments: false, needs_named_ids: false };
        let shows_text = |probe: &Self| probe.shows(&[probe.say("user", PROBE)]);
        let base =
            Self { needs_parts: !shows_text(&plain) && shows_text(&Self { needs_parts: true, ..plain }), ..plain };
        let shows_call = |probe: &Self| probe.shows(&[probe.say("user", "a"), probe.calls(&[PROBE], SHORT_ID)]);
        let others = [Self { needs_text_arguments: true, ..base }, Self { needs_named_ids: true, ..base }];
        [base].into_iter().chain(others).find(shows_call).unwrap_or(base)
    }

    fn turns(&self) -> TurnCaps {
        // Each letter is a message: system, developer, user, assistant, empty reply, call or result. A capital is the
        // one that must show.
        let shows = |letters: &str| self.shows(&self.chat(letters));
        let all = |chats: &[&str]| chats.iter().all(|letters| shows(letters));
        let shows_results = shows("ucR");
        let mentions_developer = ["'developer'", "\"developer\""].iter().any(|role| self.jinja.source.contains(role));
        let image_chats =
            [(Role::System, "Su"), (Role::Developer, "Du"), (Role::Assistant, "uAu"), (Role::Tool, "ucR")];
        TurnCaps {
            shows_system: shows("Su"),
            shows_lone_system: shows("S"),
            knows_developer: mentions_developer && shows("Du"),
            takes_late_system: all(&["Suasu", "suaSu", "suSau"]) && (!shows_results || shows("sucrS")),
            takes_opening_assistant: all(&["Au", "sA"]) || !shows("Su") && shows("Au"),
            takes_opening_call: !shows("uC") || self.shows_with_tools("sCr"),
            takes_repeated_roles: all(&["Uu", "uU", "uAau", "uaAu"]),
            takes_empty_reply: shows("ueU"),
            shows_calls: shows("uC"),
            takes_unanswered_calls: all(&["ucU", "ucAu"]),
            shows_results,
            shows_stray_results: all(&["uR", "uaR"]),
            takes_user_after_result: shows("ucrU"),
            image_roles: image_chats.iter().filter(|(_, chat)| self.shows_image(chat)).map(|(role, _)| *role).collect(),
        }
    }

    fn chat(&self, letters: &str) -> Vec<Value> {
        let message = |letter: char| {
            let text = if letter.is_ascii_uppercase() { PROBE } else { "a" };
            match letter.to_ascii_lowercase() {
                's' => self.say("system", text),
                'd' => self.say("developer", text),
                'u' => self.say("user", text),
                'a' => self.say("assistant", text),
                'e' => self.say("assistant", ""),
                'c' => self.calls(&[text], SHORT_ID),
                _ => json!({"role": "tool", "content": self.content(text), "name": "a", "tool_call_id": SHORT_ID}),
            }
        };
        letters.chars().map(message).collect()
    }

    fn shows_with_tools(&self, letters: &str) -> bool {
        let variables = json!({"messages": self.chat(letters), "tools": [sample_tool("a")]});
        self.jinja.render(&variables).is_ok_and(|text| text.contains(PROBE))
    }

    /// Whether an image in the message with the capital letter changes the text.
    fn shows_image(&self, letters: &str) -> bool {
        let render = |parts: Value| {
            let mut chat = self.chat(letters);
            chat[letters.find(char::is_uppercase)?]["content"] = parts;
            self.render(&chat)
        };
        let text = json!({"type": "text", "text": PROBE});
        let both = render(json!([text])).zip(render(json!([text, {"type": "image"}])));
        both.is_some_and(|(without, with)| without != with)
    }

    /// What the template writes after the user's turn, which includes the assistant's header.
    fn own_call(&self) -> Option<String> {
        let text = self.render(&self.chat("uC")).filter(|text| text.contains(PROBE))?;
        let reply = self.render(&self.chat("uA"))?;
        let head = &reply[..reply.find(PROBE)?];
        let shared = text.bytes().zip(head.bytes()).take_while(|(a, b)| a == b).count();
        // The two may differ inside a marker.
        let start = if shared == head.len() {
            shared
        } else {
            text[..text.floor_char_boundary(shared)].rfind(['<', '[']).unwrap_or(0)
        };
        Some(text[start..].to_owned())
    }

    fn content(&self, text: &str) -> Value {
        if self.needs_parts { json!([{"type": "text", "text": text}]) } else { text.into() }
    }

    fn say(&self, role: &str, text: &str) -> Value {
        json!({"role": role, "content": self.content(text)})
    }

    fn calls(&self, names: &[&str], id: &str) -> Value {
        let arguments = if self.needs_text_arguments { r#"{"a": "b"}"#.into() } else { json!({"a": "b"}) };
        let call = |name: &&str| {
            let id = if self.needs_named_ids { named_id(name, 0) } else { id.into() };
            json!({"type": "function", "id": id, "function": {"name": name, "arguments": arguments}})
        };
        json!({"role": "assistant", "content": self.content(""), "tool_calls": names.iter().map(call).collect::<Value>()})
    }

    /// A template for plain text prints a list of parts as data, which counts as a failure.
    fn render(&self, messages: &[Value]) -> Option<String> {
        let text = self.jinja.render(&json!({"messages": messages, "add_generation_prompt": false})).ok()?;
        let is_data = PRINTED_PARTS.iter().any(|sign| text.contains(sign));
        (!is_data).then_some(text)
    }

    fn shows(&self, messages: &[Value]) -> bool {
        self.render(messages).is_some_and(|text| text.contains(PROBE))
    }
}

fn sample_tool(name: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}});
    json!({"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}})
}

pub(super) fn named_id(name: &str, index: usize) -> String {
    format!("functions.{name}:{index}")
}
