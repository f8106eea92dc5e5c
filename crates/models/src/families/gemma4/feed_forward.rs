//! The rest of a Gemma 4 layer: an MLP with experts beside it, the layer's own embedding, and a scalar over it all.

use std::convert::identity;

use anyhow::{Result, ensure};
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, Linear, Norm, Ops, Pointwise, Router};

use crate::{
    layers::{
        FeedForward, ForwardContext, Mlp, Output, RoutedExperts, TextBuilder, exact_vector, find_experts, top_k_of,
    },
    weights::{Precision, Weights},
};

pub struct Gemma4FeedForward {
    mlp: Mlp,
    experts: Option<ExpertBranch>,
    /// Over the MLP's output, or the sum of the two branches.
    norm: Norm,
    per_layer: Option<PerLayerInput>,
    activation: Activation,
    scalar: f32,
}

struct ExpertBranch {
    router_norm: Norm,
    gate: Linear,
    router: Router,
    norm_before: Norm,
    experts: RoutedExperts,
    norm_after: Norm,
}

/// The way of the layer's own embedding into the residual stream.
struct PerLayerInput {
    gate: Linear,
    output: Output,
    norm: Norm,
}

impl Gemma4FeedForward {
    pub fn load(text: &TextBuilder, layer: &Weights, inner: usize, per_layer_width: usize) -> Result<Self> {
        let norm = |name| text.norm(&layer.at(name));
        let experts = text.config.flag("enable_moe_block")?.then(|| ExpertBranch::load(text, layer)).transpose()?;
        let mut mlp = Mlp::gated(text, Some(norm("pre_feedforward_layernorm")?), &layer.at("mlp"), inner, false)?;
        mlp.output.norm = experts.is_some().then(|| norm("post_feedforward_layernorm_1")).transpose()?;
        let per_layer = (per_layer_width > 0).then(|| {
            let gate = layer.at("per_layer_input_gate").linear(per_layer_width, text.hidden, false)?;
            let output = text.output(&layer.at("per_layer_projection"), per_layer_width, false)?;
            anyhow::Ok(PerLayerInput { gate, output, norm: norm("post_per_layer_input_norm")? })
        });
        let scalar = if layer.loader.is_random() { 1.0 } else { layer.at("layer_scalar").floats(&[1])?[0] };
        ensure!(scalar.is_finite(), "a `layer_scalar` is {scalar}");
        let norm = norm("post_feedforward_layernorm")?;
        Ok(Self { mlp, experts, norm, per_layer: per_layer.transpose()?, activation: text.activation, scalar })
    }
}

impl ExpertBranch {
    fn load(text: &TextBuilder, layer: &Weights) -> Result<Self> {
        let shape = top_k_of(
            &text.config,
            "top_k_experts",
            text.config.spelling(&["moe_intermediate_size", "expert_intermediate_size"]),
            true,
        )?;
        let router = layer.at("router").with_precision(Precision::AtLeast8Bits);
        let mut scale = router.at("scale").floats(&[text.hidden])?;
        scale.iter_mut().for_each(|value| *value /= (text.hidden as f32).sqrt());
        let expert_scales = Some(exact_vector(&router.at("per_expert_scale"), shape.experts, identity)?);
        Ok(Self {
            router_norm: text.rms_norm(layer, &scale),
            gate: router.at("proj").linear(shape.experts, text.hidden, false)?,
            router: Router { expert_scales, ..shape.router.clone() },
            norm_before: text.norm(&layer.at("pre_feedforward_layernorm_2"))?,
            experts: RoutedExperts::load(layer, &shape, text.activation, find_experts(layer, &shape, text.hidden)?)?,
            norm_after: text.norm(&layer.at("post_feedforward_layernorm_2"))?,
        })
    }

    fn add_to(&self, ops: &Ops, x: &HiddenStates, dense: &HiddenStates) -> HiddenStates {
        let for_logits = Fused { norm: Some(&self.router_norm), f32_output: true, ..Fused::default() };
        let routing = ops.route(&ops.linear(x, &self.gate, for_logits), &self.router);
        let routed = self.experts.sum(ops, &ops.norm(x, &self.norm_before, AroundNorm::default()), &routing);
        ops.norm(&routed, &self.norm_after, plus(dense))
    }
}

impl FeedForward for Gemma4FeedForward {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let mut branch = self.mlp.output.apply(ops, &self.mlp.inner(ops, x), None);
        if let Some(experts) = &self.experts {
            branch = experts.add_to(ops, x, &branch);
        }
        let scale = Some(self.scalar);
        let Some((per_layer, inputs)) = self.per_layer.as_ref().zip(context.per_layer_inputs.as_ref()) else {
            return ops.norm(&branch, &self.norm, AroundNorm { scale, ..plus(residual) });
        };
        let y = ops.norm(&branch, &self.norm, plus(residual));
        let width = per_layer.gate.outputs();
        let before = context.layer * width;
        let [_, own, _] = inputs.split([before, width, inputs.width() - before - width]);
        let gate = ops.linear(&y, &per_layer.gate, Fused { activation: Some(self.activation), ..Fused::default() });
        let gated = ops.pointwise(&gate, Pointwise::Multiply(&context.narrowed(&own)));
        ops.norm(&per_layer.output.apply(ops, &gated, None), &per_layer.norm, AroundNorm { scale, ..plus(&y) })
    }
}

fn plus(residual: &HiddenStates) -> AroundNorm<'_> {
    AroundNorm { residual: Some(residual), ..AroundNorm::default() }
}
