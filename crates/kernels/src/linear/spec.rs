//! What a matmul is asked to compute.

use crate::{
    Matrix, Norm, Rows,
    rows::RowsMut,
    simd::{LANES, Vector, math},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

impl Activation {
    #[inline(always)]
    pub(crate) fn apply<V: Vector>(self, values: &mut [f32]) {
        for chunk in values.chunks_mut(LANES) {
            let x = V::read_some(chunk, 0.0);
            let activated = match self {
                Self::Silu => math::silu(x),
                Self::Gelu => math::gelu(x),
                Self::GeluTanh => math::gelu_tanh(x),
            };
            activated.write_some(chunk);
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
