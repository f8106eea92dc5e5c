//! Decides which patterns llguidance can be given, alone and together.

use llguidance::{derivre::RegexBuilder, regex_to_lark};
use serde_json::{Map, json};

use super::context::Context;
use crate::{
    PromptError,
    grammar::{
        compiler::Verdict,
        regex_cost::{is_tractable, parsing_steps},
    },
};

/// Intersecting patterns takes up to the product of their steps, with no check on the way.
pub(super) const MAX_INTERSECTION_STEPS: usize = 1_000_000;
/// The patterns of names are intersected in pairs.
const MAX_NAME_PATTERNS: usize = 32;
pub(super) const STEPS_PER_NAME_PATTERN: usize = 1000;

/// As JavaScript reads it, where `\d` and `\w` are ASCII.
pub(super) fn to_rust(pattern: &str) -> String {
    regex_to_lark(pattern, "dw")
}

/// What compiling a pattern costs. `None` if it has look-around, a back-reference or a fault, or is too complex.
pub(super) fn steps(pattern: &str, context: &mut Context) -> Result<Option<usize>, PromptError> {
    context.budget.spend(pattern.len())?;
    let regex = to_rust(pattern);
    let Ok(steps) = parsing_steps(&regex) else { return Ok(None) };
    context.budget.spend(steps)?;
    let mut regexes = RegexBuilder::new();
    Ok((regexes.mk_regex_for_serach(&regex).is_ok() && is_tractable(&regexes)).then_some(steps))
}

/// What the patterns of an object's names cost. `None` unless llguidance can prove that no name matches two.
pub(super) fn disjoint_steps<'a>(
    patterns: impl Iterator<Item = &'a String>,
    context: &mut Context,
) -> Result<Option<usize>, PromptError> {
    let patterns: Map<_, _> = patterns.map(|pattern| (pattern.clone(), true.into())).collect();
    if patterns.len() > MAX_NAME_PATTERNS {
        return Ok(None);
    }
    let mut total = 0;
    for pattern in patterns.keys() {
        let can_pair = |own: &usize| patterns.len() == 1 || own * own <= MAX_INTERSECTION_STEPS;
        let Some(own) = steps(pattern, context)?.filter(can_pair) else { return Ok(None) };
        total += STEPS_PER_NAME_PATTERN + own * patterns.len();
    }
    let works = patterns.is_empty()
        || context.probe(json!({"type": "object", "patternProperties": patterns}), total)? == Verdict::Enforced;
    Ok(works.then_some(total))
}
