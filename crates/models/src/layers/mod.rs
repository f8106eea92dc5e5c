//! The parts that layers are made of. Each owns the norm before it and adds its result to the residual stream.

mod attention;
mod context;
mod delta_net;
mod expert_cache;
mod experts;
mod hparams;
mod hyper_connection;
mod latent;
mod layer;
mod long_rope;
mod mamba;
mod mlp;
mod moe;
mod output;
mod per_layer_embedding;
mod rope;
mod text;

pub(crate) use attention::{Biases, SelfAttention};
pub(crate) use context::{ForwardContext, SharedKv};
pub(crate) use delta_net::{DeltaNet, DeltaRule, DeltaShape};
pub(crate) use experts::{ExpertRows, RoutedExperts, find_experts};
pub(crate) use hparams::{HParams, NormKind, conv, exact_vector};
pub(crate) use hyper_connection::{Block, HyperConnection, stream_layer};
pub(crate) use latent::LatentAttention;
pub(crate) use layer::{FeedForward, Identity, Layer, Mixer};
pub(crate) use long_rope::Positions;
pub(crate) use mamba::{Mamba, MambaShape};
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Moe, MoeShape, softmax_top_k, top_k_of};
pub(crate) use output::{Output, normed};
pub(crate) use per_layer_embedding::PerLayerEmbedding;
pub(crate) use rope::Rotary;
pub(crate) use text::TextBuilder;
