//! Rewrites a JSON schema into the part of the language that llguidance enforces exactly and compiles in bounded time.
//!
//! Each position in a value gets a node, which lists the shapes that are allowed there. `$ref`, `allOf`, `anyOf` and
//! `oneOf` are multiplied out on the way, and a keyword that no shape can hold is reported.

mod alternatives;
mod arrays;
mod context;
mod counts;
mod disjoint;
mod document;
mod keywords;
mod nodes;
mod normalizer;
mod objects;
mod output;
mod patterns;
mod scalars;
mod shape;
mod types;

pub(super) use context::{Context, Origin};
pub(super) use shape::{ANY, Array, NodeId, Object, Property, ROOT, Schema, Shape};
