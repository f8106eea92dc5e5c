//! Proves that no value fits two branches of a `oneOf`, which then means the same as `anyOf`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::shape::{ANY, NEVER, NodeId, Object, Schema, Shape, ShapeId};

/// How far into objects a discriminator is looked for.
const MAX_DEPTH: usize = 6;
/// For one schema. A proof that needs more fails.
const MAX_COMPARISONS: usize = 3_000_000;

/// The shapes of one way through a node's `oneOf`s.
pub(super) struct Branch<'a> {
    /// Each schema with a `oneOf`, and the index taken there.
    pub taken: Vec<(&'a Value, usize)>,
    pub shapes: Vec<ShapeId>,
}

/// The schemas whose `oneOf` may have a value that fits two branches.
pub(super) fn overlapping<'a>(schema: &Schema, nodes: &[Vec<Branch<'a>>]) -> Vec<&'a Value> {
    let mut prover = Prover { schema, comparisons: MAX_COMPARISONS };
    let mut owners = Vec::new();
    for branches in nodes {
        let mut by_owner: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for branch in branches {
            for &(owner, index) in &branch.taken {
                by_owner.entry(owner as *const Value).or_insert((owner, Vec::new())).1.push((index, &branch.shapes));
            }
        }
        for (owner, taken) in by_owner.into_values() {
            let mut pairs =
                taken.iter().enumerate().flat_map(|(at, one)| taken[..at].iter().map(move |other| (one, other)));
            if !pairs
                .all(|((i, one), (j, other))| if i == j { prover.spend(1) } else { prover.all_disjoint(one, other, 0) })
            {
                owners.push(owner);
            }
        }
    }
    owners
}

struct Prover<'a> {
    schema: &'a Schema,
    comparisons: usize,
}

impl Prover<'_> {
    fn spend(&mut self, comparisons: usize) -> bool {
        self.comparisons = self.comparisons.saturating_sub(comparisons);
        self.comparisons > 0
    }

    fn all_disjoint(&mut self, some: &[ShapeId], others: &[ShapeId], depth: usize) -> bool {
        let shapes = &self.schema.shapes;
        some.iter().all(|&one| others.iter().all(|&other| self.are_disjoint(&shapes[one], &shapes[other], depth)))
    }

    fn are_disjoint(&mut self, one: &Shape, other: &Shape, depth: usize) -> bool {
        match (one, other) {
            _ if depth > MAX_DEPTH || !self.spend(1) => false,
            (Shape::Any, _) | (_, Shape::Any) => false,
            _ if one.kind() != other.kind() => true,
            (Shape::Leaf(one), Shape::Leaf(other)) => match (&one.constants, &other.constants) {
                (Some(some), Some(others)) => {
                    self.spend(some.len() - 1) && some.keys().all(|text| !others.contains_key(text))
                }
                _ => false,
            },
            (Shape::Object(one), Shape::Object(other)) => {
                self.discriminates(one, other, depth) || self.discriminates(other, one, depth)
            }
            _ => false,
        }
    }

    /// Whether `one` requires a property with a value that `other` does not allow there.
    fn discriminates(&mut self, one: &Object, other: &Object, depth: usize) -> bool {
        let nodes = &self.schema.nodes;
        self.spend(one.properties.len() / 8)
            && one.properties.iter().filter(|property| property.required).any(|property| {
                self.spend(other.properties.len() / 8)
                    && self.all_disjoint(&nodes[property.node], &nodes[member(other, &property.name)], depth + 1)
            })
    }
}

/// A node that allows at least what `object` allows under this name.
fn member(object: &Object, name: &str) -> NodeId {
    let listed = object.properties.iter().find(|property| property.name == name);
    listed.map_or(if object.is_sealed { NEVER } else { ANY }, |property| property.node)
}
