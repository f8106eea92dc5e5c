//! The usual mixture-of-experts (MoE) layer: a router, routed experts, and perhaps a shared one.

use std::convert::identity;

use anyhow::{Result, ensure};
use tailrace_ops::{Fused, HiddenStates, Linear, Norm, Router, Scoring};

use super::{FeedForward, ForwardContext, Mlp, RoutedExperts, TextBuilder, exact_vector, find_experts};
use crate::{
    Config,
    weights::{Precision, Weights},
};

/// The sizes and routing of a family's experts.
#[derive(Clone)]
pub struct MoeShape {
    pub experts: usize,
    pub inner: usize,
    pub router: Router,
    /// The tensor under the block that holds the router's bias.
    pub router_bias: Option<&'static str>,
    /// Where the shared expert is, under the layer, and its width.
    pub shared: Option<(&'static str, usize)>,
    /// The shared expert is weighed by the sigmoid of `shared_expert_gate`.
    pub gates_shared: bool,
    /// Fused experts are stored with their inputs first, even where their shapes cannot show it.
    pub is_transposed: bool,
}

impl MoeShape {
    /// The router, with its bias from the block's weights.
    pub fn load_router(&self, weights: &Weights) -> Result<Router> {
        let bias = self.router_bias.map(|name| exact_vector(&weights.at(name), self.experts, identity)).transpose()?;
        Ok(Router { bias, ..self.router.clone() })
    }
}

/// A softmax over all the experts, then the top `num_experts_per_tok`, with no shared expert.
pub fn softmax_top_k(text: &TextBuilder, inner_key: &str, normalize: bool) -> Result<MoeShape> {
    top_k_of(&text.config, "num_experts_per_tok", inner_key, normalize)
}

pub fn top_k_of(config: &Config, top_k_key: &str, inner_key: &str, normalize: bool) -> Result<MoeShape> {
    let experts = config.size(config.spelling(&["num_experts", "num_local_experts", "n_routed_experts"]))?;
    let top_k = config.size(top_k_key)?;
    ensure!(top_k <= experts, "`{top_k_key}` is {top_k}, but there are only {experts} experts");
    let router = Router {
        top_k,
        scoring: Scoring::Softmax,
        bias: None,
        groups: None,
        normalize,
        scale: 1.0,
        expert_scales: None,
    };
    Ok(MoeShape {
        experts,
        inner: config.size(inner_key)?,
        router,
        router_bias: None,
        shared: None,
        gates_shared: false,
        is_transposed: false,
    })
}

pub struct Moe {
    norm: Norm,
    /// Each expert's logit, then the shared expert's if it is gated.
    gate: Linear,
    router: Router,
    count: usize,
    experts: RoutedExperts,
    scale: f32,
    shared: Option<Mlp>,
}

impl Moe {
    pub fn load(text: &TextBuilder, layer: &Weights, shape: &MoeShape) -> Result<Self> {
        let weights = layer.at_any(&["mlp", "block_sparse_moe", "feed_forward"]);
        let count = shape.experts;
        let careful = weights.with_precision(Precision::AtLeast8Bits);
        let mut gate =
            vec![careful.at_any(&["gate.gate_proj", "router.layer", "gate", "router"]).rows(&[count, text.hidden])?];
        if shape.gates_shared {
            gate.push(careful.at("shared_expert_gate").rows(&[1, text.hidden])?);
        }
        let shared = shape.shared.map(|(name, inner)| Mlp::gated(text, None, &layer.at(name), inner, false));
        Ok(Self {
            norm: text.norm(&layer.at_any(&["post_attention_layernorm", "ffn_norm", "pre_ff_layernorm"]))?,
            gate: weights.assemble(gate, None)?,
            router: shape.load_router(&weights)?,
            count,
            experts: RoutedExperts::load(
                &weights,
                shape,
                text.activation,
                find_experts(&weights, shape, text.hidden)?,
            )?,
            scale: text.residual_scale,
            shared: shared.transpose()?,
        })
    }
}

impl FeedForward for Moe {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [x, logits] = ops.norm_and_logits(x, &self.norm, &self.gate);
        let [logits, shared_gate] = logits.split([self.count, logits.width() - self.count]);
        let y = self.experts.add_to(ops, &x, &ops.route(&logits, &self.router), self.scale, residual);
        let Some(shared) = &self.shared else { return y };
        let gate = (shared_gate.width() > 0).then_some(&shared_gate);
        let fused = Fused { scale: self.scale, gate, residual: Some(&y), ..Fused::default() };
        ops.linear(&shared.inner(ops, &x), &shared.output.linear, fused)
    }
}
