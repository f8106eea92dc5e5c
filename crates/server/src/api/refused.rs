//! Fields known from other servers that would change the answer, and that this one cannot honour.

use serde_json::Value;

use crate::{ApiError, body::JsonBody};

/// A field, and the JSON of the value with which it changes nothing. Null and empty values never change anything.
pub(super) type Refused = [(&'static str, &'static str)];

/// In Chat Completions and Completions alike.
pub(super) const SAMPLERS: &Refused = &[
    ("best_of", "1"),
    ("use_beam_search", "false"),
    ("length_penalty", "1"),
    ("typical_p", "1"),
    ("top_a", "0"),
    ("mirostat", "0"),
    ("xtc_probability", "0"),
    ("dry_multiplier", "0"),
    ("bad_words", "null"),
    ("allowed_token_ids", "null"),
    ("prompt_logprobs", "null"),
    ("truncate_prompt_tokens", "null"),
    ("regex", "null"),
    ("json_schema", "null"),
];

pub(super) const CHAT: &Refused = &[
    ("audio", "null"),
    ("modalities", r#"["text"]"#),
    ("web_search_options", "null"),
    ("moderation", "null"),
    ("chat_template", "null"),
    ("documents", "null"),
    ("echo", "false"),
];

pub(super) const COMPLETIONS: &Refused = &[("truncation", r#""disabled""#)];

pub(super) const RESPONSES: &Refused = &[("background", "false"), ("top_logprobs", "0"), ("moderation", "null")];

pub(super) const MESSAGES: &Refused = &[("container", "null"), ("mcp_servers", "null")];

pub(super) fn check(body: &JsonBody, refused: &Refused) -> Result<(), ApiError> {
    for &(field, neutral) in refused {
        if body.get(field).is_some_and(|value| serde_json::from_str::<Value>(neutral).ok().as_ref() != Some(value)) {
            let problem = format!("this server cannot honour it; leave it out, or send {neutral}");
            return Err(ApiError::unsupported(field, problem));
        }
    }
    Ok(())
}
