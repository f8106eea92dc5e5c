//! Sampling tokens, and their logprobs.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::{device::Cuda, kernels::Module, layout::Rows, memory::address};
use crate::{HiddenStates, SamplingParams};

const SLICE: usize = 2048;

/// `SamplingParams` in `cpp/cuda/sample.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SamplingParamsLayout {
    /// Each is an offset in words, and a count.
    adjustments: [u32; 2],
    allowed: [u32; 2],
    has_mask: u32,
    top_k: u32,
    temperature: f32,
    top_p: f32,
    log_min_p: f32,
    key: u32,
}

/// Each row's parameters, followed by their adjustments and masks.
fn pack(row_params: &[SamplingParams<'_>], vocabulary: usize) -> Vec<u32> {
    const WORDS: usize = size_of::<SamplingParamsLayout>() / 4;
    let mut words = vec![0; WORDS * row_params.len()];
    for (row, params) in row_params.iter().enumerate() {
        let mut append = |list: &[u32], count: usize| {
            words.extend_from_slice(list);
            [(words.len() - list.len()) as u32, count as u32]
        };
        let allowed = params.allowed.unwrap_or_default();
        let layout = SamplingParamsLayout {
            adjustments: append(bytemuck::cast_slice(&params.adjustments), params.adjustments.len()),
            allowed: append(allowed, allowed.len()),
            has_mask: params.allowed.is_some().into(),
            top_k: if params.top_k < vocabulary { params.top_k as u32 } else { 0 },
            temperature: params.temperature,
            top_p: params.top_p,
            log_min_p: params.min_p.ln(),
            key: params.key,
        };
        words[row * WORDS..][..WORDS].copy_from_slice(bytemuck::cast_slice(&[layout]));
    }
    words
}

impl Cuda {
    pub(super) fn run_sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array {
        let rows = row_params.len();
        let vocabulary = logits.width();
        let logits = self.own_tokens(logits);
        let words = pack(row_params, vocabulary);
        let slices = vocabulary.div_ceil(SLICE);
        let noisy_rows = row_params.iter().rposition(|params| params.temperature > 0.0).map_or(0, |row| row + 1);
        let shapes = [[1, words.len()], [noisy_rows, 2 * slices * SLICE], [rows * slices, 4]];
        let [packed, scratch, summaries] = shapes.map(|shape| self.allocator.array(&shape, Dtype::U32));
        let tokens = self.allocator.array(&[rows], Dtype::U32);
        // A batch's masks are large enough to be worth pinned memory.
        let mut copy = |mut bytes: Vec<&mut [u8]>| bytes[0].copy_from_slice(bytemuck::cast_slice(&words));
        self.write_regions(&[(&packed, 0..packed.bytes())], &mut copy);

        let module = Module::new("sample.cu");
        let Rows { data, stride } = Rows::of(&logits);
        let launch = self.kernels.get(&module, c"prepare_logits").over([slices, rows, 1], 256).with(data).with(stride);
        let launch =
            launch.with_int(vocabulary).with(address(&packed)).with(address(&scratch)).with(address(&summaries));
        // SAFETY: `Ops::sample` has checked the logits and the adjusted tokens, and the buffers are sized for `slices`.
        unsafe { self.launch(launch) };
        let launch = self.kernels.get(&module, c"sample_tokens").over([rows, 1, 1], 1024).with(address(&packed));
        let launch = launch.with(address(&scratch)).with(address(&summaries)).with_int(slices).with(address(&tokens));
        // SAFETY: the launch before has filled the buffers, and `tokens` has one for each row.
        unsafe { self.launch(launch) };
        tokens
    }

    pub(super) fn run_logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array {
        let logits = self.own_tokens(logits);
        let targets = self.own(targets);
        let out = self.scratch(&[logits.count(), 1 + 2 * top], Dtype::F32);
        let Rows { data, stride } = Rows::of(&logits);
        let launch = self.kernels.get(&Module::new("logprobs.cu"), c"row_logprobs").over([logits.count(), 1, 1], 1024);
        let launch = launch
            .with(data)
            .with(stride)
            .with_int(logits.width())
            .with(address(&targets))
            .with_int(top)
            .with(address(&out));
        // SAFETY: `Ops::logprobs` has checked the targets and `top`, and `out` is sized for them.
        unsafe { self.launch(launch) };
        out
    }
}
