//! Gemma 4's tower, with 2-D RoPE and average pooling, and the unified model's projection of raw patches.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_mlx::{Array, Dtype};
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, Linear, Norm, Ops};

use super::{
    VisionTower,
    configs::Configs,
    gemma4_layer,
    merger::{Merge, Merger, mean},
    patches::Patches,
    stem::{Stem, upload},
    tower::Placement,
};
use crate::{
    Config,
    layers::{HParams, NormKind, Rotary, normed},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({
        "head_dim": 64, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 16,
        "num_key_value_heads": 12, "patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10_240, "rope_theta": 100,
    }));
    let hparams = HParams {
        heads: vision.size("num_attention_heads")?,
        kv_heads: vision.size("num_key_value_heads")?,
        head_dim: vision.size("head_dim")?,
        activation: vision.activation("hidden_activation", "gelu_pytorch_tanh")?,
        ..norms(&vision, vision.size("hidden_size")?)?
    };
    ensure!(hparams.activation == Activation::GeluTanh, "the tower's `hidden_activation` must be gelu_pytorch_tanh");
    ensure!(
        hparams.head_dim.is_multiple_of(4) && hparams.heads.is_multiple_of(hparams.kv_heads),
        "the tower's heads do not divide evenly"
    );
    let merge = vision.size("pooling_kernel_size")?;
    let (patches, most_features) = patches(configs, vision.size("patch_size")?, merge)?;

    // The same frequencies twice: for the column, then for the row.
    let half = Rotary::over(&Rotary::parameters(&vision)?, hparams.head_dim / 2)?;
    let axes = [2, 1].map(|axis| vec![axis; half.axes.len()]).concat();
    let rope = Rotary { frequencies: half.frequencies.repeat(2), axes, ..half }.upload(root.loader.ops);
    let weights = root.at_any(&["model.vision_tower", "vision_tower"]);
    let inner = vision.size("intermediate_size")?;
    let is_clipped = vision.flag("use_clipped_linears")?;
    let layer = |index| gemma4_layer::load(&hparams, &weights.at("encoder.layers").at(index), &rope, inner, is_clipped);
    let layers = (0..vision.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;

    let entries = vision.size("position_embedding_size")?;
    let table = weights.at("patch_embedder.position_embedding_table").floats(&[2, entries, hparams.hidden])?;
    let stem = TowerStem {
        linear: weights.at("patch_embedder.input_proj").linear(hparams.hidden, patches.width(), false)?,
        positions: AxisTables { values: table, width: hparams.hidden, axis_stride: entries, entry_stride: 1, entries },
    };
    let vector = |name| {
        anyhow::Ok(root.loader.vector(&weights.at(name).floats(&[hparams.hidden])?, &[hparams.hidden], Dtype::F32))
    };
    let standard =
        vision.flag("standardize")?.then(|| anyhow::Ok([vector("std_bias")?, vector("std_scale")?])).transpose()?;
    let pooler = Pooler {
        standard,
        embedder: embedder(configs, &hparams, &root.at_any(&["model.embed_vision", "embed_vision"]))?,
    };
    let tower =
        VisionTower::new(patches, stem, layers, pooler, most_features * merge * merge, 4 * inner + 6 * hparams.hidden);
    Ok(VisionTower { placement: placement(configs.text)?, ..tower })
}

pub fn build_unified(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(
        json!({ "mm_embed_dim": 3840, "mm_posemb_size": 1120, "patch_size": 16, "pooling_kernel_size": 3 }),
    );
    let hparams = norms(&vision, vision.size("mm_embed_dim")?)?;
    let (patches, most_features) =
        patches(configs, vision.size("patch_size")? * vision.size("pooling_kernel_size")?, 1)?;
    let outer = root.at_any(&["model.embed_vision", "embed_vision"]);
    let weights = root.at_any(&["model.vision_embedder", "vision_embedder", "model.embed_vision", "embed_vision"]);
    let layer_norms = HParams { norm_kind: NormKind::Layer, eps: 1e-5, ..hparams };
    let entries = vision.size("mm_posemb_size")?;
    let table = weights.at("pos_embedding").floats(&[entries, 2, hparams.hidden])?;
    let stem = RawStem {
        norms: [
            layer_norms.norm_over(&weights.at("patch_ln1"), patches.width())?,
            layer_norms.norm(&weights.at("patch_ln2"))?,
            layer_norms.norm(&weights.at("pos_norm"))?,
        ],
        linear: weights.at("patch_dense").linear(hparams.hidden, patches.width(), true)?,
        positions: AxisTables { values: table, width: hparams.hidden, axis_stride: 1, entry_stride: 2, entries },
    };
    let merger = embedder(configs, &hparams, &outer.at_any(&["multimodal_embedder", ""]))?;
    let activations = 2 * patches.width() + 4 * hparams.hidden;
    let placement = placement(&configs.text.with_defaults(json!({ "use_bidirectional_attention": "vision" })))?;
    Ok(VisionTower { placement, ..VisionTower::new(patches, stem, Vec::new(), merger, most_features, activations) })
}

