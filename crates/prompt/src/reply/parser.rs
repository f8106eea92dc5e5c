//! Splits a reply into reasoning, content and tool calls, a character at a time.

use std::{collections::VecDeque, mem::take};

use super::{
    Delta,
    call::Call,
    header::{Body, body, could_be_header},
    scan::{Match, Progress, StopMatcher, match_any},
    shape::{ReplyShape, Thinking, Toolbox},
    syntax::Channels,
};

/// A call is held back until it is whole or has this many bytes of arguments, so that a malformed one can still
/// come back as content. What has been streamed cannot be taken back.
const TRIAL_BYTES: usize = 256;

#[derive(Debug, Clone)]
enum Section {
    /// Nothing but whitespace so far, and perhaps the start of a think marker.
    Start(String),
    /// Between two messages of a reply that has channels.
    Header(String),
    Reasoning(StopMatcher),
    Content(StopMatcher),
    Call(Box<OpenCall>),
    AfterCall(String),
}

#[derive(Debug, Clone)]
struct OpenCall {
    call: Call,
    /// The call's text, while it is on trial.
    raw: Option<String>,
    /// Offsets into the arguments: how far they have been sent, and where the pieces held since then end.
    sent: usize,
    pieces: Vec<usize>,
}

#[derive(Debug, Clone)]
pub(super) struct Parser {
    state: Section,
    thinking: Option<Thinking>,
    toolbox: Option<Toolbox>,
    channels: Option<&'static Channels>,
    /// What ends content: the openers of calls, and the end of a message.
    content_ends: Vec<&'static str>,
    /// Text to read, which a failed call's text rejoins at the front.
    input: VecDeque<char>,
    output: Vec<Delta>,
    /// Whitespace that counts only if more text follows.
    gap: String,
    /// Whether the reasoning, or the content, has had any text but whitespace.
    has_text: bool,
    reasoned: bool,
    /// Whether any reasoning has been sent, and any content.
    sent_reasoning: bool,
    sent_content: bool,
    pub calls: usize,
}

impl Parser {
    pub fn new(reply: &ReplyShape, toolbox: Option<Toolbox>) -> Self {
        let ReplyShape { thinking, channels, new_turn, .. } = *reply;
        let reasoned = thinking.is_some_and(|thinking| thinking.begun);
        let openers = toolbox.iter().flat_map(|toolbox| toolbox.syntax.openers).copied();
        Self {
            state: match channels {
                _ if reasoned => Section::Reasoning(StopMatcher::default()),
                Some(_) if new_turn => Section::Header(String::new()),
                _ => Section::Start(String::new()),
            },
            content_ends: openers.chain(channels.map(|channels| channels.end)).collect(),
            thinking,
            toolbox,
            channels,
            input: VecDeque::new(),
            output: Vec::new(),
            gap: String::new(),
            has_text: !new_turn,
            reasoned,
            sent_reasoning: false,
            sent_content: false,
            calls: 0,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, Section::Reasoning(_))
    }

    /// Whether the parser needs to see this special token.
    pub fn uses(&self, marker: &str) -> bool {
        self.thinking.is_some_and(|thinking| thinking.open.contains(marker) || marker == thinking.close)
            || self.channels.is_some_and(|channels| channels.uses(marker))
            || self.toolbox.as_ref().is_some_and(|toolbox| toolbox.syntax.uses(marker))
    }

    pub fn push(&mut self, text: &str) -> Vec<Delta> {
        self.input.extend(text.chars());
        self.run();
        if let Section::Call(open) = &mut self.state {
            open.pieces.push(open.call.arguments.len());
            if open.raw.is_none() {
                open.send(self.calls - 1, &mut self.output);
            }
        }
        take(&mut self.output)
    }

