//! `tailrace list`.

use std::io::Write;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;

use crate::hub;

#[derive(Args)]
pub struct List {
    /// Print one JSON object for each model
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Result<()> {
        let models = hub::downloaded()?;
        let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0).max("MODEL".len());
        let mut lines = Vec::new();
        if !self.json {
            lines.push(format!("{:width$}  {:>10}  {:10}  TYPE", "MODEL", "SIZE", "DOWNLOADED"));
        }
        for hub::Downloaded { name, bytes, modified, kind, is_complete, path } in models {
            let time = humantime::format_rfc3339_seconds(modified).to_string();
            lines.push(if self.json {
                let path = path.to_string_lossy();
                json!({ "name": name, "bytes": bytes, "downloaded": time, "type": kind, "complete": is_complete, "path": path })
                    .to_string()
            } else {
                let size = ByteSize(bytes).to_string();
                let kind = kind.as_deref().unwrap_or("-").escape_debug();
                let note = if is_complete { "" } else { " (no whole set of safetensors or GGUF weights)" };
                format!("{name:width$}  {size:>10}  {time:.10}  {kind}{note}")
            });
        }
        // A reader that stops early, as `head` does, is no failure.
        let _ = lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"));
        Ok(())
    }
}
