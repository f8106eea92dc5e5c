//! The stock ops. Negative axes count from the end, and reductions keep their axis, with length one.

use std::{borrow::Borrow, ops::Range};

use crate::{
    Array, Dtype,
    array::{to_int, to_ints, to_list},
    bridge::{self, AlongAxis, Binary, Unary},
    error::checked,
};

/// Affine-quantised weights: `scale * q + bias`, with one scale and bias for each `group` along the last axis.
#[derive(Debug, Clone)]
pub struct Quantized {
    /// Each row's `q` as a little-endian bit stream in u32 words.
    pub words: Array,
    pub scales: Array,
    pub biases: Array,
    pub bits: usize,
    pub group: usize,
}

impl Quantized {
    pub fn dequantize(&self) -> Array {
        Array::wrap(bridge::dequantize(&to_list(self.arrays()), to_int(self.group), to_int(self.bits)))
    }

    pub fn arrays(&self) -> [&Array; 3] {
        [&self.words, &self.scales, &self.biases]
    }

    /// The same format, with each of the three arrays transformed.
    pub fn map(&self, transform: impl FnMut(&Array) -> Array) -> Self {
        let [words, scales, biases] = self.arrays().map(transform);
        Self { words, scales, biases, ..*self }
    }
}

/// Which keys each query attends to.
#[derive(Debug)]
pub enum Mask {
    None,
    /// The last query lines up with the last key.
    Causal {
        window: Option<usize>,
    },
    /// Booleans, `[queries, keys]`.
    Allowed(Array),
}

macro_rules! unary {
    ($($name:ident => $op:ident),*) => {
        $(pub fn $name(&self) -> Self { Self::wrap(bridge::unary(Unary::$op, &self.0)) })*
    };
}

macro_rules! binary {
    ($($name:ident => $op:ident),*) => {
        $(pub fn $name(&self, other: &Self) -> Self { Self::wrap(bridge::binary(Binary::$op, &self.0, &other.0)) })*
    };
}

macro_rules! along_axis {
    ($($name:ident => $op:ident),*) => {
        $(pub fn $name(&self, axis: i32) -> Self { Self::wrap(bridge::along_axis(AlongAxis::$op, &self.0, axis)) })*
    };
}

impl Array {
    unary!(abs => Abs, cos => Cos, erf => Erf, exp => Exp, log => Log, negative => Negative);
    unary!(sigmoid => Sigmoid, sin => Sin, tanh => Tanh);
    binary!(maximum => Maximum, minimum => Minimum, log_add_exp => LogAddExp, matmul => Matmul);
    binary!(less => Less, less_equal => LessEqual, and => BitwiseAnd, xor => BitwiseXor, shift_right => RightShift);
    along_axis!(sum => Sum, max => Max, arg_max => ArgMax, log_sum_exp => LogSumExp, softmax => Softmax);
    along_axis!(cum_sum => CumSum, sort => Sort, arg_sort => ArgSort);

    pub fn zeros(shape: &[usize], dtype: Dtype) -> Self {
        Self::wrap(bridge::zeros(&to_ints(shape), dtype as u8))
    }

    /// The u32 values `0..end`.
    pub fn count_to(end: usize) -> Self {
        Self::wrap(bridge::count_to(to_int(end)))
    }

    pub fn concatenate(arrays: &[Self], axis: i32) -> Self {
        Self::wrap(bridge::concatenate(&to_list(arrays), axis))
    }

    pub fn cast(&self, dtype: Dtype) -> Self {
        Self::wrap(bridge::cast(&self.0, dtype as u8))
    }

    pub fn contiguous(&self) -> Self {
        Self::wrap(bridge::contiguous(&self.0))
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self::wrap(bridge::reshape(&self.0, &to_ints(shape)))
    }

    pub fn transpose(&self, axes: &[i32]) -> Self {
        Self::wrap(bridge::transpose(&self.0, axes))
    }

    pub fn slice(&self, axis: i32, range: Range<usize>) -> Self {
        let (start, stop) = self.corners(axis, range);
        Self::wrap(bridge::slice(&self.0, &start, &stop))
    }

