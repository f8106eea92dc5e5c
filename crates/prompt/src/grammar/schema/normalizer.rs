//! Turns a schema into nodes and shapes. A node stands for a list of subschemas, so recursion meets itself and ends.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    alternatives::{Alternative, expand},
    arrays,
    context::{Context, Origin},
    disjoint::{Branch, overlapping},
    document::{Address, Document},
    keywords::{Kind, effective, unenforceable, weight},
    nodes::{Nodes, addresses},
    objects, scalars,
    shape::{ANY, ROOT, Schema, Shape, ShapeId},
    types::Types,
};
use crate::{PromptError, grammar::refusal::invalid};

/// llguidance may copy a shape for each constant array or object that must have it.
const STEPS_PER_STRUCTURED_BYTE: usize = 200;

struct Normalizer<'a, 'b, 'c> {
    document: &'b Document<'a>,
    context: &'b mut Context<'c>,
    schema: Schema,
    children: Nodes<'a>,
    shapes_of_parts: HashMap<(Vec<Address>, Option<Kind>), Vec<ShapeId>>,
    leaves: HashMap<String, ShapeId>,
    /// For each node that has a `oneOf`.
    branches: Vec<Vec<Branch<'a>>>,
}

impl Schema {
    /// A tool's arguments are always an object, and hold only the listed names unless the schema says otherwise.
    pub fn read(source: &Value, origin: Origin, context: &mut Context) -> Result<Self, PromptError> {
        context.budget.admit(&origin.to_string(), source.to_string().len())?;
        let document = Document::new(source, origin);
        let mut normalizer = Normalizer {
            document: &document,
            context,
            schema: Schema { nodes: vec![vec![ANY], Vec::new()], shapes: vec![Shape::Any] },
            children: Nodes::new(source),
            shapes_of_parts: HashMap::new(),
            leaves: HashMap::new(),
            branches: Vec::new(),
        };
        while let Some(sources) = normalizer.children.sources.get(normalizer.schema.nodes.len()).cloned() {
            let is_arguments = origin.tool.is_some() && normalizer.schema.nodes.len() == ROOT;
            let shapes = normalizer.read_node(&sources, is_arguments)?;
            normalizer.schema.nodes.push(shapes);
        }
        let Normalizer { mut schema, branches, .. } = normalizer;
        schema.prune(&mut context.budget)?;
        if !schema.is_possible(ROOT) {
            return Err(invalid(match origin.tool {
                Some(_) => format!("{origin} allows no object, but a tool's arguments are always an object"),
                None => format!(
                    "{origin} allows no value: limits such as `minimum` and `maximum` contradict each other, or a \
                     `$ref` recurses with no way to end"
                ),
            }));
        }
        for owner in overlapping(&schema, &branches) {
            document.leave_out(owner, "oneOf", context)?;
        }
        Ok(schema)
    }
}

impl<'a> Normalizer<'a, '_, '_> {
    fn read_node(&mut self, sources: &[&'a Value], is_arguments: bool) -> Result<Vec<ShapeId>, PromptError> {
        let mut found = Vec::new();
        for Alternative { parts, branches, is_null } in expand(sources, self.document, self.context)? {
            let only = match (is_null, is_arguments) {
                (true, true) => continue,
                (true, false) => Some(Kind::Null),
                (false, true) => Some(Kind::Object),
                (false, false) => None,
            };
            let key = (addresses(&parts), only);
            let shapes = match self.shapes_of_parts.get(&key) {
                Some(shapes) => shapes.clone(),
                None => self.read_shapes(&parts, only)?,
            };
            self.shapes_of_parts.insert(key, shapes.clone());
            found.push(Branch { taken: branches, shapes });
        }
        let mut seen = HashSet::new();
        let shapes = found.iter().flat_map(|branch| &branch.shapes).copied().filter(|&id| seen.insert(id)).collect();
        found.retain(|branch| !branch.taken.is_empty() && !branch.shapes.is_empty());
        self.branches.push(found);
        Ok(if seen.contains(&ANY) { vec![ANY] } else { shapes })
    }

    /// One shape for each kind of value that fits all of `parts`. Only a tool's arguments are `only` an object.
    fn read_shapes(&mut self, parts: &[&'a Value], only: Option<Kind>) -> Result<Vec<ShapeId>, PromptError> {
        if parts.is_empty() && only.is_none() {
            return Ok(vec![ANY]);
        }
        self.context.budget.spend(parts.iter().map(|part| weight(part)).sum())?;
        let types = Types::read(parts, self.document, self.context)?;
        let mut shapes = Vec::new();
        for kind in Kind::ALL.into_iter().filter(|&kind| types.allows(kind) && only.is_none_or(|only| only == kind)) {
            let mut is_exact = true;
            for &part in parts {
                for keyword in unenforceable(part, kind) {
                    self.document.leave_out(part, keyword, self.context)?;
                    is_exact &= !matches!(keyword, "if" | "dependencies" | "dependentRequired" | "dependentSchemas");
                }
            }
            // A condition may call for a name that is not listed.
            let closes = only == Some(Kind::Object) && is_exact;
            shapes.extend(self.read_shape(parts, &types, kind, closes)?);
        }
        Ok(shapes)
    }

    fn read_shape(
        &mut self,
        parts: &[&'a Value],
        types: &Types,
        kind: Kind,
        closes: bool,
    ) -> Result<Option<ShapeId>, PromptError> {
        let mut structure = None;
        if matches!(kind, Kind::Array | Kind::Object) {
            let shape = match kind {
                Kind::Array => arrays::read(parts, self.document, self.context, &mut self.children)?,
                _ => objects::read(parts, closes, self.document, self.context, &mut self.children)?,
            };
            let Some(shape) = shape else { return Ok(None) };
            structure = Some(self.add(shape));
            if !types.has_constants() {
                return Ok(structure);
            }
        }
        let Some(mut leaf) = scalars::leaf(parts, types, kind, self.document, self.context)? else { return Ok(None) };
        let is_structural = |keyword| !matches!(keyword, "type" | "enum" | "const");
        leaf.structure = structure.filter(|_| parts.iter().any(|part| effective(part).any(is_structural)));
        let text = leaf.to_json().to_string();
        self.context.budget.spend_bytes(text.len())?;
        if leaf.structure.is_some() {
            self.context.budget.spend(text.len() * STEPS_PER_STRUCTURED_BYTE)?;
        }
        let id = self.leaves.get(&text).copied().unwrap_or_else(|| self.add(Shape::Leaf(leaf)));
        self.leaves.insert(text, id);
        Ok(Some(id))
    }

    fn add(&mut self, shape: Shape) -> ShapeId {
        self.schema.shapes.push(shape);
        self.schema.shapes.len() - 1
    }
}
