//! Reads the files that settings name.

use std::path::Path;

use anyhow::{Context, Result};

/// As UTF-8, or as its byte-order mark says.
pub fn read_text(file: &Path) -> Result<String> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
