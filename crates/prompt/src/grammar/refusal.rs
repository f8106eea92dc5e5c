//! Says why a grammar is refused, in terms of what the client sent.

use crate::PromptError;

pub(super) const WHAT_TO_CUT: &str =
    "use fewer tools, properties or alternatives, shorter patterns and smaller repeat counts";

pub(super) const TOO_AMBIGUOUS: &str = "too many continuations are open at once; use fewer optional properties or alternatives, \
     or a grammar that is less ambiguous and recurses on the left";

/// Words of llguidance's messages about its own limits, which no client can change.
const SIGNS_OF_AMBIGUITY: [&str; 2] = ["Too many items", "Current row has"];
const SIGNS_OF_SIZE: [&str; 8] =
    ["too big", "too large", "fuel", "limits.", "stack level", "too many expressions", "too many states", "panic:"];

pub(crate) fn invalid(message: impl Into<String>) -> PromptError {
    PromptError::Grammar(message.into())
}

pub(super) fn too_complex() -> String {
    format!("it is too complex; {WHAT_TO_CUT}")
}

pub(super) fn cannot_enforce(reason: impl std::fmt::Display) -> PromptError {
    invalid(format!("cannot enforce the requested format: {reason}"))
}

/// llguidance's message, without the position and the excerpt, which may be in a grammar that the client never saw.
pub(super) fn reason(error: impl ToString) -> String {
    let message = error.to_string();
    let is_excerpt = |line: &str| line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|');
    let is_reason = |line: &&str| {
        !is_excerpt(line)
            && !line.contains("backtrace")
            && !line.starts_with("<non-verbose")
            && !line.starts_with("  while processing")
    };
    let lines: Vec<_> = message.lines().take_while(is_reason).map(str::trim).collect();
    let text = lines.join(" ");
    let text = text.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*text, |(_, rest)| rest);
    if SIGNS_OF_AMBIGUITY.iter().any(|sign| text.contains(sign)) {
        TOO_AMBIGUOUS.into()
    } else if SIGNS_OF_SIZE.iter().any(|sign| text.contains(sign)) {
        too_complex()
    } else if text.contains("NoExtension") {
        "no text fits it".into()
    } else {
        text.trim().into()
    }
}
