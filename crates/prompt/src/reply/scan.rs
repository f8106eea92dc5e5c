//! Small matchers that take text a character at a time, so that how it was split can never matter.

use super::syntax::{NAME, ends_name};

/// How far a tool call has come.
pub(super) enum Progress {
    More,
    /// The call is whole. The text is what was read past its end.
    Done(String),
    /// It is no call, or a malformed one. The text is what could not be placed in it.
    Broken(String),
}

/// Looks for markers, holding back only what could be the start of one.
#[derive(Debug, Clone, Default)]
pub(super) struct StopMatcher {
    pub held: String,
}

impl StopMatcher {
    /// Moves text that is no part of a marker to `released`. Of markers that end together, the longest is found.
    pub fn push<'m>(&mut self, c: char, markers: &'m [impl AsRef<str>], released: &mut String) -> Option<&'m str> {
        self.held.push(c);
        let markers = || markers.iter().map(AsRef::as_ref);
        if let Some(found) = markers().filter(|marker| self.held.ends_with(marker)).max_by_key(|marker| marker.len()) {
            released.push_str(&self.held[..self.held.len() - found.len()]);
            self.held.clear();
            return Some(found);
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let keep = starts.find(|&start| markers().any(|marker| marker.starts_with(&self.held[start..])));
        released.extend(self.held.drain(..keep.unwrap_or(self.held.len())));
        None
    }
}

/// Follows the nesting of JSON text without checking it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Nesting {
    depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Just after an opening brace.
    pub fn inside() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    /// Whether `c` closes the outermost value.
    pub fn closes(&mut self, c: char) -> bool {
        match c {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = c == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth == 0
    }
}

/// Worse matches sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match<'t> {
    No,
    /// The text could still grow into a match.
    Partial,
    /// With the first name in the pattern, if it has one.
    Whole(&'t str),
}

/// Compares all of `text` with a pattern's words, allowing whitespace before each.
pub(super) fn match_words<'t, 'w>(mut text: &'t str, words: impl IntoIterator<Item = &'w str>) -> Match<'t> {
    let mut name = None;
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        text = text.trim_start();
        if word == NAME {
            let follower = words.peek().and_then(|next| next.chars().next());
            match text.find(|c| ends_name(c) || Some(c) == follower) {
                None => return Match::Partial,
                Some(0) => return Match::No,
                Some(end) => {
                    name.get_or_insert(&text[..end]);
                    text = &text[end..];
                }
            }
        } else if let Some(rest) = text.strip_prefix(word) {
            text = rest;
        } else {
            return if word.starts_with(text) { Match::Partial } else { Match::No };
        }
    }
    if text.is_empty() { Match::Whole(name.unwrap_or_default()) } else { Match::No }
}

/// The best match of `text` with any one marker.
pub(super) fn match_any<'t>(text: &'t str, markers: &[&str]) -> Match<'t> {
    markers.iter().map(|&marker| match_words(text, [marker])).max().unwrap_or(Match::No)
}

/// Appends `text` as the inside of a JSON string.
pub(super) fn push_escaped(text: &str, out: &mut String) {
    let quoted = serde_json::Value::from(text).to_string();
    out.push_str(&quoted[1..quoted.len() - 1]);
}