    /// Consecutive pieces that cover `axis`, from one node.
    pub fn pieces(&self, axis: i32, lengths: &[usize]) -> Vec<Self> {
        assert_eq!(lengths.iter().sum::<usize>(), self.dim(axis), "cannot split {self:?} into {lengths:?}");
        // MLX makes a node for every piece if one of them is empty.
        let filled = || lengths.iter().copied().filter(|&length| length > 0);
        let cuts: Vec<usize> = (1..filled().count()).map(|pieces| filled().take(pieces).sum()).collect();
        let list = checked(bridge::split(&self.0, &to_ints(&cuts), axis));
        let mut pieces = (0..).map(|index| Self::wrap(bridge::item(&list, index)));
        let piece = |&length: &usize| if length > 0 { pieces.next() } else { Some(self.slice(axis, 0..0)) };
        lengths.iter().filter_map(piece).collect()
    }

    pub fn split<const N: usize>(&self, axis: i32, lengths: [usize; N]) -> [Self; N] {
        self.pieces(axis, &lengths).try_into().expect("there is a piece for each length")
    }

    /// Replaces the elements from `start` along `axis`. It happens in place if no other handle is left by then.
    pub fn with_slice(&self, axis: i32, start: usize, update: &Self) -> Self {
        let (start, stop) = self.corners(axis, start..start + update.dim(axis));
        Self::wrap(bridge::slice_update(&self.0, &update.0, &start, &stop))
    }

    /// `yes` where this array is true, `no` elsewhere.
    pub fn select(&self, yes: &Self, no: &Self) -> Self {
        Self::wrap(bridge::select(&self.0, &yes.0, &no.0))
    }

    /// MLX does not check indices, here or in the other gathers.
    pub fn take(&self, indices: &Self, axis: i32) -> Self {
        Self::wrap(bridge::take(&self.0, &indices.0, axis))
    }

    pub fn take_along(&self, indices: &Self, axis: i32) -> Self {
        Self::wrap(bridge::take_along(&self.0, &indices.0, axis))
    }

    pub fn put_along(&self, indices: &Self, values: &Self, axis: i32) -> Self {
        Self::wrap(bridge::put_along(&self.0, &indices.0, &values.0, axis))
    }

    /// Values with the same index add up, in any order.
    pub fn add_along(&self, indices: &Self, values: &Self, axis: i32) -> Self {
        Self::wrap(bridge::add_along(&self.0, &indices.0, &values.0, axis))
    }

    /// The indices of the `count` largest elements along the last axis, in no order.
    pub fn arg_top(&self, count: usize) -> Self {
        let first = self.dim(-1) - count;
        Self::wrap(bridge::arg_partition(&self.0, to_int(first))).slice(-1, first..first + count)
    }

    /// Convolves each channel of `[batch, time, channels]` with its row of `[channels, taps, 1]`, without padding.
    pub fn depthwise_conv(&self, weight: &Self) -> Self {
        Self::wrap(bridge::depthwise_conv(&self.0, &weight.0))
    }

    /// Multiplies each matrix of this array by the one of `stack` that its index names.
    pub fn gather_matmul(&self, stack: &Self, indices: &Self, sorted: bool) -> Self {
        Self::wrap(bridge::gather_matmul(&self.0, &stack.0, &indices.0, sorted))
    }

    pub fn quantize(&self, bits: usize, group: usize) -> Quantized {
        let list = checked(bridge::quantize(&self.0, to_int(group), to_int(bits)));
        let [words, scales, biases] = [0, 1, 2].map(|index| Self::wrap(bridge::item(&list, index)));
        Quantized { words, scales, biases, bits, group }
    }

    /// Multiplies by the transpose of `weights`.
    pub fn quantized_matmul(&self, weights: &Quantized) -> Self {
        let group = to_int(weights.group);
        let bits = to_int(weights.bits);
        Self::wrap(bridge::quantized_matmul(&self.0, &to_list(weights.arrays()), group, bits))
    }

    /// As [`Self::gather_matmul`], by the transposes of the matrices in `stack`.
    pub fn gather_quantized_matmul(&self, stack: &Quantized, indices: &Self, sorted: bool) -> Self {
        let group = to_int(stack.group);
        let bits = to_int(stack.bits);
        Self::wrap(bridge::gather_quantized_matmul(&self.0, &to_list(stack.arrays()), group, bits, &indices.0, sorted))
    }

