//! The parameters of the ops that carry state from token to token.

use std::{cell::OnceCell, rc::Rc};

use tailrace_mlx::Array;

use crate::{HiddenStates, Norm};

/// Rotary position embedding over `2 * pairs` consecutive dimensions of each head.
#[derive(Debug)]
pub struct Rope {
    /// f32 `[pairs]`. Pair `i` of a token rotates by `position[axes[i]] * frequencies[i]`.
    pub frequencies: Array,
    /// LongRoPE's, which take their place for a token whose `position[1]` is negative. Every axis must then be 0.
    pub short_frequencies: Option<Array>,
    /// Takes the place of `scale` for those tokens.
    pub short_scale: f32,
    /// u32 `[pairs]`, each 0, 1 or 2.
    pub axes: Array,
    /// The first dimension that rotates.
    pub first: usize,
    /// Pair `i` is dimensions `2i` and `2i + 1`, rather than `i` and `i + pairs`.
    pub interleaved: bool,
    /// Multiplies the dimensions that rotate.
    pub scale: f32,
    /// The reciprocals of the frequencies, which the stock op takes.
    pub(crate) periods: OnceCell<Array>,
}

impl Rope {
    pub fn pairs(&self) -> usize {
        self.frequencies.size()
    }
}

/// In order: clip, norm and rotate, write keys and values into the KV cache, attend, gate.
///
/// Query head `h` reads key head `h / (heads / kv_heads)`.
#[derive(Debug, Clone)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// A value is the first `value_dim` dimensions of its key, so only keys are cached.
    pub latent: bool,
    /// Multiplies each score.
    pub scale: f32,
    /// With `window`, it decides what a query sees: see [`Self::visible`].
    pub causal: bool,
    pub window: Option<usize>,
    /// The entries form chunks of `window`, and a causal query sees only its own chunk.
    pub chunked: bool,
    pub images: ImageMask,
    /// f32 `[heads]`: a score that joins each softmax and has no value.
    pub sinks: Option<Array>,
    /// An earlier call of this step wrote the same keys and values to this layer, so a form may skip the write.
    pub is_written: bool,
    /// Clamps queries, keys and values to this magnitude.
    pub clip: Option<f32>,
    /// Over the first `span` dimensions of each head. A longer weight has `span` values for each head.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub norm_after_rope: bool,
    pub rope: Option<Rc<Rope>>,
    pub query_scaling: Option<QueryScaling>,
}

/// What a causal query inside one of [`crate::BatchSequence::images`] sees of that image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ImageMask {
    Causal,
    /// Also its later entries.
    Ahead,
    /// All of it, even beyond the window.
    Whole,
}

/// Multiplies a query by `1 + beta * ln(1 + floor((position[0] + offset) / period))`.
#[derive(Debug, Clone, Copy)]
pub struct QueryScaling {
    pub beta: f32,
    pub period: usize,
    pub offset: i32,
}

impl QueryScaling {
    pub fn factor(&self, position: i32) -> f32 {
        1.0 + self.beta * (((position + self.offset) / self.period as i32) as f32).ln_1p()
    }
}

/// The inputs of attention, each with its heads side by side.
#[derive(Debug, Clone, Copy)]
pub struct Projections<'a> {
    pub queries: &'a HiddenStates,
    pub keys: &'a HiddenStates,
    /// Absent exactly when the attention is latent.
    pub values: Option<&'a HiddenStates>,
    /// The output is multiplied by its sigmoid.
    pub gate: Option<&'a HiddenStates>,
}

/// Each token attends to the whole of its own sequence in the batch, and nothing is kept.
#[derive(Debug, Clone)]
pub struct CachelessAttention {
    pub heads: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// f32 `[heads, 2 * reach + 1]`. A score gains the entry `reach + key - query`, or the nearest that there is.
    pub relative_bias: Option<Array>,
}

/// A causal depthwise convolution.
#[derive(Debug, Clone)]
pub struct Conv {
    /// A vector `[taps, channels]`. The last tap meets the current token.
    pub weight: Array,
    pub bias: Option<Array>,
    /// Whether SiLU follows it.
    pub is_activated: bool,
    /// The input is then `[before, after, x]`, and the output is `after * conv(before * x)`.
    pub is_gated: bool,
    /// `[channels, taps, 1]`, which the stock op takes.
    pub(crate) channels_first: OnceCell<Array>,
}

impl Conv {
    pub fn new(weight: Array, bias: Option<Array>) -> Self {
        Self { weight, bias, is_activated: true, is_gated: false, channels_first: OnceCell::new() }
    }

    pub fn taps(&self) -> usize {
        self.weight.dim(0)
    }

    pub fn channels(&self) -> usize {
        self.weight.dim(1)
    }
}

/// Mamba-2. The input is `[x, B, C]`; head `h` uses group `h / (heads / groups)` of `B` and `C`. For each token:
///
/// ```text
/// dt = clamp(softplus(step + step_bias), step_limit)
/// S  = exp(rate * dt) S + dt x Bᵀ        [head_dim, state_dim]
/// y  = S C + skip * x
/// ```
#[derive(Debug, Clone)]
pub struct Ssm {
    pub heads: usize,
    pub head_dim: usize,
    pub state_dim: usize,
    pub groups: usize,
    pub dt_limit: (f32, f32),
    /// These three are f32 `[heads]`. Rates are negative.
    pub rate: Array,
    pub dt_bias: Array,
    pub skip: Array,
}

/// Mamba-1, where each element of the state decays at its own rate. For each token and channel:
///
/// ```text
/// dt = softplus(step)
/// S  = exp(rate * dt) S + dt x B        [state_dim]
/// y  = S · C + skip * x
/// ```
#[derive(Debug, Clone)]
pub struct SelectiveScan {
    /// f32 `[channels, state_dim]`, negative.
    pub rate: Array,
    /// f32 `[channels]`.
    pub skip: Array,
}

impl SelectiveScan {
    /// The shape of its state in the KV cache.
    pub fn matrices(&self) -> [usize; 3] {
        [1, self.rate.dim(0), self.rate.dim(1)]
    }
}

/// Gated DeltaNet. The input is `[q, k, v]`; value head `h` uses key head `h / (value_heads / key_heads)`.
///
/// ```text
/// k = k / sqrt(|k|² + 1e-6), and q likewise, then divided by sqrt(key_dim)
/// S = exp(rate * softplus(step + step_bias)) S        [value_dim, key_dim]
/// S = S + sigmoid(beta) (v - S k) kᵀ
/// y = S q
/// ```
#[derive(Debug, Clone)]
pub struct GatedDelta {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// These two are f32 `[value_heads]`. Rates are negative.
    pub rate: Array,
    pub dt_bias: Array,
    /// Starts empty. The portable form keeps its constants here, in the shapes of one token.
    pub shaped: OnceCell<[Array; 4]>,
}
