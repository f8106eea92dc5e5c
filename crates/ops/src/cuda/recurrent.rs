//! The recurrent mixers.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use super::{
    device::Cuda,
    kernels::Module,
    layout::Rows,
    memory::{address, optional_address},
};
use crate::{Batch, Conv, GatedDelta, HiddenStates, SelectiveScan, Ssm, cache::States};

/// `Scan` in `cpp/cuda/scan.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scan {
    /// Values, keys, queries, steps and betas.
    inputs: [Rows; 5],
    out: Rows,
    matrices: u64,
    /// Rate, step bias and skip.
    by_head: [u64; 3],
    rows: u32,
    heads_per_key: u32,
    dt_limit: [f32; 2],
}

/// `SelectiveScan` in `cpp/cuda/selective_scan.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SelectiveScanLayout {
    inputs: [Rows; 3],
    out: Rows,
    states: u64,
    rate: u64,
    skip: u64,
    channels: usize,
}

/// Both files of scans have these two kernels.
fn scan_kernel(batch: &Batch<'_>) -> &'static CStr {
    if batch.sequences.iter().all(|sequence| sequence.rows.len() <= 4) { c"scan_few" } else { c"scan_many" }
}

/// The addresses of the convolution's inputs and of the matrices, for all slots.
fn states(batch: &mut Batch<'_>, layer: usize) -> [u64; 2] {
    batch.cache.recurrent(layer).map(|states| match states {
        States::Table(table) => address(table),
        States::Stacks(_) => panic!("the KV cache belongs to the portable form"),
    })
}

impl Cuda {
    pub(super) fn run_conv(
        &self,
        x: &HiddenStates,
        gates: Option<[&HiddenStates; 2]>,
        conv: &Conv,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let x = self.own_tokens(x);
        let gates = gates.map(|both| both.map(|gate| self.own_tokens(gate)));
        let [before, after] = gates.as_ref().map(|both| both.each_ref().map(Rows::of)).unwrap_or_default();
        let table = self.table.get();
        let [histories, _] = states(batch, layer);
        let out = self.output(x.count(), x.width(), self.dtype);
        let module = Module::new("conv.cu").with("TAPS", conv.taps()).with("ACTIVATED", conv.is_activated.into());
        let kernel = self.kernels.get(&module.with("GATED", gates.is_some().into()), c"convolve");
        let launch = kernel.over([x.width().div_ceil(128), table.spans, 1], 128).with(Rows::of(&x));
        let launch = launch.with(address(&conv.weight)).with(optional_address(&conv.bias)).with_int(x.width());
        let launch = launch.with(histories).with(table.step()).with(Rows::of(&out)).with(before).with(after);
        // SAFETY: `Ops::conv` has checked the input and each recurrent state against the taps and channels.
        unsafe { self.launch(launch) };
        out
    }

    pub(super) fn run_ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let shared = ssm.groups * ssm.state_dim;
        let dt = self.own_tokens(dt);
        let [x, b, c] = self.own_tokens(xbc).split([ssm.heads * ssm.head_dim, shared, shared]);
        let out = self.output(x.count(), x.width(), self.dtype);
        let scan = Scan {
            inputs: [&x, &b, &c, &dt, &dt].map(Rows::of),
            out: Rows::of(&out),
            matrices: states(batch, layer)[1],
            by_head: [&ssm.rate, &ssm.dt_bias, &ssm.skip].map(address),
            rows: ssm.head_dim as u32,
            heads_per_key: (ssm.heads / ssm.groups) as u32,
            dt_limit: ssm.dt_limit.into(),
        };
        self.scan(scan, false, ssm.heads, ssm.state_dim, batch);
        out
    }

    pub(super) fn run_selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let [_, channels, state_dim] = scan.matrices();
        let inputs = inputs.map(|input| self.own_tokens(input));
        let out = self.output(batch.token_count(), channels, self.dtype);
        let layout = SelectiveScanLayout {
            inputs: inputs.each_ref().map(Rows::of),
            out: Rows::of(&out),
            states: states(batch, layer)[1],
            rate: address(&scan.rate),
            skip: address(&scan.skip),
            channels,
        };
        let kernel = self.kernels.get(&Module::new("selective_scan.cu").with("STATE", state_dim), scan_kernel(batch));
        let launch = kernel.over([channels.div_ceil(32), batch.sequences.len(), 1], 128);
        // SAFETY: `Ops::selective_scan` has checked the inputs and each recurrent state against the rates.
        unsafe { self.launch(launch.with(layout).with(self.table.get().step())) };
        out
    }

    pub(super) fn run_gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let GatedDelta { key_heads, value_heads, key_dim, value_dim, .. } = *delta;
        let [queries, keys, values] =
            self.own_tokens(qkv).split([key_heads * key_dim, key_heads * key_dim, value_heads * value_dim]);
        let [steps, betas] = self.own_tokens(dt_beta).split([value_heads; 2]);
        let out = self.output(values.count(), values.width(), self.dtype);
        let scan = Scan {
            inputs: [&values, &keys, &queries, &steps, &betas].map(Rows::of),
            out: Rows::of(&out),
            matrices: states(batch, layer)[1],
            by_head: [address(&delta.rate), address(&delta.dt_bias), 0],
            rows: value_dim as u32,
            heads_per_key: (value_heads / key_heads) as u32,
            dt_limit: [0.0, f32::INFINITY],
        };
        self.scan(scan, true, value_heads, key_dim, batch);
        out
    }

    fn scan(&self, scan: Scan, is_delta: bool, heads: usize, columns: usize, batch: &Batch<'_>) {
        let module = Module::new("scan.cu").with("DELTA", is_delta.into()).with("COLUMNS", columns);
        let grid = [(scan.rows as usize).div_ceil(16), heads, batch.sequences.len()];
        let launch = self.kernels.get(&module, scan_kernel(batch)).over(grid, 128);
        let launch = launch.with(scan).with(self.table.get().step());
        // SAFETY: `Ops` has checked the inputs and each recurrent state against the heads and their sizes.
        unsafe { self.launch(launch) };
    }
}
