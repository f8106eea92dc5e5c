//! Decides what can be enforced of `minProperties` and `maxProperties`.

use serde_json::Value;

use super::{
    context::Context,
    document::Document,
    keywords::get,
    shape::{NEVER, Object},
};
use crate::PromptError;

/// llguidance's grammar for "at least one" or "at most one" property is cubic in their number.
const MAX_COUNTED_PROPERTIES: usize = 100;

/// Clears the counts that say nothing or cannot be enforced. False if no object meets them.
pub(super) fn fit_counts(
    object: &mut Object,
    parts: &[&Value],
    document: &Document,
    context: &mut Context,
) -> Result<bool, PromptError> {
    let listed = object.properties.iter().filter(|property| property.node != NEVER).count() as u64;
    let required = object.properties.iter().filter(|property| property.required).count() as u64;
    let is_closed = object.others == NEVER && object.patterns.is_empty();
    if object.max.is_some_and(|max| max < object.min.max(required)) || is_closed && object.min > listed {
        return Ok(false);
    }
    object.min = if object.min > required { object.min } else { 0 };
    object.max = object.max.filter(|&max| !is_closed || max < listed);
    // Among optional properties, llguidance can count only to one.
    let counts_to_one = is_closed && object.properties.len() <= MAX_COUNTED_PROPERTIES;
    let can_count = |count| listed <= required || counts_to_one && count == required + 1;
    let mut lost = Vec::new();
    if object.min > 0 && !can_count(object.min) {
        object.min = 0;
        lost.push("minProperties");
    }
    if object.max.take_if(|max| !can_count(*max)).is_some() {
        lost.push("maxProperties");
    }
    if object.min > 0 || object.max.is_some() {
        context.budget.spend((listed * listed) as usize)?;
    }
    for keyword in lost {
        for part in parts.iter().filter(|part| get(part, keyword).is_some()) {
            document.leave_out(part, keyword, context)?;
        }
    }
    Ok(true)
}
