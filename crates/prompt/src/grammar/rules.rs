//! Collects the rules of a Lark grammar, and writes fixed text with the vocabulary's markers as their own tokens.

use std::{cmp::Reverse, collections::HashMap};

use tailrace_types::TokenId;

use super::lark::{one_of, quoted};

pub(super) struct RuleSet<'a> {
    markers: &'a [(String, TokenId)],
    lines: Vec<String>,
    /// The name of each rule by its definition, so that tools with the same schema share one.
    names: HashMap<String, String>,
    /// A vocabulary can have thousands of markers, and every tool and parameter repeats the same few texts.
    literals: HashMap<String, String>,
    reserved: usize,
}

impl<'a> RuleSet<'a> {
    pub fn new(markers: &'a [(String, TokenId)]) -> Self {
        Self { markers, lines: Vec::new(), names: HashMap::new(), literals: HashMap::new(), reserved: 0 }
    }

    pub fn to_lark(&self, start: &str) -> String {
        format!("start: {start}\nTEXT: /(?s:.*)/\n{}\n", self.lines.join("\n"))
    }

    /// Defines a rule and gives its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.named("r", format!(": {body}"))
    }

    /// The same for what is matched as one token.
    pub fn terminal(&mut self, body: &str) -> String {
        self.named("T", format!(": {body}"))
    }

    /// A name for a rule that others refer to before it is defined.
    pub fn reserve(&mut self) -> String {
        self.reserved += 1;
        format!("v{}", self.reserved)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.lines.push(format!("{name}: {body}"));
    }

    /// Fixed text, in which the model may leave out a space after a comma or a colon.
    pub fn literal(&mut self, text: &str) -> String {
        if let Some(known) = self.literals.get(text) {
            return known.clone();
        }
        let literal = match self.split_at_marker(text) {
            Some((before, id, after)) => format!("{} <[{id}]> {}", plain(before), self.literal(after)),
            None => plain(text),
        };
        self.literals.insert(text.into(), literal.clone());
        literal
    }

    /// Any text up to the first `end`, where the parser too will stop, and then `end`.
    pub fn text_until(&mut self, end: &str) -> String {
        let prose = format!("(TEXT & ~(TEXT {} TEXT))", quoted(end));
        self.text_then_marker(&prose, end).unwrap_or_else(|| self.spelled_out(&[end]))
    }

    /// Any text up to the first of `ends`, whether that comes with its markers' own tokens or spelled out.
    pub fn text_until_any(&mut self, ends: &[&str]) -> String {
        let spelled = self.spelled_out(ends);
        one_of(ends.iter().filter_map(|end| self.text_then_marker("TEXT", end)).chain([spelled]))
    }

    fn spelled_out(&mut self, ends: &[&str]) -> String {
        self.named("r", format!("[lazy]: TEXT {}", one_of(ends.iter().map(|end| quoted(end)))))
    }

    /// The lexer is greedy, so what comes before the marker must be one token with the text.
    fn text_then_marker(&mut self, text: &str, end: &str) -> Option<String> {
        let (before, id, after) = self.split_at_marker(end)?;
        let start = match before {
            "" => format!("{}?", self.terminal(text)),
            _ => self.terminal(&format!("{text} {}", quoted(before))),
        };
        Some(format!("{start} <[{id}]> {}", self.literal(after)))
    }

    fn split_at_marker<'t>(&self, text: &'t str) -> Option<(&'t str, TokenId, &'t str)> {
        let found =
            self.markers.iter().filter_map(|(marker, id)| Some((text.find(marker)?, Reverse(marker.len()), id)));
        found.min().map(|(at, Reverse(len), &id)| (&text[..at], id, &text[at + len..]))
    }

    fn named(&mut self, prefix: &str, definition: String) -> String {
        let named = self.names.entry(format!("{prefix}{definition}")).or_insert_with(|| {
            let name = format!("{prefix}{}", self.lines.len());
            self.lines.push(format!("{name}{definition}"));
            name
        });
        named.clone()
    }
}

fn plain(text: &str) -> String {
    let mut lark = Vec::new();
    let mut rest = text;
    while let Some(space) = [", ", ": "].iter().filter_map(|pair| rest.find(pair)).min().map(|at| at + 1) {
        lark.push(format!(r#"{} " "?"#, quoted(&rest[..space])));
        rest = &rest[space + 1..];
    }
    lark.extend((!rest.is_empty()).then(|| quoted(rest)));
    lark.join(" ")
}
