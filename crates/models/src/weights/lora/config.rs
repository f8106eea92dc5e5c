//! `adapter_config.json`, and what each tensor beside it is for.
//!
//! The tensors say which modules are adapted, so the keys that chose them for training are not read.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Map, Value};

use super::{module::Role, place::Projection};
use crate::Config;

const MERGE: &str = "merge the adapter into its model and serve that";
/// PEFT's options that compute something else, and what.
const REFUSED: [(&str, &str); 8] = [
    ("alora_invocation_tokens", "which turns the adapter on partway through a prompt"),
    ("arrow_config", "which routes between adapters"),
    ("kasa_config", "which truncates the base weights"),
    ("layer_replication", "which repeats layers"),
    ("monteclora_config", "which samples the adapter's weights"),
    ("trainable_token_indices", "which trains some of the embeddings"),
    ("use_bdlora", "whose factors are block-diagonal"),
    ("use_qalora", "which pools the inputs"),
];
/// These take the adapter's first values out of the base weights, so the trained one fits only what was left.
const SUBTRACTING_INITS: [&str; 6] = ["astra", "corda", "loftq", "lora_ga", "olora", "pissa"];
const PEFT_ROLES: [(&str, Role); 8] = [
    (".lora_A.weight", Role::A),
    (".lora_B.weight", Role::B),
    (".lora_B.bias", Role::LoraBias),
    (".lora_magnitude_vector", Role::Magnitude),
    (".lora_magnitude_vector.weight", Role::Magnitude),
    (".base_layer.weight", Role::Frozen),
    (".base_layer.bias", Role::Bias),
    (".bias", Role::Bias),
];
const MLX_ROLES: [(&str, Role); 3] = [(".lora_a", Role::A), (".lora_b", Role::B), (".m", Role::Magnitude)];

pub(super) struct AdapterConfig {
    pub is_dora: bool,
    /// PEFT's `target_parameters`.
    parameters: Vec<String>,
    format: Format,
}

enum Format {
    Peft { rank: Patterns, alpha: Patterns, is_rank_stabilized: bool, modules_to_save: Vec<String> },
    Mlx { scale: f64 },
}

/// A number that the first pattern to match a module's name overrides.
struct Patterns {
    usual: f64,
    overrides: Vec<(Regex, f64)>,
}

impl AdapterConfig {
    pub fn read(file: &Path) -> Result<Self> {
        let config = Config::read(file)?;
        match config.section("lora_parameters")? {
            Some(parameters) => Self::mlx(&config, &parameters),
            None => Self::peft(&config),
        }
    }

    fn mlx(config: &Config, parameters: &Config) -> Result<Self> {
        let kind = config.or("fine_tune_type", "lora".to_string())?;
        ensure!(
            kind == "lora" || kind == "dora",
            "`fine_tune_type` is {kind:?}, but only lora and dora are adapters; fuse it with mlx_lm.fuse and serve that"
        );
        let is_dora = kind == "dora" || config.flag("use_dora")?;
        Ok(Self { is_dora, parameters: Vec::new(), format: Format::Mlx { scale: parameters.get("scale")? } })
    }

    fn peft(config: &Config) -> Result<Self> {
        let kind: Option<String> = config.optional("peft_type")?;
        let kind = kind.context("its config has neither PEFT's `peft_type` nor mlx-lm's `lora_parameters`")?;
        ensure!(kind == "LORA", "`peft_type` is {kind:?}, but only LORA is supported; {MERGE}");
        for (key, effect) in REFUSED {
            let value = config.or(key, Value::Null)?;
            let is_unset = value.is_null() || value == false || value.as_array().is_some_and(Vec::is_empty);
            ensure!(is_unset, "`{key}`, {effect}, is not supported; {MERGE}");
        }
        let init = config.or("init_lora_weights", Value::Null)?;
        let subtracts = |init: &str| SUBTRACTING_INITS.iter().any(|name| init.to_lowercase().starts_with(name));
        ensure!(
            !init.as_str().is_some_and(subtracts),
            "`init_lora_weights` is {init}, which changed the base weights; \
             save it as a plain LoRA with `path_initial_model_for_weight_conversion`, or {MERGE}"
        );
        let format = Format::Peft {
            rank: Patterns::read(config, "r", "rank_pattern")?,
            alpha: Patterns::read(config, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: config.flag("use_rslora")?,
            modules_to_save: config.or("modules_to_save", Vec::new())?,
        };
        let parameters: Vec<String> = config.or("target_parameters", Vec::new())?;
        let is_known = |name: &&String| projection_of(name).is_some() || name.ends_with(".weight");
        if let Some(other) = parameters.iter().find(|name| !is_known(name)) {
            bail!("`target_parameters` has {other}, but only experts and linear layers can be adapted; {MERGE}");
        }
        Ok(Self { is_dora: config.flag("use_dora")?, parameters, format })
    }

    pub fn weights_file(&self) -> &'static str {
        if self.is_transposed() { "adapters.safetensors" } else { "adapter_model.safetensors" }
    }

