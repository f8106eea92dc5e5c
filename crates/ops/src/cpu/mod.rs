//! The tuned CPU forms. Each op runs `tailrace_kernels` over MLX's buffers as it is called, so no graph is built.

#![allow(unsafe_code)]

mod lora;
mod rows;
mod sparse;
mod views;

use std::ops::Range;

use tailrace_kernels as kernels;
use tailrace_mlx::{Array, Dtype};
use views::{Input, optional_inputs, optional_rows};

use crate::{
    AroundNorm, Attention, Batch, CachelessAttention, Conv, Download, Experts, Fused, GatedDelta, HiddenStates,
    Indexer, Linear, Matrix, NO_TOKEN, Norm, Pointwise, Projections, Rope, Router, Routing, SamplingParams,
    SelectiveScan, Ssm, Storage, Streams, Token, Waves, backend::Backend, gumbel, store::Store,
};

pub(crate) struct Cpu {
    kernels: kernels::Cpu,
}

impl Cpu {
    pub fn new(dtype: Dtype, threads: usize) -> Self {
        let kernels = kernels::Cpu::new(threads);
        Self { kernels: if dtype == Dtype::F32 { kernels } else { kernels.rounding_activations() } }
    }
}

/// # Safety
/// As for [`Array::filled`].
unsafe fn output(count: usize, width: usize, fill: impl FnOnce(&mut [f32])) -> HiddenStates {
    let fill = |out: &mut [f32]| {
        kernels::offer_huge_pages(out);
        fill(out);
    };
    // SAFETY: the contract is the same.
    HiddenStates::new(unsafe { Array::filled(&[count, width], fill) })
}

impl Store for Cpu {
    fn activation_dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        // SAFETY: `clear` writes every byte.
        unsafe { Array::filled_bytes(shape, dtype, kernels::clear) }
    }

    fn reserve(&self, shape: &[usize], dtype: Dtype) -> Array {
        // SAFETY: kernels read only the rows that a block table says have been written, and any bits are a valid number.
        let mut array = unsafe { Array::uninitialized(shape, dtype) };
        kernels::keep_small_pages(array.as_bytes_mut());
        array
    }

    fn adopt(&self, array: &Array) -> Array {
        array.evaluated()
    }

    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        // SAFETY: these ops queue nothing, and the caller rules out any other use.
        unsafe { tailrace_mlx::write_regions(regions, fill) };
    }

    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        let bits = |array: &Array| {
            array.evaluated().as_bytes().as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect()
        };
        Box::new(Copied(arrays.iter().map(bits).collect()))
    }

    fn read_rows(&self, arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array> {
        arrays.iter().map(|array| rows::read(array, runs)).collect()
    }

    fn write_rows(&self, arrays: &mut [&mut Array], runs: &[Range<usize>], sources: &[Array]) {
        arrays.iter_mut().zip(sources).for_each(|(array, source)| rows::write(array, runs, source));
    }

    fn shift_keys(&self, mut keys: Storage, rope: &Rope, shift: i32) -> Storage {
        let shape = match &keys {
            Storage::Dense(array) => [array.dim(1), array.dim(3)],
            Storage::Quantized(quantized) => [quantized.words.dim(1), quantized.scales.dim(3) * quantized.group],
            Storage::BlockScaled(_) => unreachable!("a KV cache is dense or affine"),
        };
        self.kernels.shift_keys(views::entries(&mut keys), shape, &views::rope(rope), shift);
        keys
    }
}

impl Backend for Cpu {
    fn vector_dtype(&self) -> Dtype {
        Dtype::F32
    }

