//! Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, without recursion.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    context::Context,
    document::{Address, Document, Target},
    keywords::{allows_all, effective, get, has_limits},
};
use crate::{PromptError, grammar::refusal::invalid};

/// One way to satisfy some schemas.
#[derive(Clone, Default)]
pub(super) struct Alternative<'a> {
    /// The schemas whose own keywords all apply, in the order in which their properties are written.
    pub parts: Vec<&'a Value>,
    /// Each schema with a `oneOf` on the way here, and the branch taken.
    pub branches: Vec<(&'a Value, usize)>,
    /// Whether a `nullable` stood in for a schema, which leaves only null.
    pub is_null: bool,
}

#[derive(Clone)]
struct Walk<'a> {
    found: Alternative<'a>,
    /// The next is last.
    steps: Vec<Step<'a>>,
    /// True until the schema is left.
    entered: HashMap<Address, bool>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Enter(&'a Value),
    Keep(&'a Value),
    Follow(&'a Value, &'a str),
    Leave(&'a Value),
}

pub(super) fn expand<'a>(
    schemas: &[&'a Value],
    document: &Document<'a>,
    context: &mut Context,
) -> Result<Vec<Alternative<'a>>, PromptError> {
    let steps = schemas.iter().rev().map(|schema| Step::Enter(schema)).collect();
    let mut walks = vec![Walk { found: Alternative::default(), steps, entered: HashMap::new() }];
    let mut alternatives = Vec::new();
    while let Some(mut walk) = walks.pop() {
        context.budget.spend(1)?;
        match walk.steps.pop() {
            None => alternatives.push(walk.found),
            Some(Step::Enter(schema)) => walks.extend(walk.enter(schema, document, context)?),
            Some(Step::Follow(schema, keyword)) => walks.extend(walk.follow(schema, keyword, document, context)?),
            Some(Step::Keep(schema)) => {
                walk.found.parts.push(schema);
                walks.push(walk);
            }
            Some(Step::Leave(schema)) => {
                walk.entered.insert(schema, false);
                walks.push(walk);
            }
        }
    }
    Ok(alternatives)
}

/// Each step gives the walks that go on from it, the first last.
impl<'a> Walk<'a> {
    fn enter(
        mut self,
        schema: &'a Value,
        document: &Document,
        context: &mut Context,
    ) -> Result<Vec<Self>, PromptError> {
        let keywords = match (schema, self.entered.get(&(schema as Address))) {
            // A schema that leads back to itself at the same position allows nothing by that way.
            (Value::Bool(false), _) | (_, Some(true)) => return Ok(Vec::new()),
            (Value::Bool(true), _) | (_, Some(false)) => return Ok(vec![self]),
            (Value::Object(keywords), None) => keywords,
            _ => {
                let place = format!("{} at #{}", document.origin, document.pointer(schema));
                return Err(invalid(format!("{place} must be an object or a boolean")));
            }
        };
        context.budget.spend(keywords.len() + schema["not"].as_object().map_or(0, |not| not.len()))?;
        if get(schema, "not").is_some_and(allows_all) {
            return Ok(Vec::new());
        }
        let mut walks = Vec::new();
        if schema["nullable"] == true && get(schema, "type").is_none() {
            let mut null = self.fork(context)?;
            null.found.is_null = true;
            walks.push(null);
        }
        let mut steps = Vec::new();
        let mut own = has_limits(schema).then_some(Step::Keep(schema));
        for keyword in effective(schema) {
            match keyword {
                "properties" => steps.extend(own.take()),
                "$ref" | "allOf" | "anyOf" | "oneOf" => steps.push(Step::Follow(schema, keyword)),
                _ => {}
            }
        }
        self.steps.extend(steps.into_iter().chain(own).chain([Step::Leave(schema)]).rev());
        self.entered.insert(schema, true);
        walks.push(self);
        Ok(walks)
    }

    fn follow(
        mut self,
        schema: &'a Value,
        keyword: &str,
        document: &Document<'a>,
        context: &mut Context,
    ) -> Result<Vec<Self>, PromptError> {
        if keyword == "$ref" {
            match document.resolve(schema, context)? {
                Target::Local(target) => self.steps.push(Step::Enter(target)),
                Target::Remote => document.leave_out(schema, keyword, context)?,
            }
            return Ok(vec![self]);
        }
        let members = schema[keyword].as_array().ok_or_else(|| document.malformed(schema, keyword, "a list"))?;
        if keyword == "allOf" {
            context.budget.spend(members.len())?;
            self.steps.extend(members.iter().rev().map(Step::Enter));
            return Ok(vec![self]);
        }
        let branch = |(index, member)| {
            let mut walk = self.fork(context)?;
            walk.steps.push(Step::Enter(member));
            walk.found.branches.extend((keyword == "oneOf").then_some((schema, index)));
            Ok(walk)
        };
        members.iter().enumerate().rev().map(branch).collect()
    }

    fn fork(&self, context: &mut Context) -> Result<Self, PromptError> {
        context.budget.spend(self.steps.len() + self.entered.len())?;
        Ok(self.clone())
    }
}
