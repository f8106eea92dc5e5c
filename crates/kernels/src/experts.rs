//! Routed MLPs. Tokens are grouped by expert, and many experts share each parallel region.

use std::ops::Range;

use crate::{
    Activation, Cpu, Deltas, Linear, Lora, Matrix, Rows,
    linear::Matmul,
    lora::Delta,
    rows::{RowsMut, piece, pieces},
    scratch::Scratch,
    simd::{math, vectorised},
};

/// About how many floats of hidden activations are held at a time.
const HIDDEN_FLOATS: usize = 1 << 19;
/// The most tokens that go through one expert at a time.
const LONGEST_RUN: usize = 512;

/// Each matrix holds every expert's rows, one expert after another.
#[derive(Debug, Clone, Copy)]
pub struct Experts<'a> {
    pub input: Rows<'a>,
    /// `[tokens, top_k]`. An index outside the stack is left for another call.
    pub indices: &'a [u32],
    pub count: usize,
    /// Their outputs are the gate, if `gated`, then the up projection.
    pub gate_up: &'a [Matrix<'a>],
    pub gated: bool,
    pub down: Matrix<'a>,
    /// A row for each expert: the bias of `gate_up`, then that of `down`.
    pub biases: Option<[Matrix<'a>; 2]>,
    pub activation: Activation,
    /// The adapters of `gate_up`, then those of `down`, with every expert's matrices one after another.
    pub lora: [&'a [Lora<'a, 'a>]; 2],
}

/// The output of every assignment of a token to an expert. They are summed only once all are known, so that the order
/// of the sum is fixed.
pub struct ExpertResults<'a> {
    rows: &'a mut [f32],
    width: usize,
    filled: usize,
    /// The row of each assignment.
    places: Vec<usize>,
}

impl<'a> ExpertResults<'a> {
    /// `rows` has room for every assignment.
    pub fn new(rows: &'a mut [f32], width: usize) -> Self {
        Self { places: vec![usize::MAX; rows.len() / width], rows, width, filled: 0 }
    }
}

/// Some of the assignments, in order of expert, that are all of one expert.
struct Run {
    expert: usize,
    places: Range<usize>,
}

impl Cpu {
    pub fn experts(&self, spec: &Experts, results: &mut ExpertResults) {
        let (assignments, runs) = spec.sort();
        let tokens: Vec<_> =
            assignments.iter().map(|assignment| assignment / (spec.indices.len() / spec.input.count)).collect();
        let most = HIDDEN_FLOATS / spec.down.cols;
        let mut rest = &runs[..];
        while let Some(first) = rest.first() {
            let fitting = rest.partition_point(|run| run.places.end - first.places.start <= most);
            let (together, later) = rest.split_at(fitting.max(1));
            let out = &mut results.rows[(results.filled + first.places.start) * results.width..];
            self.multiply_runs(spec, &tokens, together, out, results.width);
            rest = later;
        }
        assignments.iter().zip(results.filled..).for_each(|(&assignment, place)| results.places[assignment] = place);
        results.filled += assignments.len();
    }

    /// `residual + scale * sum(weight * result)`.
    pub fn mix_experts(&self, results: &ExpertResults, weights: &[f32], scale: f32, residual: Rows, out: &mut [f32]) {
        let rows = Rows::new(results.rows, results.width);
        self.for_rows(out, results.width, &|token, out| {
            let top_k = weights.len() / residual.count;
            out.copy_from_slice(residual.row(token));
            vectorised!(self.isa, V => {
                for assignment in piece(token, top_k, weights.len()) {
                    math::add_scaled(out, scale * weights[assignment], rows.row(results.places[assignment]));
                }
            });
        });
    }

