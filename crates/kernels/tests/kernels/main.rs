//! The kernels against plain f64 loops, with every instruction set that this processor has.
//!
//! `tailrace-ops` compares every kernel with its portable form, but only on the best instructions.

mod attention;
mod linear;
mod tiles;

use half::{bf16, f16};
use tailrace_kernels::{Cpu, Floats, FloatsMut};

fn cpus() -> Vec<Cpu> {
    Cpu::of_each_kind(3).into_iter().chain([Cpu::new(1)]).collect()
}

fn rounding_cpus() -> Vec<Cpu> {
    cpus().into_iter().map(Cpu::rounding_activations).collect()
}

struct Random(u64);

impl Random {
    fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// Uniform within `size` of zero.
    fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| self.bits() as i32 as f32 / i32::MAX as f32 * size).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Precision {
    F32,
    Bf16,
    F16,
}

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Bf16, Precision::F16];

enum Stored {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

impl Stored {
    fn new(values: Vec<f32>, precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32(values),
            Precision::Bf16 => Self::Bf16(values.into_iter().map(bf16::from_f32).collect()),
            Precision::F16 => Self::F16(values.into_iter().map(f16::from_f32).collect()),
        }
    }

    fn floats(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => Floats::F32(values),
            Self::Bf16(values) => Floats::Bf16(values),
            Self::F16(values) => Floats::F16(values),
        }
    }

    fn floats_mut(&mut self) -> FloatsMut<'_> {
        match self {
            Self::F32(values) => FloatsMut::F32(values),
            Self::Bf16(values) => FloatsMut::Bf16(values),
            Self::F16(values) => FloatsMut::F16(values),
        }
    }

    fn exact(&self) -> Vec<f64> {
        match self {
            Self::F32(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Bf16(values) => values.iter().map(|value| value.to_f64()).collect(),
            Self::F16(values) => values.iter().map(|value| value.to_f64()).collect(),
        }
    }
}

fn dot(a: &[f32], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(&a, b)| f64::from(a) * b).sum()
}

/// The tolerance is a share of the largest expected value.
#[track_caller]
fn assert_close(got: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(got.len(), expected.len(), "{case}");
    let limit = tolerance * expected.iter().fold(0.0, |peak: f64, value| peak.max(value.abs()));
    for (index, (&got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((f64::from(got) - expected).abs() <= limit, "{case}: value {index} is {got}, not {expected}");
    }
}
