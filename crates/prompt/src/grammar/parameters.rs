//! What the formats that list a tool's parameters one by one, with no object around them, have in common.

use super::{
    compiler::check_open,
    refusal::invalid,
    schema::{Context, Object, ROOT, Schema, Shape},
};
use crate::{PromptError, Tool};

/// Each object that the arguments may be. What a list cannot hold it to is reported.
pub(super) fn objects<'s>(
    tool: &Tool,
    schema: &'s Schema,
    context: &mut Context,
) -> Result<Vec<&'s Object>, PromptError> {
    let mut objects = Vec::new();
    for shape in schema.alternatives(ROOT) {
        let Shape::Object(object) = shape else {
            return Err(invalid(format!(
                "this model's tool format cannot enforce a constant as `{}`'s arguments",
                tool.name
            )));
        };
        for (keyword, is_lost) in [
            ("minProperties", object.min > 0),
            ("maxProperties", object.max.is_some()),
            ("patternProperties", object.properties.is_empty() && !object.patterns.is_empty()),
        ] {
            if is_lost {
                context.leave_out(tool.into(), &format!("/{keyword}"))?;
            }
        }
        check_open(object.optional_run())?;
        objects.push(object);
    }
    Ok(objects)
}

/// Whether the object lists no names, and takes others.
pub(super) fn is_free(schema: &Schema, object: &Object) -> bool {
    object.properties.is_empty() && (schema.is_possible(object.others) || !object.patterns.is_empty())
}

/// One token, since the parser would need an item for each word.
pub(super) fn one_word(words: &[impl AsRef<str>]) -> String {
    let words: Vec<_> = words.iter().map(|word| regex_syntax::escape(word.as_ref()).replace('/', r"\/")).collect();
    format!("/(?:{})/", words.join("|"))
}
