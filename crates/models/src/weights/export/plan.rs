//! Which tensors a quantised copy has, and under which names.
//!
//! Names stay as they are, since mlx-lm renames the usual ones as it loads. Where it can rename or stack only float
//! weights, they are saved as it would have left them.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::{Entry, Export, config};
use crate::weights::{Loader, Precision, Rows, Weights, scheme::QuantScheme, tensor::Tensor};

/// A layer's routed experts: for each, the rows of its gate and up projections, and those of its down projection.
pub struct ExpertStack {
    block: String,
    gate_up: Vec<Vec<Rows>>,
    down: Vec<Vec<Rows>>,
}

impl Weights<'_> {
    /// Tells an export, if this is one, where the block's experts are.
    pub fn note_experts(&self, gate_up: &[Vec<Rows>], down: &[Vec<Rows>]) {
        if let Some(stacks) = &mut *self.loader.expert_stacks.borrow_mut() {
            stacks.push(ExpertStack { block: self.path.clone(), gate_up: gate_up.into(), down: down.into() });
        }
    }
}

impl Loader<'_> {
    /// `build` must make the model from this loader, which is a dry run.
    pub fn export(&self, bits: usize, build: impl FnOnce() -> Result<()>) -> Result<Export> {
        ensure!(
            self.checkpoint.metadata_digest.is_none(),
            "a GGUF file is served as it is; convert its safetensors source"
        );
        self.expert_stacks.replace(Some(Vec::new()));
        build()?;
        ensure!(self.footprint.borrow().has_floats, ALREADY_QUANTIZED);
        let config = &self.checkpoint.config;
        let family: String = config.get("model_type")?;
        ensure!(family != "gpt_oss", "gpt-oss cannot be converted; its own release has 4-bit experts already");
        let text = config.section("text_config")?.unwrap_or_else(|| config.clone());

        let stacks = self.expert_stacks.take().unwrap_or_default();
        let in_stacks: BTreeSet<&str> =
            stacks.iter().flat_map(|it| it.gate_up.iter().chain(&it.down).flatten()).map(|rows| &*rows.name).collect();
        let mut entries: Vec<Entry> = stacks.iter().flat_map(|stack| stack.entries(&family)).collect();
        let mut unclaimed = self.used.borrow().clone();
        for (module, found) in &*self.modules.borrow() {
            ensure!(!Weights::root(self).at(module).is_quantized(), ALREADY_QUANTIZED);
            let own = unclaimed.range(module.clone()..).map_while(|name| Some((name, name.strip_prefix(module)?)));
            let own: Vec<String> = own.filter(|(_, end)| holds_matrix(end)).map(|(name, _)| name.clone()).collect();
            let is_copied = own.len() == 1 && found.precision == Precision::AsStored;
            if own.is_empty() || is_copied {
                continue;
            }
            own.iter().for_each(|name| _ = unclaimed.remove(name));
            if in_stacks.contains(&**module) {
                continue;
            }
            let is_stack = own.iter().any(|name| self.find(name).is_some_and(|tensor| tensor.shape.len() > 2));
            ensure!(!is_stack, "{module} is laid out as MLX saves it; convert the model's original weights");
            // mlx-lm cannot quantise every router, and the other two are changed as they are loaded.
            let stays_float = found.precision != Precision::Any
                || module.ends_with("kv_b_proj")
                || module.ends_with("lm_head") && text.flag("norm_head")?;
            let scheme = if stays_float { QuantScheme::Dense } else { found.rows.scheme };
            let rows = Rows { scheme, ..found.rows.clone() };
            entries.extend(renamed(module, rows, &family, stacks.is_empty()).into_iter().map(|(module, rows)| {
                Entry::Matrix { module, shape: vec![rows.count(), rows.columns], rows: vec![rows] }
            }));
        }
        for name in unclaimed {
            let Some(tensor) = self.find(&name) else { bail!("the checkpoint has no tensor {name}") };
            let tensor = if family == "qwen3_next" && !stacks.is_empty() { as_in_mlx(tensor) } else { tensor.clone() };
            entries.push(Entry::Copy { name, tensor });
        }
        let config = config::quantized(&self.checkpoint.folder.join("config.json"), bits, &entries)?;
        Ok(Export { entries, dtype: self.ops.dtype(), config })
    }
}

const ALREADY_QUANTIZED: &str = "it is quantised already, and is served as it is; convert its float or FP8 source";

/// Whether a tensor whose name is a module's and then `end` holds the module's matrix, or FP8's scales for it.
fn holds_matrix(end: &str) -> bool {
    end.is_empty() || [".weight", "_scale", ".scale"].iter().any(|start| end.starts_with(start))
}

/// The modules that mlx-lm has in a module's place.
fn renamed(module: &str, rows: Rows, family: &str, is_dense: bool) -> Vec<(String, Rows)> {
    let (parent, name) = module.rsplit_once('.').unwrap_or_default();
    let layer = parent.strip_suffix(".shared_mlp").filter(|_| is_dense);
    let half = rows.count() / 2;
    match (family, name, layer) {
        ("granitemoehybrid", "input_linear", Some(layer)) => vec![
            (format!("{layer}.mlp.gate_proj"), rows.slice(0, half)),
            (format!("{layer}.mlp.up_proj"), rows.slice(half, half)),
        ],
        ("granitemoehybrid", "output_linear", Some(layer)) => vec![(format!("{layer}.mlp.down_proj"), rows)],
        ("lfm2_moe", "w1", _) => vec![(format!("{parent}.gate_proj"), rows)],
        ("lfm2_moe", "w3", _) => vec![(format!("{parent}.up_proj"), rows)],
        ("lfm2_moe", "w2", _) => vec![(format!("{parent}.down_proj"), rows)],
        _ => vec![(module.into(), rows)],
    }
}

/// mlx-lm takes a Qwen3-Next whose experts are stacked for one of its own, in which norms hold `1 + weight` and a
/// convolution's axis of length one is last.
fn as_in_mlx(tensor: &Tensor) -> Tensor {
    let mut tensor = tensor.clone();
    if tensor.name.ends_with("conv1d.weight") {
        tensor.shape = vec![tensor.shape[0], tensor.size() / tensor.shape[0], 1];
    } else if tensor.name.ends_with("norm.weight") && !tensor.name.contains("linear_attn") {
        tensor.rewrite.values = Some(|weight| weight + 1.0);
    }
    tensor
}

impl ExpertStack {
    fn entries(&self, family: &str) -> Vec<Entry> {
        let inner = self.down[0][0].columns;
        let is_gated = self.gate_up[0].iter().map(Rows::count).sum::<usize>() > inner;
        let parent = match family {
            _ if family.starts_with("gemma4") => "experts.switch_glu",
            _ if family.starts_with("llama4") => "experts",
            _ => "switch_mlp",
        };
        let entry = |name: &str, rows: Vec<Rows>| Entry::Matrix {
            module: format!("{}.{parent}.{name}", self.block),
            shape: vec![rows.len(), rows[0].count(), rows[0].columns],
            rows,
        };
        // Gate and up are two runs of rows, or the halves of one.
        let projection = |index: usize| {
            let of_expert = |parts: &Vec<Rows>| parts.get(index).cloned().filter(|_| parts.len() > 1);
            self.gate_up.iter().map(|it| of_expert(it).unwrap_or_else(|| it[0].slice(index * inner, inner))).collect()
        };
        let down = self.down.concat();
        match is_gated {
            true => vec![entry("gate_proj", projection(0)), entry("up_proj", projection(1)), entry("down_proj", down)],
            false => vec![entry("fc1", projection(0)), entry("fc2", down)],
        }
    }
}
