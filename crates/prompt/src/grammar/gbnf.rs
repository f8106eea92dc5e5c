//! Translates GBNF, llama.cpp's notation, into Lark.
//!
//! GBNF matches characters, while Lark's lexer takes the longest token and never backs up. The two agree if the whole
//! grammar is one token, which needs it to be free of recursion, or if every token is one character.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use regex::Regex;

use super::{lark::quoted, refusal::invalid, unenforced::shortened};
use crate::PromptError;

static HEAD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\A(?:\s|#.*\n)*[\w-]+\s*::=").expect("a valid regex"));

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let tokens = [
        r"\s+|#.*",
        r"[\w-]+(?:\s*::=)?",
        r#""(?:\\.|[^"\\])*""#,
        r"\[(?:\\.|[^\]\\])*\]",
        r"\{\s*[0-9]*\s*(?:,\s*[0-9]*\s*)?\}",
        r"[().|*+?]",
    ];
    Regex::new(&format!(r"\A(?:{})", tokens.join("|"))).expect("a valid regex")
});

/// A rule's name, and the tokens of its body.
type Rule<'a> = (&'a str, Vec<&'a str>);

pub(super) fn is_gbnf(source: &str) -> bool {
    HEAD.is_match(source)
}

pub(super) fn to_lark(source: &str) -> Result<String, PromptError> {
    let rules = split_rules(source)?;
    // Of two definitions, the later counts.
    let numbers: HashMap<_, _> = rules.iter().enumerate().map(|(number, (name, _))| (*name, number)).collect();
    let number = |name: &str| {
        numbers.get(name).copied().ok_or_else(|| invalid(format!("the grammar has no rule `{}`", shortened(name))))
    };
    let uses = |(_, body): &Rule| body.iter().filter(|token| is_name(token)).map(|name| number(name)).collect();
    let uses: Vec<_> = rules.iter().map(uses).collect::<Result<_, _>>()?;
    let by_character = is_recursive(&uses);
    let prefix = if by_character { "r" } else { "R" };

    let mut lark = format!("start: {prefix}{}\n", number("root")?);
    for (index, (name, body)) in rules.iter().enumerate() {
        let malformed = |problem: &str| invalid(format!("the grammar's rule `{}` has {problem}", shortened(name)));
        let body = translate(body, by_character, |name| format!("{prefix}{}", numbers[name])).map_err(malformed)?;
        lark.push_str(&format!("{prefix}{index}: {body}\n"));
    }
    Ok(lark)
}

fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphanumeric() || c == '_' || c == '-')
}

fn split_rules(source: &str) -> Result<Vec<Rule<'_>>, PromptError> {
    let mut rules: Vec<Rule> = Vec::new();
    let mut rest = source;
    while !rest.is_empty() {
        let Some(token) = TOKEN.find(rest).map(|token| token.as_str()) else {
            let line = 1 + source[..source.len() - rest.len()].matches('\n').count();
            return Err(invalid(format!("the grammar is not valid GBNF on line {line}, at {:?}", shortened(rest))));
        };
        rest = &rest[token.len()..];
        match (token.strip_suffix("::="), rules.last_mut()) {
            _ if token.starts_with(|c: char| c == '#' || c.is_whitespace()) => {}
            (Some(name), _) => rules.push((name.trim_end(), Vec::new())),
            (None, rule) => rule.into_iter().for_each(|(_, body)| body.push(token)),
        }
    }
    Ok(rules)
}

/// Whether any rule is left after taking away, again and again, those that no other uses.
fn is_recursive(uses: &[HashSet<usize>]) -> bool {
    let mut users = vec![0; uses.len()];
    uses.iter().flatten().for_each(|&used| users[used] += 1);
    let mut unused: Vec<_> = (0..uses.len()).filter(|&rule| users[rule] == 0).collect();
    while let Some(rule) = unused.pop() {
        for &used in &uses[rule] {
            users[used] -= 1;
            unused.extend((users[used] == 0).then_some(used));
        }
    }
    users.iter().any(|&count| count > 0)
}

fn translate(body: &[&str], by_character: bool, rename: impl Fn(&str) -> String) -> Result<String, &'static str> {
    let mut words: Vec<String> = Vec::new();
    let mut open = Vec::new();
    // Where the item that a repeat would apply to begins, and whether Lark needs it in parentheses for that.
    let mut last: Option<(usize, bool)> = None;
    for &token in body {
        let mut item = Some((words.len(), false));
        let word = match token.as_bytes()[0] {
            b'(' | b'|' => {
                open.extend((token == "(").then_some(words.len()));
                item = None;
                token.into()
            }
            b')' => {
                item = Some((open.pop().ok_or("a `)` that closes nothing")?, false));
                token.into()
            }
            b'*' | b'+' | b'?' | b'{' => {
                let (start, is_compound) = last.ok_or("a repeat of nothing")?;
                let repeat: String = token.split_whitespace().collect();
                item = Some((start, true));
                if repeat == "{0}" || repeat.ends_with(",0}") {
                    words.truncate(start);
                    quoted("")
                } else if is_compound {
                    words[start].insert(0, '(');
                    format!("){repeat}")
                } else {
                    repeat
                }
            }
            b'"' => {
                let text = characters(&token[1..token.len() - 1])?.into_iter().map(|(c, _)| c);
                if by_character && text.len() > 1 {
                    item = Some((words.len(), true));
                    text.map(|c| quoted(&c.to_string())).collect::<Vec<_>>().join(" ")
                } else {
                    quoted(&text.collect::<String>())
                }
            }
            b'[' => class(&token[1..token.len() - 1])?,
            b'.' => "/(?s:.)/".into(),
            _ => rename(token),
        };
        words.push(word);
        last = item;
    }
    if open.is_empty() { Ok(words.join(" ")) } else { Err("a `(` that is never closed") }
}

fn class(inside: &str) -> Result<String, &'static str> {
    let (negation, inside) = inside.strip_prefix('^').map_or(("", inside), |rest| ("^", rest));
    let mut ranges = String::new();
    let mut rest = &characters(inside)?[..];
    while let [(first, _), after @ ..] = rest {
        let (last, after) =
            if let [('-', false), (last, _), after @ ..] = after { (last, after) } else { (first, after) };
        if last < first {
            return Err("a range that runs backwards");
        }
        ranges.push_str(&format!(r"\x{{{:x}}}-\x{{{:x}}}", *first as u32, *last as u32));
        rest = after;
    }
    if ranges.is_empty() { Err("an empty class") } else { Ok(format!("/[{negation}{ranges}]/")) }
}

/// Each character, and whether it was escaped.
fn characters(text: &str) -> Result<Vec<(char, bool)>, &'static str> {
    let mut characters = Vec::new();
    let mut rest = text.chars();
    while let Some(c) = rest.next() {
        let escape = if c == '\\' { rest.next() } else { None };
        let mut hex = |digits| {
            let code: String = rest.by_ref().take(digits).collect();
            u32::from_str_radix(&code, 16).ok().filter(|_| code.len() == digits).and_then(char::from_u32)
        };
        let meant = match escape {
            None => Some(c),
            Some('x') => hex(2),
            Some('u') => hex(4),
            Some('U') => hex(8),
            Some('n') => Some('\n'),
            Some('r') => Some('\r'),
            Some('t') => Some('\t'),
            Some(other) => other.is_ascii_punctuation().then_some(other),
        };
        characters.push((meant.ok_or("an unknown escape")?, escape.is_some()));
    }
    Ok(characters)
}