    /// `tokens` has the token of the assignment at each place.
    fn multiply_runs(&self, spec: &Experts, tokens: &[usize], runs: &[Run], mut results: &mut [f32], width: usize) {
        let inner = spec.down.cols;
        let places = runs[0].places.start..runs[runs.len() - 1].places.end;
        let mut hidden = Scratch::new(places.len() * inner);
        let matrices: Vec<_> = (runs.iter())
            .flat_map(|run| spec.gate_up.iter().chain([&spec.down]).map(|stack| stack.member(run.expert, spec.count)))
            .collect();
        let each = || runs.iter().zip(matrices.chunks(spec.gate_up.len() + 1).map(|own| own.split_at(own.len() - 1)));

        let [gate_up_biases, down_biases] = [0, 1].map(|index| {
            let stack = spec.biases.as_ref().map(|biases| &biases[index])?;
            let mut widened = vec![0.0; runs.len() * stack.cols];
            self.embed(stack, &runs.iter().map(|run| run.expert).collect::<Vec<_>>(), 1.0, &mut widened);
            Some(widened)
        });

        let own = |run: &Run| run.places.start - places.start..run.places.end - places.start;
        let tokens_here = &tokens[places.clone()];
        let room =
            |index: usize, outputs| Scratch::new(if spec.lora[index].is_empty() { 0 } else { places.len() * outputs });
        let (first_gate_up, first_down) = matrices[..=spec.gate_up.len()].split_at(spec.gate_up.len());

        let mut gate_up_room = room(0, 2 * inner);
        let linear = Linear::new(spec.input, first_gate_up);
        let deltas = self.expert_deltas(spec, 0, &linear, tokens_here, runs, &mut gate_up_room);
        let mut free = &mut *hidden;
        let matmuls = each().enumerate().map(|(index, (run, (gate_up, _)))| Matmul {
            linear: Linear {
                bias: bias_of(&gate_up_biases, index, runs.len()),
                deltas: Deltas::new(deltas.get(own(run)).unwrap_or_default()),
                activation: Some(spec.activation),
                gated: spec.gated,
                ..Linear::new(spec.input, gate_up)
            },
            picks: Some(&tokens[run.places.clone()]),
            out: RowsMut::take(&mut free, run.places.len(), inner),
        });
        self.matmuls(&matmuls.collect::<Vec<_>>());

        let mut down_room = room(1, width);
        let linear = Linear::new(Rows::new(&hidden, inner), first_down);
        let deltas = self.expert_deltas(spec, 1, &linear, tokens_here, runs, &mut down_room);
        let matmuls = each().enumerate().map(|(index, (run, (_, down)))| {
            let input = &hidden[(run.places.start - places.start) * inner..][..run.places.len() * inner];
            let out = RowsMut::take(&mut results, run.places.len(), width);
            let bias = bias_of(&down_biases, index, runs.len());
            let deltas = Deltas::new(deltas.get(own(run)).unwrap_or_default());
            Matmul { linear: Linear { bias, deltas, ..Linear::new(Rows::new(input, inner), down) }, picks: None, out }
        });
        self.matmuls(&matmuls.collect::<Vec<_>>());
    }

    /// For each place of the runs, whose tokens these are, or for none if `spec.lora[index]` is empty. `linear` is that
    /// matmul of any one expert. The first takes a row of its input for each token, and the second for each place.
    fn expert_deltas<'a>(
        &self,
        spec: &Experts<'a>,
        index: usize,
        linear: &Linear,
        tokens: &[usize],
        runs: &[Run],
        room: &'a mut [f32],
    ) -> Vec<Option<Delta<'a>>> {
        let first = runs[0].places.start;
        let mut groups = Vec::new();
        for (lora, run) in spec.lora[index].iter().flat_map(|lora| runs.iter().map(move |run| (lora, run))) {
            let places = run.places.start - first..run.places.end - first;
            let own: Vec<usize> = places.filter(|&place| lora.tokens.binary_search(&tokens[place]).is_ok()).collect();
            groups.extend((!own.is_empty()).then_some((lora, run.expert, own)));
        }
        if groups.is_empty() {
            return Vec::new();
        }
        let loras: Vec<_> = groups.iter().map(|(lora, expert, own)| lora.member(*expert, spec.count, own)).collect();
        self.deltas(linear, (index == 0).then_some(tokens), &loras, room)
    }
}

fn bias_of(biases: &Option<Vec<f32>>, run: usize, runs: usize) -> Option<&[f32]> {
    biases.as_ref().map(|all| &all[piece(run, all.len() / runs, all.len())])
}

impl Experts<'_> {
    /// The assignments in order of expert.
    fn sort(&self) -> (Vec<usize>, Vec<Run>) {
        let expert = |assignment: &usize| self.indices[*assignment] as usize;
        let mut assignments: Vec<_> =
            (0..self.indices.len()).filter(|assignment| expert(assignment) < self.count).collect();
        assignments.sort_by_key(expert);
        let mut runs = Vec::new();
        let mut start = 0;
        for same in assignments.chunk_by(|a, b| expert(a) == expert(b)) {
            let own = pieces(start..start + same.len(), LONGEST_RUN);
            runs.extend(own.map(|places| Run { expert: expert(&same[0]), places }));
            start += same.len();
        }
        (assignments, runs)
    }
}
