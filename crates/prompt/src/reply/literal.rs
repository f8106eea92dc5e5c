//! Turns Python's keyword arguments, or Gemma 4's, into a JSON object as they arrive.
//!
//! One reader takes both, and JSON within either: templates mix them, and so do the models.

use std::mem::{replace, take};

use serde_json::Value;

use super::{
    scan::{Progress, StopMatcher},
    string::{OpenString, Step},
    syntax::{GEMMA_QUOTE, ends_name},
    typing::{is_free_text, spelled, takes},
};

#[derive(Debug, Clone)]
pub(super) struct LiteralArguments {
    /// The schema of each parameter.
    properties: Value,
    /// The collections that are open, with the arguments first.
    open: Vec<Collection>,
    expects: Expects,
    token: Token,
    /// The key that was read last.
    key: String,
}

#[derive(Debug, Clone, Copy)]
struct Collection {
    closer: char,
    has_keys: bool,
    is_empty: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Expects {
    /// A key, an item of a list, or the end.
    Entry,
    /// `:` or `=`.
    Separator,
    Value,
    /// Or the end.
    Comma,
}

#[derive(Debug, Clone)]
enum Token {
    None,
    Word(String),
    /// The start of Gemma's quote.
    Quote(String),
    /// With its JSON so far, if it must wait until it is whole.
    String(OpenString, Option<String>),
}

/// Whether `c` cannot be in a key that has no quotes.
pub(crate) fn ends_word(c: char) -> bool {
    ends_name(c) || ",:=()'".contains(c)
}

/// The list or object that `text` spells in Python.
pub(super) fn python_collection(text: &str) -> Option<Value> {
    let text = Some(text.trim()).filter(|text| text.starts_with(['[', '{']))?;
    let mut reader = LiteralArguments::new(')', Value::Null);
    let mut json = String::from("{");
    let is_open = "v=".chars().chain(text.chars()).all(|c| matches!(reader.push(c, &mut json), Progress::More));
    let is_whole = is_open && matches!(reader.push(')', &mut json), Progress::Done(_));
    let mut object: Value = serde_json::from_str(&json).ok().filter(|_| is_whole)?;
    (object.as_object()?.len() == 1).then(|| object["v"].take())
}

impl LiteralArguments {
    /// The arguments end at `closer`.
    pub fn new(closer: char, properties: Value) -> Self {
        let open = vec![Collection { closer, has_keys: true, is_empty: true }];
        Self { properties, open, expects: Expects::Entry, token: Token::None, key: String::new() }
    }

    /// Appends JSON to `out`, where the opening brace has already gone.
    pub fn push(&mut self, c: char, out: &mut String) -> Progress {
        match replace(&mut self.token, Token::None) {
            Token::None => return self.push_between_tokens(c, out),
            Token::Word(word) if ends_word(c) => {
                if self.end_word(&word, out).is_none() {
                    return Progress::Broken(format!("{word}{c}"));
                }
                return self.push(c, out);
            }
            Token::Word(mut word) => {
                word.push(c);
                self.token = Token::Word(word);
            }
            Token::Quote(mut quote) => {
                quote.push(c);
                match GEMMA_QUOTE.strip_prefix(&quote) {
                    Some("") => self.begin_string(OpenString::Raw(StopMatcher::default()), out),
                    Some(_) => self.token = Token::Quote(quote),
                    None => return Progress::Broken(quote),
                }
            }
            Token::String(mut string, mut held) => match string.push(c, held.as_mut().unwrap_or(out)) {
                Step::Inside => self.token = Token::String(string, held),
                Step::Ended(next) => {
                    self.end_string(held, out);
                    return next.map_or(Progress::More, |c| self.push(c, out));
                }
            },
        }
        Progress::More
    }

