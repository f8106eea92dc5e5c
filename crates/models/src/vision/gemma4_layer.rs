//! A layer of Gemma 4's tower. In the E models each matmul clamps its input and its output, so none can be fused.

use std::{f32::consts::FRAC_2_PI, rc::Rc};

use anyhow::Result;
use tailrace_mlx::Array;
use tailrace_ops::{
    Activation, AroundNorm, Attention, Fused, HiddenStates, LayerCacheSpec, Linear, Norm, Ops, Projections, Rope,
};

use crate::{
    layers::{FeedForward, ForwardContext, HParams, Layer, Mixer},
    weights::{Rows, Weights},
};

/// The checkpoint pairs a head's first quarter with its second, and its third with its fourth. In this order they pair
/// as the two halves of a head do.
const QUARTERS: [usize; 4] = [0, 2, 1, 3];

pub fn load(hparams: &HParams, layer: &Weights, rope: &Rc<Rope>, inner: usize, is_clipped: bool) -> Result<Layer> {
    let HParams { hidden, heads, kv_heads, head_dim, .. } = *hparams;
    let quarter = head_dim / 4;
    let clipped = |name, outputs: usize, inputs: usize, arrange: &dyn Fn(Rows) -> Vec<Rows>| {
        let weights = layer.at(name);
        let bounds = |side| {
            let [min, max] = ["min", "max"].map(|end| weights.at(format!("{side}_{end}")).floats(&[]));
            anyhow::Ok([min?[0], max?[0]])
        };
        let bounds = is_clipped.then(|| anyhow::Ok([bounds("input")?, bounds("output")?])).transpose()?;
        anyhow::Ok(Clipped {
            linear: weights.assemble(arrange(weights.at("linear").rows(&[outputs, inputs])?), None)?,
            bounds,
        })
    };
    let plain = |rows| vec![rows];
    let paired = |rows: Rows| {
        (0..rows.count() / quarter).map(|at| rows.slice((at / 4 * 4 + QUARTERS[at % 4]) * quarter, quarter)).collect()
    };
    let head_norm = |name| {
        let weight = layer.at(name).floats(&[head_dim])?;
        anyhow::Ok(Some(hparams.rms_norm(layer, &QUARTERS.map(|at| &weight[at * quarter..][..quarter]).concat())))
    };
    let norms = |before, after| anyhow::Ok([hparams.norm(&layer.at(before))?, hparams.norm(&layer.at(after))?]);
    let attention = ClippedAttention {
        norms: norms("input_layernorm", "post_attention_layernorm")?,
        qkv: [
            clipped("self_attn.q_proj", heads * head_dim, hidden, &paired)?,
            clipped("self_attn.k_proj", kv_heads * head_dim, hidden, &paired)?,
            clipped("self_attn.v_proj", kv_heads * head_dim, hidden, &plain)?,
        ],
        value_norm: hparams.weightless_norm(layer, head_dim),
        spec: Attention {
            causal: false,
            scale: 1.0,
            query_norm: head_norm("self_attn.q_norm.weight")?,
            key_norm: head_norm("self_attn.k_norm.weight")?,
            ..hparams.attention(Some(rope))
        },
        output: clipped("self_attn.o_proj", hidden, heads * head_dim, &plain)?,
    };
    let mlp = ClippedMlp {
        norms: norms("pre_feedforward_layernorm", "post_feedforward_layernorm")?,
        gate: clipped("mlp.gate_proj", inner, hidden, &plain)?,
        up: clipped("mlp.up_proj", inner, hidden, &plain)?,
        down: clipped("mlp.down_proj", hidden, inner, &plain)?,
    };
    Ok(Layer::new(attention, mlp))
}

struct Clipped {
    linear: Linear,
    /// The least and the most of the input, then of the output.
    bounds: Option<[[f32; 2]; 2]>,
}

impl Clipped {
    fn apply(&self, ops: &Ops, x: &HiddenStates) -> HiddenStates {
        let Some([input, output]) = self.bounds else { return ops.linear(x, &self.linear, Fused::default()) };
        let clamped =
            |x: Array, [min, max]: [f32; 2]| HiddenStates::new(x.maximum(&x.constant(min)).minimum(&x.constant(max)));
        clamped(ops.linear(&clamped(x.to_array(), input), &self.linear, Fused::default()).to_array(), output)
    }

    fn apply_with_gelu(&self, ops: &Ops, x: &HiddenStates) -> Array {
        if self.bounds.is_none() {
            return ops
                .linear(x, &self.linear, Fused { activation: Some(Activation::GeluTanh), ..Fused::default() })
                .to_array();
        }
        let y = self.apply(ops, x).to_array();
        &y * (&y + (&y * &y * &y).scaled(0.044_715)).scaled(2.0 * FRAC_2_PI.sqrt()).sigmoid()
    }
}

struct ClippedAttention {
    /// Before the block and after it.
    norms: [Norm; 2],
    qkv: [Clipped; 3],
    value_norm: Norm,
    spec: Attention,
    output: Clipped,
}

impl Mixer for ClippedAttention {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        Some(LayerCacheSpec::of(&self.spec))
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let normed = ops.norm(x, &self.norms[0], AroundNorm::default());
        let [queries, keys, values] = self.qkv.each_ref().map(|clipped| clipped.apply(ops, &normed));
        let values = ops.norm(&values, &self.value_norm, AroundNorm::default());
        let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
        let y = self.output.apply(ops, &ops.attend(inputs, &self.spec, context.batch, context.cache_layer));
        ops.norm(&y, &self.norms[1], AroundNorm { residual: Some(x), ..AroundNorm::default() })
    }
}

struct ClippedMlp {
    norms: [Norm; 2],
    gate: Clipped,
    up: Clipped,
    down: Clipped,
}

impl FeedForward for ClippedMlp {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let x = ops.norm(x, &self.norms[0], AroundNorm::default());
        let inner = HiddenStates::new(self.gate.apply_with_gelu(ops, &x) * self.up.apply(ops, &x).to_array());
        ops.norm(
            &self.down.apply(ops, &inner),
            &self.norms[1],
            AroundNorm { residual: Some(residual), ..AroundNorm::default() },
        )
    }
}
