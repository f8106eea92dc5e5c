//! Routing, and the routed experts.

use std::{cell::LazyCell, rc::Rc, slice};

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::{
    device::{Cuda, grouping_module},
    fused::{Extra, Inputs},
    fused_tiling::MOST_TOKENS,
    hopper_matmul::{self, Grouping},
    kernels::Module,
    layout::{Epilogue, Rows},
    lora::{self, Assignments},
    matmul::{Operands, by_part},
    memory::{address, optional_address},
};
use crate::{Experts, Fused, HiddenStates, Linear, Router, Routing, Scoring, Waves};

/// With more assignments for each expert, of more than a few tokens, it pays to sort them first.
const FUSED_PER_EXPERT: usize = 2;
/// From this many, mixing the experts' results waits on bandwidth rather than latency.
const MANY_TOKENS: usize = 64;

/// `Router` in `cpp/cuda/routing.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RouterLayout {
    bias: u64,
    expert_scales: u64,
    ranked_by: u32,
    normalize: u32,
    scale: f32,
    jitter: f32,
}

/// The kernel that multiplies a wave's assignments by their experts, and what tells it which is whose.
enum Method<'a> {
    Fused { experts: &'a Array, is_second: bool },
    Hopper(Rc<Grouping>),
    Tiled(Rc<Grouping>),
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
        let [groups, kept, ranked_by] =
            router.groups.map_or([1; 3], |groups| [groups.count, groups.kept, groups.ranked_by]);
        let layout = RouterLayout {
            bias: optional_address(&router.bias),
            expert_scales: optional_address(&router.expert_scales),
            ranked_by: ranked_by as u32,
            normalize: router.normalize.into(),
            scale: router.scale,
            jitter,
        };
        let Rows { data, stride } = Rows::of(&logits);
        let module = Module::new("routing.cu").with("EXPERTS", logits.width()).with("TOP_K", router.top_k);
        let module = module.with("SCORING", scoring).with("GROUPS", groups).with("KEPT_GROUPS", kept);
        let launch = self.kernels.get(&module, c"route").over([logits.count(), 1, 1], 32);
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
        residual: Option<&HiddenStates>,
    ) -> HiddenStates {
        let x = self.own_tokens(x);
        let residual = residual.map(|residual| self.own_tokens(residual));
        let weights = self.own(weights);
        let out = self.output(x.count(), experts.down.rows(), self.dtype);
        if x.count() == 0 {
            return out;
        }
        experts.gate_up.parts.iter().chain([&experts.down]).for_each(|matrix| self.prepare_matmuls(matrix));
        let outputs = self.output(weights.size(), experts.down.rows(), Dtype::F32);
        waves.for_each(|indices| self.each_assignment(&x, &self.own(&indices), experts, &outputs));

        let epilogue = Epilogue::of(&Fused { scale, residual: residual.as_ref(), ..Fused::default() }, 0, &out);
        let are_many = x.count() >= MANY_TOKENS && out.width().is_multiple_of(4);
        let (name, each) = if are_many { (c"mix_many_tokens", 4) } else { (c"mix_experts", 1) };
        let launch = self.finish(name, each, &epilogue, &out).with(Rows::of(&outputs).data);
        let launch = launch.with(address(&weights)).with_int(weights.dim(1)).with(epilogue);
        // SAFETY: `outputs` has a row for each weight, and the epilogue is that of `out`.
        unsafe { self.launch(launch) };
        out
    }

    /// Fills the row of `outputs` of each assignment that is not skipped.
    fn each_assignment(&self, x: &HiddenStates, indices: &Array, experts: &Experts, outputs: &HiddenStates) {
        let Experts { gate_up, down, activation, biases, .. } = experts;
        let inner = self.output(indices.size(), down.columns(), self.dtype);
        let [gate_up_biases, down_biases] = [0, 1].map(|index| biases.as_ref().map(|both| &both[index]));
        let activate = Fused { activation: Some(*activation), gated: experts.is_gated(), ..Fused::default() };
        let activate = Epilogue::of(&activate, 0, &inner).with_expert_biases(gate_up_biases, indices);
        let store = Fused { f32_output: true, ..Fused::default() };
        let store = Epilogue::of(&store, 0, outputs).with_expert_biases(down_biases, indices);

        let methods = self.methods(x, &inner, indices, experts);
        let adapters = experts.lora.each_ref().map(|set| self.adapters(set, x));
        let is_grouped = !matches!(methods[0], Method::Fused { .. }) && adapters.iter().any(Option::is_some);
        let grouping = is_grouped.then(|| self.group(indices, down.count(), lora::TILE_SIZE));
        let assignments = Assignments { experts: indices, grouping: grouping.as_ref() };
        let project = |index: usize, x, top_k, stacks: &Linear, epilogue, out| {
            let matmul = |epilogue, out: &HiddenStates| self.project(&methods[index], x, top_k, stacks, epilogue, out);
            match &adapters[index] {
                Some(adapters) => {
                    let shrunk = self.lora_shrink(adapters, x, None, Some(assignments));
                    self.finish_adapted_projection(&shrunk, stacks.outputs(), matmul, epilogue, out);
                }
                None => matmul(epilogue, out),
            }
        };
        project(0, x, indices.dim(1), gate_up, activate, &inner);
        project(1, &inner, 1, &Linear::new(vec![down.clone()], None), store, outputs);
    }

    /// For `gate_up`, which reads `x`, and for `down`, which reads `inner`.
    fn methods<'a>(
        &self,
        x: &HiddenStates,
        inner: &HiddenStates,
        indices: &'a Array,
        experts: &Experts,
    ) -> [Method<'a>; 2] {
        let Experts { gate_up, down, .. } = experts;
        let suits_hopper = [&gate_up.parts[..], slice::from_ref(down)].map(|parts| self.suits_hopper(parts));
        let fuses = |parts, x| {
            let extra = Extra::Experts { experts: indices, top_k: 1, is_second: false };
            self.can_fuse(parts, Inputs { x, norm: None, extra }, true)
        };
        let are_few = x.count() <= MOST_TOKENS || indices.size() <= FUSED_PER_EXPERT * down.count();
        if are_few && fuses(&gate_up.parts, x) && fuses(slice::from_ref(down), inner) {
            return [false, true].map(|is_second| Method::Fused { experts: indices, is_second });
        }
        let suits = gate_up.parts.iter().all(|part| self.suits_tensor_cores(part, Rows::of(x)));
        let on_tensor_cores = suits && self.suits_tensor_cores(down, Rows::of(inner));
        let per_expert = indices.size() / down.count();
        let group = |tile_size| Rc::new(self.group(indices, down.count(), tile_size));
        // A tile that is not full costs little, and an expert's second tile unpacks its weights again.
        let hopper = LazyCell::new(|| group(hopper_matmul::tile_size(2 * per_expert)));
        let tiled = LazyCell::new(|| group(self.tile_size(on_tensor_cores, per_expert)));
        suits_hopper.map(|suits| {
            if suits && on_tensor_cores { Method::Hopper(Rc::clone(&hopper)) } else { Method::Tiled(Rc::clone(&tiled)) }
        })
    }

    /// Assignment `i` reads row `i / top_k` of `x`. The epilogue is that of `out`. If it does no more than add the
    /// experts' biases in f32, the rows of skipped assignments keep what other waves wrote.
    fn project(
        &self,
        method: &Method<'_>,
        x: &HiddenStates,
        top_k: usize,
        stacks: &Linear,
        epilogue: Epilogue,
        out: &HiddenStates,
    ) {
        match method {
            &Method::Fused { experts, is_second } => {
                let inputs = Inputs { x, norm: None, extra: Extra::Experts { experts, top_k, is_second } };
                self.fused_linear(&stacks.parts, inputs, epilogue);
            }
            Method::Hopper(grouping) => {
                let inputs = self.arrange_assignments(x, top_k, grouping, &stacks.parts[0]);
                self.hopper_linear(&inputs, stacks, epilogue, out);
            }
            Method::Tiled(grouping) => {
                let Grouping { order, tiles, tile_size } = &**grouping;
                let apart = (!epilogue.is_bare_f32()).then(|| self.output(out.count(), stacks.outputs(), Dtype::F32));
                for (part, columns) in by_part(stacks, apart.as_ref().unwrap_or(out)) {
                    let operands = Operands {
                        tiles: address(tiles),
                        order: address(order),
                        top_k: top_k as u32,
                        ..Operands::new(x, &columns)
                    };
                    self.matmul(part, operands, *tile_size, tiles.dim(0), 1);
                }
                if let Some(matmul_out) = &apart {
                    self.finish_splits(matmul_out, epilogue, out);
                }
            }
        }
    }

    /// With as many tiles as the assignments could need.
    fn group(&self, indices: &Array, experts: usize, tile_size: usize) -> Grouping {
        let assignments = indices.size();
        let tile_count = (assignments / tile_size + experts).min(assignments);
        let order = self.scratch(&[assignments], Dtype::I32);
        let tiles = self.scratch(&[tile_count, 3], Dtype::I32);
        let launch =
            self.kernels.get(&grouping_module(), c"group_by_expert").over([1; 3], 1024).shared_bytes(8 * experts);
        let launch = launch.with(address(indices)).with_int(assignments).with_int(experts).with_int(tile_size);
        let launch = launch.with(address(&order)).with(address(&tiles)).with_int(tile_count);
        // SAFETY: `order` has a place for each assignment, and `tiles` has `tile_count` rows.
        unsafe { self.launch(launch) };
        Grouping { order, tiles, tile_size }
    }
}
