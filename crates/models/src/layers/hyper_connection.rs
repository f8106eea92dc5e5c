//! Hyper-connections: several residual streams, of which each block reads a gated mix and to which it writes back.
//!
//! The first layer copies the embeddings into every stream, and the last one mixes the streams down to one again.

use anyhow::Result;
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, LayerCacheSpec, Linear, Norm, Ops, Streams};

use super::{FeedForward, ForwardContext, Layer, Mixer, Mlp, TextBuilder};
use crate::weights::{Precision, Weights};

/// A mixer with no norm before it and no residual after.
pub trait Block {
    fn cache_specs(&self) -> Vec<LayerCacheSpec>;

    fn apply(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates;
}

pub struct HyperConnection {
    mix: StreamMix,
    /// A gate for each stream.
    inject: Linear,
}

struct StreamMix {
    /// Over each stream. Its weight is divided by their number, as every use of its result is.
    norm: Norm,
    down: Linear,
    up: Linear,
}

impl HyperConnection {
    pub fn load(text: &TextBuilder, weights: &Weights) -> Result<Self> {
        let count = text.config.size("hc_count")?;
        let inject = weights.with_precision(Precision::AtLeast8Bits).at("block_inject_weight");
        Ok(Self { mix: StreamMix::load(text, weights)?, inject: inject.linear(count, count * text.hidden, false)? })
    }

    fn around(
        &self,
        ops: &Ops,
        streams: &HiddenStates,
        block: impl FnOnce(&HiddenStates) -> HiddenStates,
    ) -> HiddenStates {
        let [normed, mixed] = self.mix.apply(ops, streams);
        let gates = ops.linear(&normed, &self.inject, Fused::default());
        drop(normed);
        ops.streams(streams, Streams::Add { gates: &gates, addend: &block(&mixed) })
    }
}

impl StreamMix {
    fn load(text: &TextBuilder, weights: &Weights) -> Result<Self> {
        let count = text.config.size("hc_count")?;
        let rank = text.config.size("hc_lowrank")?;
        let width = count * text.hidden;
        let stored = weights.at("hc_norm.weight").floats(&[width])?;
        let weight: Vec<f32> = stored.into_iter().map(|value| (1.0 + value) / count as f32).collect();
        Ok(Self {
            norm: Norm { span: text.hidden, ..text.rms_norm(weights, &weight) },
            down: weights.at("input_mix_weight_down").linear(rank, width, false)?,
            up: weights.at("input_mix_weight_up").linear(width, rank, false)?,
        })
    }

    /// The normed streams, and their mix.
    fn apply(&self, ops: &Ops, streams: &HiddenStates) -> [HiddenStates; 2] {
        let normed = ops.norm(streams, &self.norm, AroundNorm::default());
        let low = ops.linear(&normed, &self.down, Fused { activation: Some(Activation::Silu), ..Fused::default() });
        let gates = ops.linear(&low, &self.up, Fused::default());
        let mixed = ops.streams(&normed, Streams::Mix { gates: &gates, width: self.norm.span });
        [normed, mixed]
    }
}

/// `last` is where the model's last layer finds its final mix.
pub fn stream_layer(
    text: &TextBuilder,
    mixer: (HyperConnection, Box<dyn Block>),
    mlp: (HyperConnection, Mlp),
    last: Option<&Weights>,
) -> Result<Layer> {
    // The streams before and after a block, normed, and their gates.
    text.body.loader.footprint.borrow_mut().held_width = 4 * mixer.0.inject.inputs();
    let last = last.map(|weights| StreamMix::load(text, weights)).transpose()?;
    Ok(Layer::new(
        StreamMixer { connection: mixer.0, block: mixer.1 },
        StreamMlp { connection: mlp.0, mlp: mlp.1, last },
    ))
}

struct StreamMixer {
    connection: HyperConnection,
    block: Box<dyn Block>,
}

impl Mixer for StreamMixer {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        self.block.cache_specs().into_iter().next()
    }

    fn cache_specs(&self) -> Vec<LayerCacheSpec> {
        self.block.cache_specs()
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let streams = match self.connection.inject.inputs() / x.width() {
            1 => x.clone(),
            count => context.ops.concatenate(&vec![x; count]),
        };
        self.connection.around(context.ops, &streams, |x| self.block.apply(context, x))
    }
}

struct StreamMlp {
    connection: HyperConnection,
    mlp: Mlp,
    last: Option<StreamMix>,
}

impl FeedForward for StreamMlp {
    fn add_to(&self, context: &ForwardContext, _: &HiddenStates, streams: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let streams =
            self.connection.around(ops, streams, |x| self.mlp.output.apply(ops, &self.mlp.inner(ops, x), None));
        let Some(last) = &self.last else { return streams };
        let [_, mixed] = last.apply(ops, &streams);
        mixed
    }
}