/// Enough for RMS norms of this width.
fn norms(vision: &Config, hidden: usize) -> Result<HParams> {
    let eps = vision.or("rms_norm_eps", 1e-6)?;
    let activation = Activation::GeluTanh;
    Ok(HParams {
        hidden,
        heads: 1,
        kv_heads: 1,
        head_dim: hidden,
        activation,
        norm_kind: NormKind::Rms,
        eps,
        residual_scale: 1.0,
    })
}

/// With the most features of an image.
fn patches(configs: &Configs<'_>, side: usize, merge: usize) -> Result<(Patches, usize)> {
    let processor = configs.image_processor.with_defaults(json!({ "do_normalize": false, "max_soft_tokens": 280 }));
    Ok((Patches::new(&processor, side, merge, [[0.0; 3], [1.0; 3]])?, processor.size("max_soft_tokens")?))
}

fn placement(text: &Config) -> Result<Placement> {
    Ok(if text.has("use_bidirectional_attention") { Placement::Bidirectional } else { Placement::Causal })
}

fn embedder(configs: &Configs<'_>, hparams: &HParams, weights: &Weights) -> Result<Merger> {
    let projection =
        weights.at("embedding_projection").linear(configs.text.size("hidden_size")?, hparams.hidden, false)?;
    Ok(Merger::new(hparams.weightless_norm(weights, hparams.hidden), vec![(projection, None)]))
}

/// A learned embedding for each column and one for each row, which stay on the host.
struct AxisTables {
    values: Vec<f32>,
    width: usize,
    entries: usize,
    /// In embeddings.
    axis_stride: usize,
    entry_stride: usize,
}

impl AxisTables {
    fn at(&self, ops: &Ops, places: &[[usize; 2]]) -> HiddenStates {
        let entry = |axis: usize, index: usize| {
            assert!(index < self.entries, "the tower has no position embedding {index}");
            &self.values[(axis * self.axis_stride + index * self.entry_stride) * self.width..][..self.width]
        };
        let sums =
            places.iter().flat_map(|&[row, column]| entry(0, column).iter().zip(entry(1, row)).map(|(x, y)| x + y));
        upload(ops, &sums.collect::<Vec<_>>(), places.len())
    }
}

struct TowerStem {
    linear: Linear,
    positions: AxisTables,
}

impl Stem for TowerStem {
    fn embed(&self, ops: &Ops, pixels: &HiddenStates, places: &[[usize; 2]], _: [usize; 2]) -> HiddenStates {
        let pixels = pixels.to_array();
        let centered = HiddenStates::new(pixels.scaled(2.0) - pixels.constant(1.0));
        ops.linear(
            &centered,
            &self.linear,
            Fused { residual: Some(&self.positions.at(ops, places)), ..Fused::default() },
        )
    }
}

struct RawStem {
    /// Before the matmul, after it, and after the positions.
    norms: [Norm; 3],
    linear: Linear,
    positions: AxisTables,
}

impl Stem for RawStem {
    fn embed(&self, ops: &Ops, pixels: &HiddenStates, places: &[[usize; 2]], _: [usize; 2]) -> HiddenStates {
        let positions = self.positions.at(ops, places);
        let x = ops.linear(pixels, &self.linear, normed(&self.norms[0]));
        let x = ops.norm(&x, &self.norms[1], AroundNorm { residual: Some(&positions), ..AroundNorm::default() });
        ops.norm(&x, &self.norms[2], AroundNorm::default())
    }
}

struct Pooler {
    /// The bias and the scale that standardise a pooled feature, in f32.
    standard: Option<[Array; 2]>,
    embedder: Merger,
}

impl Merge for Pooler {
    fn merge(&self, ops: &Ops, x: &HiddenStates, count: usize) -> HiddenStates {
        let mut pooled = mean(&x.to_array(), count).scaled((x.width() as f32).sqrt());
        if let Some([bias, scale]) = &self.standard {
            pooled = (pooled - bias) * scale;
        }
        self.embedder.merge(ops, &HiddenStates::new(pooled.cast(x.dtype())), 1)
    }
}
