//! The hyperparameters that all the layers of a text model, or of a vision tower, share.

use std::rc::Rc;

use anyhow::Result;
use tailrace_mlx::{Array, Dtype};
use tailrace_ops::{Activation, Attention, Conv, ImageMask, Norm, Rope};

use super::Output;
use crate::weights::Weights;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Multiplies by one plus the stored weight.
    RmsOnePlus,
    /// Layer norm, with a bias.
    Layer,
}

#[derive(Debug, Clone, Copy)]
pub struct HParams {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub activation: Activation,
    pub norm_kind: NormKind,
    pub eps: f32,
    /// Multiplies each block's output.
    pub residual_scale: f32,
}

impl HParams {
    /// A norm over the hidden state.
    pub fn norm(&self, weights: &Weights) -> Result<Norm> {
        self.norm_over(weights, self.hidden)
    }

    pub fn norm_over(&self, weights: &Weights, span: usize) -> Result<Norm> {
        let mut weight = weights.at("weight").floats(&[span])?;
        if self.norm_kind == NormKind::RmsOnePlus {
            weight.iter_mut().for_each(|value| *value += 1.0);
        }
        let centered = self.norm_kind == NormKind::Layer;
        let bias = centered.then(|| weights.at("bias").floats(&[span])).transpose()?.map(|bias| weights.upload(&bias));
        Ok(Norm { centered, span, eps: self.eps, weight: weights.upload(&weight), bias })
    }

    /// An RMS norm with no learned weight.
    pub fn weightless_norm(&self, weights: &Weights, span: usize) -> Norm {
        self.rms_norm(weights, &vec![1.0; span])
    }

    pub fn rms_norm(&self, weights: &Weights, weight: &[f32]) -> Norm {
        Norm { centered: false, span: weight.len(), eps: self.eps, weight: weights.upload(weight), bias: None }
    }

    /// Plain causal attention, for a family to adjust.
    pub fn attention(&self, rope: Option<&Rc<Rope>>) -> Attention {
        Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            key_dim: self.head_dim,
            value_dim: self.head_dim,
            latent: false,
            scale: (self.head_dim as f32).sqrt().recip(),
            causal: true,
            window: None,
            chunked: false,
            images: ImageMask::Causal,
            sinks: None,
            is_written: false,
            clip: None,
            query_norm: None,
            key_norm: None,
            norm_after_rope: false,
            rope: rope.cloned(),
            query_scaling: None,
        }
    }

    /// Adds a norm over each head of the queries and of the keys.
    pub fn with_head_norms(&self, spec: Attention, weights: &Weights, names: [&str; 2]) -> Result<Attention> {
        let [query, key] = names.map(|name| self.norm_over(&weights.at(name), self.head_dim));
        Ok(Attention { query_norm: Some(query?), key_norm: Some(key?), ..spec })
    }

    pub fn output(&self, weights: &Weights, inputs: usize, biased: bool) -> Result<Output> {
        Ok(Output { linear: weights.linear(self.hidden, inputs, biased)?, scale: self.residual_scale, norm: None })
    }
}

/// The convolution of a recurrent mixer. PyTorch and MLX differ only in where its axis of length one lies.
pub fn conv(weights: &Weights, channels: usize, taps: usize, biased: bool) -> Result<Conv> {
    let stored = weights.at("weight").floats(&[channels, taps])?;
    let by_tap: Vec<f32> = (0..taps * channels).map(|at| stored[at % channels * taps + at / channels]).collect();
    let bias = biased.then(|| weights.at("bias").floats(&[channels])).transpose()?;
    let weight = weights.loader.vector(&by_tap, &[taps, channels], weights.loader.ops.vector_dtype());
    Ok(Conv::new(weight, bias.map(|bias| weights.upload(&bias))))
}

/// A vector that stays in f32 whatever the model's precision.
pub fn exact_vector(weights: &Weights, length: usize, transform: fn(f32) -> f32) -> Result<Array> {
    let values: Vec<f32> = weights.floats(&[length])?.into_iter().map(transform).collect();
    Ok(weights.loader.vector(&values, &[length], Dtype::F32))
}
