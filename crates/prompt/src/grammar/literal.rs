//! Writes a tool's arguments as Python's keyword arguments, or as Gemma 4's object.
//!
//! The parser takes JSON in place of any value, so whatever needs llguidance's own enforcement is written as JSON.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    compiler::check_open,
    lark::{one_of, quoted},
    parameters::{is_free, objects, one_word},
    rules::RuleSet,
    schema::{ANY, Array, Context, NodeId, Object, Property, ROOT, Schema, Shape},
};
use crate::{
    PromptError, Tool,
    reply::{GEMMA_QUOTE, ends_word},
};

/// llguidance takes time quadratic in the number of rules, so this allows a request about 10,000.
const STEPS_PER_RULE: usize = 200;
/// Longer lists are counted as JSON.
const MAX_COUNT: u64 = 100;
const ANY_KEY: &str = "/[A-Za-z_][A-Za-z0-9_.-]*/";
const ANY_SCALAR: &str = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/";
const SINGLE_QUOTED: &str = r#"/'([^'\\]|\\['"\\nrt])*'/"#;

pub(super) struct LiteralWriter<'w, 'a> {
    schema: &'w Schema,
    rules: &'w mut RuleSet<'a>,
    context: &'w mut Context<'a>,
    /// The rule of each of Gemma's values, which may refer to one another in circles.
    names: HashMap<NodeId, String>,
    unwritten: Vec<NodeId>,
}

impl<'w, 'a> LiteralWriter<'w, 'a> {
    pub fn new(schema: &'w Schema, rules: &'w mut RuleSet<'a>, context: &'w mut Context<'a>) -> Self {
        Self { schema, rules, context, names: HashMap::new(), unwritten: Vec::new() }
    }

    /// What goes between the parentheses.
    pub fn python(mut self, tool: &Tool) -> Result<String, PromptError> {
        let mut options = Vec::new();
        for object in objects(tool, self.schema, self.context)? {
            let properties = object.properties.iter().collect();
            options.push(self.members(object, properties, ("=", ", "), Self::python_value)?);
        }
        Ok(one_of(options.into_iter()))
    }

    pub fn gemma(mut self) -> Result<String, PromptError> {
        let root = self.refer(ROOT);
        while let Some(node) = self.unwritten.pop() {
            self.context.budget.spend(STEPS_PER_RULE)?;
            let body = self.gemma_value(node)?;
            self.context.budget.spend_bytes(body.len())?;
            self.rules.define(&self.names[&node], &body);
        }
        Ok(root)
    }

    /// JSON, and Python's own spelling of strings and constants.
    fn python_value(&mut self, node: NodeId) -> Result<String, PromptError> {
        let schema = self.schema;
        let mut options = vec![schema.to_lark(node, &mut self.context.budget)?];
        if node == ANY || schema.is_any_string(node) {
            options.push(SINGLE_QUOTED.into());
        } else if let Some(words) = schema.words(node) {
            let plain = words.iter().filter(|word| !word.contains(|c: char| "'\\".contains(c) || c.is_control()));
            let quoted: Vec<_> = plain.map(|word| format!("'{word}'")).collect();
            options.extend((!quoted.is_empty()).then(|| one_word(&quoted)));
        }
        for (word, value) in [("True", Value::Bool(true)), ("False", Value::Bool(false)), ("None", Value::Null)] {
            options.extend(schema.takes_constant(node, &value).then(|| quoted(word)));
        }
        Ok(one_of(options.into_iter()))
    }

    fn refer(&mut self, node: NodeId) -> String {
        let name = self.names.entry(node).or_insert_with(|| {
            self.unwritten.push(node);
            self.rules.reserve()
        });
        name.clone()
    }

