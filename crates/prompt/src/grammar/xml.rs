//! Writes a tool's arguments as an element for each parameter, in the schema's order.

use serde_json::Value;

use super::{
    lark::{one_of, quoted},
    parameters::{is_free, objects, one_word},
    refusal::invalid,
    rules::RuleSet,
    schema::{ANY, Context, Object, Schema},
    unenforced::shortened,
};
use crate::{
    PromptError, Tool,
    reply::{Elements, NAME, ends_name, is_free_text},
};

pub(super) struct XmlWriter<'w, 'a> {
    pub elements: &'static Elements,
    pub rules: &'w mut RuleSet<'a>,
    pub context: &'w mut Context<'a>,
}

impl XmlWriter<'_, '_> {
    pub fn parameters(&mut self, tool: &Tool, schema: &Schema) -> Result<String, PromptError> {
        let objects = objects(tool, schema, self.context)?;
        let options: Result<Vec<_>, _> = objects.into_iter().map(|object| self.object(tool, schema, object)).collect();
        Ok(one_of(options?.into_iter()))
    }

    fn any_parameters(&mut self) -> String {
        let tags = [Some(self.elements.tag), self.elements.json_tag].into_iter().flatten();
        let tag = one_of(tags.map(|(_, tag)| self.tag(tag, r"/[\w.-]+/")));
        format!("({tag} {})*", self.free_text())
    }

    fn object(&mut self, tool: &Tool, schema: &Schema, object: &Object) -> Result<String, PromptError> {
        if is_free(schema, object) {
            if object.others != ANY && !schema.is_any_string(object.others) {
                self.context.leave_out(tool.into(), "/additionalProperties")?;
            }
            return Ok(self.any_parameters());
        }
        let Elements { tag: (_, text_tag), json_tag, close, around_close: (before, after), .. } = *self.elements;
        let json_tag = json_tag.map_or(text_tag, |(_, tag)| tag);
        let end = self.rules.literal(&[before, close, after].concat());
        let mut elements = String::new();
        for property in object.properties.iter().filter(|property| schema.is_possible(property.node)) {
            let name = &property.name;
            if name.is_empty() || name.contains(ends_name) {
                if !property.required {
                    continue;
                }
                return Err(invalid(format!("this model's tool format cannot write a parameter named {name:?}")));
            }
            // The parser knows a parameter by this schema alone. Whatever it does not take as text is written as JSON.
            let listed = tool.parameters.as_ref().map_or(&Value::Null, |parameters| &parameters["properties"][name]);
            let is_text = is_free_text(listed);
            let (tag, value) = match schema.words(property.node) {
                Some(words) if is_text || listed["enum"].is_array() => {
                    (text_tag, format!("{} {end}", one_word(&words)))
                }
                _ if is_text => {
                    if !schema.is_any_string(property.node) {
                        self.context.leave_out(tool.into(), &format!("/properties/{}", shortened(name)))?;
                    }
                    (text_tag, self.free_text())
                }
                _ => (json_tag, format!("{} {end}", schema.to_lark(property.node, &mut self.context.budget)?)),
            };
            self.context.budget.spend_bytes(value.len())?;
            let tag = self.tag(tag, &quoted(name));
            elements.push_str(&format!("({tag} {value}){} ", if property.required { "" } else { "?" }));
        }
        Ok(elements)
    }

    fn tag(&mut self, tag: &str, name: &str) -> String {
        let (before, after) = tag.split_once(NAME).expect("a tag names its parameter");
        format!("{} {name} {}", self.rules.literal(before), self.rules.literal(after))
    }

    fn free_text(&mut self) -> String {
        format!("{} {}", self.rules.text_until(self.elements.close), self.rules.literal(self.elements.around_close.1))
    }
}
