//! Reads the limits of an array.

use serde_json::Value;

use super::{
    context::Context,
    document::Document,
    keywords::get,
    nodes::Nodes,
    shape::{Array, Shape},
};
use crate::PromptError;

/// `None` if no array fits.
pub(super) fn read<'a>(
    parts: &[&'a Value],
    document: &Document,
    context: &mut Context,
    nodes: &mut Nodes<'a>,
) -> Result<Option<Shape>, PromptError> {
    let (min, max) = document.range(parts, "minItems", "maxItems")?;
    if max.is_some_and(|max| max < min) {
        return Ok(None);
    }
    let items = |part: &&'a Value| match (get(part, "items"), get(part, "prefixItems")) {
        // A tuple, as drafts before 2020 write it.
        (Some(Value::Array(prefix)), _) => Ok((&prefix[..], get(part, "additionalItems"))),
        (rest, Some(Value::Array(prefix))) => Ok((&prefix[..], rest)),
        (rest, None) => Ok((&[][..], rest)),
        (_, Some(_)) => Err(document.malformed(part, "prefixItems", "a list")),
    };
    let items: Vec<_> = parts.iter().map(items).collect::<Result<_, _>>()?;
    let length = items.iter().map(|(prefix, _)| prefix.len()).max().unwrap_or(0);
    context.budget.spend(length * parts.len())?;
    let mut at = |index| nodes.node(items.iter().filter_map(|(prefix, rest)| prefix.get(index).or(*rest)).collect());
    Ok(Some(Shape::Array(Array { prefix: (0..length).map(&mut at).collect(), rest: at(length), min, max })))
}
