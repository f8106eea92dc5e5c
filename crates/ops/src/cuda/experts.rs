//! Routing, and the routed experts.

use std::slice;

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::{
    device::{Cuda, routing_module},
    fused::Inputs,
    hopper_matmul::{self, Grouping},
    layout::{Epilogue, Rows},
    matmul::{Operands, by_part},
    memory::{address, optional_address},
};
use crate::{Experts, Fused, HiddenStates, Router, Routing, Scoring, Waves};

/// `Router` in `cpp/cuda/routing.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RouterLayout {
    bias: u64,
    experts: u32,
    top_k: u32,
    scoring: u32,
    groups: [u32; 3],
    normalize: u32,
    scale: f32,
    jitter: f32,
    padding: u32,
}

impl Cuda {
    pub(super) fn run_route(&self, logits: &HiddenStates, router: &Router) -> Routing {
        let logits = self.own_tokens(logits);
        let [experts, weights] =
            [Dtype::U32, Dtype::F32].map(|dtype| self.scratch(&[logits.count(), router.top_k], dtype));
        let (scoring, jitter) = match router.scoring {
            Scoring::Softmax => (0, 0.0),
            Scoring::Sigmoid => (1, 0.0),
            Scoring::SparseMixer { jitter } => (2, jitter),
        };
        let groups = router.groups.map_or([1; 3], |groups| [groups.count, groups.kept, groups.ranked_by]);
        let layout = RouterLayout {
            bias: optional_address(&router.bias),
            experts: logits.width() as u32,
            top_k: router.top_k as u32,
            scoring,
            groups: groups.map(|value| value as u32),
            normalize: router.normalize.into(),
            scale: router.scale,
            jitter,
            padding: 0,
        };
        let Rows { data, stride } = Rows::of(&logits);
        let launch = self.kernels.get(&routing_module(), c"route").over([logits.count(), 1, 1], 32);
        let launch = launch.shared_bytes(4 * (2 * logits.width() + router.top_k + groups[0]));
        let launch = launch.with(data).with(stride).with(layout).with(address(&experts)).with(address(&weights));
        // SAFETY: both outputs have `top_k` columns for each row of logits, and `Ops::route` has checked the router.
        unsafe { self.launch(launch) };
        Routing { experts, weights }
    }

    pub(super) fn run_experts(
        &self,
        x: &HiddenStates,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: &HiddenStates,
    ) -> HiddenStates {
        let [x, residual] = [x, residual].map(|x| self.own_tokens(x));
        let weights = self.own(weights);
        let out = self.output(x.count(), experts.down.rows(), self.dtype);
        if x.count() == 0 {
            return out;
        }
        experts.gate_up.parts.iter().chain([&experts.down]).for_each(|matrix| self.prepare_matmuls(matrix));
        let outputs = self.output(weights.size(), experts.down.rows(), Dtype::F32);
        waves.for_each(|indices| self.each_assignment(&x, &self.own(&indices), experts, &outputs));

        let epilogue = Epilogue::of(&Fused { scale, residual: Some(&residual), ..Fused::default() }, 0, &out);
        let launch = self.finish(c"mix_experts", 1, &out).with(Rows::of(&outputs).data);
        let launch = launch.with(address(&weights)).with_int(weights.dim(1)).with(epilogue);
        // SAFETY: `outputs` has a row for each weight, and the epilogue is that of `out`.
        unsafe { self.launch(launch) };
        out
    }

    /// Fills the row of `outputs` of each assignment that is not skipped.
    fn each_assignment(&self, x: &HiddenStates, indices: &Array, experts: &Experts, outputs: &HiddenStates) {
        let Experts { gate_up, down, activation, .. } = experts;
        let assignments = indices.size();
        let top_k = indices.dim(1);
        let inner = self.output(assignments, down.columns(), self.dtype);
        let activate =
            Epilogue::of(&Fused { activation: Some(*activation), gated: true, ..Fused::default() }, 0, &inner);

        // While few assignments share an expert, reading it once for each is quicker than grouping them.
        let suits_hopper = self.suits_hopper(&gate_up.parts) && self.suits_hopper(slice::from_ref(down));
        let most_fused = if suits_hopper { down.count() / 2 } else { down.count() };
        let fuses =
            gate_up.parts.len() == 1 && self.can_fuse(&gate_up.parts[0], x, 1) && self.can_fuse(down, &inner, 1);
        if fuses && assignments <= most_fused.max(top_k) {
            self.fused_linear(&gate_up.parts[0], Inputs::Assignments { x, experts: indices, top_k }, activate);
            let store = Epilogue::of(&Fused { f32_output: true, ..Fused::default() }, 0, outputs);
            self.fused_linear(down, Inputs::Assignments { x: &inner, experts: indices, top_k: 1 }, store);
            return;
        }
        let suits = gate_up.parts.iter().all(|part| self.suits_tensor_cores(part, Rows::of(x)));
        let on_tensor_cores = suits && self.suits_tensor_cores(down, Rows::of(&inner));
        let per_expert = assignments / down.count();
        if on_tensor_cores && suits_hopper {
            // A tile that is not full costs little, and an expert's second tile unpacks its weights again.
            let grouping = self.group(indices, down.count(), hopper_matmul::tile_size(2 * per_expert));
            let inputs = self.arrange_assignments(x, top_k, &grouping, &gate_up.parts[0]);
            self.hopper_linear(&inputs, gate_up, activate, &inner);
            drop(inputs);
            let inputs = self.arrange_assignments(&inner, 1, &grouping, down);
            return self.hopper_matmul(&inputs, down, down.columns() / hopper_matmul::STEP, outputs);
        }
        let Grouping { order, tiles, tile_size } =
            self.group(indices, down.count(), self.tile_size(on_tensor_cores, per_expert));
        let grouped = |matrix, x, top_k: usize, out: &HiddenStates| {
            let operands = Operands {
                tiles: address(&tiles),
                order: address(&order),
                top_k: top_k as u32,
                ..Operands::new(x, out)
            };
            self.matmul(matrix, operands, tile_size, tiles.dim(0), 1);
        };
        let matmul_out = self.output(assignments, gate_up.outputs(), Dtype::F32);
        by_part(gate_up, &matmul_out).for_each(|(part, columns)| grouped(part, x, top_k, &columns));
        self.finish_splits(&matmul_out, activate, &inner);
        grouped(down, &inner, 1, outputs);
    }

    /// With as many tiles as the assignments could need.
    fn group(&self, indices: &Array, experts: usize, tile_size: usize) -> Grouping {
        let assignments = indices.size();
        let tile_count = (assignments / tile_size + experts).min(assignments);
        let order = self.scratch(&[assignments], Dtype::I32);
        let tiles = self.scratch(&[tile_count, 3], Dtype::I32);
        let launch =
            self.kernels.get(&routing_module(), c"group_by_expert").over([1; 3], 1024).shared_bytes(8 * experts);
        let launch = launch.with(address(indices)).with_int(assignments).with_int(experts).with_int(tile_size);
        let launch = launch.with(address(&order)).with(address(&tiles)).with_int(tile_count);
        // SAFETY: `order` has a place for each assignment, and `tiles` has `tile_count` rows.
        unsafe { self.launch(launch) };
        Grouping { order, tiles, tile_size }
    }
}
