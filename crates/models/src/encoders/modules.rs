//! What sentence-transformers saves beside a checkpoint: the modules after the transformer, and the longest input.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use tailrace_types::EncoderTask;

use super::head::{Head, Pooling, Step};
use crate::{
    Checkpoint, Config,
    weights::{Loader, Weights},
};

const CONFIG: &str = "config.json";
const SETTINGS: &str = "config_sentence_transformers.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
/// How older files choose poolings, in the order of their results.
const POOLING_FLAGS: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::Cls),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::MeanSqrtLen),
    ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("pooling_mode_lasttoken", Pooling::LastToken),
];

pub(super) struct Modules {
    folder: PathBuf,
    /// Empty if sentence-transformers did not save the checkpoint.
    list: Vec<Module>,
    is_cross_encoder: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    /// A Python class.
    r#type: String,
}

/// The keys that are read from several files.
#[derive(Default, Deserialize)]
struct Keys {
    model_type: Option<String>,
    max_seq_length: Option<f64>,
    /// A tokenizer with no limit has 1e30.
    model_max_length: Option<f64>,
}

/// The files that `modules.json` in this folder calls for. A repository may lack some of them.
pub fn module_files(folder: &Path) -> Result<Vec<String>> {
    let modules = read_list(folder)?;
    let files = modules.iter().flat_map(|module| {
        let inside = |names: &[&str]| names.iter().map(|name| format!("{}/{name}", module.path)).collect();
        match module.kind() {
            "Transformer" => vec![SETTINGS.into(), TRANSFORMER.into()],
            "Dense" => inside(&[CONFIG, "model.safetensors"]),
            "Pooling" | "LogitScore" => inside(&[CONFIG]),
            _ => Vec::new(),
        }
    });
    Ok(files.collect())
}

impl Modules {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let folder = checkpoint.folder.clone();
        // A GGUF file takes nothing from the files beside it.
        let list = if checkpoint.is_gguf() { Vec::new() } else { read_list(&folder)? };
        let settings: Keys = if list.is_empty() { Keys::default() } else { read(&folder.join(SETTINGS))? };
        Ok(Self { folder, list, is_cross_encoder: settings.model_type.as_deref() == Some("CrossEncoder") })
    }

    pub fn task(&self) -> Option<EncoderTask> {
        let reranks = self.is_cross_encoder || self.find("LogitScore").is_some();
        (!self.list.is_empty()).then_some(if reranks { EncoderTask::Rerank } else { EncoderTask::Embed })
    }

    pub fn pools(&self) -> bool {
        self.find("Pooling").is_some()
    }

    pub fn max_tokens(&self) -> Result<Option<usize>> {
        let transformer: Keys = read(&self.folder.join(TRANSFORMER))?;
        let tokenizer: Keys = read(&self.folder.join("tokenizer_config.json"))?;
        Ok(transformer.max_seq_length.or(tokenizer.model_max_length).map(|tokens| tokens as usize))
    }

    /// The config of the first module of this kind.
    pub fn config(&self, kind: &str) -> Result<Option<Config>> {
        self.find(kind).map(|module| Config::read(&self.folder.join(&module.path).join(CONFIG))).transpose()
    }

    pub fn head(&self, loader: &Loader<'_>, hidden: usize, usual: Pooling) -> Result<Head> {
        if self.list.is_empty() {
            return Ok(Head::new(usual, Vec::new()));
        }
        let kinds: Vec<&str> = self.list.iter().map(Module::kind).collect();
        let unsupported = || {
            let kinds = kinds.join(", ");
            format!("modules.json lists {kinds}; supported: Transformer, then Pooling, then any of Dense and Normalize")
        };
        let pooling = self.config("Pooling")?.filter(|_| kinds.starts_with(&["Transformer", "Pooling"]));
        let mut head = read_pooling(&pooling.with_context(unsupported)?).context("cannot use its Pooling module")?;
        for module in &self.list[2..] {
            match module.kind() {
                "Dense" => {
                    let steps = read_dense(&self.folder.join(&module.path), loader, head.width(hidden));
                    head.steps.extend(steps.with_context(|| format!("cannot use its module {}", module.path))?);
                }
                "Normalize" => head.steps.push(Step::Normalize),
                "Dropout" => {}
                _ => bail!(unsupported()),
            }
        }
        Ok(head)
    }

    fn find(&self, kind: &str) -> Option<&Module> {
        self.list.iter().find(|module| module.kind() == kind)
    }
}

impl Module {
    fn kind(&self) -> &str {
        class_name(&self.r#type)
    }
}

/// Classes move between Python modules from one release to the next.
fn class_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// A file that is absent gives the default.
fn read<T: DeserializeOwned + Default>(file: &Path) -> Result<T> {
    match fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        text => {
            let text = text.with_context(|| format!("cannot read {}", file.display()))?;
            json5::from_str(&text).with_context(|| format!("{} is not valid", file.display()))
        }
    }
}

fn read_list(folder: &Path) -> Result<Vec<Module>> {
    let modules: Vec<Module> = read(&folder.join("modules.json"))?;
    for Module { path, .. } in &modules {
        let is_inside = Path::new(path).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "modules.json names {path:?}, which is outside the model's folder");
    }
    Ok(modules)
}

fn read_pooling(config: &Config) -> Result<Head> {
    let mut poolings = Vec::new();
    if config.has("pooling_mode") {
        poolings = config.get("pooling_mode").or_else(|_| config.get("pooling_mode").map(|mode| vec![mode]))?;
    } else {
        for (flag, pooling) in POOLING_FLAGS {
            poolings.extend(config.flag(flag)?.then_some(pooling));
        }
    }
    ensure!(!poolings.is_empty(), "it chooses no pooling mode");
    Ok(Head { poolings, includes_prompt: config.or("include_prompt", true)?, steps: Vec::new() })
}

fn read_dense(folder: &Path, outer: &Loader<'_>, inputs: usize) -> Result<[Step; 2]> {
    let checkpoint = Checkpoint::open(folder)?;
    let config = &checkpoint.config;
    ensure!(!config.flag("use_residual")?, "`use_residual` is not supported");
    let activation: fn(f32) -> f32 = match class_name(&config.or("activation_function", "Tanh".to_owned())?) {
        "Identity" => |x| x,
        "ReLU" => |x| x.clamp(0.0, f32::INFINITY),
        "Sigmoid" => |x| (1.0 + (-x).exp()).recip(),
        "Tanh" => f32::tanh,
        other => bail!("its activation is {other}; supported: Identity, ReLU, Sigmoid and Tanh"),
    };
    let loader = Loader::new(&checkpoint, outer.ops, outer.options, outer.is_dry_run);
    let linear = Weights::root(&loader).at("linear");
    let dense = Step::dense(&linear, config.size("out_features")?, inputs, config.or("bias", true)?)?;
    Ok([dense, Step::Activation(activation)])
}
