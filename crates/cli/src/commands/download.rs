//! `tailrace download`.

use anyhow::Result;
use clap::Args;

use crate::{
    hub,
    settings::{LogArgs, path},
};

#[derive(Args)]
pub struct Download {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", value_parser = path)]
    config: Option<std::path::PathBuf>,
    /// A Hugging Face id, optionally with @revision or a GGUF tag like :Q4_K_M, or its URL
    #[arg(long, short)]
    model: String,
    #[command(flatten)]
    logging: LogArgs,
}

impl Download {
    pub fn run(self) -> Result<()> {
        self.logging.start();
        println!("{}", hub::update(&self.model)?.display());
        Ok(())
    }
}
