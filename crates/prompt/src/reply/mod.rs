//! Reads a reply as it is generated: tokens to text, then stop strings, then reasoning and tool calls.

mod call;
mod formats;
mod header;
mod literal;
mod parser;
mod scan;
mod shape;
mod string;
mod syntax;
mod typing;
mod xml;

use std::{mem::take, sync::Arc};

use serde_json::{Value, json};
use tailrace_types::TokenId;

use crate::{
    Tool,
    text::{Detokenizer, Vocabulary},
};
pub use formats::ToolFormat;
pub(crate) use literal::ends_word;
use parser::Parser;
use scan::StopMatcher;
pub use shape::{Format, ReplyShape, Rules, ToolChoice};
pub(crate) use shape::{Thinking, Toolbox};
pub(crate) use syntax::{Arguments, Channels, Elements, GEMMA_QUOTE, INDEX, NAME, Spelling, Syntax, ends_name};
pub(crate) use typing::is_free_text;

/// A piece of a reply. Its text is never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// A call begins. Indexes count from 0, and any string will do for its id.
    ToolCall {
        index: usize,
        name: String,
    },
    /// The next piece of that call's JSON arguments.
    Arguments {
        index: usize,
        text: String,
    },
}

/// What a reply's text ends at, and what it holds.
#[derive(Debug, Clone, Default)]
pub struct TextOptions {
    pub stop: Vec<String>,
    /// The text ends after the stop string, not before it.
    pub include_stop: bool,
    /// Special tokens are text too, but for the one that ends the turn.
    pub keep_special_tokens: bool,
    /// No stop string ends the reply before it has this many tokens.
    pub min_tokens: usize,
}

/// Tokens in, deltas out. The joined deltas depend only on the text, never on how tokens divide it.
#[derive(Debug, Clone)]
pub struct OutputParser {
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Arc<[TokenId]>,
    detokenizer: Detokenizer,
    options: Arc<TextOptions>,
    stop_matcher: StopMatcher,
    stopped_by: Option<String>,
    parser: Parser,
    max_calls: usize,
    /// The reply is nothing but calls, so any content is the markup of one that was cut short.
    calls_only: bool,
    tokens: usize,
    reasoning_tokens: usize,
    turn_ended: bool,
}

impl OutputParser {
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        stop_tokens: Arc<[TokenId]>,
        reply: &ReplyShape,
        rules: &Rules,
        options: &TextOptions,
    ) -> Self {
        let stop = options.stop.iter().filter(|text| !text.is_empty()).cloned().collect();
        Self {
            detokenizer: Detokenizer::new(reply.new_turn && vocabulary.strips_first_space),
            vocabulary,
            stop_tokens,
            options: Arc::new(TextOptions { stop, ..*options }),
            stop_matcher: StopMatcher::default(),
            stopped_by: None,
            parser: Parser::new(reply, reply.callable(rules).cloned()),
            max_calls: if rules.single_tool_call { 1 } else { usize::MAX },
            calls_only: matches!(rules.tool_choice, ToolChoice::Required | ToolChoice::Named(_)),
            tokens: 0,
            reasoning_tokens: 0,
            turn_ended: false,
        }
    }

    /// Takes every generated token, the one that ends the turn too.
    pub fn push(&mut self, token: TokenId) -> Vec<Delta> {
        self.tokens += 1;
        self.turn_ended = self.stop_tokens.contains(&token);
        if self.stopped_by.is_some() || self.turn_ended {
            return Vec::new();
        }
        let bytes = self.vocabulary.bytes(token);
        let wanted = |text: &str| self.parser.uses(text) || self.options.stop.iter().any(|stop| stop == text);
        let hidden = self.vocabulary.is_special(token)
            && !self.options.keep_special_tokens
            && !str::from_utf8(bytes).is_ok_and(wanted);
        let text = self.detokenizer.push(if hidden { &[] } else { bytes });

        let mut released = String::new();
        let stops = if self.tokens > self.options.min_tokens { self.options.stop.as_slice() } else { &[] };
        let stop = text.chars().find_map(|c| self.stop_matcher.push(c, stops, &mut released));
        released.extend(stop.filter(|_| self.options.include_stop));
        self.stopped_by = stop.map(str::to_owned);

        let was_reasoning = self.parser.is_reasoning();
        let deltas = self.parser.push(&released);
        self.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        self.permitted(deltas)
    }

    /// Releases held text, but not half a character. Call it once, however the reply ended.
    pub fn finish(&mut self) -> Vec<Delta> {
        let mut deltas = self.parser.push(&take(&mut self.stop_matcher.held));
        deltas.extend(self.parser.finish(!self.turn_ended && self.stopped_by.is_none()));
        self.permitted(deltas)
    }

    /// The stop string that ended the reply. Later tokens are ignored.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.as_deref()
    }

    /// The think markers count among them.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// How many calls have begun.
    pub fn tool_calls(&self) -> usize {
        self.parser.calls.min(self.max_calls)
    }

    fn permitted(&self, mut deltas: Vec<Delta>) -> Vec<Delta> {
        deltas.retain(|delta| match delta {
            Delta::ToolCall { index, .. } | Delta::Arguments { index, .. } => *index < self.max_calls,
            Delta::Content(_) => !self.calls_only,
            Delta::Reasoning(_) => true,
        });
        deltas
    }
}

/// Whether the parser finds in `text` a call to the function `name`, with the arguments `{"a": "b"}`.
pub(crate) fn reads_call(syntax: &'static Syntax, text: &str, name: &str) -> bool {
    let tools = [Tool { name: name.into(), ..Tool::default() }].into();
    let reply = ReplyShape { channels: syntax.channels, new_turn: true, ..ReplyShape::default() };
    let mut parser = Parser::new(&reply, Some(Toolbox { tools, syntax, offered: true }));
    let deltas = [parser.push(text), parser.finish(false)].concat();
    let arguments: String = deltas
        .iter()
        .filter_map(|delta| if let Delta::Arguments { index: 0, text } = delta { Some(text.as_str()) } else { None })
        .collect();
    deltas.contains(&Delta::ToolCall { index: 0, name: name.into() })
        && serde_json::from_str::<Value>(&arguments).is_ok_and(|arguments| arguments == json!({"a": "b"}))
}
