//! Builds the same seeded inputs for both forms, and compares what they compute.

use std::cell::Cell;

use tailrace_mlx::{Array, Dtype, Quantized, catch, device::Device};
use tailrace_ops::{Batch, BatchSequence, Form, HiddenStates, KvCache, KvFormat, Matrix, Norm, Ops, Storage};

pub const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

/// Bits and group size, or `None` for floats.
pub type Format = Option<(usize, usize)>;

/// The largest error allowed, as a share of the largest value. The 16-bit ones cover 8-bit activations too.
pub fn tolerance(dtype: Dtype) -> f32 {
    if dtype == Dtype::F32 { 2e-4 } else { 2e-2 }
}

pub struct Maker {
    pub ops: Ops,
    /// Every random value fits this type exactly, so that the oracle in f32 starts from the same numbers.
    precision: Dtype,
    state: Cell<u64>,
}

/// Collects mismatches, so that one run reports them all.
pub struct Comparison {
    tuned: Ops,
    falls_back: bool,
    failures: Vec<String>,
}

/// Never the portable form in disguise. Metal has no tuned form, so on a Mac these are the CPU kernels.
pub fn tuned(dtype: Dtype) -> Ops {
    let device = if Device::best() == Device::Metal { Device::Cpu } else { Device::best() };
    let ops = Ops::new(device, Form::Tuned, dtype, 2);
    assert_eq!(ops.form(), Form::Tuned, "the tuned ops cannot run on {device:?}");
    ops
}

pub fn portable(dtype: Dtype) -> Ops {
    Ops::new(Device::best(), Form::Portable, dtype, 1)
}

pub fn both_forms() -> [Ops; 2] {
    [tuned(Dtype::F32), portable(Dtype::F32)]
}

/// Runs `cases` in each precision, and fails if any of them differed.
pub fn compare(dtypes: &[Dtype], cases: impl Fn(&mut Comparison)) {
    let failures = dtypes.iter().flat_map(|&dtype| {
        let mut comparison = Comparison { tuned: tuned(dtype), falls_back: false, failures: Vec::new() };
        cases(&mut comparison);
        comparison.failures
    });
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
}

impl Comparison {
    /// Runs `cases`, each of which must fall back to CUDA's general kernels in 16 bits. No other case may.
    pub fn falling_back(&mut self, cases: impl FnOnce(&mut Self)) {
        self.falls_back = self.tuned.device() == Device::Cuda && self.tuned.dtype() != Dtype::F32;
        cases(self);
        self.falls_back = false;
    }

    pub fn case(&mut self, name: impl std::fmt::Display, run: impl Fn(&Maker) -> Vec<Vec<f32>>) {
        let dtype = self.tuned.dtype();
        let fallbacks = self.tuned.fallbacks();
        let expected = run(&Maker::new(portable(Dtype::F32), dtype));
        let outcome = catch(|| {
            let actual = run(&Maker::new(self.tuned.clone(), dtype));
            assert_eq!(self.tuned.fallbacks() > fallbacks, self.falls_back, "whether it fell back");
            assert_eq!(actual.len(), expected.len());
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                assert_eq!(actual.len(), expected.len(), "length of output {index}");
                let limit = tolerance(dtype) * expected.iter().fold(0.0, |most, value| value.abs().max(most));
                let close = |at: &usize| (actual[*at] - expected[*at]).abs() <= limit;
                if let Some(at) = (0..actual.len()).find(|at| !close(at)) {
                    let wrong = (0..actual.len()).filter(|at| !close(at)).count();
                    let got = actual[at];
                    let wanted = expected[at];
                    let all = actual.len();
                    tailrace_mlx::raise(format!(
                        "output {index}[{at}] is {got}, not {wanted} ({wrong} of {all} differ)"
                    ));
                }
            }
        });
        self.failures.extend(outcome.err().map(|error| format!("{dtype} {name}: {error}")));
    }
}

impl Maker {
    pub fn new(ops: Ops, precision: Dtype) -> Self {
        Self { ops, precision, state: Cell::new(0x2545_F491_4F6C_DD1D) }
    }

