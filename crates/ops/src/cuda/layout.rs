//! The structs that several kernels take, field for field as `cpp/cuda` declares them. Addresses are zero for absent
//! arrays. They keep nothing alive: an op holds its arrays until it has launched its kernels.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Array;

use super::{
    format::{Format, Kind},
    kernels::Module,
    memory::{address, optional_address},
};
use crate::{Activation, Fused, HiddenStates, Storage};

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Rows {
    pub data: u64,
    pub stride: usize,
}

impl Rows {
    pub fn of(x: &HiddenStates) -> Self {
        let (array, first) = x.backing();
        Self { data: address(array) + (first * x.dtype().size()) as u64, stride: array.dim(1) }
    }

    pub fn optional(x: &Option<HiddenStates>) -> Self {
        x.as_ref().map(Self::of).unwrap_or_default()
    }

    /// Whether rows of 16-bit numbers can be read 16 bytes at a time.
    pub fn are_aligned(&self) -> bool {
        self.data.is_multiple_of(16) && self.stride.is_multiple_of(8)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Matrix {
    pub words: u64,
    scales: u64,
    biases: u64,
    rows: u32,
    columns: u32,
}

impl Matrix {
    pub fn of(matrix: &crate::Matrix) -> Self {
        let [words, mut scales, mut biases] = entries(&matrix.storage);
        // A scale for each row takes the place of biases, where NVFP4 has it.
        if Format::of(matrix).kind == Kind::Fp8ByRow {
            std::mem::swap(&mut scales, &mut biases);
        }
        Self { words, scales, biases, rows: matrix.rows() as u32, columns: matrix.columns() as u32 }
    }

    pub fn is_aligned(&self) -> bool {
        (self.words | self.scales | self.biases).is_multiple_of(16)
    }
}

/// The addresses of floats or levels, of scales and of biases.
pub type Entries = [u64; 3];

pub fn entries(storage: &Storage) -> Entries {
    match storage {
        Storage::Dense(array) => [address(array), 0, 0],
        Storage::Quantized(quantized) => quantized.arrays().map(address),
        Storage::BlockScaled(blocks) => std::array::from_fn(|at| blocks.arrays.get(at).map_or(0, address)),
    }
}

/// Zero for floats.
pub fn stored_bits(storage: &Storage) -> usize {
    if let Storage::Quantized(quantized) = storage { quantized.bits } else { 0 }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Norm {
    weight: u64,
    bias: u64,
    span: u32,
    weight_stride: u32,
    centered: u32,
    eps: f32,
}

impl Norm {
    pub fn of(norm: &crate::Norm) -> Self {
        let span = norm.span as u32;
        let weight_stride = if norm.weight.size() == norm.span { 0 } else { span };
        let weight = address(&norm.weight);
        let bias = optional_address(&norm.bias);
        Self { weight, bias, span, weight_stride, centered: norm.centered.into(), eps: norm.eps }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Rope {
    frequencies: u64,
    axes: u64,
    pairs: u32,
    first: u32,
    interleaved: u32,
    scale: f32,
}

impl Rope {
    pub fn of(rope: &crate::Rope) -> Self {
        let frequencies = address(&rope.frequencies);
        let axes = address(&rope.axes);
        let pairs = rope.pairs() as u32;
        let first = rope.first as u32;
        Self { frequencies, axes, pairs, first, interleaved: rope.interleaved.into(), scale: rope.scale }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Epilogue {
    bias: u64,
    gate: u64,
    residual: Rows,
    out: u64,
    gate_stride: u32,
    width: u32,
    activation: u32,
    gated: u32,
    f32_output: u32,
    scale: f32,
    experts: u64,
    alpha: f32,
    limit: f32,
}

/// The codes of the activations that are chosen as a kernel is compiled. They follow those of `enum Activation`.
const SQUARED_RELU: u32 = 4;
const CLAMPED_SWIGLU: u32 = 5;

impl Epilogue {
    /// Adds the constants that `cpp/cuda/epilogue.cuh` needs.
    pub fn specialize(&self, module: Module) -> Module {
        let module = module.with("SQUARED_RELU", (self.activation == SQUARED_RELU).into());
        let module = module.with("CLAMPED_SWIGLU", (self.activation == CLAMPED_SWIGLU).into());
        module.with("EXPERT_BIASES", (self.experts != 0).into())
    }

    /// With `biases`, each row of the output takes that of its expert, and the rows of skipped ones are left alone.
    pub fn with_expert_biases(self, biases: Option<&crate::Matrix>, experts: &Array) -> Self {
        biases.map_or(self, |biases| Self { bias: address(biases.arrays()[0]), experts: address(experts), ..self })
    }

    pub fn is_gated(&self) -> bool {
        self.gated != 0
    }

    /// Whether it only stores the results in f32.
    pub fn is_bare_f32(&self) -> bool {
        self.adds_nothing() && (self.activation, self.gated, self.f32_output) == (0, 0, 1)
    }

    /// Whether it only stores `silu(gate) * up`, in the model's precision.
    pub fn is_bare_swiglu(&self) -> bool {
        self.adds_nothing() && (self.activation, self.gated, self.f32_output) == (1, 1, 0)
    }

    /// Whether `finish_octets` can do it, given aligned results of 16 bits.
    pub fn takes_octets(&self) -> bool {
        self.takes_runs(8) && self.f32_output == 0 && self.experts == 0
    }

    /// Whether the residual can be read, and the output written, up to eight columns at a time.
    pub fn takes_runs(&self, columns: u32) -> bool {
        self.width.is_multiple_of(columns) && self.out.is_multiple_of(16) && self.residual.are_aligned()
    }

    /// Adds the constants that `cpp/cuda/finish_octets.cu` and `lora_expand.cu` need.
    pub fn specialize_fully(&self, module: Module) -> Module {
        let module = self.specialize(module).with("ACTIVATION", self.activation as usize);
        module.with("GATED", self.is_gated().into()).with("BIASED", (self.bias | self.gate != 0).into())
    }

    fn adds_nothing(&self) -> bool {
        self.bias | self.gate | self.residual.data == 0 && self.scale == 1.0
    }

    /// `out` is a whole array, and the inputs in `fused` are in this back end's memory.
    pub fn of(fused: &Fused<'_>, bias: u64, out: &HiddenStates) -> Self {
        let [gate, residual] = [fused.gate, fused.residual].map(|x| x.map(Rows::of).unwrap_or_default());
        let activation = match fused.activation {
            None => 0,
            Some(Activation::Silu) => 1,
            Some(Activation::Gelu) => 2,
            Some(Activation::GeluTanh) => 3,
            Some(Activation::SquaredRelu) => SQUARED_RELU,
            Some(Activation::ClampedSwiglu { .. }) => CLAMPED_SWIGLU,
        };
        let (alpha, limit) = match fused.activation {
            Some(Activation::ClampedSwiglu { alpha, limit }) => (alpha, limit),
            _ => (0.0, 0.0),
        };
        Self {
            bias,
            gate: gate.data,
            residual,
            out: Rows::of(out).data,
            gate_stride: gate.stride as u32,
            width: out.width() as u32,
            activation,
            gated: fused.gated.into(),
            f32_output: fused.f32_output.into(),
            scale: fused.scale,
            experts: 0,
            alpha,
            limit,
        }
    }
}
