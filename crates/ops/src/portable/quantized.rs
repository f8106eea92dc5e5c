//! Quantised matrices that stock MLX does not take as they are: those with f32 scales, or with groups of 16.
//!
//! MLX's smallest group is 32. A matrix with groups of 16 is read as two with the same codes: one has the scales of
//! the first half of every 32 columns, and one those of the second.

use tailrace_mlx::{Array, Quantized};

const SMALLEST_STOCK_GROUP: usize = 32;

/// In the precision of the scales.
pub fn dequantize(matrix: &Quantized) -> Array {
    if matrix.group >= SMALLEST_STOCK_GROUP {
        return matrix.dequantize();
    }
    let [first, second] = [0, 1].map(|half| masked(&with_scales_of(matrix, half).dequantize(), half));
    first + second
}

/// Runs a stock quantised `matmul`. The result has the precision of `x`.
pub fn multiply(x: &Array, matrix: &Quantized, matmul: impl Fn(&Array, &Quantized) -> Array) -> Array {
    let wide = x.cast(matrix.scales.dtype());
    if matrix.group >= SMALLEST_STOCK_GROUP {
        return matmul(&wide, matrix).cast(x.dtype());
    }
    let [first, second] = [0, 1].map(|half| matmul(&masked(&wide, half), &with_scales_of(matrix, half)));
    (first + second).cast(x.dtype())
}

fn with_scales_of(matrix: &Quantized, half: usize) -> Quantized {
    let [scales, biases] = [&matrix.scales, &matrix.biases].map(|factors| {
        let mut shape = factors.shape();
        *shape.last_mut().expect("a matrix has columns") /= 2;
        factors.reshape(&[factors.size() / 2, 2]).slice(1, half..half + 1).reshape(&shape).contiguous()
    });
    Quantized { words: matrix.words.clone(), scales, biases, bits: matrix.bits, group: SMALLEST_STOCK_GROUP }
}

/// With zeros in the other half of every 32 columns.
fn masked(x: &Array, half: usize) -> Array {
    let keeps = |column: usize| f32::from(column / (SMALLEST_STOCK_GROUP / 2) % 2 == half);
    let mask: Vec<f32> = (0..x.dim(-1)).map(keeps).collect();
    x * Array::from_slice(&mask, &[mask.len()]).cast(x.dtype())
}