    /// `cut_short` says that the model had not finished, so an unfinished call is no fault of its own.
    pub fn finish(&mut self, cut_short: bool) -> Vec<Delta> {
        loop {
            match std::mem::replace(&mut self.state, Section::Content(StopMatcher::default())) {
                Section::Reasoning(matcher) => {
                    self.write(&matcher.held, Delta::Reasoning);
                    self.gap.clear();
                }
                Section::Start(held) | Section::Content(StopMatcher { held }) => self.write(&held, Delta::Content),
                // What is left can only be part of a header, or of a closing marker.
                Section::Header(_) | Section::AfterCall(_) => {}
                Section::Call(mut open) if open.raw.is_none() || open.call.is_sound(cut_short) => {
                    self.commit(&mut open)
                }
                // With no name it cannot be reported as a call, and its markup is no answer.
                Section::Call(open) if cut_short && open.call.awaits_name() => {}
                Section::Call(open) => {
                    self.reject(&open.raw.unwrap_or_default());
                    self.run();
                    continue;
                }
            }
            break;
        }
        let gap = take(&mut self.gap);
        if !gap.is_empty() && self.calls == 0 && (self.has_text || !self.reasoned) {
            append(&mut self.output, Delta::Content(gap));
        }
        take(&mut self.output)
    }

    fn run(&mut self) {
        while let Some(c) = self.input.pop_front() {
            self.state = match std::mem::replace(&mut self.state, Section::Start(String::new())) {
                Section::Start(held) => self.start(held, c),
                Section::Header(held) => self.header(held, c),
                Section::Reasoning(matcher) => self.reasoning(matcher, c),
                Section::Content(matcher) => self.content(matcher, c),
                Section::Call(open) => self.call(open, c),
                Section::AfterCall(held) => self.after_call(held, c),
            };
        }
    }

    fn start(&mut self, mut held: String, c: char) -> Section {
        held.push(c);
        match match_any(&held, self.thinking.map(|thinking| thinking.open).as_slice()) {
            Match::Partial => Section::Start(held),
            Match::Whole(_) => {
                self.reasoned = true;
                Section::Reasoning(StopMatcher::default())
            }
            Match::No => {
                self.unread(&held);
                Section::Content(StopMatcher::default())
            }
        }
    }

    fn header(&mut self, mut held: String, c: char) -> Section {
        held.push(c);
        if !could_be_header(&held) {
            self.unread(&held);
            return Section::Content(StopMatcher::default());
        }
        let Some(channels) = self.channels.filter(|_| held.ends_with(Channels::BODY)) else {
            return Section::Header(held);
        };
        let (section, continues) = match body(&held, channels, self.toolbox.as_ref()) {
            Body::Call(name) => return self.open_call("", Call::addressed(name)),
            Body::Reasoning => (Section::Reasoning(StopMatcher::default()), self.sent_reasoning),
            Body::Content => (Section::Content(StopMatcher::default()), self.sent_content),
        };
        self.reasoned |= matches!(section, Section::Reasoning(_));
        self.has_text = continues;
        self.gap = if continues { "\n\n".into() } else { String::new() };
        section
    }

    fn reasoning(&mut self, mut matcher: StopMatcher, c: char) -> Section {
        let close = self.channels.map(|channels| channels.end).or(self.thinking.map(|thinking| thinking.close));
        let mut text = String::new();
        let closed = matcher.push(c, close.as_slice(), &mut text).is_some();
        self.write(&text, Delta::Reasoning);
        if !closed {
            return Section::Reasoning(matcher);
        }
        self.has_text = false;
        if self.channels.is_some() { Section::Header(String::new()) } else { Section::Content(matcher) }
    }

    fn content(&mut self, mut matcher: StopMatcher, c: char) -> Section {
        let is_bare = self.toolbox.as_ref().is_some_and(|toolbox| toolbox.syntax.bare.contains(c));
        if is_bare && !self.has_text && matcher.held.is_empty() {
            return self.open_call(&c.to_string(), Call::new(true));
        }
        let mut text = String::new();
        let marker = matcher.push(c, &self.content_ends, &mut text).map(str::to_owned);
        self.write(&text, Delta::Content);
        match marker {
            None => Section::Content(matcher),
            Some(end) if self.channels.is_some_and(|channels| channels.end == end) => Section::Header(String::new()),
            Some(opener) => self.open_call(&opener, Call::new(false)),
        }
    }

    fn open_call(&mut self, text: &str, call: Call) -> Section {
        self.unread(text);
        Section::Call(Box::new(OpenCall { call, raw: Some(String::new()), sent: 0, pieces: Vec::new() }))
    }

