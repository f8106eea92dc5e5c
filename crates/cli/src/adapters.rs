//! `--lora NAME=DIR`.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::Result;
use tailrace_models::Adapter;
use tailrace_types::AdapterId;

use crate::hub::expand_home;

/// Its clones share the adapter once it is open, so a model that is loaded again keeps the weights that its name and
/// its cached prefixes stand for.
#[derive(Clone)]
pub struct NamedAdapter {
    pub name: String,
    folder: PathBuf,
    opened: Arc<OnceLock<Arc<Adapter>>>,
}

impl NamedAdapter {
    /// A folder alone gives its own name.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let own_name = || (text.trim_end_matches('/').rsplit('/').next().unwrap_or(text), text);
        let (name, folder) = text.split_once('=').unwrap_or_else(own_name);
        if name.trim_matches(['.', ' ']).is_empty() || folder.is_empty() {
            return Err("it must be NAME=DIR, such as sql=./sql-adapter");
        }
        Ok(Self { name: name.trim().into(), folder: expand_home(folder), opened: Arc::default() })
    }

    fn open(&self) -> Result<&Arc<Adapter>> {
        if let Some(adapter) = self.opened.get() {
            return Ok(adapter);
        }
        let adapter = Arc::new(Adapter::open(&self.folder)?);
        Ok(self.opened.get_or_init(|| adapter))
    }
}

/// One that has not been opened belongs to a model that cannot be served. It still gets an id, so that its name is
/// answered with that model's error and not by the default model.
pub fn named_ids(adapters: &[NamedAdapter]) -> Vec<(String, AdapterId)> {
    let id = |adapter: &NamedAdapter| adapter.opened.get().map_or(AdapterId([0; 32]), |opened| opened.id());
    adapters.iter().map(|adapter| (adapter.name.clone(), id(adapter))).collect()
}

pub fn open_all(adapters: &[NamedAdapter]) -> Result<Vec<Arc<Adapter>>> {
    adapters.iter().map(|adapter| adapter.open().cloned()).collect()
}
