//! MPNet: RoBERTa's layers, with a learned bias on each score by the distance between query and key.

use anyhow::Result;
use tailrace_mlx::Dtype;
use tailrace_ops::CachelessAttention;

use super::{
    bert::{ROBERTA_CLASSIFIER, Variant},
    encoder::Body,
    post_norm::{AttentionKind, body, hparams},
};
use crate::{Config, weights::Weights};

/// transformers fixes these, whatever the config says.
const BUCKETS: usize = 32;
const REACH: isize = 128;

pub(super) fn build(config: &Config, root: &Weights, classifies: bool) -> Result<Body> {
    let hparams = hparams(config)?;
    let heads = hparams.heads;
    let body = body(root, &["mpnet"]);
    let by_bucket = &body.at("encoder.relative_attention_bias.weight").floats(&[BUCKETS, heads])?;
    let of_head = |head| (-REACH..=REACH).map(move |distance| by_bucket[bucket(distance) * heads + head]);
    let by_distance: Vec<f32> = (0..heads).flat_map(of_head).collect();
    let relative_bias = Some(root.loader.vector(&by_distance, &[heads, by_distance.len() / heads], Dtype::F32));
    let scale = hparams.attention(None).scale;
    let variant = Variant {
        body,
        pad_token: Some(1),
        token_types: None,
        attention: AttentionKind::Cacheless(CachelessAttention { heads, scale, relative_bias }),
        attention_names: ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"],
        classifier: classifies.then_some(ROBERTA_CLASSIFIER),
    };
    variant.build(config, root)
}

/// Keys after the query have the upper half of the buckets. In each half, the first 8 distances have one each, and
/// then there are two for each doubling.
fn bucket(distance: isize) -> usize {
    let half = BUCKETS / 2;
    let steps = distance.unsigned_abs();
    let within = if steps < half / 2 { steps } else { (2 + steps.pow(2).ilog2() as usize).min(half - 1) };
    within + if distance > 0 { half } else { 0 }
}
