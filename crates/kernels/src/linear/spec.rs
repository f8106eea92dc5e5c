//! What a matmul is asked to compute.

use crate::{
    Deltas, Matrix, Norm, Rows,
    rows::RowsMut,
    simd::{LANES, Vector, math},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    SquaredRelu,
    /// `x sigmoid(alpha x)` of the gate capped at `limit`, times one more than the up projection clamped to `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

impl Activation {
    #[inline(always)]
    pub(crate) fn apply<V: Vector>(self, values: &mut [f32]) {
        let (vectors, rest) = values.as_chunks_mut::<LANES>();
        for vector in vectors {
            self.of(V::read(vector)).write(vector);
        }
        if !rest.is_empty() {
            self.of(V::read_some(rest, 0.0)).write_some(rest);
        }
    }

    #[inline(always)]
    fn of<V: Vector>(self, x: V) -> V {
        match self {
            Self::Silu => math::silu(x),
            Self::Gelu => math::gelu(x),
            Self::GeluTanh => math::gelu_tanh(x),
            Self::SquaredRelu => x.if_below(V::zero(), V::zero(), x * x),
            Self::ClampedSwiglu { alpha, limit } => {
                let capped = V::splat(limit).if_below(x, V::splat(limit), x);
                capped * math::sigmoid(capped * V::splat(alpha))
            }
        }
    }

    /// Multiplies activated gates by the up projection.
    #[inline(always)]
    pub(crate) fn gate(self, gates: &mut [f32], ups: &[f32]) {
        match self {
            Self::ClampedSwiglu { limit, .. } => {
                gates.iter_mut().zip(ups).for_each(|(gate, up)| *gate *= up.clamp(-limit, limit) + 1.0);
            }
            _ => math::multiply(gates, ups),
        }
    }
}

/// `residual + scale * sigmoid(gate) * activation(norm(input) * weights^T + bias)`.
#[derive(Debug, Clone, Copy)]
pub struct Linear<'a> {
    pub input: Rows<'a>,
    pub norm: Option<Norm<'a>>,
    /// Their rows, one matrix after another, give the output's columns.
    pub weights: &'a [Matrix<'a>],
    pub bias: Option<&'a [f32]>,
    /// Applied after the bias.
    pub deltas: Deltas<'a>,
    pub activation: Option<Activation>,
    /// Whether the activated first half of the columns multiplies the second half.
    pub gated: bool,
    pub scale: f32,
    /// One value for each token.
    pub gate: Option<Rows<'a>>,
    pub residual: Option<Rows<'a>>,
}

impl<'a> Linear<'a> {
    /// The bare matmul.
    pub fn new(input: Rows<'a>, weights: &'a [Matrix<'a>]) -> Self {
        Self {
            input,
            norm: None,
            weights,
            bias: None,
            deltas: Deltas::default(),
            activation: None,
            gated: false,
            scale: 1.0,
            gate: None,
            residual: None,
        }
    }

    pub(crate) fn out_width(&self) -> usize {
        self.weights.iter().map(|matrix| matrix.rows).sum::<usize>() / if self.gated { 2 } else { 1 }
    }
}

/// A [`Linear`] with somewhere to write.
pub(crate) struct Matmul<'a> {
    pub linear: Linear<'a>,
    /// The input row of each output row, where they differ.
    pub picks: Option<&'a [usize]>,
    pub out: RowsMut<'a>,
}
