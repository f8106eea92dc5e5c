//! The ops that work row by row: embeddings, norms, selections and pooling.

use tailrace_mlx::Dtype;

use super::{
    device::Cuda,
    format::for_format,
    kernels::Module,
    layout::{self, Rows},
    memory::{address, optional_address},
};
use crate::{AroundNorm, Batch, HiddenStates, Matrix, Norm};

/// The length of `RowList` in `cpp/cuda/copies.cu`.
const LISTED_ROWS: usize = 256;

impl Cuda {
    pub(super) fn run_embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates {
        let out = self.output(batch.token_count(), table.columns(), self.dtype);
        self.prepare_matmuls(table);
        let launch = self
            .kernels
            .get(&for_format("matrix.cu", table), c"embed")
            .over([out.count(), out.width().div_ceil(256), 1], 256);
        let launch =
            launch.with(layout::Matrix::of(table)).with(self.table.get().step()).with(scale).with(Rows::of(&out));
        // SAFETY: `out` has a row for each token of the step, and the kernel clamps each id to the table.
        unsafe { self.launch(launch) };
        out
    }

    pub(super) fn run_select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates {
        let x = self.own_tokens(x);
        if rows.iter().copied().eq(0..x.count()) {
            return x;
        }
        let out = self.output(rows.len(), x.width(), x.dtype());
        let source = Rows::of(&x);
        let units = x.dtype().size() / 2;
        let kernel = self.kernels.get(&Module::new("copies.cu"), c"select_rows");
        let width = x.width() * units;
        for (index, rows) in rows.chunks(LISTED_ROWS).enumerate() {
            let list: [u32; LISTED_ROWS] = std::array::from_fn(|at| rows.get(at).map_or(0, |&row| row as u32));
            let target = Rows::of(&out).data + (index * LISTED_ROWS * width * 2) as u64;
            let launch = kernel
                .clone()
                .over([rows.len(), width.div_ceil(256), 1], 256)
                .with(source.data)
                .with(source.stride * units);
            let launch = launch.with_int(width).with(list).with(target);
            // SAFETY: `Ops::select_rows` has checked the rows, and `out` has one for each.
            unsafe { self.launch(launch) };
        }
        out
    }

    pub(super) fn run_concatenate(&self, parts: &[&HiddenStates]) -> HiddenStates {
        let out = self.output(parts[0].count(), parts.iter().map(|part| part.width()).sum(), self.dtype);
        let kernel = self.kernels.get(&Module::new("copies.cu"), c"copy_columns");
        let mut rest = out.clone();
        for part in parts.iter().map(|part| self.own_tokens(part)) {
            let columns;
            [columns, rest] = rest.split([part.width(), rest.width() - part.width()]);
            let launch = kernel.clone().over([out.count(), part.width().div_ceil(256), 1], 256);
            // SAFETY: `Ops::concatenate` has checked that each part has the rows and the type of `out`.
            unsafe { self.launch(launch.with(Rows::of(&part)).with_int(part.width()).with(Rows::of(&columns))) };
        }
        out
    }

    pub(super) fn run_pool(&self, x: &HiddenStates, bounds: &[u32], weights: Option<&[f32]>) -> Vec<f32> {
        let x = self.own_tokens(x);
        let upload = |words: &[u32]| {
            let array = self.scratch(&[words.len()], Dtype::U32);
            self.write(&array, 0, bytemuck::cast_slice(words));
            array
        };
        let out = self.scratch(&[bounds.len() - 1, x.width()], Dtype::F32);
        let (bounds, weights) = (upload(bounds), weights.map(bytemuck::cast_slice).map(upload));
        let kernel = self.kernels.get(&Module::new("pooling.cu"), c"pool_runs");
        let launch = kernel.over([out.dim(0), x.width().div_ceil(128), 1], 128).with(Rows::of(&x)).with_int(x.width());
        // SAFETY: `Ops::pool` has checked the runs and the weights against the rows, and `out` has a row for each run.
        unsafe { self.launch(launch.with(address(&bounds)).with(optional_address(&weights)).with(address(&out))) };
        self.start_download(&[out]).wait().concat().into_iter().map(f32::from_bits).collect()
    }

    pub(super) fn run_norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates {
        let x = self.own_tokens(x);
        let others = [around.gate_before, around.gate_after, around.residual].map(|x| x.map(|x| self.own_tokens(x)));
        let [gate_before, gate_after, residual] = others.each_ref().map(Rows::optional);
        let out = self.output(x.count(), x.width(), self.dtype);
        let are_aligned = [Rows::of(&x), gate_before, gate_after, residual].iter().all(Rows::are_aligned)
            && (address(&norm.weight) | optional_address(&norm.bias)).is_multiple_of(16);
        let run = if are_aligned && norm.span.is_multiple_of(8) && self.dtype != Dtype::F32 { 8 } else { 1 };
        let threads = norm.span.div_ceil(if run == 8 { 16 } else { 8 }).next_multiple_of(32).min(512);
        let module = Module::new("norm.cu").with("SPAN", norm.span).with("THREADS", threads).with("RUN", run);
        let kernel = self.kernels.get(&module.with("SCALED", around.scale.is_some().into()), c"norm_spans");
        let launch =
            kernel.over([x.count(), x.width() / norm.span, 1], threads).with(Rows::of(&x)).with(layout::Norm::of(norm));
        let launch = launch.with(gate_before).with(gate_after).with(residual).with(Rows::of(&out));
        let launch = launch.with(around.scale.unwrap_or(1.0));
        // SAFETY: `Ops::norm` has checked that every input has the shape of `out`, and that the spans fit it.
        unsafe { self.launch(launch) };
        out
    }
}
