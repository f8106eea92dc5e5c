//! A layer's routed experts, and their loader for every layout.

use std::iter::once;

use anyhow::Result;
use tailrace_ops::{Activation, Experts, HiddenStates, Linear, Ops, Routing, Waves};

use super::{MoeShape, expert_cache::ExpertCache};
use crate::weights::{ExpertShape, Rows, Weights};

/// Where one expert's weights are.
pub struct ExpertRows {
    /// The gate, if it has one, then the up projection.
    pub gate_up: Vec<Rows>,
    pub down: Rows,
    /// One row each, for `gate_up` and for `down`.
    pub biases: Option<[Rows; 2]>,
}

impl ExpertRows {
    pub fn new(gate_up: Vec<Rows>, down: Rows) -> Self {
        Self { gate_up, down, biases: None }
    }
}

pub struct RoutedExperts {
    /// Every expert, or when they are offloaded, the slots that hold some of them.
    stack: Experts,
    cache: Option<ExpertCache>,
}

impl RoutedExperts {
    pub fn load(
        weights: &Weights,
        shape: &MoeShape,
        activation: Activation,
        expert: impl FnMut(usize) -> Result<ExpertRows>,
    ) -> Result<Self> {
        let loader = weights.loader;
        let count = shape.experts;
        let experts: Vec<ExpertRows> = (0..count).map(expert).collect::<Result<_>>()?;
        let (gate_up_biases, down_biases): (Vec<_>, Vec<_>) =
            experts.iter().filter_map(|expert| expert.biases.clone()).map(|[gate_up, down]| (gate_up, down)).unzip();
        let (gate_up, down): (Vec<_>, Vec<_>) =
            experts.into_iter().map(|expert| (expert.gate_up, vec![expert.down])).unzip();
        weights.note_experts(&gate_up, &down);
        let mut layouts = loader.expert_layouts(gate_up, down, shape.router.top_k)?;
        let matrices = layouts.len();
        for biases in [gate_up_biases, down_biases].into_iter().filter(|biases| !biases.is_empty()) {
            layouts.extend(loader.expert_bias_layouts(biases)?);
        }
        let slots = loader.options.expert_slots.map_or(count, |slots| slots.min(count));
        let mut parts = loader.load(&layouts, Some(slots), slots)?;
        let biases = parts.split_off(matrices).try_into().ok();
        let down = parts.pop().expect("the last matrix is the down projection");
        let gate_up = Linear::new(parts, None);
        let is_gated = gate_up.outputs() > down.columns();
        let lora = weights.expert_lora(&ExpertShape { count, width: down.rows(), inner: down.columns(), is_gated })?;
        let stack = Experts { gate_up, down, biases, activation, lora };
        Ok(Self {
            stack,
            cache: (slots < count).then(|| ExpertCache::new(layouts, count, slots, loader.offload.clone())),
        })
    }

    /// `residual` plus `scale` times the weighted sum of each token's experts.
    pub fn add_to(
        &self,
        ops: &Ops,
        x: &HiddenStates,
        routing: &Routing,
        scale: f32,
        residual: &HiddenStates,
    ) -> HiddenStates {
        self.run(ops, x, routing, scale, Some(residual))
    }

    /// The weighted sum alone.
    pub fn sum(&self, ops: &Ops, x: &HiddenStates, routing: &Routing) -> HiddenStates {
        self.run(ops, x, routing, 1.0, None)
    }

    fn run(
        &self,
        ops: &Ops,
        x: &HiddenStates,
        routing: &Routing,
        scale: f32,
        residual: Option<&HiddenStates>,
    ) -> HiddenStates {
        let add_experts = |waves: Waves<'_>| ops.experts(x, &routing.weights, waves, &self.stack, scale, residual);
        match &self.cache {
            Some(cache) => cache.run(ops, &self.stack, routing, add_experts),
            None => add_experts(&mut once(routing.experts.clone())),
        }
    }
}

type FindExpert<'a> = Box<dyn Fn(usize) -> Result<ExpertRows> + 'a>;

/// Gated experts with no biases. The tensors decide the layout, because transformers can save one family in several.
pub fn find_experts<'a>(weights: &Weights<'a>, shape: &MoeShape, hidden: usize) -> Result<FindExpert<'a>> {
    let count = shape.experts;
    let inner = shape.inner;
    let stacked = weights.at_any(&["switch_mlp", "experts.switch_glu", "experts"]);
    let fused = weights.at_any(&["experts.gate_up_proj", "input_linear"]);
    let member = move |rows: &Rows, expert: usize| rows.slice(expert * rows.count() / count, rows.count() / count);
    if stacked.at("gate_proj").exists() {
        let [gate, up] = ["gate_proj", "up_proj"].map(|name| stacked.at(name).rows(&[count, inner, hidden]));
        let gate_up = [gate?, up?];
        let down = stacked.at("down_proj").rows(&[count, hidden, inner])?;
        Ok(Box::new(move |expert| {
            Ok(ExpertRows::new(gate_up.iter().map(|rows| member(rows, expert)).collect(), member(&down, expert)))
        }))
    } else if fused.exists() {
        // As in transformers, only a shape that does not fit says that a stack is transposed.
        let stack = |weights: Weights<'a>, outputs: usize, inputs: usize| {
            let is_transposed =
                shape.is_transposed || outputs != inputs && weights.shape() == Some(&[count, inputs, outputs][..]);
            let rows =
                weights.rows(&if is_transposed { [count, inputs, outputs] } else { [count, outputs, inputs] })?;
            anyhow::Ok(move |expert| {
                if is_transposed {
                    weights.columns(member(&rows, expert), 0, 1, outputs)
                } else {
                    member(&rows, expert)
                }
            })
        };
        let gate_up = stack(fused, 2 * inner, hidden)?;
        let down = stack(weights.at_any(&["experts.down_proj", "output_linear"]), hidden, inner)?;
        Ok(Box::new(move |expert| Ok(ExpertRows::new(vec![gate_up(expert)], down(expert)))))
    } else {
        let experts = weights.at("experts");
        let is_numbered = (0..count).any(|expert| experts.at(expert).at("w1").exists());
        let [gate, up, down] = if is_numbered { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        Ok(Box::new(move |expert| {
            let rows = |name, shape: [usize; 2]| experts.at(expert).at(name).rows(&shape);
            Ok(ExpertRows::new(
                vec![rows(gate, [inner, hidden])?, rows(up, [inner, hidden])?],
                rows(down, [hidden, inner])?,
            ))
        }))
    }
}
