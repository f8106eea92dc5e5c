//! The towers of Qwen2-VL, Qwen2.5-VL, and Qwen3-VL and 3.5, each over a whole image of any shape.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Activation, Attention, Linear, Norm};

use super::{
    VisionTower,
    configs::{Configs, hparams},
    merger::{Join, Merge, Merger},
    patches::{CLIP_LEVELS, Patches, PositionTable},
    stem::PatchEmbedding,
    tower::{Placement, Windows},
};
use crate::{
    Config,
    layers::{Biases, HParams, Layer, Mlp, NormKind, Output, Rotary, SelfAttention},
    weights::Weights,
};

pub const PREFIXES: &[&str] = &["model.visual", "vision_tower", "visual"];

/// Quick GELU is `silu(k x) / k` with this `k`.
const QUICK_GELU: f32 = 1.702;

pub fn build_qwen2(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({ "depth": 32, "num_heads": 16, "patch_size": 14 }));
    let is_quick = vision.or("hidden_act", "quick_gelu".to_string())? == "quick_gelu";
    let mut vision = vision.with(json!({ "hidden_size": vision.or("embed_dim", 1280)? }));
    if is_quick {
        vision = vision.with(json!({ "hidden_act": "silu" }));
    }
    let parts = Parts::new(configs, vision, root, NormKind::Layer, "silu")?;
    let hparams = parts.hparams;
    let inner = (hparams.hidden as f64 * parts.vision.or("mlp_ratio", 4.0)?) as usize;
    let factor = if is_quick { QUICK_GELU } else { 1.0 };
    parts.qwen2_tower(inner, |layer| {
        let scaled = |name, length| {
            anyhow::Ok(layer.at(name).floats(&[length])?.iter().map(|value| value * factor).collect::<Vec<_>>())
        };
        let bias = Some(layer.upload(&scaled("norm2.bias", hparams.hidden)?));
        let norm = Norm { centered: true, bias, ..hparams.rms_norm(layer, &scaled("norm2.weight", hparams.hidden)?) };
        let up = layer.assemble(
            vec![layer.at("mlp.fc1").rows(&[inner, hparams.hidden])?],
            Some(scaled("mlp.fc1.bias", inner)?),
        )?;
        let down = layer.at("mlp.fc2");
        let bias = down.at("bias").floats(&[hparams.hidden])?.iter().map(|value| value * factor).collect();
        let down = layer.assemble(vec![down.rows(&[hparams.hidden, inner])?], Some(bias))?;
        Ok(Mlp::of(Some(norm), up, hparams.activation, Output { linear: down, scale: factor.recip(), norm: None }))
    })
}

pub fn build_qwen2_5(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({
        "depth": 32, "fullatt_block_indexes": [7, 15, 23, 31], "intermediate_size": 3420, "num_heads": 16, "patch_size": 14, "window_size": 112,
    }));
    let parts = Parts::new(configs, vision, root, NormKind::Rms, "silu")?;
    let hparams = parts.hparams;
    let inner = parts.vision.size("intermediate_size")?;
    let merge = parts.patches.merge;
    let side = parts.vision.size("window_size")? / merge / parts.patches.side * merge;
    ensure!(side > 0, "`window_size` is smaller than one feature");
    let windows = Some(Windows { side, full_layers: parts.vision.get("fullatt_block_indexes")? });
    let tower = parts.qwen2_tower(2 * inner, |layer| {
        Mlp::gated(&hparams, Some(hparams.norm(&layer.at("norm2"))?), &layer.at("mlp"), inner, true)
    })?;
    Ok(VisionTower { windows, ..tower })
}

pub fn build_qwen3_vl(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    qwen3(configs, root, configs.vision.or("deepstack_visual_indexes", vec![8, 16, 24])?)
}

pub fn build_qwen3_5(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let deepstack: Vec<usize> = configs.vision.or("deepstack_visual_indexes", Vec::new())?;
    ensure!(deepstack.is_empty(), "`deepstack_visual_indexes` is not supported in this family; use --text-only");
    qwen3(configs, root, deepstack)
}

