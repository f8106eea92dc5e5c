//! Writes a tool's arguments as `<parameter=...>` elements, in the schema's order.

use serde_json::Value;

use super::{
    compiler::check_open,
    lark::{one_of, quoted},
    refusal::invalid,
    schema::{ANY, Context, Object, ROOT, Schema, Shape},
    unenforced::shortened,
};
use crate::{
    PromptError, Tool,
    reply::{ends_name, is_free_text},
};

/// The parser ends a value at the first closing tag, so the grammar must too.
pub(super) const RULES: &str = r#"xml_text: xml_value "\n"
xml_value[lazy]: TEXT "</parameter>""#;
pub(super) const ANY_PARAMETERS: &str = r#"("<parameter=" /[\w.-]+/ ">\n" xml_text)*"#;
const END: &str = r#""\n</parameter>\n""#;

pub(super) fn parameters(tool: &Tool, schema: &Schema, context: &mut Context) -> Result<String, PromptError> {
    let mut options = Vec::new();
    for shape in schema.alternatives(ROOT) {
        let Shape::Object(object) = shape else {
            return Err(invalid(format!(
                "this model's tool format cannot enforce a constant as `{}`'s arguments",
                tool.name
            )));
        };
        options.push(elements(tool, schema, object, context)?);
    }
    Ok(one_of(options.into_iter()))
}

fn elements(tool: &Tool, schema: &Schema, object: &Object, context: &mut Context) -> Result<String, PromptError> {
    let is_free = object.properties.is_empty() && (schema.is_possible(object.others) || !object.patterns.is_empty());
    for (keyword, is_lost) in [
        ("minProperties", object.min > 0),
        ("maxProperties", object.max.is_some()),
        ("patternProperties", is_free && !object.patterns.is_empty()),
        ("additionalProperties", is_free && object.others != ANY && !schema.is_any_string(object.others)),
    ] {
        if is_lost {
            context.leave_out(tool.into(), &format!("/{keyword}"))?;
        }
    }
    if is_free {
        return Ok(ANY_PARAMETERS.into());
    }
    check_open(object.optional_run())?;
    let mut elements = String::new();
    for property in object.properties.iter().filter(|property| schema.is_possible(property.node)) {
        let name = &property.name;
        if name.is_empty() || name.contains(ends_name) {
            if !property.required {
                continue;
            }
            return Err(invalid(format!("this model's tool format cannot write a parameter named {name:?}")));
        }
        // The reader knows a parameter by this schema alone. Whatever it does not take as text is written as JSON.
        let listed = tool.parameters.as_ref().map_or(&Value::Null, |parameters| &parameters["properties"][name]);
        let is_text = is_free_text(listed);
        let value = match schema.words(property.node) {
            Some(words) if is_text || listed["enum"].is_array() => {
                format!("{} {END}", one_word(&words))
            }
            _ if is_text => {
                if !schema.is_any_string(property.node) {
                    context.leave_out(tool.into(), &format!("/properties/{}", shortened(name)))?;
                }
                "xml_text".into()
            }
            _ => format!("{} {END}", schema.to_lark(property.node, &mut context.budget)?),
        };
        context.budget.spend_bytes(value.len())?;
        let tag = quoted(&format!("<parameter={name}>\n"));
        elements.push_str(&format!("({tag} {value}){} ", if property.required { "" } else { "?" }));
    }
    Ok(elements)
}

/// One token, since the parser would need an item for each word.
fn one_word(words: &[&str]) -> String {
    let words: Vec<_> = words.iter().map(|word| regex_syntax::escape(word).replace('/', r"\/")).collect();
    format!("/(?:{})/", words.join("|"))
}
