//! Checks a client's Lark grammar, so that it is held to the same bounds as a schema or a pattern.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Deserializer, Value};

use super::{
    refusal::invalid,
    regex_cost::parsing_steps,
    schema::{Context, Origin, ROOT, Schema},
};
use crate::PromptError;

/// llguidance recurses through rules and groups, and takes time quadratic in their number.
const MAX_RULES: usize = 5_000;

/// The tokens that matter here, and those that could hide them. An unclosed one runs on, which keeps the scan linear.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let tokens = [
        r"(?:#|//)[^\n]*",
        r#""(?:\\.|[^"\\])*"?"#,
        r"/(?:\\.|[^/\\])+(?:/[imslux]*)?",
        r"<[^<>\s]+>?",
        r"%json|%regex|%llguidance|::|~[\x20\t]*[0-9]|[@&~:(\[]",
    ];
    Regex::new(&tokens.join("|")).expect("a valid regex")
});

/// The grammar, with each `%json` schema rewritten.
pub(super) fn checked(source: &str, context: &mut Context) -> Result<String, PromptError> {
    let mut grammar = String::new();
    let mut rest = source;
    let mut rules = 0;
    while let Some(token) = TOKEN.find(rest) {
        grammar.push_str(&rest[..token.start()]);
        rest = &rest[token.end()..];
        let token = token.as_str();
        match token {
            "%json" => {
                let schema = take_json(&mut rest)?;
                let schema = Schema::read(&schema, Origin { tool: None, strict: false }, context)?;
                grammar.push_str(&schema.to_lark(ROOT, &mut context.budget)?);
                continue;
            }
            "%llguidance" if take_json(&mut rest)?.as_object().is_some_and(|options| options.is_empty()) => continue,
            // llguidance's additions to Lark, whose cost has no bound. A `~` before a number is Lark's own repeat.
            "%llguidance" | "%regex" | "::" | "@" | "&" | "~" => {
                return Err(invalid(format!("the grammar uses `{token}`, which is not supported")));
            }
            ":" | "(" | "[" => rules += 1,
            _ => {}
        }
        if let Some((regex, flags)) = token.strip_prefix('/').and_then(|rest| rest.rsplit_once('/'))
            && !token.starts_with("//")
        {
            let flagged = if flags.is_empty() { regex.into() } else { format!("(?{flags}){regex}") };
            let steps = parsing_steps(&flagged).map_err(|why| invalid(format!("{why}, in the grammar's {token}")))?;
            context.budget.spend(steps)?;
        }
        grammar.push_str(token);
    }
    if rules > MAX_RULES {
        return Err(invalid(format!("the grammar has {rules} rules and groups, but the limit is {MAX_RULES}")));
    }
    Ok(grammar + rest)
}

fn take_json(rest: &mut &str) -> Result<Value, PromptError> {
    let mut values = Deserializer::from_str(rest).into_iter();
    let value = values.next().and_then(Result::ok);
    *rest = &rest[values.byte_offset()..];
    value.ok_or_else(|| invalid("the grammar has a directive that is not followed by valid JSON"))
}

/// A string literal.
pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) fn one_of(options: impl Iterator<Item = String>) -> String {
    format!("({})", options.collect::<Vec<_>>().join(" | "))
}