    fn gemma_value(&mut self, node: NodeId) -> Result<String, PromptError> {
        let schema = self.schema;
        if !schema.alternatives(node).all(|shape| self.has_gemma_form(shape)) {
            return schema.to_lark(node, &mut self.context.budget);
        }
        let open = |shape: &Shape| if let Shape::Object(object) = shape { 1 + object.optional_run() } else { 1 };
        check_open(schema.alternatives(node).map(open).sum())?;
        let quote = self.rules.literal(GEMMA_QUOTE);
        let text = format!("{quote} {}", self.rules.text_until(GEMMA_QUOTE));
        let mut options = Vec::new();
        for shape in schema.alternatives(node) {
            match shape {
                Shape::Any => {
                    let any = self.refer(ANY);
                    let member = format!(r#"{ANY_KEY} ":" {any}"#);
                    options.push(format!(r#"{text} | {ANY_SCALAR} | "[" ({any} ("," {any})*)? "]""#));
                    options.push(format!(r#""{{" ({member} ("," {member})*)? "}}""#));
                }
                Shape::Leaf(_) if shape.is_any_string() => options.push(text.clone()),
                Shape::Leaf(_) => {
                    options.extend(gemma_words(shape).map(|words| format!("{quote} {} {quote}", one_word(&words))));
                }
                Shape::Array(array) => options.push(self.gemma_list(array)),
                Shape::Object(object) => {
                    // The template sorts keys, so that is the order in which the model thinks of them.
                    let mut properties: Vec<_> = object.properties.iter().collect();
                    properties.sort_by_cached_key(|property| property.name.to_lowercase());
                    let members =
                        self.members(object, properties, (":", ","), |writer, node| Ok(writer.refer(node)))?;
                    options.push(format!(r#""{{" {members} "}}""#));
                }
            }
        }
        let as_json = |shape: &Shape| !shape.is_any_string() && gemma_words(shape).is_none();
        options.extend(schema.leaves_to_lark(node, as_json, &mut self.context.budget)?);
        Ok(options.join(" | "))
    }

    fn has_gemma_form(&self, shape: &Shape) -> bool {
        match shape {
            Shape::Any | Shape::Leaf(_) => !shape.is_constant_collection(),
            Shape::Array(array) => array.prefix.is_empty() && array.max.unwrap_or(array.min) <= MAX_COUNT,
            Shape::Object(object) => {
                let types_others = object.others != ANY && self.schema.is_possible(object.others);
                let is_counted = object.min > 0 || object.max.is_some();
                object.patterns.is_empty() && !is_counted && (object.properties.is_empty() || !types_others)
            }
        }
    }

    fn gemma_list(&mut self, array: &Array) -> String {
        if array.max == Some(0) || !self.schema.is_possible(array.rest) {
            return r#""[" "]""#.into();
        }
        let item = self.refer(array.rest);
        let more = match (array.min.saturating_sub(1), array.max) {
            (_, Some(1)) => String::new(),
            (least, Some(max)) => format!(r#"("," {item}){{{least},{}}}"#, max - 1),
            (least, None) => format!(r#"("," {item}){{{least},}}"#),
        };
        format!(r#""[" ({item} {more}){} "]""#, if array.min == 0 { "?" } else { "" })
    }

    /// Keys and values in the order of `properties`, with commas between those that are there.
    fn members(
        &mut self,
        object: &Object,
        mut properties: Vec<&Property>,
        (separator, comma): (&str, &str),
        value: fn(&mut Self, NodeId) -> Result<String, PromptError>,
    ) -> Result<String, PromptError> {
        let comma = self.rules.literal(comma);
        if is_free(self.schema, object) {
            let values = if object.patterns.is_empty() { object.others } else { ANY };
            let member = format!("{ANY_KEY} {} {}", quoted(separator), value(self, values)?);
            let member = self.rules.rule(&member);
            return Ok(format!("({member} ({comma} {member})*)?"));
        }
        properties.retain(|property| self.schema.is_possible(property.node));
        check_open(properties.split(|property| property.required).map(<[_]>::len).max().unwrap_or(0))?;
        let first_required = properties.iter().position(|property| property.required);
        // Any member up to the first required one can come first, and then has no comma before it.
        let mut starts = Vec::new();
        let mut rest = String::new();
        for (index, property) in properties.iter().enumerate().rev() {
            self.context.budget.spend(STEPS_PER_RULE + property.name.len())?;
            let is_bare = !property.name.is_empty() && !property.name.contains(ends_word);
            let key = if is_bare { property.name.clone() } else { Value::from(&*property.name).to_string() };
            let member = format!("{} {}", quoted(&(key + separator)), value(self, property.node)?);
            let member = self.rules.rule(&member);
            if first_required.is_none_or(|first| index <= first) {
                rest = if rest.is_empty() { rest } else { self.rules.rule(&rest) };
                starts.push(format!("{member} {rest}"));
            }
            rest = format!("({comma} {member}){} {rest}", if property.required { "" } else { "?" });
        }
        if starts.is_empty() {
            return Ok(quoted(""));
        }
        Ok(format!("{}{}", one_of(starts.into_iter()), if first_required.is_some() { "" } else { "?" }))
    }
}

/// The strings of a shape that allows only certain ones, if they can all go between Gemma's quotes.
fn gemma_words(shape: &Shape) -> Option<Vec<&str>> {
    shape.words().filter(|words| words.iter().all(|word| !word.is_empty() && !word.contains(GEMMA_QUOTE)))
}
