//! The mixture-of-experts (MoE) layer, and its loader for every layout of experts.

use std::{convert::identity, iter::once};

use anyhow::{Result, ensure};
use tailrace_ops::{AroundNorm, Experts, Fused, HiddenStates, Linear, Norm, Ops, Router, Scoring, Waves};

use super::{FeedForward, Mlp, TextBuilder, expert_cache::ExpertCache, hparams::exact_vector};
use crate::weights::{Precision, Rows, Weights};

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
}

/// A softmax over all the experts, then the top `num_experts_per_tok`, with no shared expert.
pub fn softmax_top_k(text: &TextBuilder, inner_key: &str, normalize: bool) -> Result<MoeShape> {
    let config = &text.config;
    let experts = config.size(config.spelling(&["num_experts", "num_local_experts", "n_routed_experts"]))?;
    let top_k = config.size("num_experts_per_tok")?;
    ensure!(top_k <= experts, "`num_experts_per_tok` is {top_k}, but there are only {experts} experts");
    let router = Router { top_k, scoring: Scoring::Softmax, bias: None, groups: None, normalize, scale: 1.0 };
    Ok(MoeShape {
        experts,
        inner: config.size(inner_key)?,
        router,
        router_bias: None,
        shared: None,
        gates_shared: false,
    })
}

pub struct Moe {
    norm: Norm,
    /// Each expert's logit, then the shared expert's if it is gated.
    gate: Linear,
    router: Router,
    count: usize,
    /// Every expert, or when they are offloaded, the slots that hold some of them.
    experts: Experts,
    expert_cache: Option<ExpertCache>,
    scale: f32,
    shared: Option<Mlp>,
}

impl Moe {
    pub fn load(text: &TextBuilder, layer: &Weights, shape: &MoeShape) -> Result<Self> {
        let weights = layer.at_any(&["mlp", "block_sparse_moe"]);
        let loader = layer.loader;
        let count = shape.experts;
        let careful = weights.with_precision(Precision::AtLeast8Bits);
        let mut gate =
            vec![careful.at_any(&["gate.gate_proj", "router.layer", "gate", "router"]).rows(&[count, text.hidden])?];
        if shape.gates_shared {
            gate.push(careful.at("shared_expert_gate").rows(&[1, text.hidden])?);
        }
        let bias = shape.router_bias.map(|name| exact_vector(&weights.at(name), count, identity)).transpose()?;
        let shared = shape.shared.map(|(name, inner)| Mlp::gated(text, None, &layer.at(name), inner, false));

        let sources = (0..count).map(find_experts(&weights, count, shape.inner, text.hidden)?);
        let (gate_up, down) =
            sources.map(|rows| rows.map(|[gate, up, down]| (vec![gate, up], vec![down]))).collect::<Result<_>>()?;
        let layouts = loader.expert_layouts(gate_up, down, shape.router.top_k)?;
        let slots = loader.options.expert_slots.map_or(count, |slots| slots.min(count));
        let mut parts = loader.load(&layouts, Some(slots), slots)?;
        let down = parts.pop().expect("the last layout is the down projection");
        Ok(Self {
            norm: text.norm(&layer.at("post_attention_layernorm"))?,
            gate: weights.assemble(gate, None)?,
            router: Router { bias, ..shape.router.clone() },
            count,
            experts: Experts { gate_up: Linear { parts, bias: None }, down, activation: text.activation },
            expert_cache: (slots < count).then(|| ExpertCache::new(layouts, count, slots, loader.offload.clone())),
            scale: text.residual_scale,
            shared: shared.transpose()?,
        })
    }
}

/// Gives an expert's gate, up and down rows.
type ExpertRows<'a> = Box<dyn Fn(usize) -> Result<[Rows; 3]> + 'a>;

/// The tensor names decide the layout, because transformers can save one family in several.
fn find_experts<'a>(weights: &Weights<'a>, count: usize, inner: usize, hidden: usize) -> Result<ExpertRows<'a>> {
    let stacked = weights.at("switch_mlp");
    let fused = weights.at_any(&["experts.gate_up_proj", "input_linear"]);
    if stacked.exists() {
        let [gate, up] = ["gate_proj", "up_proj"].map(|name| stacked.at(name).rows(&[count, inner, hidden]));
        let stacks = [gate?, up?, stacked.at("down_proj").rows(&[count, hidden, inner])?];
        let expert_of =
            move |rows: &Rows, expert: usize| rows.slice(expert * rows.count() / count, rows.count() / count);
        Ok(Box::new(move |expert| Ok(stacks.each_ref().map(|rows| expert_of(rows, expert)))))
    } else if fused.exists() {
        let gate_up = fused.rows(&[count, 2 * inner, hidden])?;
        let down = weights.at_any(&["experts.down_proj", "output_linear"]).rows(&[count, hidden, inner])?;
        let half = move |index: usize| gate_up.slice(index * inner, inner);
        Ok(Box::new(move |expert| Ok([half(2 * expert), half(2 * expert + 1), down.slice(expert * hidden, hidden)])))
    } else {
        let experts = weights.at("experts");
        let is_numbered = (0..count).any(|expert| experts.at(expert).at("w1").exists());
        let [gate, up, down] = if is_numbered { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        Ok(Box::new(move |expert| {
            let rows = |name, shape: [usize; 2]| experts.at(expert).at(name).rows(&shape);
            Ok([rows(gate, [inner, hidden])?, rows(up, [inner, hidden])?, rows(down, [hidden, inner])?])
        }))
    }
}

impl FeedForward for Moe {
    fn add_to(&self, ops: &Ops, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let x = ops.norm(x, &self.norm, AroundNorm::default());
        let logits = ops.linear(&x, &self.gate, Fused { f32_output: true, ..Fused::default() });
        let [logits, shared_gate] = logits.split([self.count, logits.width() - self.count]);
        let routing = ops.route(&logits, &self.router);
        let add_experts =
            |waves: Waves<'_>| ops.experts(&x, &routing.weights, waves, &self.experts, self.scale, residual);
        let y = match &self.expert_cache {
            Some(expert_cache) => expert_cache.run(ops, &self.experts, &routing, add_experts),
            None => add_experts(&mut once(routing.experts.clone())),
        };
        let Some(shared) = &self.shared else { return y };
        let gate = (shared_gate.width() > 0).then_some(&shared_gate);
        let fused = Fused { scale: self.scale, gate, residual: Some(&y), ..Fused::default() };
        ops.linear(&shared.inner(ops, &x), &shared.output.linear, fused)
    }
}
