//! Reads `type`, `enum` and `const`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    context::Context,
    document::Document,
    keywords::{Kind, get},
};
use crate::PromptError;

/// llguidance holds numbers as doubles, whose integers are exact below this.
pub(super) const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

/// The types and constants that some schemas all allow.
pub(super) struct Types {
    kinds: Vec<Kind>,
    pub is_integer: bool,
    constants: Option<BTreeMap<String, Value>>,
}

impl Types {
    pub fn read(parts: &[&Value], document: &Document, context: &mut Context) -> Result<Self, PromptError> {
        let mut types = Self { kinds: Kind::ALL.to_vec(), is_integer: false, constants: None };
        for part in parts {
            if let Some(names) = type_names(part, document)? {
                let has = |wanted: &str| names.iter().any(|name| name == wanted);
                types.is_integer |= !has("number");
                types.kinds.retain(|&kind| match kind {
                    Kind::Null => has("null") || part["nullable"] == true,
                    Kind::Number => has("number") || has("integer"),
                    _ => has(kind.name()),
                });
            }
            let malformed = || document.malformed(part, "enum", "a list");
            let listed = get(part, "enum").map(|list| list.as_array().ok_or_else(malformed)).transpose()?;
            for (keyword, values) in
                [("enum", listed.map(Vec::as_slice)), ("const", get(part, "const").map(std::slice::from_ref))]
            {
                let Some(values) = values else { continue };
                if values.iter().filter_map(Value::as_f64).any(|number| number.abs() >= LARGEST_EXACT) {
                    document.leave_out(part, keyword, context)?;
                    continue;
                }
                let mut constants: BTreeMap<_, _> =
                    values.iter().map(|value| (canonical(value), value.clone())).collect();
                context.budget.spend_bytes(constants.keys().map(String::len).sum())?;
                constants.retain(|text, _| types.constants.as_ref().is_none_or(|earlier| earlier.contains_key(text)));
                types.constants = Some(constants);
            }
        }
        Ok(types)
    }

    pub fn has_constants(&self) -> bool {
        self.constants.is_some()
    }

    pub fn allows(&self, kind: Kind) -> bool {
        self.kinds.contains(&kind) && (!self.has_constants() || self.constants_of(kind).next().is_some())
    }

    pub fn constants_of(&self, kind: Kind) -> impl Iterator<Item = (&String, &Value)> {
        let is_fraction = |value: &Value| value.as_f64().is_some_and(|number| number.fract() != 0.0);
        let fits = move |value: &Value| Kind::of(value) == kind && !(self.is_integer && is_fraction(value));
        self.constants.iter().flatten().filter(move |(_, value)| fits(value))
    }
}

fn type_names<'a>(part: &'a Value, document: &Document) -> Result<Option<&'a [Value]>, PromptError> {
    let Some(names) = get(part, "type") else { return Ok(None) };
    let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
    if names.iter().all(|name| name == "integer" || Kind::ALL.iter().any(|kind| name == kind.name())) {
        Ok(Some(names))
    } else if document.is_arguments(part) {
        // Arguments are an object anyway, and some clients call that `dict` or `OBJECT`.
        Ok(None)
    } else {
        Err(document.malformed(part, "type", "null, boolean, integer, number, string, array or object"))
    }
}

/// The same text for values that are equal, such as 1 and 1.0.
fn canonical(value: &Value) -> String {
    let mut value = value.as_f64().map_or_else(|| value.clone(), Value::from);
    value.sort_all_objects();
    value.to_string()
}
