//! Reads JSON as clients write it, with errors that name the field.

use std::borrow::Cow;

use serde::{Deserializer, de::DeserializeOwned};
use serde_json::Value;

use crate::ApiError;

const MAX_DEPTH: usize = 64;
/// A parsed value takes some 70 bytes, against two on the wire, so the body's size alone does not bound memory.
const MAX_VALUES: usize = 2_000_000;

/// `parent` is the path to `value`, or empty for the body itself.
pub(crate) fn typed<'de, T: DeserializeOwned>(value: impl Deserializer<'de>, parent: &str) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let problem = error.inner().to_string();
        let missing = problem.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
        let inner = error.path().to_string();
        let steps = [parent, &inner, missing.unwrap_or_default()];
        let path = steps.into_iter().filter(|step| !matches!(*step, "" | ".")).collect::<Vec<_>>().join(".");
        match missing {
            Some(_) => ApiError::invalid(path, "this field is required"),
            None => ApiError::invalid(path, in_json_terms(problem)),
        }
    })
}

/// Serde names what it found and what it expected in Rust's terms.
fn in_json_terms(problem: String) -> String {
    let Some((found, expected)) = problem.rsplit_once(", expected ") else { return problem };
    let found = match found {
        "invalid type: map" => "invalid type: object".into(),
        "invalid type: sequence" => "invalid type: list".into(),
        _ => found.replacen("unknown variant", "unknown value", 1),
    };
    let expected = match expected {
        "i64" | "i128" => "an integer",
        "u32" | "usize" => "an integer, 0 or more",
        "f32" => "a number",
        "a map" => "an object",
        other => &other.replace("a sequence", "a list"),
    };
    format!("{found}, expected {expected}")
}

/// JSON has one kind of number, so `"max_tokens": 100.0` means 100.
pub(crate) fn respell_whole_number(value: &mut Value) {
    if let Some(number) = value.as_f64().filter(|number| value.is_f64() && *number as i64 as f64 == *number) {
        *value = (number as i64).into();
    }
}

/// Checks the nesting, and counts the values, before anything is allocated for them.
pub(crate) fn count_values(json: &str) -> Result<usize, String> {
    let mut depth = 0usize;
    let mut values = 0;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => {
                depth += 1;
                values += 1;
                if depth > MAX_DEPTH {
                    return Err(format!("the body nests deeper than the limit of {MAX_DEPTH} levels"));
                }
            }
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b',', false) => values += 1,
            _ => {}
        }
    }
    if values > MAX_VALUES {
        Err(format!("the body holds more than the limit of {MAX_VALUES} values"))
    } else {
        Ok(values)
    }
}

/// Respells half of a surrogate pair as U+FFFD. JavaScript leaves one where it cuts an emoji, and serde refuses it.
pub(crate) fn mend_surrogates(json: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut mended = Cow::Borrowed(json);
    let mut next = 0;
    for (at, _) in json.match_indices('\\') {
        if at < next {
            continue;
        }
        next = at + 2;
        match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + 6), Some(0xdc00..=0xdfff)) => next = at + 12,
            Some(0xd800..=0xdfff) => mended.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
    }
    mended
}
