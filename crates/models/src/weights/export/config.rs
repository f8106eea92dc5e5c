//! The `config.json` of a quantised copy.

use std::path::Path;

use anyhow::{Context, Result};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::Entry;
use crate::weights::scheme::QuantScheme;

const USUAL_GROUP: usize = 64;
/// Stands in a string for the bare `Infinity` that Python writes, which a JSON value cannot hold.
const MARK: &str = "a bare ";

/// The source's, with MLX's description of the quantisation in place of any other.
pub(super) fn quantized(file: &Path, bits: usize, entries: &[Entry]) -> Result<String> {
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text =
        Regex::new(r"([:,\[]\s*)(-?Infinity)(\s*[,\]}])")?.replace_all(&text, format!("${{1}}\"{MARK}${{2}}\"${{3}}"));
    let mut config: Map<String, Value> = json5::from_str(&text)?;
    let scheme = |group: usize| json!({ "group_size": group, "bits": bits, "mode": "affine" });
    let mut quantization = scheme(USUAL_GROUP);
    for entry in entries {
        if let Entry::Matrix { module, rows, .. } = entry
            && let QuantScheme::Affine { group, .. } = rows[0].scheme
            && group != USUAL_GROUP
        {
            quantization[module] = scheme(group);
        }
    }
    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        text.shift_remove("quantization_config");
    }
    config.shift_remove("compression_config");
    config.insert("quantization".into(), quantization.clone());
    config.insert("quantization_config".into(), quantization);
    let text = format!("{:#}\n", Value::Object(config));
    Ok(Regex::new(&format!("\"{MARK}(-?Infinity)\""))?.replace_all(&text, "$1").into())
}