    fn push_between_tokens(&mut self, c: char, out: &mut String) -> Progress {
        let Some(inner) = self.open.last_mut() else { return Progress::Done(c.into()) };
        match (self.expects, c) {
            _ if c.is_whitespace() => {}
            (Expects::Entry | Expects::Comma, _) if c == inner.closer => {
                out.push(if inner.has_keys { '}' } else { ']' });
                self.open.pop();
                self.expects = Expects::Comma;
                if self.open.is_empty() {
                    return Progress::Done(String::new());
                }
            }
            // The comma is written with the next entry, since Python allows one after the last.
            (Expects::Comma, ',') => self.expects = Expects::Entry,
            (Expects::Separator, ':' | '=') => {
                out.push_str(": ");
                self.expects = Expects::Value;
            }
            (Expects::Comma | Expects::Separator, _) => return Progress::Broken(c.into()),
            (Expects::Entry, _) => {
                out.push_str(if take(&mut inner.is_empty) { "" } else { ", " });
                if !inner.has_keys {
                    self.expects = Expects::Value;
                }
                return self.begin_token(c, out);
            }
            (Expects::Value, _) => return self.begin_token(c, out),
        }
        Progress::More
    }

    fn begin_token(&mut self, c: char, out: &mut String) -> Progress {
        match c {
            '"' | '\'' => self.begin_string(OpenString::quoted(c, if self.is_key() { ":=" } else { ",)]}" }), out),
            '<' => self.token = Token::Quote(c.into()),
            '{' if !self.is_key() => self.begin_collection('}', out),
            '[' if !self.is_key() => self.begin_collection(']', out),
            '(' if !self.is_key() => self.begin_collection(')', out),
            _ if ends_word(c) => return Progress::Broken(c.into()),
            _ => self.token = Token::Word(c.into()),
        }
        Progress::More
    }

    fn begin_collection(&mut self, closer: char, out: &mut String) {
        let has_keys = closer == '}';
        out.push(if has_keys { '{' } else { '[' });
        self.open.push(Collection { closer, has_keys, is_empty: true });
        self.expects = Expects::Entry;
    }

    fn begin_string(&mut self, string: OpenString, out: &mut String) {
        let streams = !self.is_key() && takes(self.schema(), &"".into());
        out.extend(streams.then_some('"'));
        self.token = Token::String(string, (!streams).then(String::new));
    }

    fn end_string(&mut self, held: Option<String>, out: &mut String) {
        let Some(inside) = held else {
            out.push('"');
            self.expects = Expects::Comma;
            return;
        };
        let text: String = serde_json::from_str(&format!("\"{inside}\"")).unwrap_or(inside);
        if self.is_key() {
            return self.end_key(text, out);
        }
        // A model may quote a number, or a whole list.
        let unquoted = spelled(&text).filter(|value| takes(self.schema(), value));
        let string = Value::from(text);
        let value = unquoted.filter(|_| !takes(self.schema(), &string)).unwrap_or(string);
        out.push_str(&value.to_string());
        self.expects = Expects::Comma;
    }

    fn end_word(&mut self, word: &str, out: &mut String) -> Option<()> {
        if self.is_key() {
            self.end_key(word.into(), out);
            return Some(());
        }
        let python_float = || word.parse().ok().and_then(serde_json::Number::from_f64).map(Value::from);
        match spelled(word).or_else(python_float)? {
            value if !value.is_null() && is_free_text(self.schema()) => out.push_str(&Value::from(word).to_string()),
            // Its own digits, which may be more than an `f64` holds.
            _ if word.parse::<serde_json::Number>().is_ok() => out.push_str(word),
            value => out.push_str(&value.to_string()),
        }
        self.expects = Expects::Comma;
        Some(())
    }

    fn end_key(&mut self, key: String, out: &mut String) {
        out.push_str(&Value::from(key.as_str()).to_string());
        self.key = key;
        self.expects = Expects::Separator;
    }

    fn is_key(&self) -> bool {
        self.expects == Expects::Entry
    }

    /// That of the value being read, if it is a parameter's own.
    fn schema(&self) -> &Value {
        if self.open.len() == 1 { &self.properties[&self.key] } else { &Value::Null }
    }
}