    /// mlx-lm stores A as `[inputs, rank]` and B as `[rank, outputs]`.
    pub fn is_transposed(&self) -> bool {
        matches!(self.format, Format::Mlx { .. })
    }

    /// The module that a tensor belongs to, and its part in it.
    pub fn role(&self, tensor: &str) -> Result<(String, Role)> {
        // A state dict that was saved by hand keeps PEFT's name for the adapter.
        let name = tensor.strip_prefix("base_model.model.").unwrap_or(tensor).replace(".default.", ".");
        let roles = if self.is_transposed() { &MLX_ROLES[..] } else { &PEFT_ROLES };
        if let Some(found) = roles.iter().find_map(|(end, role)| Some((name.strip_suffix(end)?.into(), *role))) {
            return Ok(found);
        }
        match &self.format {
            _ if name.contains(".lora_embedding_") => {
                bail!("the tensor {tensor} adapts the embeddings, which is not supported; {MERGE}")
            }
            Format::Peft { modules_to_save, .. } if modules_to_save.iter().any(|saved| name.contains(saved)) => {
                bail!("`modules_to_save` replaces the whole of {name}, which is not supported; {MERGE}")
            }
            _ => bail!("the tensor {tensor} is no LoRA weight, and an adapter cannot replace a weight; {MERGE}"),
        }
    }

    /// The name and the projection of the parameter that PEFT adapted in a block of experts. It wraps the block once
    /// for each, so with two, the first lies under `base_layer`.
    pub fn expert_parameter(&self, module: &str) -> Result<(String, Projection)> {
        let block = module.trim_end_matches(".base_layer");
        let own = self.parameters.iter().filter_map(|name| {
            let full = format!("{block}.{}", name.rsplit('.').next()?);
            Some((projection_of(name).filter(|_| ends_with_name(&full, name))?, full))
        });
        let own: BTreeMap<Projection, String> = own.collect();
        let depth = module.matches(".base_layer").count();
        let found = own.into_iter().rev().nth(depth).map(|(projection, name)| (name, projection));
        found.with_context(|| format!("`target_parameters` does not say what {module} adapts"))
    }

    /// mlx-lm's is only in the shapes.
    pub fn declared_rank(&self, module: &str) -> Option<usize> {
        let Format::Peft { rank, .. } = &self.format else { return None };
        Some(rank.of(module) as usize)
    }

    /// What multiplies `B A` in a module whose factors have this rank.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        Ok(match &self.format {
            Format::Mlx { scale } => *scale,
            Format::Peft { rank: ranks, alpha, is_rank_stabilized, .. } => {
                // Patterns are matched against a parameter's own name.
                let weight = format!("{module}.weight");
                let module =
                    if self.parameters.iter().any(|it| ends_with_name(&weight, it)) { &weight } else { module };
                let declared = ranks.of(module);
                ensure!(
                    declared == rank as f64,
                    "{module} has rank {rank}, but `r` and `rank_pattern` give {declared}"
                );
                alpha.of(module) / if *is_rank_stabilized { declared.sqrt() } else { declared }
            }
        } as f32)
    }
}

fn projection_of(parameter: &str) -> Option<Projection> {
    Projection::named(parameter.rsplit('.').next()?)
}

fn ends_with_name(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Patterns {
    fn read(config: &Config, key: &str, patterns_key: &str) -> Result<Self> {
        let overrides = config.or(patterns_key, Map::new())?.into_iter().map(|(pattern, value)| {
            let invalid = || format!("`{patterns_key}` has the entry {pattern:?}, which is not valid");
            // As in PEFT, a pattern matches the end of a name, from a dot on.
            let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).with_context(invalid)?;
            Ok((regex, value.as_f64().with_context(invalid)?))
        });
        Ok(Self { usual: config.or(key, 8.0)?, overrides: overrides.collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.overrides.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |found| found.1)
    }
}
