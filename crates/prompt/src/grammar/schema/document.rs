//! A schema as the client sent it: where each part stands, and what each `$ref` points to.

use std::{borrow::Cow, collections::HashMap};

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{
    context::{Context, Origin},
    keywords::get,
};
use crate::{
    PromptError,
    grammar::{refusal::invalid, unenforced::shortened},
};

/// A longer pointer loses its start.
const MAX_POINTER_BYTES: usize = 200;

/// Tells a part of the document from an equal one elsewhere in it.
pub(super) type Address = *const Value;

pub(super) struct Document<'a> {
    root: &'a Value,
    pub origin: Origin<'a>,
    places: HashMap<Address, Place<'a>>,
    /// By the last segment of their `$id`, which a relative and an absolute reference have in common.
    resources: HashMap<&'a str, Vec<(&'a str, &'a Value)>>,
    anchors: HashMap<(Address, String), &'a Value>,
}

struct Place<'a> {
    parent: Option<&'a Value>,
    key: Cow<'a, str>,
    /// The nearest schema that has an `$id`, where a reference's fragment starts.
    resource: &'a Value,
}

pub(super) enum Target<'a> {
    Local(&'a Value),
    /// Another document, which is never fetched.
    Remote,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value, origin: Origin<'a>) -> Self {
        let mut document =
            Self { root, origin, places: HashMap::new(), resources: HashMap::new(), anchors: HashMap::new() };
        let mut unvisited = vec![(root, Place { parent: None, key: "".into(), resource: root })];
        while let Some((value, mut place)) = unvisited.pop() {
            let id = value["$id"].as_str().or(value["id"].as_str()).unwrap_or_default();
            let (uri, fragment) = id.split_once('#').unwrap_or((id, ""));
            if !uri.is_empty() {
                place.resource = value;
                document.resources.entry(last_segment(uri)).or_default().push((uri, value));
            }
            for anchor in [Some(fragment), value["$anchor"].as_str(), value["$dynamicAnchor"].as_str()] {
                let anchor = anchor.filter(|anchor| !anchor.is_empty());
                document.anchors.extend(anchor.map(|anchor| ((place.resource as Address, anchor.into()), value)));
            }
            let inside = |key| Place { parent: Some(value), key, resource: place.resource };
            let members = value.as_object().into_iter().flatten().map(|(key, member)| (member, inside(key.into())));
            let items = value.as_array().into_iter().flatten().enumerate();
            unvisited.extend(members.chain(items.map(|(index, item)| (item, inside(index.to_string().into())))));
            document.places.insert(value, place);
        }
        document
    }

    /// Follows the `$ref` of `schema`.
    pub fn resolve(&self, schema: &'a Value, context: &mut Context) -> Result<Target<'a>, PromptError> {
        let reference = schema["$ref"].as_str().ok_or_else(|| self.malformed(schema, "$ref", "a string"))?;
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let named = self.resources.get(last_segment(uri)).map_or(&[][..], Vec::as_slice);
        context.budget.spend_bytes(reference.len() * (1 + named.len()))?;
        let resource = match named.iter().find(|(id, _)| id.ends_with(uri) || uri.ends_with(id)) {
            _ if uri.is_empty() => self.places[&(schema as Address)].resource,
            Some((_, resource)) => resource,
            None => return Ok(Target::Remote),
        };
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let anchored = |resource: &Value| self.anchors.get(&(resource as Address, fragment.to_string())).copied();
        let find = |resource: &'a Value| resource.pointer(&fragment).or_else(|| anchored(resource));
        // Schemas that were pasted together keep their `$id`s, yet refer to the definitions at the top.
        let target = find(resource).or_else(|| find(self.root).filter(|_| uri.is_empty()));
        let missing =
            || invalid(format!("{} refers to {:?}, which it does not hold", self.origin, shortened(reference)));
        target.map(Target::Local).ok_or_else(missing)
    }

    pub fn is_arguments(&self, schema: &Value) -> bool {
        self.origin.tool.is_some() && std::ptr::eq(schema, self.root)
    }

    /// The value of a keyword such as `minItems`.
    pub fn count(&self, schema: &Value, keyword: &str) -> Result<Option<u64>, PromptError> {
        let count = |value: &Value| {
            let number = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
            number
                .map(|number| number as u64)
                .ok_or_else(|| self.malformed(schema, keyword, "a whole number, 0 or more"))
        };
        get(schema, keyword).map(count).transpose()
    }

    /// The greatest of the schemas' `min` keywords, and the least of their `max`.
    pub fn range(&self, schemas: &[&Value], min: &str, max: &str) -> Result<(u64, Option<u64>), PromptError> {
        let counts = |keyword| schemas.iter().map(|schema| self.count(schema, keyword)).collect::<Result<Vec<_>, _>>();
        Ok((counts(min)?.into_iter().flatten().max().unwrap_or(0), counts(max)?.into_iter().flatten().min()))
    }

    pub fn leave_out(&self, schema: &Value, keyword: &str, context: &mut Context) -> Result<(), PromptError> {
        context.leave_out(self.origin, &format!("{}/{keyword}", self.pointer(schema)))
    }

    pub fn malformed(&self, schema: &Value, keyword: &str, expected: &str) -> PromptError {
        invalid(format!("in {}, `{keyword}` at #{} must be {expected}", self.origin, self.pointer(schema)))
    }

    pub fn pointer(&self, value: &Value) -> String {
        let mut pointer = String::new();
        let mut value: Address = value;
        while let Some(Place { parent: Some(parent), key, .. }) = self.places.get(&value) {
            if pointer.len() > MAX_POINTER_BYTES {
                return format!("/...{pointer}");
            }
            pointer = format!("/{}{pointer}", shortened(key).replace('~', "~0").replace('/', "~1"));
            value = *parent;
        }
        pointer
    }
}

fn last_segment(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}
