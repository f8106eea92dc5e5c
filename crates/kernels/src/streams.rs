//! Reading from several residual streams, and writing back to them.

use crate::{
    Cpu, Rows,
    simd::{LANES, Lanes, Vector, math, vectorised},
};

impl Cpu {
    /// The sum over the streams, each `width` wide, of `sigmoid(gates) * input`.
    pub fn mix_streams(&self, input: Rows, gates: Rows, width: usize, out: &mut [f32]) {
        self.for_rows(out, width, &|token, out| {
            out.fill(0.0);
            vectorised!(self.isa, V => {
                for (stream, gates) in input.row(token).chunks(width).zip(gates.row(token).chunks(width)) {
                    for (out, (values, gates)) in out.chunks_mut(LANES).zip(stream.chunks(LANES).zip(gates.chunks(LANES))) {
                        let weights = math::sigmoid(V::read_some(gates, 0.0));
                        weights.mul_add(V::read_some(values, 0.0), V::read_some(out, 0.0)).write_some(out);
                    }
                }
            });
        });
    }

    /// Each stream plus `addend` times twice the sigmoid of that stream's gate.
    pub fn add_to_streams(&self, input: Rows, gates: Rows, addend: Rows, out: &mut [f32]) {
        self.for_rows(out, input.width, &|token, out| {
            out.copy_from_slice(input.row(token));
            for (stream, gate) in out.chunks_mut(addend.width).zip(gates.row(token)) {
                math::add_scaled(stream, 2.0 / (1.0 + (-gate).exp()), addend.row(token));
            }
        });
    }
}
