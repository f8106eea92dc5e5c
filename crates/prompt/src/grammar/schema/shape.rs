//! A schema with its combinations multiplied out.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::keywords::Kind;
use crate::{PromptError, grammar::budget::Budget};

pub type NodeId = usize;
pub type ShapeId = usize;

/// The nodes that allow every value, and none. `ANY` is also the id of `Shape::Any`.
pub const ANY: NodeId = 0;
pub const NEVER: NodeId = 1;
/// The node of the whole value.
pub const ROOT: NodeId = 2;

pub struct Schema {
    /// Each lists the shapes that a value may have.
    pub(super) nodes: Vec<Vec<ShapeId>>,
    pub(super) shapes: Vec<Shape>,
}

pub enum Shape {
    Any,
    Leaf(Leaf),
    Array(Array),
    Object(Object),
}

/// A scalar, or a list of constants of one kind.
pub struct Leaf {
    pub(super) kind: Kind,
    /// By their JSON text.
    pub(super) constants: Option<BTreeMap<String, Value>>,
    /// Keywords that the value must also meet, with its `type`. Empty if there are only constants.
    pub(super) limits: Map<String, Value>,
    /// A shape that constant arrays or objects must also have.
    pub(super) structure: Option<ShapeId>,
    /// What compiling its patterns costs.
    pub(super) steps: usize,
}

pub struct Array {
    pub prefix: Vec<NodeId>,
    pub rest: NodeId,
    pub min: u64,
    pub max: Option<u64>,
}

pub struct Object {
    /// Every name that is listed or required.
    pub properties: Vec<Property>,
    pub patterns: Vec<(String, NodeId)>,
    pub others: NodeId,
    /// Whether the schema itself bars every other name, and not only the rule for a tool's arguments.
    pub(super) is_sealed: bool,
    /// Zero and `None` unless they say more than `properties` does.
    pub min: u64,
    pub max: Option<u64>,
    /// What compiling its patterns costs.
    pub(super) steps: usize,
}

pub struct Property {
    pub name: String,
    pub node: NodeId,
    pub required: bool,
}

impl Object {
    /// The most optional properties with no required one between them.
    pub fn optional_run(&self) -> usize {
        self.properties.split(|property| property.required).map(<[_]>::len).max().unwrap_or(0)
    }
}

impl Shape {
    pub(super) fn kind(&self) -> Option<Kind> {
        match self {
            Self::Any => None,
            Self::Leaf(leaf) => Some(leaf.kind),
            Self::Array(_) => Some(Kind::Array),
            Self::Object(_) => Some(Kind::Object),
        }
    }

    /// Its values, if it allows only certain strings.
    pub fn words(&self) -> Option<Vec<&str>> {
        let Self::Leaf(Leaf { constants: Some(constants), limits, .. }) = self else { return None };
        constants.values().map(|constant| constant.as_str().filter(|_| limits.is_empty())).collect()
    }

    pub fn is_any_string(&self) -> bool {
        matches!(self, Self::Leaf(Leaf { kind: Kind::String, constants: None, limits, .. }) if limits.len() == 1)
    }

    pub fn is_constant_collection(&self) -> bool {
        matches!(self, Self::Leaf(Leaf { kind: Kind::Array | Kind::Object, .. }))
    }

    /// The nodes that every value of this shape holds a value of.
    fn needs(&self) -> Vec<NodeId> {
        match self {
            Self::Any | Self::Leaf(_) => Vec::new(),
            Self::Array(array) => array.prefix.iter().chain([&array.rest]).take(array.min as usize).copied().collect(),
            Self::Object(object) => {
                object.properties.iter().filter(|property| property.required).map(|property| property.node).collect()
            }
        }
    }
}

impl Schema {
    pub fn alternatives(&self, node: NodeId) -> impl Iterator<Item = &Shape> {
        self.nodes[node].iter().map(|&shape| &self.shapes[shape])
    }

    /// The values of a node that allows only certain strings.
    pub fn words(&self, node: NodeId) -> Option<Vec<&str>> {
        self.alternatives(node).map(Shape::words).collect::<Option<Vec<_>>>().map(|lists| lists.concat())
    }

    pub fn is_any_string(&self, node: NodeId) -> bool {
        self.alternatives(node).any(Shape::is_any_string)
    }

    /// `value` is null or a boolean, which no keyword limits but a list of constants.
    pub fn takes_constant(&self, node: NodeId, value: &Value) -> bool {
        self.alternatives(node).any(|shape| match shape {
            Shape::Leaf(Leaf { constants: Some(constants), .. }) => constants.contains_key(&value.to_string()),
            _ => shape.kind().is_none_or(|kind| kind == Kind::of(value)),
        })
    }

    /// Drops the shapes that no finite value has. A model that entered one could never finish.
    pub(super) fn prune(&mut self, budget: &mut Budget) -> Result<(), PromptError> {
        let mut owners = vec![Vec::new(); self.shapes.len()];
        for (node, shapes) in self.nodes.iter().enumerate() {
            shapes.iter().for_each(|&shape| owners[shape].push(node));
        }
        let mut waiting = vec![Vec::new(); self.nodes.len()];
        let mut missing = Vec::new();
        for (shape, needs) in self.shapes.iter().map(Shape::needs).enumerate() {
            budget.spend(1 + needs.len())?;
            needs.iter().for_each(|&node| waiting[node].push(shape));
            missing.push(needs.len());
        }
        let mut possible: Vec<_> = (0..missing.len()).filter(|&shape| missing[shape] == 0).collect();
        while let Some(shape) = possible.pop() {
            for waiter in owners[shape].iter().flat_map(|&node| std::mem::take(&mut waiting[node])) {
                missing[waiter] -= 1;
                possible.extend((missing[waiter] == 0).then_some(waiter));
            }
        }
        self.nodes.iter_mut().for_each(|shapes| shapes.retain(|&shape| missing[shape] == 0));
        Ok(())
    }

    pub fn is_possible(&self, node: NodeId) -> bool {
        !self.nodes[node].is_empty()
    }
}
