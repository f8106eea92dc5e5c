//! `tailrace rm`.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;

use crate::hub::Removal;

#[derive(Args)]
pub struct Rm {
    /// owner/name for all of a model, owner/name@revision for one revision, or owner/name:Q4_K_M for one GGUF model
    #[arg(value_name = "MODEL", required = true)]
    names: Vec<String>,
}

impl Rm {
    pub fn run(self) -> Result<()> {
        let failure = |name: &str| format!("cannot remove {name}");
        // A mistake in one name removes none of them.
        for name in &self.names {
            Removal::find(name).with_context(|| failure(name))?;
        }
        for name in &self.names {
            let freed = Removal::find(name).and_then(Removal::run).with_context(|| failure(name))?;
            println!("removed {name}, which freed {}", ByteSize(freed));
        }
        Ok(())
    }
}
