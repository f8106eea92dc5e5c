//! The parts that layers are made of. Each owns the norm before it and adds its result to the residual stream.

mod attention;
mod delta_net;
mod expert_cache;
mod hparams;
mod latent;
mod layer;
mod mamba;
mod mlp;
mod moe;
mod output;
mod rope;
mod text;

pub(crate) use attention::{Biases, SelfAttention};
pub(crate) use delta_net::DeltaNet;
pub(crate) use hparams::{HParams, NormKind};
pub(crate) use latent::LatentAttention;
pub(crate) use layer::{FeedForward, Layer, Mixer};
pub(crate) use mamba::Mamba;
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Moe, MoeShape, softmax_top_k};
use output::{Output, normed};
pub(crate) use rope::Rotary;
pub(crate) use text::TextBuilder;
