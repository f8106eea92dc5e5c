//! Every op as stock MLX ops: what Metal runs, and what the tuned forms are tested against.

mod arrays;
mod attention;
mod dense;
mod experts;
mod recurrent;
mod sampling;

use std::{cell::OnceCell, ops::Range};

use arrays::indices;
use tailrace_mlx::{Array, Dtype};

use crate::{
    AroundNorm, Attention, Batch, Choice, Conv, Download, Experts, Fused, GatedDelta, Linear, Matrix, Move, Norm,
    Projections, Router, Routing, Ssm, Tokens, Waves, backend::Backend,
};

pub(crate) struct Portable {
    dtype: Dtype,
}

impl Portable {
    pub fn new(dtype: Dtype) -> Self {
        Self { dtype }
    }
}

impl Backend for Portable {
    fn activation_dtype(&self) -> Dtype {
        self.dtype
    }

    fn vector_dtype(&self) -> Dtype {
        self.dtype
    }

    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        Array::zeros(shape, dtype)
    }

    fn adopt(&self, array: &Array) -> Array {
        array.evaluated()
    }

    #[allow(unsafe_code)]
    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        tailrace_mlx::evaluate(regions.iter().map(|(array, _)| *array));
        tailrace_mlx::device::synchronize();
        // SAFETY: the stream is idle, and the caller rules out any use on the host.
        unsafe { tailrace_mlx::write_regions(regions, fill) };
    }

    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        tailrace_mlx::start(&arrays);
        Box::new(Started { arrays, failure: OnceCell::new() })
    }

    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> Tokens) -> Tokens {
        let output = forward(batch);
        // States too: one that the output does not depend on would otherwise grow a longer graph every step.
        tailrace_mlx::start(batch.state_arrays().chain([output.backing().0]));
        output
    }

    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> Tokens {
        Tokens::new(dense::embed(table, batch).scaled(scale))
    }

    fn select_rows(&self, x: &Tokens, rows: &[usize]) -> Tokens {
        Tokens::new(x.to_array().take(&indices(rows.iter().copied()), 0))
    }

    fn norm(&self, x: &Tokens, norm: &Norm, around: AroundNorm<'_>) -> Tokens {
        Tokens::new(dense::norm(x, norm, around))
    }

    fn linear(&self, x: &Tokens, linear: &Linear, fused: Fused<'_>) -> Tokens {
        Tokens::new(dense::linear(x, linear, fused))
    }

    fn linear_by_head(&self, x: &Tokens, stack: &Matrix) -> Tokens {
        Tokens::new(dense::linear_by_head(x, stack))
    }

    fn attend(&self, inputs: Projections<'_>, attention: &Attention, batch: &mut Batch<'_>, layer: usize) -> Tokens {
        Tokens::new(attention::attend(inputs, attention, batch, layer))
    }

    fn conv(&self, x: &Tokens, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> Tokens {
        Tokens::new(recurrent::conv(x, conv, batch, layer))
    }

    fn ssm(&self, xbc: &Tokens, step: &Tokens, ssm: &Ssm, batch: &mut Batch<'_>, layer: usize) -> Tokens {
        Tokens::new(recurrent::ssm(xbc, step, ssm, batch, layer))
    }

    fn gated_delta(
        &self,
        qkv: &Tokens,
        step_beta: &Tokens,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> Tokens {
        Tokens::new(recurrent::gated_delta(qkv, step_beta, delta, batch, layer))
    }

    fn route(&self, logits: &Tokens, router: &Router) -> Routing {
        experts::route(&logits.to_array(), router)
    }

    fn experts(
        &self,
        x: &Tokens,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: &Tokens,
    ) -> Tokens {
        Tokens::new(residual.to_array() + experts::mix(x, weights, waves, experts).scaled(scale))
    }

    fn sample(&self, logits: &Tokens, choices: &[Choice<'_>]) -> Array {
        sampling::sample(&logits.to_array(), choices)
    }

    fn score(&self, logits: &Tokens, targets: &Array, top: usize) -> Array {
        sampling::score(&logits.to_array(), targets, top)
    }

    fn move_entries(&self, source: &Array, moved: &Move<'_>) -> Array {
        let array = attention::move_entries(source, moved);
        // At once, so that the source is freed before the next layer's copy is made.
        tailrace_mlx::start([&array]);
        array
    }
}

struct Started {
    arrays: Vec<Array>,
    /// MLX throws a step's error only once, and after that its arrays look ready. `wait` must still report it.
    failure: OnceCell<tailrace_mlx::Error>,
}

impl Download for Started {
    fn is_ready(&self) -> bool {
        match tailrace_mlx::catch(|| self.arrays.iter().all(Array::is_ready)) {
            Ok(is_ready) => is_ready || self.failure.get().is_some(),
            Err(error) => {
                self.failure.get_or_init(|| error);
                true
            }
        }
    }

    fn wait(self: Box<Self>) -> Vec<Vec<u32>> {
        if let Some(error) = self.failure.get() {
            tailrace_mlx::raise(error);
        }
        let bits = |array: &Array| match array.dtype() {
            Dtype::F32 => array.to_vec::<f32>().into_iter().map(f32::to_bits).collect(),
            _ => array.to_vec(),
        };
        self.arrays.iter().map(bits).collect()
    }
}
