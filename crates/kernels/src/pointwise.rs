//! Functions of each value by itself.

use crate::{Cpu, Rows, simd::math};

#[derive(Debug, Clone, Copy)]
pub enum Pointwise<'a> {
    Scale(f32),
    /// By a factor for each value, or one for each row.
    Multiply(Rows<'a>),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

impl Cpu {
    pub fn pointwise(&self, input: Rows, function: Pointwise, out: &mut [f32]) {
        self.for_rows(out, input.width, &|token, out| {
            out.copy_from_slice(input.row(token));
            match function {
                Pointwise::Scale(factor) => math::scale(out, factor),
                Pointwise::Multiply(factors) if factors.width == 1 => math::scale(out, factors.row(token)[0]),
                Pointwise::Multiply(factors) => math::multiply(out, factors.row(token)),
                Pointwise::SoftCap(cap) => out.iter_mut().for_each(|value| *value = cap * (*value / cap).tanh()),
            }
        });
    }
}