    unsafe fn arrange(&self, matrix: &Matrix, members: &[usize]) -> bool {
        let pieces = if self.kernels.prefers_tiles() { views::matrix(matrix).pieces() } else { Vec::new() };
        for (array, &pieces) in matrix.arrays().into_iter().zip(&pieces) {
            let size = array.bytes() / matrix.count();
            let regions: Vec<_> = members.iter().map(|&member| (array, member * size..(member + 1) * size)).collect();
            let interleave = |members: Vec<&mut [u8]>| self.kernels.interleave(members, size / matrix.rows(), pieces);
            // SAFETY: these ops queue nothing, and the caller rules out any other use.
            unsafe { tailrace_mlx::write_regions(&regions, interleave) };
        }
        !pieces.is_empty()
    }

    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> HiddenStates) -> HiddenStates {
        // So that drafts cannot tip a near-tie. Beside other sequences, rounding already depends on the batch.
        self.kernels.set_batch_invariant(matches!(&batch.sequences[..], [alone] if alone.has_drafts));
        let output = tailrace_mlx::catch(|| forward(batch));
        self.kernels.set_batch_invariant(false);
        output.unwrap_or_else(|error| tailrace_mlx::raise(error))
    }

    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates {
        let sampled = batch.last_sampled.as_ref().map(Array::evaluated);
        let sampled: &[u32] = sampled.as_ref().map_or(&[], Array::as_slice);
        let row = |token: &Token| match *token {
            Token::Id(id) => id as usize,
            Token::Sampled(row) if sampled[row] == NO_TOKEN => 0,
            Token::Sampled(row) => sampled[row] as usize,
        };
        let rows: Vec<_> = batch.tokens.iter().map(row).collect();
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(rows.len(), table.columns(), |out| self.kernels.embed(&views::matrix(table), &rows, scale, out))
        }
    }

    fn select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates {
        let input = Input::new(x);
        // SAFETY: each row is copied whole.
        unsafe {
            output(rows.len(), x.width(), |out| {
                out.chunks_mut(x.width()).zip(rows).for_each(|(out, &row)| out.copy_from_slice(input.row(row)));
            })
        }
    }

    fn norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates {
        let input = Input::new(x);
        let others = optional_inputs([around.gate_before, around.gate_after, around.residual]);
        let [gate_before, gate_after, residual] = optional_rows(&others);
        let scale = around.scale;
        let around = kernels::AroundNorm { gate_before, gate_after, residual };
        // SAFETY: the kernel writes every element, and reads only what it has written.
        let y = unsafe {
            output(x.count(), x.width(), |out| self.kernels.norm(input.rows(), &views::norm(norm), around, out))
        };
        let Some(scale) = scale.map(kernels::Pointwise::Scale) else { return y };
        // SAFETY: as above.
        unsafe { output(x.count(), x.width(), |out| self.kernels.pointwise(Input::new(&y).rows(), scale, out)) }
    }

    fn linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates {
        let input = Input::new(x);
        let others = optional_inputs([fused.gate, fused.residual]);
        let [gate, residual] = optional_rows(&others);
        let spec = kernels::Linear {
            input: input.rows(),
            norm: fused.norm.map(views::norm),
            weights: &views::matrices(&linear.parts),
            bias: views::vector(&linear.bias),
            deltas: kernels::Deltas::default(),
            activation: fused.activation.map(views::activation),
            gated: fused.gated,
            scale: fused.scale,
            gate,
            residual,
        };
        let adapters = lora::views(&linear.lora.used(x));
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(x.count(), fused.output_width(linear), |out| self.kernels.linear_with_lora(&spec, &adapters, out))
        }
    }

    fn pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates {
        let input = Input::new(x);
        let factors;
        let function = match function {
            Pointwise::SoftCap(cap) => kernels::Pointwise::SoftCap(cap),
            Pointwise::Multiply(other) => {
                factors = Input::new(other);
                kernels::Pointwise::Multiply(factors.rows())
            }
        };
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe { output(x.count(), x.width(), |out| self.kernels.pointwise(input.rows(), function, out)) }
    }

    fn streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates {
        // SAFETY: the kernels write every element, and read only what they have written.
        unsafe {
            match function {
                Streams::Mix { gates, width } => {
                    let [input, gates] = [x, gates].map(Input::new);
                    output(x.count(), width, |out| self.kernels.mix_streams(input.rows(), gates.rows(), width, out))
                }
                Streams::Add { gates, addend } => {
                    let inputs = [x, gates, addend].map(Input::new);
                    let [input, gates, addend] = inputs.each_ref().map(Input::rows);
                    output(x.count(), x.width(), |out| self.kernels.add_to_streams(input, gates, addend, out))
                }
            }
        }
    }

    fn linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates {
        let input = Input::new(x);
        let heads = stack.count();
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(x.count(), x.width() + heads * stack.rows() - heads * stack.columns(), |out| {
                self.kernels.linear_by_head(input.rows(), &views::matrix(stack), heads, out);
            })
        }
    }

    fn attend(&self, inputs: Projections<'_>, spec: &Attention, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        let queries = Input::new(inputs.queries);
        let keys = Input::new(inputs.keys);
        let others = optional_inputs([inputs.values, inputs.gate]);
        let [values, gate] = optional_rows(&others);
        let positions = &batch.positions;
        let scale = |position: &[i32; 3]| spec.scale * spec.query_scaling.map_or(1.0, |it| it.factor(position[0]));
        let scales = &positions.iter().map(scale).collect::<Vec<_>>();
        let inputs =
            kernels::Projections { queries: queries.rows(), keys: keys.rows(), values, gate, positions, scales };
        let layer = batch.cache.kv(layer);
        let sequences = views::sequences(&batch.sequences, layer.group, spec);
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(positions.len(), spec.heads * spec.value_dim, |out| {
                self.kernels.attend(&views::attention(spec), &inputs, views::cache(layer), &sequences, out);
            })
        }
    }

    fn attend_sparse(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        indexer: &Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        indexer.attend_with(self, inputs, spec, index, (batch, layer), |queries, batch| {
            sparse::attend_selected(&self.kernels, inputs, spec, queries, indexer, batch, layer)
        })
    }

    fn attend_cacheless(
        &self,
        inputs: [&HiddenStates; 3],
        spec: &CachelessAttention,
        batch: &Batch<'_>,
    ) -> HiddenStates {
        let ready = inputs.map(Input::new);
        let [queries, keys, values] = ready.each_ref().map(Input::rows);
        let relative_bias = spec.relative_bias.as_ref().map(views::rows);
        let spec =
            kernels::CachelessAttention { queries, keys, values, heads: spec.heads, scale: spec.scale, relative_bias };
        let sequences: Vec<_> = batch.sequences.iter().map(|sequence| sequence.rows.clone()).collect();
        // SAFETY: the kernel writes every element, and reads none.
        unsafe {
            output(inputs[0].count(), inputs[0].width(), |out| self.kernels.attend_cacheless(&spec, &sequences, out))
        }
    }

    fn conv(&self, x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        let activation = conv.is_activated.then_some(kernels::Activation::Silu);
        let spec = kernels::Conv { weight: views::rows(&conv.weight), bias: views::vector(&conv.bias), activation };
        let input = Input::new(x);
        let [history, _] = batch.cache.recurrent(layer);
        let mut states = views::recurrent_states(history, &batch.sequences);
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe { output(x.count(), x.width(), |out| self.kernels.conv(input.rows(), &spec, &mut states, out)) }
    }

    fn ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let Ssm { head_dim, state_dim, groups, dt_limit, .. } = *ssm;
        let [rate, dt_bias, skip] = [&ssm.rate, &ssm.dt_bias, &ssm.skip].map(Array::as_slice);
        let spec = kernels::Ssm { head_dim, state_dim, groups, dt_limit, rate, dt_bias, skip };
        let [input, steps] = [xbc, dt].map(Input::new);
        let [_, matrices] = batch.cache.recurrent(layer);
        let mut states = views::recurrent_states(matrices, &batch.sequences);
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(xbc.count(), ssm.heads * head_dim, |out| {
                self.kernels.ssm(input.rows(), steps.rows(), &spec, &mut states, out);
            })
        }
    }

    fn selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let spec = kernels::SelectiveScan { rate: views::rows(&scan.rate), skip: scan.skip.as_slice() };
        let ready = inputs.map(Input::new);
        let [_, matrices] = batch.cache.recurrent(layer);
        let mut states = views::recurrent_states(matrices, &batch.sequences);
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(inputs[0].count(), inputs[0].width(), |out| {
                self.kernels.selective_scan(ready.each_ref().map(Input::rows), &spec, &mut states, out);
            })
        }
    }

    fn gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let GatedDelta { key_heads, key_dim, value_dim, .. } = *delta;
        let [rate, dt_bias] = [&delta.rate, &delta.dt_bias].map(Array::as_slice);
        let spec = kernels::GatedDelta { key_heads, key_dim, value_dim, rate, dt_bias };
        let [input, gates] = [qkv, dt_beta].map(Input::new);
        let [_, matrices] = batch.cache.recurrent(layer);
        let mut states = views::recurrent_states(matrices, &batch.sequences);
        // SAFETY: the kernel writes every element, and reads only what it has written.
        unsafe {
            output(qkv.count(), delta.value_heads * value_dim, |out| {
                self.kernels.gated_delta(input.rows(), gates.rows(), &spec, &mut states, out);
            })
        }
    }

    fn route(&self, logits: &HiddenStates, router: &Router) -> Routing {
        let input = Input::new(logits);
        let shape = [logits.count(), router.top_k];
        let mut weights = self.zeros(&shape, Dtype::F32);
        let mut experts = self.zeros(&shape, Dtype::U32);
        self.kernels.route(input.rows(), &views::router(router), experts.as_mut_slice(), weights.as_mut_slice());
        if let Some(scales) = views::vector(&router.expert_scales) {
            let chosen = weights.as_mut_slice::<f32>().iter_mut().zip(experts.as_slice::<u32>());
            chosen.for_each(|(weight, &expert)| *weight *= scales[expert as usize]);
        }
        Routing { experts, weights }
    }

    fn experts(
        &self,
        x: &HiddenStates,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: Option<&HiddenStates>,
    ) -> HiddenStates {
        // SAFETY: every element is written.
        let zeros = || unsafe { output(x.count(), experts.down.rows(), |out| out.fill(0.0)) };
        let residual = residual.cloned().unwrap_or_else(zeros);
        let [input, residual] = [x, &residual].map(Input::new);
        let weights = weights.evaluated();
        let adapters = experts.lora.each_ref().map(|all| lora::views(&all.used(x)));
        // SAFETY: `ExpertResults` reads only the rows that a wave has written, and the mix writes all of `out`.
        unsafe {
            output(x.count(), experts.down.rows(), |out| {
                output(weights.size(), experts.down.rows(), |room| {
                    let mut results = kernels::ExpertResults::new(room, experts.down.rows());
                    for indices in waves.map(|wave| wave.evaluated()) {
                        let spec = kernels::Experts {
                            input: input.rows(),
                            indices: indices.as_slice(),
                            count: experts.down.count(),
                            gate_up: &views::matrices(&experts.gate_up.parts),
                            gated: experts.is_gated(),
                            down: views::matrix(&experts.down),
                            biases: experts.biases.as_ref().map(|biases| biases.each_ref().map(views::matrix)),
                            activation: views::activation(experts.activation),
                            lora: [&adapters[0], &adapters[1]],
                        };
                        self.kernels.experts(&spec, &mut results);
                    }
                    self.kernels.mix_experts(&results, weights.as_slice(), scale, residual.rows(), out);
                });
            })
        }
    }

    fn sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array {
        let row_params: Vec<_> = row_params.iter().map(views::sampling_params).collect();
        let sampled = self.kernels.sample(Input::new(logits).rows(), &row_params, gumbel);
        Array::from_slice(&sampled.iter().map(|token| token.unwrap_or(NO_TOKEN)).collect::<Vec<_>>(), &[sampled.len()])
    }

    fn logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array {
        let input = Input::new(logits);
        let targets = targets.evaluated();
        let mut out = self.zeros(&[logits.count(), 1 + 2 * top], Dtype::F32);
        self.kernels.logprobs(input.rows(), targets.as_slice(), top, out.as_mut_slice());
        out
    }
}

struct Copied(Vec<Vec<u32>>);

impl Download for Copied {
    fn is_ready(&self) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Vec<Vec<u32>> {
        self.0
    }
}
