//! Reads the limits of strings and numbers.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    context::Context,
    document::Document,
    keywords::{Kind, get},
    patterns::{self, MAX_INTERSECTION_STEPS},
    shape::Leaf,
    types::{LARGEST_EXACT, Types},
};
use crate::{PromptError, grammar::compiler::Verdict};

/// Any other format is an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// In the order in which they are kept, when llguidance cannot meet them all at once.
const STRING_LIMITS: [&str; 4] = ["pattern", "format", "maxLength", "minLength"];
const NUMBER_LIMITS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// llguidance turns bounds into 64-bit integers.
const LARGEST_BOUND: f64 = 9e18;
/// A number's regex is built digit by digit.
const STEPS_PER_NUMBER: usize = 10;

/// One keyword of one schema, as llguidance will get it.
struct Limit<'a> {
    part: &'a Value,
    keyword: &'static str,
    value: Value,
}

/// `None` if no value fits.
pub(super) fn leaf(
    parts: &[&Value],
    types: &Types,
    kind: Kind,
    document: &Document,
    context: &mut Context,
) -> Result<Option<Leaf>, PromptError> {
    let constants = types.constants_of(kind).map(|(text, value)| (text.clone(), value.clone()));
    let constants: Option<BTreeMap<_, _>> = types.has_constants().then(|| constants.collect());
    let count = constants.as_ref().map_or(1, BTreeMap::len);
    let (wanted, pattern_steps) = wanted_limits(parts, kind, document, context)?;
    // Each constant is checked against each limit.
    let steps = count * (pattern_steps + wanted.len() + if kind == Kind::Number { STEPS_PER_NUMBER } else { 0 });
    let name = if kind == Kind::Number && types.is_integer { "integer" } else { kind.name() };
    let with = |kept: &[&Limit]| {
        let limits = if kept.is_empty() && constants.is_some() { Map::new() } else { keywords(name, kept) };
        Leaf { kind, constants: constants.clone(), limits, structure: None, steps }
    };

    let all = with(&wanted.iter().collect::<Vec<_>>());
    match if wanted.is_empty() { Verdict::Enforced } else { context.probe(all.to_json(), steps)? } {
        Verdict::Enforced => return Ok(Some(all)),
        Verdict::Unsatisfiable => return Ok(None),
        Verdict::Unsupported => {}
    }
    let mut kept = Vec::new();
    for limit in &wanted {
        kept.push(limit);
        if context.probe(with(&kept).to_json(), steps)? != Verdict::Enforced {
            kept.pop();
            document.leave_out(limit.part, limit.keyword, context)?;
        }
    }
    Ok(Some(with(&kept)))
}

/// The limits that llguidance may be able to enforce, and what compiling their patterns costs.
fn wanted_limits<'a>(
    parts: &[&'a Value],
    kind: Kind,
    document: &Document,
    context: &mut Context,
) -> Result<(Vec<Limit<'a>>, usize), PromptError> {
    let keywords = match kind {
        Kind::String => &STRING_LIMITS[..],
        Kind::Number => &NUMBER_LIMITS[..],
        _ => &[],
    };
    let mut wanted: Vec<Limit> = Vec::new();
    let mut steps = 0;
    let mut intersection = 1;
    for (&keyword, &part) in keywords.iter().flat_map(|keyword| parts.iter().map(move |part| (keyword, part))) {
        let Some(value) = get(part, keyword) else { continue };
        if wanted.iter().any(|earlier| earlier.keyword == keyword && earlier.value == *value) {
            continue;
        }
        context.budget.spend(wanted.len())?;
        let number = |value: &Value| value.as_f64().ok_or_else(|| document.malformed(part, keyword, "a number"));
        let value = match keyword {
            "format" if FORMATS.iter().any(|format| value == format) => Some(value.clone()),
            "format" => continue,
            "pattern" => {
                let pattern = value.as_str().ok_or_else(|| document.malformed(part, keyword, "a string"))?;
                let fits = |cost: &usize| intersection == 1 || intersection * cost <= MAX_INTERSECTION_STEPS;
                let cost = patterns::steps(pattern, context)?.filter(fits);
                intersection *= cost.unwrap_or(1);
                steps += cost.unwrap_or(0);
                cost.map(|_| value.clone())
            }
            "minLength" | "maxLength" => match document.count(part, keyword)? {
                // No reply is that long.
                Some(length) if keyword == "maxLength" && length > i32::MAX as u64 => continue,
                length => length.map(Value::from),
            },
            "multipleOf" if number(value)? <= 0.0 => return Err(document.malformed(part, keyword, "above 0")),
            // Two of them would overflow in llguidance.
            "multipleOf" if wanted.last().is_some_and(|earlier| earlier.keyword == keyword) => None,
            "multipleOf" => is_short_decimal(number(value)?).then(|| value.clone()),
            // Draft 4 has a flag here, which applies to the bound beside it.
            _ if value.is_boolean() && keyword.starts_with("exclusive") => {
                let inclusive = get(part, if keyword == "exclusiveMinimum" { "minimum" } else { "maximum" });
                let Some(inclusive) = inclusive.filter(|_| *value == true) else { continue };
                bound(keyword, number(inclusive)?)
            }
            _ => bound(keyword, number(value)?),
        };
        match value {
            Some(value) => wanted.push(Limit { part, keyword, value }),
            None => document.leave_out(part, keyword, context)?,
        }
    }
    Ok((wanted, steps))
}

/// A bound that is too large to be exact moves inwards, so that whatever meets it meets the client's too.
fn bound(keyword: &str, number: f64) -> Option<Value> {
    let inward = match keyword.ends_with("inimum") {
        _ if number.abs() < LARGEST_EXACT => number,
        true => number.next_up().max(-LARGEST_BOUND),
        false => number.next_down().min(LARGEST_BOUND),
    };
    (inward.abs() <= LARGEST_BOUND).then(|| inward.into())
}

/// llguidance searches through the remainders, which it keeps in 32 bits.
fn is_short_decimal(number: f64) -> bool {
    let text = number.to_string();
    let decimals = text.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    decimals <= 8 && text.replace('.', "").parse::<u32>().is_ok_and(|digits| digits <= 1 << 20)
}

fn keywords(type_name: &str, limits: &[&Limit]) -> Map<String, Value> {
    let mut keywords = Map::from_iter([("type".into(), type_name.into())]);
    let mut repeated = Vec::new();
    for Limit { keyword, value, .. } in limits {
        if let Some(earlier) = keywords.insert((*keyword).into(), value.clone()) {
            repeated.push(json!({"type": type_name, *keyword: earlier}));
        }
    }
    keywords.extend((!repeated.is_empty()).then(|| ("allOf".into(), repeated.into())));
    keywords
}