    pub fn bits(&self) -> u32 {
        self.state
            .set(self.state.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
        (self.state.get() >> 32) as u32
    }

    /// Uniform within `spread` of `center`.
    pub fn values(&self, count: usize, center: f32, spread: f32) -> Vec<f32> {
        let round = |value| match self.precision {
            Dtype::Bf16 => half::bf16::from_f32(value).to_f32(),
            Dtype::F16 => half::f16::from_f32(value).to_f32(),
            _ => value,
        };
        (0..count).map(|_| round(center + spread * (self.bits() as i32 as f32 / i32::MAX as f32))).collect()
    }

    pub fn array(&self, shape: &[usize], center: f32, spread: f32, dtype: Dtype) -> Array {
        self.ops.upload_as(&self.values(shape.iter().product(), center, spread), shape, dtype)
    }

    pub fn vector(&self, length: usize, center: f32) -> Array {
        self.array(&[length], center, 0.5, self.ops.vector_dtype())
    }

    /// Columns inside a wider array, as the outputs of a joined matrix are.
    pub fn tokens(&self, count: usize, width: usize) -> HiddenStates {
        let [_, inner, _] = HiddenStates::new(self.array(&[count, width + 16], 0.1, 1.5, self.ops.activation_dtype()))
            .split([8, width, 8]);
        inner
    }

    /// Unrounded, so that no two tie.
    pub fn logits(&self, count: usize, width: usize, spread: f32) -> HiddenStates {
        let values: Vec<f32> =
            (0..count * width).map(|_| spread * self.bits() as i32 as f32 / i32::MAX as f32).collect();
        HiddenStates::new(self.ops.upload(&values, &[count, width]))
    }

    pub fn norm(&self, centered: bool, span: usize, length: usize) -> Norm {
        let bias = centered.then(|| self.vector(length, 0.0));
        Norm { centered, span, eps: 1e-3, weight: self.vector(length, 1.0), bias }
    }

    pub fn matrix(&self, shape: &[usize], format: Format) -> Matrix {
        let (&columns, leading) = shape.split_last().unwrap();
        let spread = 2.0 / (columns as f32).sqrt();
        let dtype = self.ops.dtype();
        let Some((bits, group)) = format else {
            return Matrix::new(Storage::Dense(self.array(shape, 0.0, spread, dtype)));
        };
        let words = [leading, &[columns * bits / 32]].concat();
        let groups = [leading, &[columns / group]].concat();
        let words = self.ops.upload(&(0..words.iter().product()).map(|_| self.bits()).collect::<Vec<_>>(), &words);
        let step = 2.0 * spread / ((1 << bits) - 1) as f32;
        let scales = self.array(&groups, step, step / 4.0, dtype);
        let biases = self.array(&groups, -spread, spread / 4.0, dtype);
        self.arranged(Storage::Quantized(Quantized { words, scales, biases, bits, group }))
    }

    /// As loading leaves it.
    #[allow(unsafe_code)]
    pub fn arranged(&self, storage: Storage) -> Matrix {
        let matrix = Matrix::new(storage);
        // SAFETY: its arrays are new.
        unsafe { self.ops.arrange(&matrix, &(0..matrix.count()).collect::<Vec<_>>()) };
        matrix
    }

    /// Runs `op` as one step.
    pub fn step(
        &self,
        cache: &mut KvCache,
        sequences: &[BatchSequence],
        position: impl Fn(usize) -> [i32; 3],
        op: impl FnMut(&mut Batch<'_>) -> HiddenStates,
    ) -> Vec<f32> {
        let positions = sequences.iter().flat_map(|sequence| sequence.kv_len..sequence.end()).map(position).collect();
        read(&self.ops.step(&mut Batch { sequences: sequences.to_vec(), positions, ..Batch::new(cache) }, op))
    }
}

/// For steps that call no op with a state.
pub fn no_cache(ops: &Ops) -> KvCache {
    KvCache::new(ops, &[], KvFormat::Float, Default::default())
}

/// From `(kv_len, new)` counts, with no blocks or slots yet.
pub fn sequences(lengths: &[(usize, usize)]) -> Vec<BatchSequence> {
    let sequence = |(index, &(kv_len, new)): (usize, &(usize, usize))| {
        let first = token_count(&lengths[..index]);
        BatchSequence { id: index as u64, rows: first..first + new, kv_len, ..BatchSequence::default() }
    };
    lengths.iter().enumerate().map(sequence).collect()
}

#[track_caller]
pub fn assert_within(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (at, (got, wanted)) in actual.iter().zip(expected).enumerate() {
        assert!((got - wanted).abs() <= tolerance, "value {at} is {got}, not {wanted}");
    }
}

pub fn read(tokens: &HiddenStates) -> Vec<f32> {
    tokens.to_array().to_vec()
}

pub fn text_position(index: usize) -> [i32; 3] {
    [index as i32; 3]
}

pub fn token_count(sequences: &[(usize, usize)]) -> usize {
    sequences.iter().map(|(_, new)| new).sum()
}
