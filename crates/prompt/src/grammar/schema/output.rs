//! Writes shapes back as a JSON schema, in which each is a definition and none is combined with another.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::shape::{ANY, Leaf, NodeId, Schema, Shape, ShapeId};
use crate::{
    PromptError,
    grammar::{budget::Budget, compiler::check_open},
};

/// One space, or one indented line break. With more, a model can pad for ever.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,32}";
/// What llguidance's set-up costs, for one schema and for each scalar whose limits it intersects.
const STEPS_PER_SCHEMA: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Definition {
    Node(NodeId),
    Shape(ShapeId),
}

struct Output<'a> {
    schema: &'a Schema,
    named: HashSet<Definition>,
    unwritten: Vec<Definition>,
}

impl Schema {
    /// The values of `node`, as an expression in a Lark rule.
    pub fn to_lark(&self, node: NodeId, budget: &mut Budget) -> Result<String, PromptError> {
        let mut output = Output::new(self);
        let root = output.refer(node);
        output.finish(&root, budget)
    }

    /// The same for those of the node's leaves that are `wanted`, if there are any.
    pub fn leaves_to_lark(
        &self,
        node: NodeId,
        wanted: impl Fn(&Shape) -> bool,
        budget: &mut Budget,
    ) -> Result<Option<String>, PromptError> {
        let mut output = Output::new(self);
        let leaves = self.alternatives(node).filter(|shape| matches!(shape, Shape::Leaf(_)) && wanted(shape));
        let options = leaves.map(|leaf| output.shape(leaf, budget)).collect::<Result<Vec<_>, _>>()?;
        (!options.is_empty()).then(|| output.finish(&json!({"anyOf": options}), budget)).transpose()
    }
}

impl Definition {
    fn name(self) -> String {
        match self {
            Self::Node(node) => format!("n{node}"),
            Self::Shape(shape) => format!("s{shape}"),
        }
    }

    fn reference(self) -> String {
        format!("#/$defs/{}", self.name())
    }
}

impl Leaf {
    pub(super) fn to_json(&self) -> Value {
        let mut json = self.limits.clone();
        json.extend(self.constants.as_ref().map(|all| ("enum".into(), all.values().cloned().collect())));
        json.extend(self.structure.map(|shape| ("$ref".into(), Definition::Shape(shape).reference().into())));
        json.into()
    }
}

impl<'a> Output<'a> {
    fn new(schema: &'a Schema) -> Self {
        Self { schema, named: HashSet::new(), unwritten: Vec::new() }
    }

    /// `root` with the definitions that it needs.
    fn finish(mut self, root: &Value, budget: &mut Budget) -> Result<String, PromptError> {
        budget.spend(STEPS_PER_SCHEMA)?;
        let mut definitions = Map::new();
        while let Some(definition) = self.unwritten.pop() {
            let json = match definition {
                Definition::Node(node) => self.node(node, budget)?,
                Definition::Shape(shape) => self.shape(&self.schema.shapes[shape], budget)?,
            };
            budget.spend_bytes(json.to_string().len())?;
            definitions.insert(definition.name(), json);
        }
        let options = json!({"whitespace_pattern": WHITESPACE});
        Ok(format!("%json {}", json!({"allOf": [root], "$defs": definitions, "x-guidance": options})))
    }

    fn refer(&mut self, node: NodeId) -> Value {
        match self.schema.nodes[node][..] {
            [] => false.into(),
            [ANY] => true.into(),
            [shape] => self.define(Definition::Shape(shape)),
            _ => self.define(Definition::Node(node)),
        }
    }

    fn define(&mut self, definition: Definition) -> Value {
        self.unwritten.extend(self.named.insert(definition).then_some(definition));
        json!({"$ref": definition.reference()})
    }

    /// Scalars are written in place, where llguidance joins them into one token.
    fn node(&mut self, node: NodeId, budget: &mut Budget) -> Result<Value, PromptError> {
        let schema = self.schema;
        let open = |shape: &Shape| match shape {
            Shape::Object(object) => 1 + object.optional_run(),
            Shape::Array(_) => 1,
            _ => 0,
        };
        check_open(schema.alternatives(node).map(open).sum())?;
        let option = |&id: &ShapeId| match &schema.shapes[id] {
            leaf @ Shape::Leaf(_) => self.shape(leaf, budget),
            _ => Ok(self.define(Definition::Shape(id))),
        };
        Ok(json!({"anyOf": schema.nodes[node].iter().map(option).collect::<Result<Vec<_>, _>>()?}))
    }

    fn shape(&mut self, shape: &Shape, budget: &mut Budget) -> Result<Value, PromptError> {
        let mut json = match shape {
            Shape::Any => json!({}),
            Shape::Leaf(leaf) => {
                budget.spend(leaf.steps + if leaf.limits.len() > 2 { STEPS_PER_SCHEMA } else { 0 })?;
                leaf.structure.map(|shape| self.define(Definition::Shape(shape)));
                return Ok(leaf.to_json());
            }
            Shape::Array(array) => json!({
                "type": "array",
                "prefixItems": array.prefix.iter().map(|&node| self.refer(node)).collect::<Value>(),
                "items": self.refer(array.rest),
                "minItems": array.min,
                "maxItems": array.max,
            }),
            Shape::Object(object) => {
                check_open(object.optional_run())?;
                // llguidance hashes each tail of the list of properties.
                budget.spend(object.steps + object.properties.len().pow(2) / 100)?;
                let required = object.properties.iter().filter(|property| property.required);
                let mut member = |name: &String, node| (name.clone(), self.refer(node));
                json!({
                    "type": "object",
                    "properties": object.properties.iter().map(|one| member(&one.name, one.node)).collect::<Value>(),
                    "patternProperties": object.patterns.iter().map(|(name, node)| member(name, *node)).collect::<Value>(),
                    "additionalProperties": self.refer(object.others),
                    "required": required.map(|property| property.name.as_str()).collect::<Value>(),
                    "minProperties": object.min,
                    "maxProperties": object.max,
                })
            }
        };
        json.as_object_mut().into_iter().for_each(|keywords| keywords.retain(|_, value| !value.is_null()));
        Ok(json)
    }
}
