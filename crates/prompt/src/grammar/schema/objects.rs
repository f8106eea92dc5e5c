//! Reads the limits of an object.

use std::collections::HashSet;

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::{
    context::Context,
    counts::fit_counts,
    document::Document,
    keywords::{allows_all, get},
    nodes::Nodes,
    patterns::{STEPS_PER_NAME_PATTERN, disjoint_steps, to_rust},
    shape::{NEVER, Object, Property, Shape},
};
use crate::PromptError;

const MAX_MATCHER_BYTES: usize = 256 * 1024;

/// What one schema says of an object's members.
struct Members<'a> {
    listed: Option<&'a Map<String, Value>>,
    patterns: Vec<(Regex, &'a str, &'a Value)>,
    others: Option<&'a Value>,
}

impl<'a> Members<'a> {
    fn schemas_of(&self, name: &str) -> Vec<&'a Value> {
        let matched = self.patterns.iter().filter(|(regex, ..)| regex.is_match(name)).map(|&(_, _, schema)| schema);
        let schemas: Vec<_> = self.listed.and_then(|listed| listed.get(name)).into_iter().chain(matched).collect();
        if schemas.is_empty() { self.others.into_iter().collect() } else { schemas }
    }

    /// For names that match `pattern`. No two patterns overlap.
    fn schema_under(&self, pattern: &str) -> Option<&'a Value> {
        self.patterns.iter().find(|(_, own, _)| *own == pattern).map(|&(_, _, schema)| schema).or(self.others)
    }
}

/// `None` if no object fits. `closes` bars other names, if some are listed and the schemas say nothing of others.
pub(super) fn read<'a>(
    parts: &[&'a Value],
    closes: bool,
    document: &Document,
    context: &mut Context,
    nodes: &mut Nodes<'a>,
) -> Result<Option<Shape>, PromptError> {
    let (members, steps) = read_members(parts, document, context)?;
    let required = required_names(parts, document)?;
    let is_required: HashSet<_> = required.iter().collect();
    let listed = members.iter().flat_map(|members| members.listed).flat_map(|listed| listed.keys().map(String::as_str));
    let mut seen = HashSet::new();
    let mut properties = Vec::new();
    for name in listed.chain(required.iter().copied()).filter(|&name| seen.insert(name)) {
        // Matching a name against a pattern can be quadratic in its length.
        let matching = steps / STEPS_PER_NAME_PATTERN * name.len() * (1 + name.len() / 4);
        context.budget.spend(parts.len() * (1 + name.len() / 8) + matching)?;
        let node = nodes.node(members.iter().flat_map(|members| members.schemas_of(name)).collect());
        properties.push(Property { name: name.into(), node, required: is_required.contains(&name) });
    }
    let mut patterns: Vec<(String, _)> = Vec::new();
    for &(_, pattern, _) in members.iter().flat_map(|members| &members.patterns) {
        if patterns.iter().all(|(earlier, _)| earlier != pattern) {
            let schemas = members.iter().filter_map(|members| members.schema_under(pattern));
            patterns.push((pattern.into(), nodes.node(schemas.collect())));
        }
    }

    let (min, max) = document.range(parts, "minProperties", "maxProperties")?;
    let mut others = nodes.node(members.iter().filter_map(|members| members.others).collect());
    let is_sealed = others == NEVER && patterns.is_empty();
    let says = |keyword| parts.iter().any(|part| get(part, keyword).is_some());
    let lost_patterns = says("patternProperties") && patterns.is_empty();
    if closes && says("properties") && !says("additionalProperties") && !lost_patterns && min <= properties.len() as u64
    {
        others = NEVER;
    }
    // llguidance intersects a listed property with its pattern once more, and cannot if either recurses. Holding all
    // other names to every pattern's schema allows less, but nothing wrong.
    let all_patterns = || members.iter().flat_map(|members| &members.patterns);
    let covers_listed = |regex: &Regex| properties.iter().any(|property| regex.is_match(&property.name));
    if all_patterns().any(|(regex, _, schema)| may_nest(schema) && covers_listed(regex)) {
        patterns.clear();
        let schemas =
            all_patterns().map(|&(_, _, schema)| schema).chain(members.iter().filter_map(|members| members.others));
        others = if others == NEVER { NEVER } else { nodes.node(schemas.collect()) };
    }
    let mut object = Object { properties, patterns, others, is_sealed, min, max, steps };
    Ok(fit_counts(&mut object, parts, document, context)?.then_some(Shape::Object(object)))
}

fn may_nest(schema: &Value) -> bool {
    let is_scalar = ["null", "boolean", "integer", "number", "string"].iter().any(|name| schema["type"] == *name);
    !(is_scalar || schema.is_boolean() || allows_all(schema))
}

fn required_names<'a>(parts: &[&'a Value], document: &Document) -> Result<Vec<&'a str>, PromptError> {
    let mut names = Vec::new();
    for part in parts {
        // Draft 3 marks a required property inside its own schema.
        let properties = part["properties"].as_object().into_iter().flatten();
        names.extend(properties.filter(|(_, schema)| schema["required"] == true).map(|(name, _)| name.as_str()));
        let Some(required) = get(part, "required").filter(|required| !required.is_boolean()) else { continue };
        let listed = required.as_array().and_then(|names| names.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
        names.extend(listed.ok_or_else(|| document.malformed(part, "required", "a list of names"))?);
    }
    Ok(names)
}

/// Also gives what compiling the patterns costs.
fn read_members<'a>(
    parts: &[&'a Value],
    document: &Document,
    context: &mut Context,
) -> Result<(Vec<Members<'a>>, usize), PromptError> {
    let map = |part: &'a Value, keyword| {
        let malformed = || document.malformed(part, keyword, "an object");
        get(part, keyword).map(|value| value.as_object().ok_or_else(malformed)).transpose()
    };
    let patterns: Vec<_> = parts.iter().map(|part| map(part, "patternProperties")).collect::<Result<_, _>>()?;
    let steps = disjoint_steps(patterns.iter().flatten().flat_map(|patterns| patterns.keys()), context)?;
    let mut all = Vec::new();
    for (part, patterns) in parts.iter().zip(patterns) {
        let matcher = |(pattern, schema): (&'a String, _)| {
            steps?;
            let regex = RegexBuilder::new(&to_rust(pattern)).size_limit(MAX_MATCHER_BYTES).build();
            Some((regex.ok()?, pattern.as_str(), schema))
        };
        context.budget.spend(patterns.and(steps).unwrap_or(0))?;
        let matchers: Option<Vec<_>> = patterns.into_iter().flatten().map(matcher).collect();
        let mut others = get(part, "additionalProperties");
        if matchers.is_none() {
            document.leave_out(part, "patternProperties", context)?;
            // Without the patterns, nothing tells which names are additional.
            if others.take().is_some_and(|others| !allows_all(others)) {
                document.leave_out(part, "additionalProperties", context)?;
            }
        }
        all.push(Members { listed: map(part, "properties")?, patterns: matchers.unwrap_or_default(), others });
    }
    Ok((all, steps.unwrap_or(0)))
}