    fn call(&mut self, mut open: Box<OpenCall>, c: char) -> Section {
        let progress = open.call.push(c, self.toolbox.as_ref().expect("only a toolbox opens a call"));
        if let Some(raw) = &mut open.raw {
            raw.push(c);
            let sound = match progress {
                Progress::More if open.call.arguments.len() < TRIAL_BYTES => return Section::Call(open),
                Progress::More => open.call.is_sound(true),
                Progress::Done(_) => open.call.is_sound(false),
                Progress::Broken(_) => false,
            };
            if !sound {
                self.reject(raw);
                return Section::Content(StopMatcher::default());
            }
            self.commit(&mut open);
        }
        let (Progress::Done(rest) | Progress::Broken(rest)) = progress else {
            return Section::Call(open);
        };
        self.commit(&mut open);
        self.unread(&rest);
        Section::AfterCall(String::new())
    }

    fn after_call(&mut self, mut held: String, c: char) -> Section {
        held.push(c);
        let syntax = self.toolbox.as_ref().expect("only a toolbox opens a call").syntax;
        let closer = match_any(&held, syntax.closers);
        let calls_end = match_any(&held, syntax.end.as_slice());
        let message_end = match_any(&held, self.channels.map(|channels| channels.end).as_slice());
        match (closer, calls_end, message_end) {
            (Match::Whole(_), ..) => Section::AfterCall(String::new()),
            (_, Match::Whole(_), _) => Section::Content(StopMatcher::default()),
            (.., Match::Whole(_)) => Section::Header(String::new()),
            (Match::No, Match::No, Match::No) => {
                let text = held.trim_start();
                if self.gap.is_empty() {
                    self.gap.push_str(&held[..held.len() - text.len()]);
                }
                self.open_call(text, Call::new(false))
            }
            _ => Section::AfterCall(held),
        }
    }

    /// Announces the call if it was on trial, and sends the arguments read so far.
    fn commit(&mut self, open: &mut OpenCall) {
        if open.raw.take().is_some() {
            self.output.push(Delta::ToolCall { index: self.calls, name: open.call.name.clone().unwrap_or_default() });
            self.calls += 1;
        }
        open.pieces.push(open.call.arguments.len());
        open.send(self.calls - 1, &mut self.output);
    }

    /// A failed call's first character is content. The rest is read again, since it may hold a real call.
    fn reject(&mut self, raw: &str) {
        let (first, rest) = raw.split_at(raw.ceil_char_boundary(1));
        self.write(first, Delta::Content);
        self.unread(rest);
    }

    fn unread(&mut self, text: &str) {
        text.chars().rev().for_each(|c| self.input.push_front(c));
    }

    /// Whitespace around reasoning and calls is layout, so it is held until text shows that it is not.
    fn write(&mut self, text: &str, kind: fn(String) -> Delta) {
        let is_reasoning = matches!(kind(String::new()), Delta::Reasoning(_));
        for c in text.chars() {
            let leading = !self.has_text && (self.reasoned || self.calls > 0);
            if c.is_whitespace() && (leading || is_reasoning || self.toolbox.is_some()) {
                self.gap.push(c);
                continue;
            }
            if leading {
                self.gap.clear();
            }
            self.gap.push(c);
            self.has_text = true;
            self.sent_reasoning |= is_reasoning;
            self.sent_content |= !is_reasoning;
            append(&mut self.output, kind(take(&mut self.gap)));
        }
    }
}

impl OpenCall {
    fn send(&mut self, index: usize, output: &mut Vec<Delta>) {
        for end in self.pieces.drain(..) {
            if end > self.sent {
                output.push(Delta::Arguments { index, text: self.call.arguments[self.sent..end].to_owned() });
                self.sent = end;
            }
        }
    }
}

fn append(output: &mut Vec<Delta>, delta: Delta) {
    match (output.last_mut(), delta) {
        (Some(Delta::Content(text)), Delta::Content(more)) | (Some(Delta::Reasoning(text)), Delta::Reasoning(more)) => {
            text.push_str(&more);
        }
        (_, delta) => output.push(delta),
    }
}
