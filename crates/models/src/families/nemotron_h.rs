//! Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention, an ungated MLP or ungated experts.

use anyhow::{Result, bail};
use serde_json::json;
use tailrace_ops::{Activation, Fused, HiddenStates, Linear, Norm, Router};

use super::deepseek::v3_experts;
use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, ExpertRows, FeedForward, ForwardContext, Identity, Layer, Mamba, MambaShape, Mlp, NormKind, Output,
        RoutedExperts, SelfAttention, TextBuilder,
    },
    weights::{Precision, Weights},
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let kinds: Vec<String> = match config.optional(config.spelling(&["layers_block_type", "layer_types"]))? {
        Some(listed) => listed,
        None => config.or("hybrid_override_pattern", "ME*-".to_string())?.chars().map(String::from).collect(),
    };
    let defaults = json!({
        "conv_kernel": 4, "head_dim": 128, "mamba_head_dim": 64, "mamba_num_heads": 128, "max_position_embeddings": 4096,
        "n_groups": 8, "n_routed_experts": 8, "norm_topk_prob": true, "num_experts_per_tok": 2, "num_key_value_heads": 8,
        "ssm_state_size": 128, "topk_group": 1,
    });
    let renamed = json!({
        "num_hidden_layers": kinds.len(), "rms_norm_eps": config.or("layer_norm_epsilon", 1e-5)?, "hidden_act": null,
        "time_step_limit": config.optional::<serde_json::Value>(config.spelling(&["mamba_dt_limit", "time_step_limit"]))?,
    });
    let mut text = TextBuilder::new(&config.with_defaults(defaults).with(renamed), root, NormKind::Rms)?;
    text.hparams.activation = match config.or("mlp_hidden_act", "relu2".to_string())?.as_str() {
        "relu2" => Activation::SquaredRelu,
        _ => config.activation("mlp_hidden_act", "silu")?,
    };
    text.decoder(|index, layer| {
        let norm = text.norm(&layer.at("norm"))?;
        let weights = layer.at("mixer");
        Ok(match kinds[index].as_str() {
            "M" | "mamba" | "linear_attention" => {
                Layer::new(Mamba::load(&text, norm, &weights, &mamba_shape(&text.config)?)?, Identity)
            }
            "*" | "attention" | "full_attention" => Layer::new(
                SelfAttention::separate(&text, norm, &weights, text.attention(None), Biases::all(false))?,
                Identity,
            ),
            "-" | "mlp" => Layer::new(Identity, mlp(&text, Some(norm), &weights, "intermediate_size")?),
            "E" | "moe" => Layer::new(Identity, LatentMoe::load(&text, norm, &weights)?),
            other => bail!("the layer type {other:?} is unknown; supported: mamba, attention, mlp and moe"),
        })
    })
}

fn mamba_shape(config: &Config) -> Result<MambaShape> {
    config.expect_silu("mamba_hidden_act")?;
    let heads = config.size("mamba_num_heads")?;
    Ok(MambaShape {
        heads,
        inner: heads * config.size("mamba_head_dim")?,
        groups: config.size(config.spelling(&["mamba_n_groups", "n_groups"]))?,
        state_dim: config.size("ssm_state_size")?,
        taps: config.size(config.spelling(&["mamba_d_conv", "conv_kernel"]))?,
        conv_bias: config.or(config.spelling(&["mamba_conv_bias", "use_conv_bias"]), true)?,
        projection_bias: config.flag("use_bias")?,
    })
}

fn mlp(text: &TextBuilder, norm: Option<Norm>, weights: &Weights, inner_key: &str) -> Result<Mlp> {
    let matrices = [weights.at("up_proj"), weights.at("down_proj")];
    Mlp::ungated(text, norm, matrices, text.config.size(inner_key)?, text.config.flag("mlp_bias")?)
}

struct LatentMoe {
    norm: Norm,
    gate: Linear,
    router: Router,
    /// Into and out of the narrower space that the routed experts work in, if they do.
    latent: Option<(Linear, Output)>,
    experts: RoutedExperts,
    shared: Mlp,
}

impl LatentMoe {
    fn load(text: &TextBuilder, norm: Norm, weights: &Weights) -> Result<Self> {
        let shape = v3_experts(text)?;
        let latent_size = text.config.optional_size("moe_latent_size")?;
        let width = latent_size.unwrap_or(text.hidden);
        let biased = text.config.flag("mlp_bias")?;
        let latent = latent_size.map(|width| {
            let into = weights.at("fc1_latent_proj").linear(width, text.hidden, biased)?;
            anyhow::Ok((into, text.output(&weights.at("fc2_latent_proj"), width, biased)?))
        });
        let matrix = |expert: usize, [name, in_mlx]: [&str; 2], outputs: usize, inputs: usize| {
            let stack = weights.at_any(&[format!("experts.{name}").as_str(), in_mlx]);
            if !stack.exists() {
                return weights.at("experts").at(expert).at(name).rows(&[outputs, inputs]);
            }
            Ok(stack.rows(&[shape.experts, outputs, inputs])?.slice(expert * outputs, outputs))
        };
        let expert = |expert| {
            let up = matrix(expert, ["up_proj", "switch_mlp.fc1"], shape.inner, width)?;
            Ok(ExpertRows::new(vec![up], matrix(expert, ["down_proj", "switch_mlp.fc2"], width, shape.inner)?))
        };
        Ok(Self {
            norm,
            gate: weights.with_precision(Precision::AtLeast8Bits).at("gate").linear(
                shape.experts,
                text.hidden,
                false,
            )?,
            router: shape.load_router(weights)?,
            latent: latent.transpose()?,
            experts: RoutedExperts::load(weights, &shape, text.activation, expert)?,
            shared: mlp(text, None, &weights.at("shared_experts"), "moe_shared_expert_intermediate_size")?,
        })
    }
}

impl FeedForward for LatentMoe {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [x, logits] = ops.norm_and_logits(x, &self.norm, &self.gate);
        let routing = ops.route(&logits, &self.router);
        let y = match &self.latent {
            None => self.experts.add_to(ops, &x, &routing, 1.0, residual),
            Some((into, out_of)) => {
                out_of.add_to(ops, &self.experts.sum(ops, &ops.linear(&x, into, Fused::default()), &routing), residual)
            }
        };
        self.shared.add_to(context, &x, &y)
    }
}