fn qwen3(configs: &Configs<'_>, root: &Weights, deepstack_layers: Vec<usize>) -> Result<VisionTower> {
    let mut parts = Parts::new(configs, configs.vision.clone(), root, NormKind::Layer, "gelu_pytorch_tanh")?;
    parts.patches = Patches::new(&configs.image_processor, parts.patches.side, parts.patches.merge, [[0.5; 3]; 2])?;
    let Parts { hparams, vision, weights, .. } = &parts;
    let hparams = *hparams;
    let inner = vision.size("intermediate_size")?;
    let names = ["linear_fc1", "linear_fc2"];
    let mut deepstack: Vec<(usize, Box<dyn Merge>)> = Vec::new();
    for (index, &after) in deepstack_layers.iter().enumerate() {
        ensure!(
            after < vision.size("depth")? && !deepstack_layers[..index].contains(&after),
            "`deepstack_visual_indexes` cannot hold {after}"
        );
        let weights = weights.at("deepstack_merger_list").at(index);
        let norm_after = Some(hparams.norm_over(&weights.at("norm"), parts.merged_width())?);
        let projector = parts.projector(&weights, names)?;
        deepstack.push((after, Box::new(Merger { norm_before: None, join: Join::EndToEnd, norm_after, projector })));
    }
    let positions =
        PositionTable::load(&weights.at("pos_embed"), vision.size("num_position_embeddings")?, hparams.hidden)?;
    let stem = PatchEmbedding { linear: parts.embedding(true)?, positions: Some(positions), norm: None };
    let merger = Merger::new(hparams.norm(&weights.at("merger.norm"))?, parts.projector(&weights.at("merger"), names)?);
    let tower = parts.tower(stem, merger, inner, |layer| {
        Mlp::plain(&hparams, hparams.norm(&layer.at("norm2"))?, names.map(|name| layer.at("mlp").at(name)), inner)
    })?;
    Ok(VisionTower { deepstack, ..tower })
}

/// What the generations share.
struct Parts<'a> {
    vision: Config,
    weights: Weights<'a>,
    hparams: HParams,
    patches: Patches,
    text_hidden: usize,
    most_pixels: usize,
}

impl<'a> Parts<'a> {
    fn new(
        configs: &Configs<'_>,
        vision: Config,
        root: &Weights<'a>,
        norm_kind: NormKind,
        activation: &str,
    ) -> Result<Self> {
        let processor = &configs.image_processor;
        let merge = vision.optional_size("spatial_merge_size")?.unwrap_or(2);
        let patches = Patches::new(processor, vision.size("patch_size")?, merge, CLIP_LEVELS)?;
        let most_pixels = processor
            .or("max_pixels", processor.section("size")?.unwrap_or_default().or("longest_edge", 1usize << 20)?)?;
        Ok(Self {
            weights: root.at_any(PREFIXES),
            hparams: hparams(&vision, norm_kind, 1e-6, activation)?,
            patches,
            text_hidden: configs.text.size("hidden_size")?,
            most_pixels: most_pixels.min(root.loader.options.image_pixel_budget.unwrap_or(usize::MAX)),
            vision,
        })
    }

    fn merged_width(&self) -> usize {
        self.hparams.hidden * self.patches.merge * self.patches.merge
    }

    fn embedding(&self, biased: bool) -> Result<Linear> {
        let frames = self.vision.optional_size("temporal_patch_size")?.unwrap_or(2);
        self.patches.embedding(&self.weights.at("patch_embed.proj"), self.hparams.hidden, frames, biased)
    }

    fn projector(&self, weights: &Weights, [first, second]: [&str; 2]) -> Result<Vec<(Linear, Option<Activation>)>> {
        let width = self.merged_width();
        Ok(vec![
            (weights.at(first).linear(width, width, true)?, Some(Activation::Gelu)),
            (weights.at(second).linear(self.text_hidden, width, true)?, None),
        ])
    }

    fn qwen2_tower(self, inner: usize, mlp: impl Fn(&Weights) -> Result<Mlp>) -> Result<VisionTower> {
        let stem = PatchEmbedding { linear: self.embedding(false)?, positions: None, norm: None };
        let weights = self.weights.at("merger");
        let merger =
            Merger::new(self.hparams.norm(&weights.at("ln_q"))?, self.projector(&weights, ["mlp.0", "mlp.2"])?);
        self.tower(stem, merger, inner, mlp)
    }

    fn tower(
        self,
        stem: PatchEmbedding,
        merger: Merger,
        inner: usize,
        mlp: impl Fn(&Weights) -> Result<Mlp>,
    ) -> Result<VisionTower> {
        let Self { vision, weights, hparams, patches, .. } = self;
        // The same frequencies twice: for the row, then for the column.
        let half = Rotary::over(&Rotary::parameters(&vision)?, hparams.head_dim / 2)?;
        let axes = [1, 2].map(|axis| vec![axis; half.axes.len()]).concat();
        let rope = Rotary { frequencies: half.frequencies.repeat(2), axes, ..half }.upload(weights.loader.ops);
        let layer = |index| {
            let layer = weights.at("blocks").at(index);
            let spec = Attention { causal: false, ..hparams.attention(Some(&rope)) };
            let matrices = [layer.at("attn.qkv"), layer.at("attn.proj")];
            let attention =
                SelfAttention::fused(&hparams, hparams.norm(&layer.at("norm1"))?, matrices, spec, Biases::all(true))?;
            Ok(Layer::new(attention, mlp(&layer)?))
        };
        let layers = (0..vision.size("depth")?).map(layer).collect::<Result<_>>()?;
        let most_patches = (self.most_pixels / (patches.side * patches.side)).max(patches.merge * patches.merge);
        let tower = VisionTower::new(patches, stem, layers, merger, most_patches, inner + 4 * hparams.hidden);
        Ok(VisionTower { placement: Placement::Spatial, ..tower })
    }
}
