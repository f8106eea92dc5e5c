//! Reshapes a chat into turns that a template takes.
//!
//! Each message is reshaped by what comes before it alone, so a chat keeps its cached prefix as it grows.

use super::caps::TurnCaps;
use crate::{Message, Part, Role, ToolCall};

const CONTINUED: &str = "[The conversation began earlier.]";
const NO_RESULT: &str = "[The call returned no result.]";
const IMAGE_FOLLOWS: &str = "[The image follows.]";
const AWAITS_IMAGE: &str = "[Waiting for the image.]";

pub(super) fn reshape<'a>(messages: impl IntoIterator<Item = &'a Message>, caps: &TurnCaps) -> Vec<Message> {
    let mut turns = Turns { caps, turns: Vec::new(), calls: &[], displaced: Vec::new(), last_relabelled: false };
    messages.into_iter().for_each(|message| turns.add(message));
    turns.place_images();
    if let [only] = turns.turns.as_mut_slice()
        && only.role == Role::System
        && !caps.shows_lone_system
    {
        only.role = Role::User;
    }
    turns.turns
}

struct Turns<'a> {
    caps: &'a TurnCaps,
    turns: Vec<Message>,
    /// The calls that a result could answer next.
    calls: &'a [ToolCall],
    /// Images from a role that cannot hold them, on their way to a turn of the user's.
    displaced: Vec<Part>,
    /// Whether the last message was given another role.
    last_relabelled: bool,
}

impl<'a> Turns<'a> {
    fn add(&mut self, original: &'a Message) {
        let mut message = original.clone();
        if message.role == Role::Developer && !self.caps.knows_developer {
            message.role = Role::System;
        }
        if message.role == Role::Tool {
            let call = self.calls.iter().find(|call| Some(&call.id) == message.tool_call_id.as_ref());
            message.name = message.name.or_else(|| call.map(|call| call.name.clone()));
        }
        let relabelled = self.relabel(&mut message);
        if original.role != Role::Tool {
            self.calls = &original.tool_calls;
        }
        // Results must stay together, and so must the opening instructions.
        if matches!(message.role, Role::User | Role::Assistant) {
            self.place_images();
        }
        self.displace_images(&mut message);
        self.push(message, relabelled);
    }

    /// Gives another role to a message that the template has no place for.
    fn relabel(&self, message: &mut Message) -> bool {
        let caps = self.caps;
        let shown = match message.role {
            Role::User | Role::Assistant => true,
            Role::System if !caps.shows_system => false,
            Role::System | Role::Developer => self.turns.is_empty() || caps.takes_late_system,
            Role::Tool => caps.shows_results && (caps.shows_stray_results || self.follows_call()),
        };
        if shown {
            return false;
        }
        if message.role == Role::Tool {
            let name = message.name.take().unwrap_or_else(|| "a tool".into());
            message.content.insert(0, Part::Text(format!("[Result from {name}]")));
            message.tool_call_id = None;
        }
        message.role = match self.turns.as_slice() {
            [first] if first.role.instructs() && message.role.instructs() => first.role,
            _ => Role::User,
        };
        true
    }

    fn follows_call(&self) -> bool {
        self.turns.last().is_some_and(|last| last.role == Role::Tool || !last.tool_calls.is_empty())
    }

    /// Once one image has been displaced, later ones follow it, so that all keep their order.
    fn displace_images(&mut self, message: &mut Message) {
        if message.role == Role::User || self.displaced.is_empty() && self.caps.image_roles.contains(&message.role) {
            return;
        }
        for part in message.content.iter_mut().filter(|part| part.image().is_some()) {
            self.displaced.push(std::mem::replace(part, Part::Text(IMAGE_FOLLOWS.into())));
        }
    }

    fn place_images(&mut self) {
        if !self.displaced.is_empty() {
            let content = std::mem::take(&mut self.displaced);
            self.push(Message { content, ..Message::default() }, true);
        }
    }

    fn push(&mut self, message: Message, relabelled: bool) {
        let caps = self.caps;
        let is_empty = message.tool_calls.is_empty() && message.content.iter().all(|part| part.text() == Some(""));
        if message.role == Role::Assistant && is_empty && !caps.takes_empty_reply {
            return;
        }
        if message.role != Role::Tool && caps.shows_calls && caps.shows_results && !caps.takes_unanswered_calls {
            self.answer_open_calls();
        }
        let joins = relabelled || self.last_relabelled || !caps.takes_repeated_roles && !message.role.instructs();
        self.last_relabelled = relabelled;
        let opens = self.turns.iter().all(|turn| turn.role.instructs());
        let can_open = caps.takes_opening_assistant && (caps.takes_opening_call || message.tool_calls.is_empty());
        let filler = match (self.turns.last_mut(), message.role) {
            (_, Role::Assistant) if opens && !can_open => Message::text(Role::User, CONTINUED),
            (Some(last), role) if last.role == role && role != Role::Tool && joins => return join(last, message),
            (Some(last), Role::User) if last.role == Role::Tool && !caps.takes_user_after_result => {
                // A turn made up for the assistant would teach it to say the same, so text joins the result instead.
                if caps.image_roles.contains(&Role::Tool) || message.content.iter().all(|part| part.image().is_none()) {
                    return join(last, message);
                }
                Message::text(Role::Assistant, AWAITS_IMAGE)
            }
            _ => return self.turns.push(message),
        };
        self.turns.extend([filler, message]);
    }

    fn answer_open_calls(&mut self) {
        let result = |call: &ToolCall| Message {
            name: Some(call.name.clone()),
            tool_call_id: Some(call.id.clone()),
            ..Message::text(Role::Tool, NO_RESULT)
        };
        let results: Vec<_> = self.turns.last().iter().flat_map(|last| &last.tool_calls).map(result).collect();
        self.turns.extend(results);
    }
}

fn join(turn: &mut Message, next: Message) {
    // Parts are joined by one line break, so this leaves a blank line between the two messages.
    if let (Some(Part::Text(text)), Some(Part::Text(_))) = (turn.content.last_mut(), next.content.first())
        && !text.is_empty()
    {
        text.push('\n');
    }
    turn.content.extend(next.content);
    turn.tool_calls.extend(next.tool_calls);
    turn.reasoning = [turn.reasoning.take(), next.reasoning].into_iter().flatten().reduce(|a, b| a + "\n\n" + &b);
}
