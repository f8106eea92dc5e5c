//! LoRA adapters, as PEFT and mlx-lm save them.

mod attach;
mod config;
mod experts;
mod module;
mod place;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use config::AdapterConfig;
use experts::ExpertModule;
pub use experts::ExpertShape;
use module::Module;
use place::ExpertPlace;
use tailrace_types::AdapterId;

use super::{Checkpoint, digest::digest};

const CONFIG: &str = "adapter_config.json";

/// An adapter's folder. Its weights stay open, so a model that is loaded again gets the very same ones, or an error.
#[derive(Debug)]
pub struct Adapter {
    folder: PathBuf,
    id: AdapterId,
    modules: Vec<Module>,
    experts: Vec<ExpertModule>,
}

impl Adapter {
    /// Refuses whatever it can tell is unsupported without the base model.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| failure(folder))
    }

    /// It depends on the weights and their scales, and not on where they are.
    pub fn id(&self) -> AdapterId {
        self.id
    }

    fn read(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "it is not a folder; give the one that holds {CONFIG}");
        let config = AdapterConfig::read(&folder.join(CONFIG))?;
        let name = config.weights_file();
        ensure!(
            folder.join(name).exists() || !folder.join("adapter_model.bin").exists(),
            "PyTorch's adapter_model.bin cannot be read; load it with PEFT and save it again, which writes {name}"
        );
        let tensors = Checkpoint::tensors_in(&folder.join(name)).with_context(|| format!("cannot load {name}"))?;
        let mut hasher = blake3::Hasher::new();
        let mut by_module = BTreeMap::<_, Vec<_>>::new();
        for tensor in tensors.into_values() {
            hasher.update(digest(&tensor)?.as_bytes());
            let (module, role) = config.role(&tensor.name)?;
            by_module.entry(module).or_default().push((role, tensor));
        }
        let mut modules = Vec::new();
        let mut experts = Vec::new();
        for (name, tensors) in by_module {
            match ExpertPlace::of(&name) {
                Some(place) => ExpertModule::add(&mut experts, name, place, tensors, &config)?,
                None => modules.push(Module::new(name, tensors, &config)?),
            }
        }
        let scales = modules.iter().filter_map(|module| Some(module.factors.as_ref()?.scale));
        let scales: Vec<f32> = scales.chain(experts.iter().flat_map(ExpertModule::scales)).collect();
        ensure!(!scales.is_empty(), "{name} holds no LoRA weights");
        hasher.update(bytemuck::cast_slice(&scales));
        Ok(Self { folder: folder.into(), id: AdapterId(hasher.finalize().into()), modules, experts })
    }
}

impl Checkpoint {
    /// They are planned for and loaded with the model. Those with the same content are loaded once.
    pub fn with_adapters(self, mut adapters: Vec<Arc<Adapter>>) -> Self {
        adapters.sort_by_key(|adapter| adapter.id);
        adapters.dedup_by_key(|adapter| adapter.id);
        Self { adapters, ..self }
    }
}

fn failure(folder: &Path) -> String {
    format!("cannot use the LoRA adapter {}", folder.display())
}
