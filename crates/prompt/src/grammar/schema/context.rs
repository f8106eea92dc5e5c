//! What all the schemas of one request share.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    PromptError, Tool,
    grammar::{
        budget::Budget,
        compiler::{Compiler, Verdict},
        refusal::invalid,
        unenforced::{Unenforced, shortened},
    },
};

const PROBE_STEPS: usize = 200;

pub struct Context<'a> {
    compiler: &'a Compiler,
    pub budget: Budget,
    pub unenforced: Unenforced,
    verdicts: HashMap<String, Verdict>,
}

/// Where in the request a schema comes from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub tool: Option<&'a str>,
    pub strict: bool,
}

impl<'a> Context<'a> {
    pub fn new(compiler: &'a Compiler) -> Self {
        Self { compiler, budget: Budget::new(), unenforced: Unenforced::default(), verdicts: HashMap::new() }
    }

    /// Reports the keyword at `pointer`, or refuses it if the schema is strict.
    pub fn leave_out(&mut self, origin: Origin, pointer: &str) -> Result<(), PromptError> {
        if origin.strict {
            let keyword = pointer.rsplit('/').next().unwrap_or_default();
            let remedy = "remove it, or leave out `strict` to have the rest enforced";
            return Err(invalid(format!("cannot enforce `{keyword}` in {origin}, at #{pointer}; {remedy}")));
        }
        self.unenforced.add(origin.tool, pointer);
        self.budget.spend_bytes(pointer.len())
    }

    /// `steps` is what the schema's patterns cost.
    pub(super) fn probe(&mut self, schema: Value, steps: usize) -> Result<Verdict, PromptError> {
        let text = schema.to_string();
        self.budget.spend(steps + text.len() / 8)?;
        if !self.verdicts.contains_key(&text) {
            self.budget.spend(PROBE_STEPS)?;
            self.budget.check_time()?;
        }
        Ok(*self.verdicts.entry(text).or_insert_with(|| self.compiler.probe(schema)))
    }
}

impl<'a> From<&'a Tool> for Origin<'a> {
    fn from(tool: &'a Tool) -> Self {
        Self { tool: Some(&tool.name), strict: tool.strict }
    }
}

impl std::fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.tool {
            Some(tool) => write!(f, "the schema of the tool `{}`", shortened(tool)),
            None => write!(f, "the schema"),
        }
    }
}
