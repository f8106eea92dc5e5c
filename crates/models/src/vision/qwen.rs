//! Qwen3.5's tower, over a whole image of any shape.

use anyhow::{Result, ensure};
use tailrace_ops::{Activation, Attention};

use super::{
    Tower,
    configs::{Configs, stack},
    patches::{Patches, PositionTable},
};
use crate::{
    blocks::{Biases, Layer, Mlp, NormKind, Rotary, SelfAttention},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<Tower> {
    let Configs { vision, recipe, .. } = configs;
    let deepstack: Vec<usize> = vision.or("deepstack_visual_indexes", Vec::new())?;
    ensure!(deepstack.is_empty(), "`deepstack_visual_indexes` is not supported; use --text-only");
    let stack = stack(vision, NormKind::Layer, 1e-6, "gelu_pytorch_tanh")?;
    let patches = Patches::new(recipe, vision.size("patch_size")?, vision.size("spatial_merge_size")?, [[0.5; 3]; 2])?;

    // The same frequencies twice: for the row, then for the column.
    let half = Rotary::over(&Rotary::parameters(vision)?, stack.head_dim / 2)?;
    let axes = [1, 2].map(|axis| vec![axis; half.axes.len()]).concat();
    let rope = Rotary { frequencies: half.frequencies.repeat(2), axes, ..half }.upload(root.loader.ops);

    let (weights, inner) =
        (root.at_any(&["model.visual", "vision_tower", "visual"]), vision.size("intermediate_size")?);
    let layer = |index| {
        let layer = weights.at("blocks").at(index);
        let (norm, spec) =
            (|name| stack.norm(&layer.at(name)), Attention { causal: false, ..stack.attention(Some(&rope)) });
        let matrices = [layer.at("attn.qkv"), layer.at("attn.proj")];
        let attention = SelfAttention::fused(&stack, norm("norm1")?, matrices, spec, Biases::all(true))?;
        let mlp = Mlp::plain(&stack, norm("norm2")?, [layer.at("mlp.linear_fc1"), layer.at("mlp.linear_fc2")], inner)?;
        Ok(Layer::new(attention, mlp))
    };
    let (merger, merged) = (weights.at("merger"), stack.hidden * patches.merge * patches.merge);
    let most_pixels =
        recipe.section("size")?.unwrap_or_default().or("longest_edge", recipe.or("max_pixels", 1usize << 20)?)?;
    Ok(Tower {
        embedding: patches.embedding(
            &weights.at("patch_embed.proj"),
            stack.hidden,
            vision.size("temporal_patch_size")?,
            true,
        )?,
        position_table: Some(PositionTable::load(
            &weights.at("pos_embed"),
            vision.size("num_position_embeddings")?,
            stack.hidden,
        )?),
        first_norm: None,
        layers: (0..vision.size("depth")?).map(layer).collect::<Result<_>>()?,
        last_norm: stack.norm(&merger.at("norm"))?,
        merges_by_channel: false,
        projector: vec![
            (merger.at("linear_fc1").linear(merged, merged, true)?, Some(Activation::Gelu)),
            (merger.at("linear_fc2").linear(configs.text.size("hidden_size")?, merged, true)?, None),
        ],
        is_spatial: true,
        most_patches: most_pixels / (patches.side * patches.side),
        patches,
        inner,
    })
}
