//! Numbers the positions in a value by the subschemas that apply there.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    document::Address,
    shape::{ANY, NEVER, NodeId},
};

pub(super) struct Nodes<'a> {
    /// The subschemas of each node, whether it has been read yet or not.
    pub sources: Vec<Vec<&'a Value>>,
    ids: HashMap<Vec<Address>, NodeId>,
}

impl<'a> Nodes<'a> {
    /// The root is never shared, since a tool's has rules of its own.
    pub fn new(root: &'a Value) -> Self {
        Self { sources: vec![Vec::new(), Vec::new(), vec![root]], ids: [(Vec::new(), ANY)].into() }
    }

    /// The node for values that fit all of `schemas`.
    pub fn node(&mut self, mut schemas: Vec<&'a Value>) -> NodeId {
        schemas.retain(|schema| **schema != true && schema.as_object().is_none_or(|keywords| !keywords.is_empty()));
        if schemas.iter().any(|schema| **schema == false) {
            return NEVER;
        }
        *self.ids.entry(addresses(&schemas)).or_insert_with(|| {
            self.sources.push(schemas);
            self.sources.len() - 1
        })
    }
}

pub(super) fn addresses(schemas: &[&Value]) -> Vec<Address> {
    schemas.iter().map(|&schema| schema as Address).collect()
}
