//! Turns a string, as Python or Gemma 4 writes it, into the inside of a JSON string as it arrives.

use std::mem::take;

use super::{
    scan::{StopMatcher, push_escaped},
    syntax::GEMMA_QUOTE,
};

#[derive(Debug, Clone)]
pub(super) enum OpenString {
    Raw(StopMatcher),
    Quoted(Quoted),
}

#[derive(Debug, Clone)]
pub(super) struct Quoted {
    quote: char,
    /// How many quotes end it: one or three.
    width: usize,
    /// Some templates do not escape quotes, so one ends the string only if one of these follows it.
    followers: &'static str,
    is_empty: bool,
    /// Quotes that may be the end, and the whitespace after them.
    held: String,
    /// What has followed a backslash.
    escape: Option<String>,
}

pub(super) enum Step {
    Inside,
    /// The string has ended. The character is what was read past it.
    Ended(Option<char>),
}

impl OpenString {
    pub fn quoted(quote: char, followers: &'static str) -> Self {
        Self::Quoted(Quoted { quote, width: 1, followers, is_empty: true, held: String::new(), escape: None })
    }

    pub fn push(&mut self, c: char, out: &mut String) -> Step {
        match self {
            Self::Quoted(quoted) => quoted.push(c, out),
            Self::Raw(matcher) => {
                let mut text = String::new();
                let ended = matcher.push(c, &[GEMMA_QUOTE], &mut text).is_some();
                push_escaped(&text, out);
                if ended { Step::Ended(None) } else { Step::Inside }
            }
        }
    }
}

impl Quoted {
    fn push(&mut self, c: char, out: &mut String) -> Step {
        let is_closed = self.held.len() >= self.width;
        if let Some(mut escape) = self.escape.take() {
            escape.push(c);
            if !self.unescape(&escape, out) {
                self.escape = Some(escape);
            }
        } else if is_closed && self.followers.contains(c) {
            return Step::Ended(Some(c));
        } else if is_closed && c.is_whitespace() || !is_closed && c == self.quote {
            self.held.push(c);
        } else if c == self.quote && self.is_empty && self.width == 1 && self.held.len() == 1 {
            self.width = 3;
            self.held.clear();
        } else {
            self.is_empty = false;
            let released =
                if c == self.quote && self.held.len() == self.width { c.into() } else { take(&mut self.held) };
            push_escaped(&released, out);
            match c {
                '\\' => self.escape = Some(String::new()),
                _ if c != self.quote => push_escaped(c.encode_utf8(&mut [0; 4]), out),
                _ if self.held.is_empty() => self.held.push(c),
                _ => {}
            }
        }
        Step::Inside
    }

    /// False if the escape needs more characters. One that Python does not know keeps its backslash, as in Python.
    fn unescape(&self, escape: &str, out: &mut String) -> bool {
        let (kind, digits) = escape.split_at(escape.ceil_char_boundary(1));
        let is_hex = digits.chars().all(|digit| digit.is_ascii_hexdigit());
        let code = u32::from_str_radix(digits, 16).ok().and_then(char::from_u32);
        match (kind, digits.len(), code) {
            ("x", ..2, _) | ("u", ..4, _) | ("U", ..8, _) if is_hex => return false,
            ("x" | "U", _, Some(c)) if is_hex => push_escaped(&c.to_string(), out),
            ("u" | "\"" | "\\" | "b" | "f" | "n" | "r" | "t", ..) if is_hex => out.extend(["\\", escape]),
            ("'", ..) => out.push('\''),
            ("/", ..) if self.quote == '"' => out.push('/'),
            ("\n", ..) => {}
            _ => push_escaped(&["\\", escape].concat(), out),
        }
        true
    }
}