    pub fn rms_norm(&self, weight: Option<&Self>, eps: f32) -> Self {
        Self::wrap(bridge::normalize(&self.0, false, &to_list(weight), eps))
    }

    /// A bias needs a weight.
    pub fn layer_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f32) -> Self {
        assert!(weight.is_some() || bias.is_none(), "a bias needs a weight");
        Self::wrap(bridge::normalize(&self.0, true, &to_list(weight.into_iter().chain(bias)), eps))
    }

    /// Rotates the leading pairs of `[batch, heads, time, dim]` by `(offset + time) / period`. The i32 offsets are
    /// a scalar, or one for each of the batch.
    pub fn rope(&self, periods: &Self, interleaved: bool, offsets: &Self) -> Self {
        Self::wrap(bridge::rope(&self.0, &periods.0, interleaved, &offsets.0))
    }

    /// Attention over `[batch, heads, time, dim]`. A head's sink is a score that joins its softmax and has no value.
    pub fn attention(&self, keys: &Self, values: &Self, scale: f32, mask: &Mask, sinks: Option<&Self>) -> Self {
        let (causal, window, allowed) = match mask {
            Mask::None => (false, -1, None),
            Mask::Causal { window } => (true, window.map_or(-1, to_int), None),
            Mask::Allowed(allowed) => (false, -1, Some(allowed)),
        };
        let [allowed, sinks] = [allowed, sinks].map(to_list);
        Self::wrap(bridge::attention(&self.0, &keys.0, &values.0, scale, causal, window, &allowed, &sinks))
    }

    /// Whether [`Self::attention`] will make this in one kernel. If not, it will hold every score in memory.
    pub fn is_fused_attention(&self) -> bool {
        bridge::is_fused_attention(&self.0)
    }

    /// The gated delta rule over `[batch, time, heads, dim]`. Returns the outputs and the new state.
    pub fn gated_delta(&self, keys: &Self, values: &Self, decay: &Self, beta: &Self, state: &Self) -> (Self, Self) {
        let list = checked(bridge::gated_delta(&to_list([self, keys, values, decay, beta, state])));
        (Self::wrap(bridge::item(&list, 0)), Self::wrap(bridge::item(&list, 1)))
    }

    fn corners(&self, axis: i32, range: Range<usize>) -> (Vec<i32>, Vec<i32>) {
        // MLX would clamp the range in silence.
        assert!(
            range.start <= range.end && range.end <= self.dim(axis),
            "{range:?} is outside axis {axis} of {self:?}"
        );
        let mut start = vec![0; self.rank()];
        let mut stop = to_ints(&self.shape());
        let axis = self.axis_index(axis);
        start[axis] = to_int(range.start);
        stop[axis] = to_int(range.end);
        (start, stop)
    }
}

macro_rules! arithmetic {
    ($($trait:ident::$name:ident => $op:ident),*) => {$(
        arithmetic!(@for Array, $trait::$name => $op);
        arithmetic!(@for &Array, $trait::$name => $op);
    )*};
    (@for $left:ty, $trait:ident::$name:ident => $op:ident) => {
        impl<Right: Borrow<Array>> std::ops::$trait<Right> for $left {
            type Output = Array;
            fn $name(self, right: Right) -> Array {
                Array::wrap(bridge::binary(Binary::$op, &self.0, &right.borrow().0))
            }
        }
    };
}
arithmetic!(Add::add => Add, Sub::sub => Subtract, Mul::mul => Multiply, Div::div => Divide);

impl Array {
    /// A constant of this array's type.
    pub fn constant(&self, value: f32) -> Self {
        Self::scalar(value, self.dtype())
    }

    /// The same values in a buffer of their own. A slice would keep all of its source alive.
    pub fn copied(&self) -> Self {
        self.maximum(self)
    }

    /// Multiplies by a constant. A factor of one adds no node.
    pub fn scaled(&self, factor: f32) -> Self {
        if factor == 1.0 { self.clone() } else { self * self.constant(factor) }
    }
}
